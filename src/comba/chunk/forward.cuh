// The forward pass: segment summaries and their scan where sequences are split, then the outputs.
#pragma once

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

/// `Launcher` is that of an architecture's launch.cuh.
template <template <class, int, class> class Launcher>
void launch_forward(const CombaArgs& given, GpuCall& call) {
  with_row_type(given.k, [&]<class T, int KeyDim> {
    const CombaArgs args = with_l2norm_applied<T>(given, call);
    using Kernels = Launcher<T, KeyDim, ChunkParams>;
    const Sequences sequences(args.v, args.cu_seqlens);
    const Plan plan =
        Kernels::plan({args.v.shape[0] * args.v.shape[2], ceil_div(sequences.tokens, kChunk),
                       KeyDim, static_cast<int>(args.v.shape[3]), call.device().multiprocessors},
                      sequences);
    const int segment_tokens = static_cast<int>(plan.segment_chunks) * kChunk;
    const Segments segments{sequences, segment_tokens,
                            ceil_div(sequences.tokens, segment_tokens) - 1};
    const bool needs_scan = segments.splits_per_row > 1;
    SegmentStates states(segments, args.k, args.v, States::of(args.initial_state));
    states.transition_columns = needs_scan ? KeyDim : 0;
    states.place_summaries(call.allocate<float>(states.summary_floats()));

    Kernels kernels(
        make_params(args, states, States::of(args.final_state), Kernels::kPrepares, call),
        {args.q, args.k, args.p, args.v, args.o}, call);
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
