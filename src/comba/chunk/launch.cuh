// What the forward and the backward pass need to launch walks on this file's back end.
#pragma once

#include "comba/chunk/params.cuh"
#include "device/products.cuh"
#include "runtime/gpu_call.h"

#ifdef LONGWAVE_SM90
#include "comba/chunk/sm90/launch.cuh"
#else
#include "comba/chunk/sm80/launch.cuh"
#endif

namespace longwave::comba {

#ifdef LONGWAVE_SM90
using sm90::Launcher;
#else
using sm80::Launcher;
#endif

inline SegmentStates make_segment_states(const CombaArgs& args, const Segments& segments,
                                         int transition_columns, GpuCall& call) {
  const std::int64_t heads = args.v.shape[2];
  const std::int64_t key_dim = args.k.shape[3];
  const std::int64_t value_dim = args.v.shape[3];
  const std::int64_t matrix = (transition_columns + value_dim) * key_dim;
  auto* summaries = call.allocate<float>(segments.splits() * heads * matrix);
  return {.segments = segments,
          .initial = States::of(args.initial_state),
          .at_splits = {{summaries + transition_columns * key_dim, 1, key_dim},
                        {heads * matrix, matrix}},
          .transition_columns = transition_columns,
          .heads = static_cast<int>(heads),
          .key_dim = static_cast<int>(key_dim),
          .value_dim = static_cast<int>(value_dim)};
}

inline ChunkParams make_params(const CombaArgs& args, const SegmentStates& states, bool prepares,
                               const ChunkStates& snapshots, GpuCall& call) {
  const float scale = args.scale.value();
  const bool is_usual = scale > 0x1p-20F && scale < 0x1p20F;
  return {.g = GateTensor(args.g),
          .beta = GateTensor(args.beta),
          .states = states,
          .final = States::of(args.final_state),
          .prepared = call.allocate<PreparedWy>(
              prepares ? states.heads * states.segments.most_chunks() : 0),
          .snapshots = snapshots,
          .heads_per_key = static_cast<int>(args.v.shape[2] / args.k.shape[2]),
          .slices = 0,
          .exponent_scale = is_usual ? scale : 1,
          .outer_scale = is_usual ? 1 : scale,
          .has_p = args.p.has_value(),
          .before_decay = args.read == CombaRead::kBeforeDecay,
          .l2norm = args.l2norm};
}

}  // namespace longwave::comba
