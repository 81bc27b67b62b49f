// The backward pass: two walks, which do not depend on each other, then all chunks side by side.
#include <algorithm>
#include <cstdint>

#include "comba/chunk/gradients.cuh"
#include "comba/chunk/launch.cuh"
#include "comba/chunk/launch.h"
#include "comba/chunk/reduce.cuh"
#include "common/alignment.h"

namespace longwave::comba {
namespace {

ChunkStates allocate_chunk_states(const CombaBackwardArgs& args, GpuCall& call) {
  ChunkStates snapshots{.chunks = {Sequences(args.v, args.cu_seqlens), kChunk},
                        .heads = static_cast<int>(args.v.shape[2]),
                        .column_groups = static_cast<int>(ceil_div(args.v.shape[3], 8)),
                        .key_groups = static_cast<int>(ceil_div(args.k.shape[3], 8))};
  snapshots.squares =
      call.allocate<ChunkStates::Square>(snapshots.offset(snapshots.chunks.numbers(), 0, 0));
  return snapshots;
}

/// Fills both kinds of snapshots, Y, and d_v with C Z.
template <class T, int KeyDim>
void launch_recurrences(const CombaBackwardArgs& args, const GradientParams& params,
                        const MutableTensorView& y, GpuCall& call) {
  using Kernels = Launcher<T, KeyDim>;
  const Sequences& sequences = params.chunks().sequences;
  const Segments whole{sequences, round_up(sequences.tokens, kChunk), 0};
  const auto walker = [&](const CombaArgs& params, const ChunkStates& snapshots) {
    const SegmentStates states = make_segment_states(params, whole, 0, call);
    return Kernels(make_params(params, states, Kernels::kPrepares, snapshots, call), params, call);
  };
  CombaArgs pass{.q = args.q,
                 .k = args.k,
                 .v = args.v,
                 .p = args.p,
                 .beta = args.beta,
                 .g = args.g,
                 .o = y,
                 .scale = args.scale,
                 .read = args.read,
                 .l2norm = args.l2norm,
                 .initial_state = args.initial_state,
                 .cu_seqlens = args.cu_seqlens};
  Kernels replay = walker(pass, params.states);
  pass.v = args.d_o;
  pass.o = args.d_v;
  pass.initial_state = args.d_final_state;
  pass.final_state = args.d_initial_state;
  Kernels reverse = walker(pass, params.d_states);

  replay.template prepare<Pass::kReplay>();
  reverse.template prepare<Pass::kReverse>();
  reverse.template run<Pass::kReverse>(false);
  replay.template run<Pass::kReplay>(false);
}

/// Where the blocks leave a gradient of keys: a part for each value head, or the whole.
MutableTensorView key_parts(const MutableTensorView& gradient, std::int64_t heads, GpuCall& call) {
  MutableTensorView parts = gradient;
  parts.shape[2] = heads;
  return heads > gradient.shape[2] ? call.allocate_like(parts) : gradient;
}

/// The same for d_g, which has a part for each slice of the keys.
MutableTensorView gate_parts(const MutableTensorView& d_g, int slices, GpuCall& call) {
  MutableTensorView parts = d_g;
  parts.dtype = DType::kFloat32;
  parts.shape[2] *= slices;
  return slices > 1 ? call.allocate_like(parts) : d_g;
}

template <class T, int KeyDim>
void launch_as(const CombaBackwardArgs& args, GpuCall& call) {
  constexpr int kKeys = std::min(KeyDim, kWidestKeySlice);
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  const int slices = static_cast<int>(ceil_div(args.k.shape[3], kKeys));
  const MutableTensorView y = call.allocate_like(args.v);
  const MutableTensorView d_p = args.d_p.value_or(MutableTensorView{});
  const GradientParams params{
      .keys = {Strided(args.q), Strided(args.k), Strided(args.p.value_or(args.k))},
      .values = {Strided(args.d_o), Strided(y), Strided(args.d_v)},
      .d_keys = {MutableStrided(key_parts(args.d_q, heads, call)),
                 MutableStrided(key_parts(args.d_k, heads, call)),
                 MutableStrided(args.p ? key_parts(d_p, heads, call) : d_p)},
      .g = GateTensor(args.g),
      .beta = GateTensor(args.beta),
      .d_g = MutableGateTensor(gate_parts(args.d_g, slices, call)),
      .d_beta = MutableGateTensor(args.d_beta),
      .states = allocate_chunk_states(args, call),
      .d_states = allocate_chunk_states(args, call),
      .heads = static_cast<int>(heads),
      .heads_per_key = static_cast<int>(heads / args.k.shape[2]),
      .key_dim = static_cast<int>(args.k.shape[3]),
      .value_dim = static_cast<int>(value_dim),
      .slices = slices,
      .scale = args.scale.value(),
      .has_p = args.p.has_value(),
      .before_decay = args.read == CombaRead::kBeforeDecay,
      .l2norm = args.l2norm};
  launch_recurrences<T, KeyDim>(args, params, y, call);
  call.launch(chunk_gradients<Arch, T, kKeys>,
              {.grid = static_cast<unsigned>(params.chunks().numbers()) * params.heads * slices,
               .threads = kGradientThreads,
               .shared_bytes = sizeof(GradientShared<T, kKeys>)},
              params);

  const ReduceParams finish{
      params,
      {MutableStrided(args.d_q), MutableStrided(args.d_k), MutableStrided(d_p)},
      MutableStrided(args.d_v),
      MutableGateTensor(args.d_g),
      static_cast<int>(batch),
      static_cast<int>(length)};
  const auto blocks = [](std::int64_t threads) {
    return static_cast<unsigned>(ceil_div(threads, kReduceThreads));
  };
  call.launch(reduce_gate_gradients<Arch, T>,
              {.grid = blocks(batch * length * heads), .threads = kReduceThreads}, finish);
  if (params.heads_per_key > 1 || (args.l2norm && slices > 1)) {
    call.launch(
        reduce_key_gradients<Arch, T>,
        {.grid = dim3(blocks(batch * length * args.k.shape[2] * kWarpThreads), args.p ? 3 : 2),
         .threads = kReduceThreads},
        finish);
  }
}

}  // namespace

template <>
void launch_chunked<Arch>(const CombaBackwardArgs& args, GpuCall& call) {
  with_row_type(args.k, [&]<class T, int KeyDim> { launch_as<T, KeyDim>(args, call); });
}

}  // namespace longwave::comba
