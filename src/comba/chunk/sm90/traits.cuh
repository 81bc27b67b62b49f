// Parameters, sizes and shared memory of the kernel in kernel.cuh.
#pragma once

#include <algorithm>
#include <numeric>
#include <type_traits>
#include <variant>

#include "comba/chunk/wy.cuh"
#include "device/sm90/gemm.cuh"
#include "device/sm90/pipeline.cuh"
#include "device/sm90/tma.cuh"

namespace longwave::comba::sm90 {

inline constexpr int kGateWarps = 2;

template <class PassParams>
struct Params : PassParams {
  CUtensorMap q, k, p, v, o;  ///< varlen maps if the sequences are packed
};

/// With no state warpgroups, the kernel is a prepare pass.
template <class Element, int KeyDim, class ThePass, int StateGroups>
struct Traits {
  using T = Element;
  using Pass = ThePass;
  using Params = sm90::Params<typename Pass::Params>;
  static constexpr int kKeyDim = KeyDim;
  static constexpr bool kQueries = Pass::kQueries;
  static constexpr bool kFusesNorms = kFusesL2Norm<T>;
  static constexpr bool kWide = StateGroups == 2;

  static constexpr int kStateGroups = StateGroups;
  static constexpr bool kIsPrepare = StateGroups == 0;
  static constexpr int kWyGroups = needs_prepare_pass(KeyDim)   ? kIsPrepare
                                   : Pass::kPrepared            ? 0
                                   : kWide                      ? 1
                                   : KeyDim == 64 || kIsPrepare ? 3
                                                                : 2;
  /// A lone WY warpgroup sets the pace, so the state warpgroups compute the l2 norms for it.
  static constexpr bool kNormsInStateGroups = kFusesNorms && kWide && kWyGroups > 0;
  static constexpr int kWarpgroups = 1 + kWyGroups + kStateGroups;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kColumns = kStateGroups * kWarpgroupRows;

  static constexpr int kKeyStages = KeyDim == 256 ? 2 : KeyDim == 128 ? 3 : kWide ? 4 : 5;
  static constexpr int kValueStages = KeyDim == 256 || kIsPrepare                 ? 1
                                      : KeyDim == 128 && (kWyGroups > 0 || kWide) ? 2
                                                                                  : 3;
  static constexpr int kWyStages = KeyDim == 256 ? 1 : KeyDim == 128 && kWide ? 2 : 3;

  /// Two warpgroups need no setmaxnreg: each can have all the registers that a thread may. Nor
  /// does a prepare pass.
  static constexpr int kLaunchRegisters = 512 / kWarpgroups / 8 * 8;
  static constexpr int kProducerRegisters = kWarpgroups == 2 || kIsPrepare ? kLaunchRegisters : 24;
  static constexpr int kWyRegisters = kWide ? 104 : kLaunchRegisters;
  static constexpr int kStateRegisters =
      (kWarpgroups * kLaunchRegisters - kProducerRegisters - kWyGroups * kWyRegisters) /
      std::max(kStateGroups, 1) / 8 * 8;

  using KeyTile = Tile<T, kChunk, kKeyDim>;
  using ValueTile = Tile<T, kChunk, kWarpgroupRows>;
  using State = Accumulator[kKeyDim / kFrag];  ///< a warp's 16 rows of S^T
};

template <class C>
struct SharedStorage {
  struct Keys {
    typename C::KeyTile q, k, p;

    [[nodiscard]] __device__ const C::KeyTile& read_keys(const ChunkParams& params) const {
      return params.has_p ? p : k;
    }
  };

  Keys keys[C::kKeyStages];
  WyTiles<typename C::T> wy[C::kWyStages];
  typename C::ValueTile values[C::kValueStages][std::max(C::kStateGroups, 1)];
  /// A prepare pass releases the keys before it is done with their gates.
  Gates gates[C::kIsPrepare ? 2 * C::kKeyStages : C::kKeyStages];
  StateFactors factors[C::kWyStages];
  /// Of K, Q and P, as far as the pass has them.
  std::conditional_t<C::kNormsInStateGroups, float[C::kKeyStages][3][kChunk], std::monostate> norms;
  std::conditional_t<(C::kWyGroups > 0), WyScratch[std::max(C::kWyGroups, 1)], std::monostate>
      scratch;

  Pipeline<C::kKeyStages, std::max(C::kWyGroups, 1)> pipe_qp;
  Pipeline<C::kKeyStages, std::lcm(kGateWarps, std::max(C::kWyGroups, 1))> pipe_k;
  Pipeline<C::kWyStages, std::max(C::kWyGroups, 1)> pipe_wy;
  Pipeline<C::kValueStages> pipe_v;
  Pipeline<C::kKeyStages> pipe_norms;
  Pipeline<C::Pass::kPrepared ? 16 : 1> pipe_stored;  ///< holds no data; see prepare.cuh

  WorkItem work[3];  ///< of a persistent block
  Pipeline<3> pipe_work;

  __device__ Gates& gates_of(unsigned chunk) {
    return gates[chunk % std::extent_v<decltype(gates)>];
  }
};

}  // namespace longwave::comba::sm90
