// What a lane of the recurrent kernel holds of a state and of a token, and their loads and stores.
#pragma once

#include <cstdint>
#include <type_traits>

#include "comba/states.h"
#include "device/channels.cuh"
#include "device/l2_policy.cuh"
#include "device/numeric.cuh"

namespace longwave::comba {

inline constexpr int kRecurrentThreads = 128;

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

/// A block's columns of a state whose columns are dense, in shared memory. A warp's own columns are
/// only one sector of each row, and accessing such sectors directly loses a fifth of the bandwidth.
template <class Layout>
class StagedRows {
 public:
  using Stored = typename Layout::Stored;
  using Vector = Words<4>;

  /// The lane's vector of its key number i.
  __device__ Vector& operator[](int i) {
    return at(Layout::key(i), static_cast<int>(threadIdx.x) / Layout::kKeyLanes);
  }

  /// Calls `copy(shared vector, global address, whether it exists)` for the thread's share.
  template <int Unroll, class Copy>
  __device__ void for_each(const StateMatrix& matrix, int key_dim, int value_dim, Copy copy) {
    const int vector = static_cast<int>(threadIdx.x) % kRowVectors;
    const int column = (static_cast<int>(blockIdx.x) * kRowVectors + vector) * Layout::kRun;
#pragma unroll Unroll
    for (int i = 0; i < Layout::kKeys; ++i) {
      const int key = static_cast<int>(threadIdx.x) / kRowVectors + i * Layout::kKeyLanes;
      Stored* row = static_cast<Stored*>(matrix.data) +
                    std::int64_t{key} * static_cast<int>(matrix.key_stride);
      copy(at(key, vector), reinterpret_cast<Vector*>(row + column),
           key < key_dim && column < value_dim);
    }
  }

 private:
  static_assert(Layout::kColumns == Layout::kRun);
  static constexpr int kRowVectors = kRecurrentThreads / Layout::kKeyLanes;

  /// Swizzled, so that neither a row nor the keys of adjacent lanes have bank conflicts.
  __device__ Vector& at(unsigned key, unsigned vector) {
    return vectors_[(key * kRowVectors + vector) ^ (key / Layout::kRun % 8)];
  }

  Vector vectors_[kRecurrentThreads * Layout::kKeys];
};

/// A lane's part of a state, in fp32. It is zero past the state's edges. All threads of the block
/// load and store together.
template <class Layout>
struct LaneTile {
  int first_column;
  int key_dim;
  int value_dim;
  float x[Layout::kColumns][Layout::kKeys] = {};

  /// `will_overwrite`: the same matrix is stored soon. Asking L2 to keep its lines until then
  /// saves 2% of the time.
  __device__ void load(const StateMatrix& matrix, bool will_overwrite) {
    if (matrix.data == nullptr) {
      return;
    }
    if constexpr (Layout::kAccess == Access::kScalars) {
      for_each_run<1>(matrix, [](float* to, const Stored* from, bool exists) {
        *to = exists ? static_cast<float>(*from) : 0;
      });
    } else if constexpr (Layout::kAccess == Access::kKeyVectors) {
      const L2Policy policy = will_overwrite ? L2Policy::evict_last() : L2Policy::evict_normal();
      for_each_run<kRun>(matrix, [&](float* to, const Stored* from, bool exists) {
        widen<1>(exists ? policy.load(from) : Vector{}, to);
      });
    } else {
      staged().template for_each<Layout::kKeys>(
          matrix, key_dim, value_dim,
          [](Vector& to, Vector* from, bool exists) { to = exists ? *from : Vector{}; });
      __syncthreads();
#pragma unroll
      for (int i = 0; i < Layout::kKeys; ++i) {
        widen<Layout::kKeys>(staged()[i], &x[0][0] + i);
      }
    }
  }

  __device__ void store(const StateMatrix& matrix) {
    if (matrix.data == nullptr) {
      return;
    }
    if constexpr (Layout::kAccess == Access::kScalars) {
      for_each_run<1>(matrix, [](const float* from, Stored* to, bool exists) {
        if (exists) {
          *to = static_cast<Stored>(*from);
        }
      });
    } else if constexpr (Layout::kAccess == Access::kKeyVectors) {
      for_each_run<kRun>(matrix, [](const float* from, Stored* to, bool exists) {
        const Vector vector = narrow<1>(from);
        if (exists) {
          L2Policy::evict_normal().store(to, vector);
        }
      });
    } else {
#pragma unroll
      for (int i = 0; i < Layout::kKeys; ++i) {
        staged()[i] = narrow<Layout::kKeys>(&x[0][0] + i);
      }
      __syncthreads();
      // Fully unrolled, its addresses would be hoisted out of the mainloop, and spill.
      staged().template for_each<2>(matrix, key_dim, value_dim,
                                    [](Vector from, Vector* to, bool exists) {
                                      if (exists) {
                                        *to = from;
                                      }
                                    });
      __syncthreads();
    }
  }

 private:
  using Stored = typename Layout::Stored;
  using Vector = Words<4>;
  static constexpr int kRun = Layout::kRun;
  static constexpr int kPerWord = 4 / sizeof(Stored);

  __device__ static StagedRows<Layout>& staged() {
    __shared__ StagedRows<Layout> rows;
    return rows;
  }

  /// Element j of the vector is register `Step` * j.
  template <int Step>
  __device__ static void widen(const Vector vector, float* to) {
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      to[Step * j] = element_of<Stored>(vector.words[j / kPerWord], j % kPerWord);
    }
  }
  template <int Step>
  __device__ static Vector narrow(const float* from) {
    Vector vector;
#pragma unroll
    for (int j = 0; j < kRun; j += kPerWord) {
      vector.words[j / kPerWord] = word_of<Stored>(from[Step * j], from[Step * (j + kPerWord - 1)]);
    }
    return vector;
  }

  /// Calls `visit(registers, address, whether it exists)` for each `Keys` adjacent keys.
  template <int Keys, class Visit>
  __device__ void for_each_run(const StateMatrix& matrix, Visit visit) {
    using Stride = typename Layout::Stride;
    const Stride key_stride = Keys > 1 ? 1 : matrix.key_stride;
    const Stride column_stride = matrix.column_stride;
    Stored* first = static_cast<Stored*>(matrix.data) + std::int64_t{Layout::key(0)} * key_stride +
                    std::int64_t{first_column} * column_stride;
#pragma unroll
    for (int c = 0; c < Layout::kColumns; ++c) {
#pragma unroll
      for (int i = 0; i < Layout::kKeys; i += Keys) {
        visit(&x[c][i],
              first + std::int64_t{Layout::key_step(i)} * key_stride +
                  std::int64_t{c} * column_stride,
              Layout::key(i) < key_dim && first_column + (Keys > 1 ? 0 : c) < value_dim);
      }
    }
  }
};

}  // namespace longwave::comba
