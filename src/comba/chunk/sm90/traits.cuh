// What the roles of the kernel in kernel.cuh share: parameters, sizes and shared memory.
#pragma once

#include <algorithm>
#include <numeric>
#include <variant>

#include "comba/chunk/wy.cuh"
#include "device/products.cuh"
#include "device/sm90/pipeline.cuh"
#include "device/sm90/tma.cuh"

namespace longwave::comba::sm90 {

inline constexpr int kGateWarps = 2;

struct Params : ChunkParams {
  CUtensorMap q, k, p, v, o;  ///< window maps if the sequences are packed
};

/// Without recurring warpgroups, the kernel only prepares.
template <class Element, int KeyDim, Pass ThePass, int StateGroups>
struct Traits {
  using T = Element;
  static constexpr int kKeyDim = KeyDim;
  static constexpr Pass kPass = ThePass;
  static constexpr bool kQueries = has_queries(ThePass);
  static constexpr bool kWide = StateGroups == 2;

  /// Warpgroups.
  static constexpr int kStateGroups = StateGroups;
  static constexpr int kWyGroups = has_prepare_pass(KeyDim) ? StateGroups == 0
                                   : kWide                  ? 1
                                   : KeyDim == 64           ? 3
                                                            : 2;
  /// A lone mixing warpgroup sets the pace, so the recurring ones find the l2 norms for it.
  static constexpr bool kNormsInStateGroups = kWide && kWyGroups > 0;
  static constexpr int kWarpgroups = 1 + kWyGroups + kStateGroups;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kColumns = kStateGroups * kWarpgroupRows;

  static constexpr int kKeyStages = KeyDim == 256 ? 2 : KeyDim == 128 ? 3 : kWide ? 4 : 5;
  static constexpr int kValueStages = KeyDim == 256 ? 1 : KeyDim == 128 ? 2 : 3;
  static constexpr int kWyStages = KeyDim == 256 ? 1 : KeyDim == 128 && kWide ? 2 : 3;

  /// Two warpgroups need not trade registers: each can have all that a thread may.
  static constexpr int kLaunchRegisters = 512 / kWarpgroups / 8 * 8;
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? kLaunchRegisters : 24;
  static constexpr int kWyRegisters = kWide ? 104 : kLaunchRegisters;
  static constexpr int kStateRegisters =
      (kWarpgroups * kLaunchRegisters - kProducerRegisters - kWyGroups * kWyRegisters) /
      std::max(kStateGroups, 1) / 8 * 8;

  using KeyTile = Tile<T, kChunk, kKeyDim>;
  using SquareTile = Tile<T, kChunk, kChunk>;
};

template <class C>
struct Shared {
  struct Keys {
    typename C::KeyTile q, k, p;

    [[nodiscard]] __device__ const auto& read_keys(const Params& params) const {
      return params.has_p ? p : k;
    }
  };

  Keys key_slots[C::kKeyStages];
  WyTiles<typename C::T> mixer_slots[C::kWyStages];
  typename C::SquareTile value_slots[C::kValueStages][std::max(C::kStateGroups, 1)];
  Gates gate_slots[C::kKeyStages];
  StateFactors factor_slots[C::kWyStages];
  /// Of K, P and Q.
  std::conditional_t<C::kNormsInStateGroups, float[C::kKeyStages][3][kChunk], std::monostate>
      norm_slots;
  std::conditional_t<(C::kWyGroups > 0), WyScratch[std::max(C::kWyGroups, 1)], std::monostate>
      scratch;
  Pipeline<C::kKeyStages, std::max(C::kWyGroups, 1)> readers;
  Pipeline<C::kKeyStages, std::lcm(kGateWarps, std::max(C::kWyGroups, 1))> keys;
  Pipeline<C::kWyStages, std::max(C::kWyGroups, 1)> wy;
  Pipeline<C::kValueStages> values;
  Pipeline<C::kKeyStages> norms;
};

}  // namespace longwave::comba::sm90
