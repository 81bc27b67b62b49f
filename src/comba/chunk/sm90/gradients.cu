#include "comba/chunk/sm90/gradients.cuh"
#include "common/alignment.h"
#include "runtime/tensor_map.h"

namespace longwave::comba::sm90 {
namespace {

/// It runs beside the recurrences, which do not use the counter.
__global__ void reset_counter(unsigned* counter) {
  pdl_launch_dependents();
  *counter = 0;
  pdl_wait();
}

template <int Keys, int Columns>
void launch_as(GradientParams params, GpuCall& call) {
  params.item_steps = params.states.carry.heads_per_key * ceil_div(params.value_dim, Columns);
  const std::int64_t claims = std::int64_t{params.states.groups.numbers()} * params.key_heads;
  call.launch(reset_counter, {.grid = 1, .threads = 1, .pdl = true}, params.next_claim);
  call.launch(chunk_gradients<Keys, Columns>,
              {.grid = dim3(std::min<std::int64_t>(claims, call.device().multiprocessors)),
               .threads = kWarpgroupThreads + kGradientThreads,
               .shared_bytes = sizeof(GradientStorage<Keys, Columns>),
               .pdl = true},
              params);
}

}  // namespace

void launch_gradients(const CombaBackwardArgs& args, const Recurrences& stored, GpuCall& call) {
  const auto map = [&](const std::optional<TensorView>& view) {
    const auto make = args.cu_seqlens ? make_varlen_map : make_tile_map;
    return view && !call.measuring() ? make(*view, kChunk) : CUtensorMap{};
  };
  const GradientParams params{.keys = {map(args.q), map(args.k), map(args.p)},
                              .values = {map(args.d_o), map(stored.y), map(args.d_v)},
                              .d_keys = {map(args.d_q), map(args.d_k), map(args.d_p)},
                              .g = FloatTensor(args.g),
                              .beta = FloatTensor(args.beta),
                              .d_g = MutableFloatTensor(args.d_g),
                              .d_beta = MutableFloatTensor(args.d_beta),
                              .d_v = MutableStrided(args.d_v),
                              .states = stored.states,
                              .d_states = stored.d_states,
                              .next_claim = call.allocate<unsigned>(1),
                              .key_heads = static_cast<int>(args.k.shape[2]),
                              .value_dim = static_cast<int>(args.v.shape[3]),
                              .item_steps = 0,
                              .scale = args.scale.value(),
                              .has_p = args.p.has_value(),
                              .before_decay = args.read == CombaRead::kBeforeDecay,
                              .l2norm = args.l2norm};
  const bool is_wide = round_up(params.value_dim, 64) % 128 == 0;
  if (args.k.shape[3] <= 64) {
    is_wide ? launch_as<64, 128>(params, call) : launch_as<64, 64>(params, call);
  } else {
    is_wide ? launch_as<128, 128>(params, call) : launch_as<128, 64>(params, call);
  }
}

}  // namespace longwave::comba::sm90
