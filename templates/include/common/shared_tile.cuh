// Matrices in shared memory, laid out so that ldmatrix, TMA and wgmma all read them without bank conflicts.
#pragma once

#include "common/vector.cuh"

namespace tc {

// The part of a tile from (row, column) on, both multiples of 8, seen as it is stored or transposed.
// Whatever uses the view knows its extent.
template <class Tile, bool Transposed>
struct TileView {
  Tile& tile;
  int row, column;  // as stored

  TC_DEVICE TileView<Tile, !Transposed> transposed() const { return {tile, row, column}; }

  // Further in, in the view's own coordinates.
  TC_DEVICE TileView at(int down, int right) const {
    return {tile, row + (Transposed ? right : down), column + (Transposed ? down : right)};
  }
};

// [Rows, Columns], stored as panels of up to 128 bytes' width, one after the other. Within a panel the
// 16-byte chunks of a row are permuted by the row's number: the hardware's 128-, 64- or 32-byte swizzle.
template <int Rows, int Columns, class T = bf16>
struct SharedTile {
  using Element = T;
  static constexpr int rows = Rows, columns = Columns;
  static constexpr int bytes = Rows * Columns * sizeof(T);
  static constexpr int row_bytes = Columns * sizeof(T);
  static constexpr int swizzle_bytes = row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : 32;
  static constexpr int panel_columns = swizzle_bytes / sizeof(T);
  static constexpr int panel_bytes = Rows * swizzle_bytes;
  static constexpr int chunk_size = kVectorBytes / sizeof(T);
  static_assert(Rows % 8 == 0 && row_bytes % 32 == 0);

  alignas(8 * swizzle_bytes) uint8_t storage[bytes];

  // Elements are contiguous only within their 16-byte chunk.
  TC_DEVICE T* pointer(uint32_t row, uint32_t column) { return pointer(0, 0, row, column); }

  // The element (row + down, column + right), where `row` is a multiple of 8 and adding `right` carries
  // into no bit that `column` has set. With only `down` and `right` depending on the lane, the addresses
  // of an unrolled loop differ by immediates from a few registers.
  TC_DEVICE T* pointer(uint32_t row, uint32_t column, uint32_t down, uint32_t right) {
    const uint32_t twist = (down * swizzle_bytes / 128 * kVectorBytes) % swizzle_bytes;
    const uint32_t of_lane = right / panel_columns * panel_bytes + down * swizzle_bytes +
                             (right % panel_columns * uint32_t{sizeof(T)} ^ twist);
    const uint32_t origin = column / panel_columns * panel_bytes + row * swizzle_bytes;
    return reinterpret_cast<T*>(storage + origin + (of_lane ^ column % panel_columns * uint32_t{sizeof(T)}));
  }

  TC_DEVICE TileView<SharedTile, false> at(int row, int column) { return {*this, row, column}; }
  TC_DEVICE TileView<SharedTile, false> view() { return at(0, 0); }
  TC_DEVICE TileView<SharedTile, true> transposed() { return view().transposed(); }
};

}  // namespace tc
