// Writes E4M3 copies of a matrix, as it lies and transposed, from one read of it.
//
// A thread holds 16 rows of 8 columns, so it transposes in its own registers and needs no shared memory. A
// warp covers 64 x 64 and a block 128 x 128, so every access is whole sectors. Sizes are multiples of 16.
#pragma once

#include "common/fp8.cuh"

namespace tc {

struct ThreadTile {
  static constexpr int rows = 16, columns = 8, block = 128, band = 16;
  int row, column;

  // Within the block's tile, which is so many down and across.
  TC_DEVICE ThreadTile(uint32_t down, uint32_t across)
      : row(down * block + (warp_index() / 2 * 4 + lane_index() / 8) * rows),
        column(across * block + (warp_index() % 2 * 8 + lane_index() % 8) * columns) {}

  // In a grid of (tiles down a band, tiles across, bands).
  TC_DEVICE ThreadTile() : ThreadTile(blockIdx.z * band + blockIdx.x, blockIdx.y) {}

  static TC_DEVICE ThreadTile at(int row, int column) {
    ThreadTile tile;
    tile.row = row, tile.column = column;
    return tile;
  }
};

template <class Config>
TC_DEVICE void store_copies(const Vector (&packed)[ThreadTile::rows], ThreadTile own, const float* row_scales,
                            const float* column_scales, Matrix<e4m3> plain, Matrix<e4m3> transposed) {
  float of_row[ThreadTile::rows], of_column[ThreadTile::columns];
  if constexpr (Config::by_rows) load(of_row, row_scales + own.row);
  if constexpr (Config::by_columns) load(of_column, column_scales + own.column);
  const auto value = [&](int i, int j) { return __uint_as_float(half_of_pair(packed[i].at[j / 2], j % 2)); };

#pragma unroll
  for (int i = 0; Config::by_rows && i < ThreadTile::rows; ++i) {
    const float inverse = inverse_of_scale(of_row[i]);
    const auto scaled = [&](int j) { return value(i, j) * inverse; };
    Words<ThreadTile::columns / 4> out;
#pragma unroll
    for (int j = 0; j < ThreadTile::columns; j += 4) {
      out.at[j / 4] = pack_e4m3(scaled(j), scaled(j + 1), scaled(j + 2), scaled(j + 3));
    }
    out.store(plain.row(own.row + i) + own.column);
  }
#pragma unroll
  for (int j = 0; Config::by_columns && j < ThreadTile::columns; ++j) {
    const float inverse = inverse_of_scale(of_column[j]);
    const auto scaled = [&](int i) { return value(i, j) * inverse; };
    Words<ThreadTile::rows / 4> out;
#pragma unroll
    for (int i = 0; i < ThreadTile::rows; i += 4) {
      out.at[i / 4] = pack_e4m3(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
    }
    out.store(transposed.row(own.column + j) + own.row);
  }
}

template <class Config>
TC_DEVICE void quantise(Matrix<const bf16> x, const float* row_scales, const float* column_scales,
                        Matrix<e4m3> plain, Matrix<e4m3> transposed, int rows, int columns) {
  const ThreadTile own;
  if (own.row >= rows || own.column >= columns) return;
  Vector packed[ThreadTile::rows];
#pragma unroll
  for (int i = 0; i < ThreadTile::rows; ++i) packed[i].load(x.row(own.row + i) + own.column);
  store_copies<Config>(packed, own, row_scales, column_scales, plain, transposed);
}

// x is a stack of `Config::groups` matrices, and so is the result.
template <class Config>
TC_DEVICE void transpose_e4m3(Matrix<const e4m3> x, Matrix<e4m3> transposed, int rows, int columns) {
  const ThreadTile own;
  if (own.row >= rows || own.column >= columns) return;
  Words<ThreadTile::columns / 4> packed[ThreadTile::rows];
#pragma unroll
  for (int i = 0; i < ThreadTile::rows; ++i) packed[i].load(x.row(own.row + i) + own.column);
  if constexpr (Config::groups > 1) {
    const int height = rows / Config::groups, group = own.row / height;
    transposed = transposed.at(group * columns, -group * height);
  }
#pragma unroll
  for (int j = 0; j < ThreadTile::columns; ++j) {
    // Column j of two neighbouring rows, in the low half.
    const auto two = [&](int i) {
      return __byte_perm(packed[i].at[j / 4], packed[i + 1].at[j / 4], 0x40 + j % 4 * 0x11);
    };
    Words<ThreadTile::rows / 4> out;
#pragma unroll
    for (int i = 0; i < ThreadTile::rows; i += 4) out.at[i / 4] = __byte_perm(two(i), two(i + 2), 0x5410);
    out.store(transposed.row(own.column + j) + own.row);
  }
}

}  // namespace tc
