// Matrices of 16-bit elements in shared memory.
#pragma once

#include <cstdint>

namespace longwave {

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory, as the kernel's own structure.
template <class Layout>
__device__ inline Layout& shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return *reinterpret_cast<Layout*>(dynamic_shared_bytes);
}

/// A row-major matrix cut into panels of at most 64 columns. Within a panel the 16-byte vectors of
/// each row are swizzled as TMA and wgmma expect, which also keeps ldmatrix free of bank conflicts.
template <class T, int Rows, int Columns>
struct alignas(16 * (Columns < 64 ? Columns : 64)) Tile {
  static constexpr int kPanelColumns = Columns < 64 ? Columns : 64;
  static constexpr int kPanels = Columns / kPanelColumns;
  static_assert(sizeof(T) == 2 && Rows % 8 == 0 && Columns % kPanelColumns == 0);

  T panels[kPanels][Rows][kPanelColumns];

  /// The address of the eight elements that start at `column`, a multiple of 8.
  [[nodiscard]] __device__ std::uint32_t address(unsigned row, unsigned column) const {
    return shared_address(this) + offset(row, column);
  }

  /// The same, at (row, column) within the 16 x 16 fragment that starts at (top, left). The first
  /// pair depends on the lane alone, so its part of the address is computed once for all fragments.
  [[nodiscard]] __device__ std::uint32_t address(unsigned top, unsigned left, unsigned row,
                                                 unsigned column) const {
    const unsigned fragment = (left / kPanelColumns * Rows + top) * kPanelColumns * 2;
    return shared_address(this) + fragment + (offset(row, column) ^ (left % kPanelColumns * 2));
  }

 private:
  __device__ static unsigned offset(unsigned row, unsigned column) {
    constexpr unsigned kVectors = kPanelColumns / 8;
    const unsigned vector = (column / 8 % kVectors) ^ (row / (8 / kVectors) % kVectors);
    return ((column / kPanelColumns * Rows + row) * kVectors + vector) * 16;
  }
};

/// A matrix in core matrices of 8 x 8 elements, which are row-major among themselves and inside.
/// It is wgmma's layout without a swizzle.
template <class T, int Rows, int Columns>
struct alignas(128) CoreTile {
  T matrices[Rows / 8][Columns / 8][8][8];

  /// As that of a Tile.
  [[nodiscard]] __device__ std::uint32_t address(unsigned top, unsigned left, unsigned row,
                                                 unsigned column) const {
    return shared_address(this) + (top * Columns + left * 8) * sizeof(T) +
           ((row / 8 * Columns + row % 8 + column) * 8) * sizeof(T);
  }
};

/// A tile's first element in a tensor ([outer,] batch, token, head, column).
struct TileOrigin {
  int outer = 0;
  int batch = 0;
  int token = 0;
  int head = 0;
  int column = 0;
};

}  // namespace longwave
