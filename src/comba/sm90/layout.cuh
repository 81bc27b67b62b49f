// What the roles of the kernel in kernel.cuh share: parameters, sizes and shared memory.
#pragma once

#include <algorithm>
#include <numeric>
#include <variant>

#include "comba/gates.cuh"
#include "comba/inverse.cuh"
#include "comba/states.h"
#include "device/products.cuh"
#include "device/sm90/pipeline.cuh"
#include "device/sm90/tma.cuh"

namespace longwave::comba::sm90 {

inline constexpr int kChunkBlocks = kChunk / kBlock;
inline constexpr int kGateWarps = 2;

/// Each token's factors in the products with the state; they include the l2 norms.
struct alignas(16) StateFactors {
  float read[kChunk];   ///< of P S
  float query[kChunk];  ///< of Q S
  float write[kChunk];  ///< of U, on its way into the state
  float decay;          ///< of the state over the chunk
};

/// What the mixing of one chunk and head leaves in the workspace, as it stood in shared memory.
struct alignas(128) Premixed {
  std::uint16_t mixers[2][kChunk][kChunk];
  StateFactors factors;
};

struct Params {
  CUtensorMap q, k, p, v, o;  ///< window maps if the sequences are packed
  GateTensor g, beta;
  Timeline timeline;
  States final;
  Premixed* premixed;  ///< by head and Segments::first_chunk
  int heads_per_key;
  int slices;  ///< blocks that share a segment and head
  /// scale = positive_scale * odd_scale. The first can join an exponent; the second is mostly 1.
  float positive_scale;
  float odd_scale;
  bool has_p;
  bool before_decay;
  bool l2norm;
};

enum class Pass : std::uint8_t {
  kPremix,     ///< only T, A and the factors, where `is_premixed` says so
  kSummarise,  ///< M and Z of the segment before each cut; needs no Q
  kOutput,
};

template <class Element, int KeyDim, Pass ThePass, bool Wide = false>
struct Traits {
  using T = Element;
  static constexpr int kKeyDim = KeyDim;
  static constexpr Pass kPass = ThePass;
  static constexpr bool kOutputs = ThePass != Pass::kSummarise;

  /// Warpgroups.
  static constexpr int kRecurring = ThePass == Pass::kPremix ? 0 : Wide ? 2 : 1;
  static constexpr int kMixing = is_premixed(KeyDim) ? ThePass == Pass::kPremix
                                 : Wide              ? 1
                                 : KeyDim == 64      ? 3
                                                     : 2;
  static constexpr int kWarpgroups = 1 + kMixing + kRecurring;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kColumns = kRecurring * kWarpgroupRows;

  static constexpr int kKeyStages = KeyDim == 256 ? 2 : KeyDim == 128 ? 3 : Wide ? 4 : 5;
  static constexpr int kValueStages = KeyDim == 256 ? 1 : KeyDim == 128 ? 2 : 3;
  static constexpr int kMixerStages = KeyDim == 256 ? 1 : KeyDim == 128 && Wide ? 2 : 3;

  /// Two warpgroups need not trade registers: each can have all that a thread may.
  static constexpr int kLaunchRegisters = 512 / kWarpgroups / 8 * 8;
  static constexpr int kMoveRegisters = kWarpgroups == 2 ? kLaunchRegisters : 24;
  static constexpr int kMixRegisters = Wide ? 104 : kLaunchRegisters;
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
  struct Mixers {
    typename C::SquareTile t, a;
  };
  /// What a mixing warpgroup keeps to itself.
  struct Scratch {
    BlockScratch blocks[kWarpgroupWarps];
    float key_logs[kChunk];  ///< G_j plus the log of key j's norm
  };

  Keys key_slots[C::kKeyStages];
  Mixers mixer_slots[C::kMixerStages];
  typename C::SquareTile value_slots[C::kValueStages][std::max(C::kRecurring, 1)];
  Gates gate_slots[C::kKeyStages];
  StateFactors factor_slots[C::kMixerStages];
  std::conditional_t<(C::kMixing > 0), Scratch[std::max(C::kMixing, 1)], std::monostate> scratch;
  Ring<C::kKeyStages, std::lcm(kGateWarps, std::max(C::kMixing, 1))> keys;
  Ring<C::kMixerStages, std::max(C::kMixing, 1)> mixers;
  Ring<C::kValueStages> values;
};

/// What one block computes.
struct Work {
  Segment segment;
  int cut;   ///< that ends the segment, in a summary
  int head;  ///< of the values
  /// Negative columns are those of M, and have no values: TMA reads them as zeros.
  int first_column;
  Premixed* premixed;  ///< of the first chunk

  /// The same values, which the compiler now knows to be equal in all lanes.
  [[nodiscard]] __device__ Work uniform() const {
    Work work = *this;
    Span& span = work.segment.span;
    for (int* x : {&span.batch, &span.first, &span.length, &work.head, &work.first_column}) {
      *x = __shfl_sync(kAllLanes, *x, 0);
    }
    return work;
  }

  [[nodiscard]] __device__ unsigned chunks() const { return ceil_div(segment.span.length, kChunk); }

  [[nodiscard]] __device__ Span tokens(unsigned chunk) const {
    const int offset = static_cast<int>(chunk) * kChunk;
    const Span& all = segment.span;
    return {all.batch, all.first + offset, min(all.length - offset, kChunk)};
  }
};

}  // namespace longwave::comba::sm90
