// Based and its gradients as four passes of two kinds, which the recurrent and the quadratic
// kernels both compute.
//
// A token has two sides, each a short vector x and a long one y. With n its denominator:
//
//     as a key:    x = (1, k)          y = (v, 1)
//     as a query:  x = (1, scale q)    y = (d_o, -d_o . o) / n, or (d_o, 0) without a normaliser
//
// A query and a key that it sees have the weight w = 1/2 + (x . x')^2 / 2, which is symmetric. A
// pass gives each token, on its own side, a sum over the tokens that it meets on the other, whose
// vectors are primed. The result leaves out the column that stems from the constant 1.
//
//     value pass:  sum of w y'                    o for queries, d_v for keys
//     key pass:    sum of (y . y') (x . x') x'    d_q / scale for queries, d_k for keys
#pragma once

#include <cstdint>

#include "device/numeric.cuh"
#include "device/sequences.h"
#include "device/strided.h"
#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

namespace longwave::based::passes {

inline constexpr int kWidestKeys = 128;
inline constexpr int kWidestValues = 256;

enum class Kind : std::uint8_t { kValues, kKeys };

/// A token of one head.
struct Place {
  int batch;
  int token;
  int head;
};

/// A tensor (B, T, H, D) of any strides.
template <class Void>
struct Channels {
  device::BasicStrided<Void> rows;
  std::int64_t stride = 0;

  Channels() = default;
  explicit Channels(const BasicTensorView<Void>& view) : rows(view), stride(view.strides[3]) {}

  template <class T>
  [[nodiscard]] __device__ auto* at(const Place& place, int channel = 0) const {
    return rows.template at<T>(place.batch, place.token, place.head) + channel * stride;
  }
  [[nodiscard]] __device__ std::int64_t token_stride() const { return rows.strides[1]; }
};

/// What makes a token's y of its values: y = (gain values, last).
struct alignas(8) Factors {
  float gain;
  float last;
};

/// The queries or the keys of a call.
struct Side {
  Channels<const void> keys;    ///< q or k
  Channels<const void> values;  ///< d_o or v
  float scale = 1;              ///< x = (1, scale keys)
  Factors common{1, 1};
  device::Strided by_token;  ///< (B, T, H) Factors, where they are not common to all tokens

  [[nodiscard]] __device__ Factors factors(const Place& place) const {
    return by_token.data ? *by_token.at<Factors>(place.batch, place.token, place.head) : common;
  }
};

struct Pass {
  Side own, other;
  bool for_keys = false;  ///< a token meets those from itself on, not those up to itself
  Channels<void> result;
  bool divides = false;  ///< a value pass divides by its last column
  device::MutableStrided denominators;
  device::Sequences sequences;
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  __device__ void save_denominator(const Place& place, float denominator) const {
    if (denominators.data != nullptr) {
      *denominators.at<float>(place.batch, place.token, place.head) = denominator;
    }
  }
};

Pass output_pass(const BasedArgs& args);

struct GradientPasses {
  Pass d_q, d_k, d_v;
};

/// Launches the kernel that finds the queries' Factors, if there is a normaliser.
GradientPasses prepare_gradient_passes(const BasedBackwardArgs& args, GpuCall& call);

/// Calls `function.operator()<T>()` with the element type of any floating `dtype`.
template <class Function>
void with_float_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) {
    function.template operator()<float>();
  } else {
    device::with_element_type(dtype, function);
  }
}

__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < device::kWarpThreads; distance *= 2) {
    x += __shfl_xor_sync(device::kAllLanes, x, distance);
  }
  return x;
}

/// A piece of a sequence that is cut every `size` tokens. Pieces are numbered without a table, in
/// as many slots as any `cu_seqlens` can need.
struct Stretch {
  int sequence;
  device::Span span;
  int top;  ///< within the sequence

  static constexpr unsigned slots(const device::Sequences& sequences, int size) {
    return sequences.packed() ? sequences.tokens / size + sequences.count
                              : device::ceil_div(sequences.tokens, size) * sequences.count;
  }

  __device__ static Stretch in_slot(const device::Sequences& sequences, int size, int slot) {
    if (!sequences.packed()) {
      const int sequence = slot % sequences.count;
      return {sequence, sequences[sequence], slot / sequences.count * size};
    }
    const auto first_slot = [&](int n) { return sequences[n].first / size + n; };
    int low = 0;
    for (int high = sequences.count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first_slot(middle) <= slot ? low : high) = middle;
    }
    return {low, sequences[low], (slot - first_slot(low)) * size};
  }

  /// Whether its slot holds no tokens.
  [[nodiscard]] __device__ bool spare() const { return top < 0 || top >= span.length; }
};

/// The grid of a kernel that gives a warp to each token of each head.
struct WarpPerToken {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * device::kWarpThreads;

  std::int64_t count;
  int tokens;
  int heads;

  explicit WarpPerToken(const TensorView& view)
      : count(view.shape[0] * view.shape[1] * view.shape[2]),
        tokens(static_cast<int>(view.shape[1])),
        heads(static_cast<int>(view.shape[2])) {}

  [[nodiscard]] unsigned blocks() const {
    return static_cast<unsigned>(device::ceil_div(count, kWarps));
  }
  [[nodiscard]] __device__ std::int64_t index() const {
    return std::int64_t{blockIdx.x} * kWarps + device::warp_index();
  }
  [[nodiscard]] __device__ bool idle() const { return index() >= count; }
  [[nodiscard]] __device__ Place place() const {
    const std::int64_t row = index() / heads;
    return {static_cast<int>(row / tokens), static_cast<int>(row % tokens),
            static_cast<int>(index() % heads)};
  }
};

}  // namespace longwave::based::passes
