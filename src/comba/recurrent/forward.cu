// Chooses the recurrent kernel's layout, and launches it.
#include <algorithm>
#include <utility>

#include "comba/kernels.h"
#include "comba/plan.h"
#include "comba/recurrent/kernel.cuh"
#include "common/alignment.h"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

/// Of an fp32 state, in the blocks that a multiprocessor holds at once.
constexpr std::int64_t kResidentElements = std::int64_t{5} * kRecurrentThreads * 32;

Access access_of(const Forward& args, int max_tokens) {
  const auto all_states = [&](auto holds) {
    return (!args.initial_state || holds(*args.initial_state)) &&
           (!args.final_state || holds(*args.final_state));
  };
  const auto has_key_vectors = [](TensorView states) {
    std::swap(states.shape[2], states.shape[3]);
    std::swap(states.strides[2], states.strides[3]);
    return has_aligned_rows(states);
  };
  const auto has_narrow_strides = [](const TensorView& view) {
    return std::ranges::all_of(view.strides,
                               [](auto stride) { return std::in_range<int>(stride); });
  };
  const auto is_vectorised = [&](const TensorView& view) {
    return has_aligned_rows(view) && has_narrow_strides(view);
  };
  const bool reaches_checkpoints = args.checkpoints && max_tokens >= kChunk;
  if (args.v.dtype == DType::kFloat32 || (args.k.shape[3] | args.v.shape[3]) % 8 != 0 ||
      reaches_checkpoints || !is_vectorised(args.q) || !is_vectorised(args.k) ||
      !is_vectorised(args.v) || !is_vectorised(args.p.value_or(args.k)) ||
      !has_narrow_strides(args.beta) || !has_narrow_strides(args.g) ||
      !has_narrow_strides(args.o) || !all_states(has_narrow_strides)) {
    return Access::kScalars;
  }
  return all_states(has_key_vectors)    ? Access::kKeyVectors
         : all_states(has_aligned_rows) ? Access::kColumnVectors
                                        : Access::kScalars;
}

template <class Layout, bool OneToken>
void launch_as(RecurrentParams params, int heads, int sequences, bool pdl, GpuCall& call) {
  constexpr int kMaxGridDepth = 65535;
  constexpr int kBlockColumns = kRecurrentThreads / Layout::kKeyLanes * Layout::kColumns;
  for (; params.first_sequence < sequences; params.first_sequence += kMaxGridDepth) {
    const dim3 grid(ceil_div(params.value_dim, kBlockColumns), heads,
                    std::min(sequences - params.first_sequence, kMaxGridDepth));
    call.launch(comba_recurrent<Layout, OneToken>,
                {.grid = grid, .threads = kRecurrentThreads, .pdl = pdl || OneToken}, params);
  }
}

void launch(const Forward& args, int max_tokens, bool beside_chunk, GpuCall& call) {
  if (args.v.shape[2] == 0 || args.v.shape[3] == 0) {
    return;
  }
  const RecurrentParams params{
      .q = Channels(args.q),
      .k = Channels(args.k),
      .v = Channels(args.v),
      .p = Channels(args.p.value_or(args.k)),
      .o = Channels(args.o),
      .beta = FloatTensor(args.beta),
      .g = FloatTensor(args.g),
      .activation = GateActivation(args.raw_gates),
      .sequences = Sequences(args.v, args.cu_seqlens),
      .slots = args.slots(),
      .initial = States::of(args.initial_state),
      .final = States::of(args.final_state),
      .write_indices = Strided(args.write_indices.value_or(TensorView{})),
      .checkpoints = Checkpoints(args.checkpoints),
      .first_sequence = 0,
      .max_tokens = max_tokens,
      .heads_per_key = static_cast<int>(args.v.shape[2] / args.k.shape[2]),
      .key_dim = static_cast<int>(args.k.shape[3]),
      .value_dim = static_cast<int>(args.v.shape[3]),
      .scale = args.scale.value(),
      .dtype = args.v.dtype,
      .wide_write_indices = args.write_indices && args.write_indices->dtype == DType::kInt64,
      .before_decay = args.read == CombaRead::kBeforeDecay,
      .l2norm = args.l2norm,
      .in_place = args.in_place};
  const int heads = static_cast<int>(args.v.shape[2]);
  const int sequences = params.sequences.count + (args.cu_seqlens && !beside_chunk ? 1 : 0);
  const Access access = access_of(args, max_tokens);
  const bool one_token = params.sequences.tokens == 1 && !args.cu_seqlens && !args.write_indices;
  // A lane takes 128 bytes of the state. In fp32, twice that is faster once the grid has several
  // waves.
  const bool fills_gpu = std::int64_t{sequences} * heads * params.key_dim * params.value_dim >
                         call.device().multiprocessors * kResidentElements;
  with_float_type(params.final.first.dtype, [&]<class Stored> {
    with_padded_width(params.key_dim, [&]<int KeyDim> {
      const auto run = [&]<Access TheAccess, bool OneToken, int Columns = 16 / sizeof(Stored)> {
        launch_as<LaneLayout<Stored, TheAccess, KeyDim / 8, Columns>, OneToken>(
            params, heads, sequences, beside_chunk, call);
      };
      if (access == Access::kScalars) {
        run.template operator()<Access::kScalars, false, 2>();
      } else if (access == Access::kColumnVectors) {
        one_token ? run.template operator()<Access::kColumnVectors, true>()
                  : run.template operator()<Access::kColumnVectors, false>();
      } else if (one_token && fills_gpu) {
        run.template operator()<Access::kKeyVectors, true, 8>();
      } else {
        one_token ? run.template operator()<Access::kKeyVectors, true>()
                  : run.template operator()<Access::kKeyVectors, false>();
      }
    });
  });
}

}  // namespace

void launch_recurrent(const Forward& args, GpuCall& call) {
  launch(args, static_cast<int>(args.v.shape[1]), false, call);
}

void launch_recurrent_beside_chunk(const Forward& args, int short_tokens, GpuCall& call) {
  launch(args, short_tokens, true, call);
}

}  // namespace longwave::comba
