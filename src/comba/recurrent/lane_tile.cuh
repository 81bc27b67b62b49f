// What a lane of the recurrent kernel holds of a state and of a token, and their loads and stores.
#pragma once

#include <cstdint>
#include <type_traits>

#include "comba/states.h"
#include "device/channels.cuh"
#include "device/numeric.cuh"

namespace longwave::comba {

/// Which axis of the states is dense and aligned. The first two also need 16-bit tokens with
/// aligned rows, strides of 32 bits, and K and V that are multiples of 8.
enum class Access : std::uint8_t { kKeyVectors, kColumnVectors, kScalars };

/// `KeyLanes` adjacent lanes share `Columns` adjacent value columns, and have 8 keys each. Which
/// keys depends only on the stored type, so sums have the same order, and results the same bits,
/// for every Access.
template <class StoredType, Access TheAccess, int KeyLanes, int Columns>
struct LaneLayout {
  using Stored = StoredType;
  static constexpr Access kAccess = TheAccess;
  static constexpr int kKeyLanes = KeyLanes;
  static constexpr int kKeys = 8;
  static constexpr int kColumns = Columns;
  static constexpr int kWarpColumns = kWarpThreads / KeyLanes * Columns;
  /// A lane's keys come in runs of 16 bytes of the state.
  static constexpr int kRun = 16 / sizeof(Stored);

  static constexpr int key_step(int i) { return i / kRun * KeyLanes * kRun + i % kRun; }
  __device__ static int key(int i) { return lane_index() % KeyLanes * kRun + key_step(i); }

  using Stride = std::conditional_t<kAccess == Access::kScalars, std::int64_t, int>;

  template <class Void>
  __device__ static std::int64_t offset(const BasicStrided<Void>& tensor, const TokenIndex& at) {
    return std::int64_t{at.batch} * static_cast<Stride>(tensor.strides[0]) +
           std::int64_t{at.token} * static_cast<Stride>(tensor.strides[1]) +
           std::int64_t{at.head} * static_cast<Stride>(tensor.strides[2]);
  }
};

/// A lane's elements of one token's vector, as loaded. Converting is apart, so that the state's
/// loads can be in flight too.
template <class Layout, int Count, int Run>
class LaneVector {
  static constexpr bool kVectors = Layout::kAccess != Access::kScalars;

 public:
  /// Element i is channel `channel(i)`, or zero from `width` on.
  template <class Channel>
  __device__ void load(const Channels<const void>& tensor, const TokenIndex& at, DType dtype,
                       int width, Channel channel) {
    if constexpr (kVectors) {
      const auto* row =
          static_cast<const std::uint16_t*>(tensor.rows.data) + Layout::offset(tensor.rows, at);
#pragma unroll
      for (int i = 0; i < Count; i += Run) {
        using Vector = Words<Run / 2>;
        const Vector x =
            channel(i) < width ? *reinterpret_cast<const Vector*>(row + channel(i)) : Vector{};
#pragma unroll
        for (int j = 0; j < Run / 2; ++j) {
          words_[i / 2 + j] = x.words[j];
        }
      }
    } else {
      const auto load_as = [&]<class Word> {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          words_[i] = channel(i) < width ? *tensor.at<Word>(at, channel(i)) : 0;
        }
      };
      dtype == DType::kFloat32 ? load_as.template operator()<std::uint32_t>()
                               : load_as.template operator()<std::uint16_t>();
    }
  }

  template <class T>
  __device__ void convert(float (&x)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      x[i] = element_of<T>(words_[kVectors ? i / 2 : i], kVectors ? i % 2 : 0);
    }
  }

 private:
  std::uint32_t words_[kVectors ? Count / 2 : Count];
};

/// A lane's part of a state, in fp32. It is zero past the state's edges.
template <class Layout>
struct LaneTile {
  int first_column;
  int key_dim;
  int value_dim;
  float x[Layout::kColumns][Layout::kKeys] = {};

  __device__ void load(const StateMatrix& matrix) {
    for_each_vector(matrix, [](const Stored* from, bool exists, auto element) {
      if constexpr (kWidth == 1) {
        element(0) = exists ? static_cast<float>(*from) : 0;
      } else {
        const Vector vector = exists ? *reinterpret_cast<const Vector*>(from) : Vector{};
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          element(j) = element_of<Stored>(vector.words[j / kPerWord], j % kPerWord);
        }
      }
    });
  }

  __device__ void store(const StateMatrix& matrix) {
    for_each_vector(matrix, [](Stored* to, bool exists, auto element) {
      if constexpr (kWidth == 1) {
        if (exists) {
          *to = static_cast<Stored>(element(0));
        }
      } else {
        Vector vector;
#pragma unroll
        for (int j = 0; j < kWidth; j += kPerWord) {
          vector.words[j / kPerWord] = word_of<Stored>(element(j), element(j + kPerWord - 1));
        }
        if (exists) {
          *reinterpret_cast<Vector*>(to) = vector;
        }
      }
    });
  }

 private:
  using Stored = typename Layout::Stored;
  static constexpr bool kAlongKeys = Layout::kAccess == Access::kKeyVectors;
  static constexpr int kWidth = Layout::kAccess == Access::kScalars ? 1 : Layout::kRun;
  static constexpr int kPerWord = 4 / sizeof(Stored);
  using Vector = Words<4>;

  /// Calls `visit(address, whether it exists, j -> the register of its element j)`.
  template <class Visit>
  __device__ void for_each_vector(const StateMatrix& matrix, Visit visit) {
    if (matrix.data == nullptr) {
      return;
    }
    using Stride = typename Layout::Stride;
    const Stride key_stride = kAlongKeys ? 1 : matrix.key_stride;
    const Stride column_stride = kWidth > 1 && !kAlongKeys ? 1 : matrix.column_stride;
    Stored* first = static_cast<Stored*>(matrix.data) + std::int64_t{Layout::key(0)} * key_stride +
                    std::int64_t{first_column} * column_stride;
#pragma unroll
    for (int c = 0; c < Layout::kColumns; c += kAlongKeys ? 1 : kWidth) {
#pragma unroll
      for (int i = 0; i < Layout::kKeys; i += kAlongKeys ? kWidth : 1) {
        const bool exists =
            Layout::key(i) < key_dim && first_column + (kWidth > 1 ? 0 : c) < value_dim;
        visit(first + std::int64_t{Layout::key_step(i)} * key_stride +
                  std::int64_t{c} * column_stride,
              exists, [&](int j) -> float& { return kAlongKeys ? x[c][i + j] : x[c + j][i]; });
      }
    }
  }
};

}  // namespace longwave::comba
