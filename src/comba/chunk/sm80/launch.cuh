// Launches the passes of a walk on mma.sync.
#pragma once

#include "comba/chunk/sm80/kernel.cuh"
#include "comba/chunk/sm80/prepare.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba::sm80 {

/// All its blocks are narrow.
template <class T, int KeyDim>
class Walker {
 public:
  static constexpr bool kPremixes = true;

  static Plan plan(const Problem& problem, const Sequences& /*sequences*/) {
    return make_plan(problem, false);
  }

  Walker(const Walk& walk, const CombaArgs& args, GpuCall& call)
      : params_{walk,
                Strided(args.q),
                Strided(args.k),
                Strided(args.p.value_or(args.k)),
                Strided(args.v),
                MutableStrided(args.o)},
        call_(call) {}

  template <Pass ThePass>
  void premix() {
    constexpr int kBlocksPerMultiprocessor = 8;
    params_.slices = ceil_div(kBlocksPerMultiprocessor * call_.device().multiprocessors,
                              params_.segment_heads<ThePass>());
    launch<ThePass>(comba_premix<T, KeyDim, ThePass>, sizeof(PremixShared<T>));
  }

  template <Pass ThePass>
  void run(bool /*wide*/) {
    params_.slices = ceil_div(params_.columns(ThePass), kPanel);
    launch<ThePass>(comba_walk<T, KeyDim, ThePass>, sizeof(FeedShared<T, kWalkSlots>));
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
