// The forward pass: segment summaries and their scan where sequences are split, then the outputs.
#pragma once

#include <algorithm>

#include "comba/chunk/l2norm.cuh"
#include "comba/chunk/params.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba {

/// The transition matrix and the state from zero of the segment before each split.
struct SummaryPass : PassTraits {
  static constexpr bool kSummary = true;
  static constexpr bool kStoresResult = false;
};

/// From V to O.
struct OutputPass : PassTraits {
  static constexpr bool kQueries = true;
};

/// fp32 states in the workspace, one for each split and head, each with `extra_columns` columns
/// ahead of its column 0.
inline States allocate_at_splits(const SegmentStates& states, int extra_columns, GpuCall& call) {
  const std::int64_t keys = states.key_dim;
  const std::int64_t matrix = (extra_columns + states.value_dim) * keys;
  float* first = call.allocate<float>(matrix * states.heads * states.segments.splits());
  return States::of(TensorView{.data = first + extra_columns * keys,
                               .shape = {0, 0, keys},
                               .strides = {states.heads * matrix, matrix, 1, keys}});
}

/// Their dense axis is that of the pool, so that copying is coalesced.
inline States allocate_initial_copies(const SegmentStates& states, GpuCall& call) {
  States copies = allocate_at_splits(states, 0, call);
  if (states.initial.first.key_stride != 1) {
    copies.first = {.data = copies.first.data, .key_stride = states.value_dim, .column_stride = 1};
  }
  return copies;
}

/// Queues the tile scheduler, and makes `states` follow its table.
inline void schedule_varlen(SegmentStates& states, const Forward& args, const Problem& problem,
                            const Plan& plan, int short_tokens, GpuCall& call) {
  const Segments& segments = states.segments;
  states.next_work_item = call.allocate<unsigned>(1);
  Schedule schedule{.states = states,
                    .slots = args.slots(),
                    .problem = problem,
                    .plan = plan,
                    .short_tokens = std::max(short_tokens, args.in_place ? 0 : -1),
                    .first_segments = segments.sequences.count};
  if (schedule.short_tokens >= 0) {
    schedule.first_segments = std::clamp(segments.sequences.tokens / (schedule.short_tokens + 1), 1,
                                         schedule.first_segments);
  }
  states.count = segments.splits() + schedule.first_segments;
  states.table = schedule.table = call.allocate<Segment>(states.count + segments.splits());
  launch_schedule(schedule, call);
}

/// `Launcher` is that of an architecture's launch.cuh.
template <template <class, int, class> class Launcher>
void launch_forward(const Forward& given, int short_tokens, GpuCall& call) {
  with_row_type(given.k, [&]<class T, int KeyDim> {
    using Kernels = Launcher<T, KeyDim, ChunkParams>;
    const Sequences sequences(given.v, given.cu_seqlens);
    const Problem problem{.heads = given.v.shape[0] * given.v.shape[2],
                          .chunks = ceil_div(sequences.tokens, kChunk),
                          .key_dim = KeyDim,
                          .value_dim = static_cast<int>(given.v.shape[3]),
                          .multiprocessors = call.device().multiprocessors,
                          .may_split = !given.invariant};
    const Plan plan = Kernels::plan(problem, sequences);
    const int segment_tokens = static_cast<int>(plan.segment_chunks) * kChunk;
    const Segments segments{sequences, segment_tokens,
                            ceil_div(sequences.tokens, segment_tokens) - 1};
    const bool needs_scan = segments.splits_per_row > 1;
    SegmentStates states(segments, given.k, given.v, States::of(given.initial_state));
    states.transition_columns = needs_scan ? KeyDim : 0;
    states.overlapped = plan.overlapped;
    states.at_splits = allocate_at_splits(states, states.transition_columns, call);
    if (given.in_place) {
      states.initial_copies = allocate_initial_copies(states, call);
    }
    if (sequences.packed()) {
      schedule_varlen(states, given, problem, plan, short_tokens, call);
    }

    const Forward args = with_l2norm_applied<T>(given, call);
    ChunkParams params =
        make_params(args, states, States::of(args.final_state), Kernels::kPrepares, call);
    params.slots = args.slots();
    params.checkpoints = Checkpoints(args.checkpoints);
    Kernels kernels(params, {args.q, args.k, args.p, args.v, args.o}, call);
    kernels.template prepare<OutputPass>();
    if (segments.splits() > 0) {
      kernels.template run<SummaryPass>(plan.wide_summaries, false);
    }
    if (needs_scan) {
      launch_scan(states, call);
    }
    kernels.template run<OutputPass>(plan.wide, segments.splits() > 0);
  });
}

}  // namespace longwave::comba
