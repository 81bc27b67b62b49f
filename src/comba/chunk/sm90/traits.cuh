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

struct Params : Walk {
  CUtensorMap q, k, p, v, o;  ///< window maps if the sequences are packed
};

/// Without recurring warpgroups, the kernel only premixes.
template <class Element, int KeyDim, Pass ThePass, int Recurring>
struct Traits {
  using T = Element;
  static constexpr int kKeyDim = KeyDim;
  static constexpr Pass kPass = ThePass;
  static constexpr bool kQueries = has_queries(ThePass);
  static constexpr bool kWide = Recurring == 2;

  /// Warpgroups.
  static constexpr int kRecurring = Recurring;
  static constexpr int kMixing = is_premixed(KeyDim) ? Recurring == 0
                                 : kWide             ? 1
                                 : KeyDim == 64      ? 3
                                                     : 2;
  /// A lone mixing warpgroup sets the pace, so the recurring ones find the l2 norms for it.
  static constexpr bool kRecurringMeasures = kWide && kMixing > 0;
  static constexpr int kWarpgroups = 1 + kMixing + kRecurring;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kColumns = kRecurring * kWarpgroupRows;

  static constexpr int kKeyStages = KeyDim == 256 ? 2 : KeyDim == 128 ? 3 : kWide ? 4 : 5;
  static constexpr int kValueStages = KeyDim == 256 ? 1 : KeyDim == 128 ? 2 : 3;
  static constexpr int kMixerStages = KeyDim == 256 ? 1 : KeyDim == 128 && kWide ? 2 : 3;

  /// Two warpgroups need not trade registers: each can have all that a thread may.
  static constexpr int kLaunchRegisters = 512 / kWarpgroups / 8 * 8;
  static constexpr int kMoveRegisters = kWarpgroups == 2 ? kLaunchRegisters : 24;
  static constexpr int kMixRegisters = kWide ? 104 : kLaunchRegisters;
  static constexpr int kRecurRegisters =
      (kWarpgroups * kLaunchRegisters - kMoveRegisters - kMixing * kMixRegisters) /
      std::max(kRecurring, 1) / 8 * 8;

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
  Mixers<typename C::T> mixer_slots[C::kMixerStages];
  typename C::SquareTile value_slots[C::kValueStages][std::max(C::kRecurring, 1)];
  Gates gate_slots[C::kKeyStages];
  StateFactors factor_slots[C::kMixerStages];
  /// Of K, P and Q.
  std::conditional_t<C::kRecurringMeasures, float[C::kKeyStages][3][kChunk], std::monostate>
      norm_slots;
  std::conditional_t<(C::kMixing > 0), MixScratch[std::max(C::kMixing, 1)], std::monostate> scratch;
  Pipeline<C::kKeyStages, std::max(C::kMixing, 1)> readers;
  Pipeline<C::kKeyStages, std::lcm(kGateWarps, std::max(C::kMixing, 1))> keys;
  Pipeline<C::kMixerStages, std::max(C::kMixing, 1)> mixers;
  Pipeline<C::kValueStages> values;
  Pipeline<C::kKeyStages> norms;
};

}  // namespace longwave::comba::sm90
