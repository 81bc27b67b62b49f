// Host code that the launchers of both architectures share.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/alignment.h"
#include "longwave/video.h"
#include "runtime/gpu_call.h"
#include "video/attention/backward_preprocess.cuh"
#include "video/attention/epilogue.cuh"
#include "video/attention/gradients.cuh"
#include "video/plan.h"

namespace longwave::video {

/// Queues the scheduling kernel, and allocates the stream-K partial results.
template <int HeadDim, class Args>
Problem make_problem(const Args& args, const Tiling& tiling, GpuCall& call) {
  const History history{args.frame_table, args.cache_frames, args.k_cache.shape[1],
                        args.frame_tokens};
  return {.schedule = make_schedule(args.q, history, tiling, call),
          .table = Strided(args.frame_table),
          .bias = Strided(args.frame_bias.value_or(TensorView{})),
          .partials = call.allocate<PartialResult<HeadDim / kFrag>>(std::size_t{2} * tiling.blocks *
                                                                    tiling.queries / kFrag),
          .queries = static_cast<int>(args.q.shape[1]),
          .frame_tokens = static_cast<int>(args.frame_tokens),
          .heads = static_cast<int>(args.q.shape[2]),
          .head_dim = static_cast<int>(args.q.shape[3])};
}

inline Outputs outputs_of(const VideoAttentionArgs& args) {
  const float scale = args.scale.value() * std::numbers::log2e_v<float>;
  return {MutableStrided(args.o),
          MutableStrided(args.lse.value_or(MutableTensorView{})),
          {std::max(std::abs(scale), FLT_MIN), scale < 0}};
}

/// Queues the backward pass: the preprocess, dQ, and dK and dV of the chunk and of the caches.
/// `launch.operator()<Grad>(problem, backward, blocks)` queues the architecture's kernel, in which
/// a block keeps `tiling.queries` queries, or as many keys, resident.
template <class Arch, class T, int HeadDim, class Launch>
void launch_backward(const VideoAttentionBackwardArgs& args, const Tiling& tiling, GpuCall& call,
                     Launch launch) {
  const Problem problem = make_problem<HeadDim>(args, tiling, call);
  const std::int64_t batch = args.q.shape[0];
  const int padded_queries = round_up(problem.queries, kStatsPadding);
  const std::int64_t stat_rows = batch * problem.heads * padded_queries;
  Backward backward{.stats = call.allocate<RowStats>(stat_rows),
                    .results = {MutableTokens(args.d_q)},
                    .padded_queries = padded_queries,
                    .table_width = static_cast<int>(args.frame_table.shape[1]),
                    .scale = args.scale.value()};
  if (call.measuring()) {
    return;
  }
  const auto launch_for_keys = [&](const MutableTensorView& d_k, const MutableTensorView& d_v,
                                   std::int64_t frames, int tokens) {
    backward.results[0] = MutableTokens(d_k);
    backward.results[1] = MutableTokens(d_v);
    const auto blocks =
        static_cast<unsigned>(frames * problem.heads * ceil_div(tokens, tiling.queries));
    // Two accumulators fit in registers only up to 128 columns.
    if constexpr (HeadDim <= 128) {
      launch.template operator()<Grad::kDKDV>(problem, backward, blocks);
    } else {
      launch.template operator()<Grad::kDK>(problem, backward, blocks);
      launch.template operator()<Grad::kDV>(problem, backward, blocks);
    }
  };

  if (stat_rows > 0) {
    call.launch(backward_preprocess<Arch, T>,
                {.grid = static_cast<unsigned>(stat_rows / kPreprocessQueries),
                 .threads = kPreprocessQueries * kPreprocessLanes},
                PreprocessParams{problem, backward, Strided(args.o), Strided(args.d_o),
                                 Strided(args.lse), Strided(args.d_lse.value_or(TensorView{}))});
    launch.template operator()<Grad::kDQ>(problem, backward, tiling.blocks);
    launch_for_keys(args.d_k_new, args.d_v_new, batch, problem.queries);
  }
  if (const auto& wanted = args.d_k_cache ? args.d_k_cache : args.d_v_cache;
      wanted && !is_empty(*wanted)) {
    backward.slots = static_cast<int>(wanted->shape[1]);
    backward.one_pool = wanted->shape[0] == 1;
    launch_for_keys(args.d_k_cache.value_or(MutableTensorView{}),
                    args.d_v_cache.value_or(MutableTensorView{}), wanted->shape[0] * backward.slots,
                    problem.frame_tokens);
  }
}

}  // namespace longwave::video
