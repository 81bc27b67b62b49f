// Launches the passes of a walk on mma.sync.
#pragma once

#include "comba/chunk/sm80/kernel.cuh"
#include "comba/chunk/sm80/prepare.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba::sm80 {

/// All its blocks are narrow.
template <class T, int KeyDim>
class Launcher {
 public:
  static constexpr bool kPrepares = true;

  static Plan plan(const Problem& problem, const Sequences& /*sequences*/) {
    return make_plan(problem, false);
  }

  Launcher(const ChunkParams& params, const CombaArgs& args, GpuCall& call)
      : params_{params,          Strided(args.q),
                Strided(args.k), Strided(args.p.value_or(args.k)),
                Strided(args.v), MutableStrided(args.o)},
        call_(call) {}

  template <Pass ThePass>
  void prepare() {
    constexpr int kBlocksPerMultiprocessor = 8;
    params_.slices = ceil_div(kBlocksPerMultiprocessor * call_.device().multiprocessors,
                              params_.segment_heads<ThePass>());
    launch<ThePass>(comba_prepare<T, KeyDim, ThePass>, sizeof(PrepareStorage<T>));
  }

  template <Pass ThePass>
  void run(bool /*wide*/) {
    params_.slices = ceil_div(params_.columns(ThePass), kPanel);
    launch<ThePass>(comba_chunk<T, KeyDim, ThePass>, sizeof(PipelineStorage<T, kRecurrenceStages>));
  }

 private:
  template <Pass ThePass>
  void launch(void (*kernel)(Params), std::size_t shared_bytes) {
    call_.launch(kernel,
                 {.grid = static_cast<unsigned>(params_.segment_heads<ThePass>()) * params_.slices,
                  .threads = kWarpgroupThreads,
                  .shared_bytes = shared_bytes},
                 params_);
  }

  Params params_;
  GpuCall& call_;
};

}  // namespace longwave::comba::sm80
