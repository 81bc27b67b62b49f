#include "comba/chunk/launch.cuh"
#include "comba/chunk/launch.h"

namespace longwave::comba {

template <>
void launch_chunked<Arch>(const CombaArgs& args, GpuCall& call) {
  with_row_type(args.k, [&]<class T, int KeyDim> {
    using Kernels = Walker<T, KeyDim>;
    const Sequences sequences(args.v, args.cu_seqlens);
    const Plan plan =
        Kernels::plan({args.v.shape[0] * args.v.shape[2], ceil_div(sequences.tokens, kChunk),
                       KeyDim, static_cast<int>(args.v.shape[3]), call.device().multiprocessors},
                      sequences);
    const int spacing = static_cast<int>(plan.segment_chunks) * kChunk;
    const Segments segments{sequences, spacing, ceil_div(sequences.tokens, spacing) - 1};
    const bool needs_scan = segments.cuts_per_row > 1;
    const Timeline timeline = make_timeline(args, segments, needs_scan ? KeyDim : 0, call);

    Kernels kernels(make_walk(args, timeline, Kernels::kPremixes, {}, call), args, call);
    kernels.template premix<Pass::kOutput>();
    if (segments.cuts() > 0) {
      kernels.template run<Pass::kSummarise>(plan.wide_summaries);
    }
    if (needs_scan) {
      launch_scan(timeline, call);
    }
    kernels.template run<Pass::kOutput>(plan.wide);
  });
}

}  // namespace longwave::comba
