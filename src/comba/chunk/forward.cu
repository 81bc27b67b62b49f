#include "comba/chunk/launch.cuh"
#include "comba/chunk/launch.h"

namespace longwave::comba {

template <>
void launch_chunked<Arch>(const CombaArgs& args, GpuCall& call) {
  with_row_type(args.k, [&]<class T, int KeyDim> {
    using Kernels = Launcher<T, KeyDim>;
    const Sequences sequences(args.v, args.cu_seqlens);
    const Plan plan =
        Kernels::plan({args.v.shape[0] * args.v.shape[2], ceil_div(sequences.tokens, kChunk),
                       KeyDim, static_cast<int>(args.v.shape[3]), call.device().multiprocessors},
                      sequences);
    const int segment_tokens = static_cast<int>(plan.segment_chunks) * kChunk;
    const Segments segments{sequences, segment_tokens,
                            ceil_div(sequences.tokens, segment_tokens) - 1};
    const bool needs_scan = segments.splits_per_row > 1;
    const SegmentStates states = make_segment_states(args, segments, needs_scan ? KeyDim : 0, call);

    Kernels kernels(make_params(args, states, Kernels::kPrepares, {}, call), args, call);
    kernels.template prepare<Pass::kOutput>();
    if (segments.splits() > 0) {
      kernels.template run<Pass::kSummarise>(plan.wide_summaries);
    }
    if (needs_scan) {
      launch_scan(states, call);
    }
    kernels.template run<Pass::kOutput>(plan.wide);
  });
}

}  // namespace longwave::comba
