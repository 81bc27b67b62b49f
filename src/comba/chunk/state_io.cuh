// Loads and stores a warp's part of S^T: 16 value columns, by all keys.
#pragma once

#include <cstdint>

#include "comba/chunk/params.cuh"

namespace longwave::comba {

/// Calls `visit(registers, address)` for each `Width` adjacent keys of the warp's state that exist.
///
/// Shared memory leaves L1 few lines for loads in flight, so accesses to one line follow each
/// other: those 8 keys apart if the keys are dense, and else those 8 columns apart.
template <class Element, int Width, int Frags, class Visit>
__device__ void for_each_vector(Accumulator (&state)[Frags], const SegmentStates& states,
                                int first_column, const StateMatrix& matrix, Visit visit) {
  constexpr int kPartner = Width > 1 ? 4 : 2;
  const std::int64_t step = kFrag * (Width > 1 ? 1 : matrix.key_stride);
  const std::int64_t to_partner = kFrag / 2 * (Width > 1 ? 1 : matrix.column_stride);
  const auto keys_from = [&](int e) {
    return first_column + row_of(e) < states.value_dim ? states.key_dim - column_of(e) : 0;
  };
#pragma unroll
  for (int e = 0; e < 8; e += Width) {
    if ((e & kPartner) != 0) {
      continue;
    }
    Element* address = matrix.at<Element>(column_of(e), first_column + row_of(e));
#pragma unroll
    for (int i = 0; i < Frags; ++i, address += step) {
      if (kFrag * i < keys_from(e)) {
        visit(&state[i].x[e], address);
      }
      if (kFrag * i < keys_from(e + kPartner)) {
        visit(&state[i].x[e + kPartner], address + to_partner);
      }
    }
  }
}

/// `state` is zero before. `AnyKind` admits 16-bit matrices, and vector accesses.
template <bool AnyKind, int Frags>
__device__ void load_matrix(Accumulator (&state)[Frags], const SegmentStates& states,
                            int first_column, const StateMatrix& matrix) {
  if (matrix.data == nullptr) {
    return;
  }
  if (!AnyKind || matrix.dtype == DType::kFloat32) {
    if (AnyKind && matrix.has_key_pairs) {
      for_each_vector<float, 2>(state, states, first_column, matrix, [](float* x, float* from) {
        const float2 pair = *reinterpret_cast<const float2*>(from);
        x[0] = pair.x;
        x[1] = pair.y;
      });
    } else {
      for_each_vector<float, 1>(state, states, first_column, matrix,
                                [](float* x, const float* from) { *x = *from; });
    }
    return;
  }
  // The bits are converted afterwards, so that all loads are in flight together.
  if (matrix.has_key_pairs) {
    for_each_vector<std::uint16_t, 2>(
        state, states, first_column, matrix,
        [](float* x, auto* from) { *x = __uint_as_float(*reinterpret_cast<const Pair*>(from)); });
  } else {
    for_each_vector<std::uint16_t, 1>(state, states, first_column, matrix,
                                      [](float* x, auto* from) { *x = __uint_as_float(*from); });
  }
#pragma unroll
  for (int i = 0; i < 8 * Frags; i += 2) {
    float* x = &state[i / 8].x[i % 8];
    const float2 pair = unpack(__float_as_uint(x[0]) | __float_as_uint(x[1]) << 16,
                               matrix.dtype == DType::kFloat16);
    x[0] = pair.x;
    x[1] = pair.y;
  }
}

template <bool AnyKind, int Frags>
__device__ void store_matrix(Accumulator (&state)[Frags], const SegmentStates& states,
                             int first_column, const StateMatrix& matrix) {
  if (matrix.data == nullptr) {
    return;
  }
  const bool is_half = matrix.dtype == DType::kFloat16;
  if (!AnyKind || (matrix.dtype == DType::kFloat32 && !matrix.has_key_pairs)) {
    for_each_vector<float, 1>(state, states, first_column, matrix,
                              [](const float* x, float* to) { *to = *x; });
  } else if (matrix.dtype == DType::kFloat32) {
    for_each_vector<float, 2>(state, states, first_column, matrix, [](const float* x, float* to) {
      *reinterpret_cast<float2*>(to) = {x[0], x[1]};
    });
  } else if (matrix.has_key_pairs) {
    for_each_vector<std::uint16_t, 2>(state, states, first_column, matrix, [&](float* x, auto* to) {
      *reinterpret_cast<Pair*>(to) = pack(x[0], x[1], is_half);
    });
  } else {
    for_each_vector<std::uint16_t, 1>(state, states, first_column, matrix,
                                      [&](float* x, auto* to) { *to = pack(*x, 0, is_half); });
  }
}

/// The state that a warp starts from. `state` is zero before.
template <class Pass, int Frags>
__device__ void load_state(Accumulator (&state)[Frags], const ChunkParams& params,
                           const WorkItem& work, int first_column) {
  const SegmentStates& states = params.states;
  const Segment& segment = work.segment;
  const StateMatrix initial = states.initial(segment.reads_slot ? segment.slot : -1, work.head);
  if constexpr (!Pass::kForward) {
    load_matrix<false>(state, states, first_column, initial);
  } else if constexpr (!Pass::kSummary) {
    const StateMatrix copy =
        states.initial_copies(segment.reads_slot ? segment.to_split : -1, work.head);
    load_matrix<true>(state, states, first_column,
                      segment.from_split >= 0 ? states.at_splits(segment.from_split, work.head)
                      : copy.data != nullptr  ? copy
                                              : initial);
  } else if (first_column < 0) {
#pragma unroll
    for (int i = 0; i < Frags; ++i) {
      state[i] = identity() * (kFrag * i == first_column + kFrag * Frags ? 1.0F : 0.0F);
    }
  } else if (segment.from_split < 0) {
    load_matrix<true>(state, states, first_column, initial);
  }
}

/// Calls `step(chunk)` for each chunk of the segment. Stores the state at each checkpoint among
/// them, and at the end.
template <class Pass, int Frags, class Step>
__device__ __forceinline__ void run_segment(Accumulator (&state)[Frags], const ChunkParams& params,
                                            const WorkItem& work, int first_column, Step step) {
  constexpr bool kOutput = Pass::kForward && !Pass::kSummary;
  const Segment& segment = work.segment;
  const int last_slot = segment.to_split < 0 ? segment.slot : -1;
  int row = kOutput ? params.checkpoints.first_after(segment.span.first) : 0;
  // A turn stores what the last one left. In this order, the long code of the stores does not lie
  // between the mainloops of the roles, which would then conflict in the instruction cache.
  int slot = -1;
  bool ended = false;
#pragma unroll 1
  for (unsigned chunk = 0;; ++row) {
    store_matrix<kOutput>(state, params.states, first_column,
                          Pass::kSummary
                              ? params.states.at_splits(ended ? segment.to_split : -1, work.head)
                              : params.final(slot, work.head));
    if (ended) {
      return;
    }
    // Broadcasts, so that the compiler knows the mainloop's bounds to be warp-uniform.
    int checkpoint = -1;
    if (kOutput && params.checkpoints.count > 0) {
      const std::int64_t tokens = params.checkpoints.end(row) - segment.span.first;
      checkpoint = tokens > 0 && tokens <= segment.span.length ? static_cast<int>(tokens) : -1;
      checkpoint = __shfl_sync(kAllLanes, checkpoint, 0);
    }
#pragma unroll 1
    for (const unsigned stop = checkpoint < 0 ? work.chunks() : checkpoint / kChunk; chunk < stop;
         ++chunk) {
      step(chunk);
    }
    ended = checkpoint < 0;
    slot = ended ? last_slot : params.slots.checked(params.checkpoints.slots[row]);
  }
}

}  // namespace longwave::comba
