// Launches the passes of a walk on Hopper.
#pragma once

#include "comba/chunk/sm90/kernel.cuh"
#include "runtime/gpu_call.h"
#include "runtime/tensor_map.h"

namespace longwave::comba::sm90 {

template <class T, int KeyDim>
class Launcher {
 public:
  static constexpr bool kPrepares = has_prepare_pass(KeyDim);

  static Plan plan(const Problem& problem, const Sequences& sequences) {
    return sequences.packed() ? make_packed_plan(problem, sequences.count) : make_plan(problem);
  }

  Launcher(const ChunkParams& params, const CombaArgs& args, GpuCall& call)
      : params_{params}, call_(call) {
    if (!call.measuring()) {
      const auto map = args.cu_seqlens ? make_varlen_map : make_tile_map;
      params_.q = map(args.q, kChunk);
      params_.k = map(args.k, kChunk);
      params_.p = args.p ? map(*args.p, kChunk) : CUtensorMap{};
      params_.v = map(args.v, kChunk);
      params_.o = map(args.o, kChunk);
    }
  }

  template <Pass ThePass>
  void prepare() {
    if constexpr (kPrepares) {
      params_.slices =
          std::max(call_.device().multiprocessors / params_.segment_heads<ThePass>(), 1);
      launch<Traits<T, KeyDim, ThePass, 0>>(false);
    }
  }

  /// The passes that take snapshots are bound by memory in narrow blocks too, and have no others.
  template <Pass ThePass>
  void run(bool wide) {
    const bool overlaps = kPrepares || ThePass == Pass::kReplay ||
                          (ThePass == Pass::kOutput && params_.states.segments.splits() > 0);
    params_.slices = ceil_div(params_.columns(ThePass), wide ? 128 : 64);
    if (wide) {
      launch<Traits<T, KeyDim, ThePass, takes_snapshots(ThePass) ? 1 : 2>>(overlaps);
    } else {
      launch<Traits<T, KeyDim, ThePass, 1>>(overlaps);
    }
  }

 private:
  template <class C>
  void launch(bool pdl) {
    call_.launch(comba_chunk<C>,
                 {.grid = static_cast<unsigned>(params_.segment_heads<C::kPass>()) * params_.slices,
                  .threads = C::kThreads,
                  .shared_bytes = sizeof(Shared<C>),
                  .pdl = pdl,
                  .cluster_size = takes_snapshots(C::kPass) && C::kStateGroups > 0 ? 2U : 1U},
                 params_);
  }

  Params params_;
  GpuCall& call_;
};

}  // namespace longwave::comba::sm90
