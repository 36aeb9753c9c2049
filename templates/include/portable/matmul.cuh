// out = op(a) @ op(b) + addend, for any sizes and any GPU. A block of four warps makes a 128 x 128 tile.
#pragma once

#include "portable/tile.cuh"

namespace tc {
namespace mma_tile {

constexpr int kSize = 128, kWarpSpan = 64, kStepDepth = 64, kStages = 3;
constexpr int kBand = 16;  // rows of tiles that neighbouring blocks work through together, to share L2

// A step's part of an operand, stored as in global memory: with the sum along its rows, or down its columns.
template <bool SumAlongRows>
struct Slice {
  using Tile = SharedTile<SumAlongRows ? kSize : kStepDepth, SumAlongRows ? kStepDepth : kSize>;
  Tile tile;

  // As [kSize, kStepDepth].
  TC_DEVICE TileView<Tile, !SumAlongRows> view() { return {tile, 0, 0}; }

  // Rows `first` on of `extent`, and terms `k` on of `depth`; zeros beyond either.
  template <class Config>
  TC_DEVICE void fetch(Matrix<const bf16> operand, int first, int extent, int k, int depth) {
    const Matrix<const bf16> source = SumAlongRows ? operand.at(first, k) : operand.at(k, first);
    const int rows = SumAlongRows ? extent - first : depth - k;
    const int columns = SumAlongRows ? depth - k : extent - first;
    for_each_chunk<Config::threads, Tile>(threadIdx.x, [&](int row, int column) {
      bf16* chunk = tile.pointer(row, column);
      if constexpr (Config::aligned) {
        ptx::cp_async(chunk, source.row(row) + column, row < rows && column < columns);
      } else {
#pragma unroll 1
        for (int i = 0; i < kVectorSize; ++i) {
          chunk[i] = row < rows && column + i < columns ? source.row(row)[column + i] : bf16(0.0f);
        }
      }
    });
  }
};

template <class Config, int Count, class T>
TC_DEVICE void finish(T* out, const T* addend, float (&sums)[Count]) {
  if constexpr (Config::add) {
    float terms[Count];
    load(terms, addend);
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] += terms[i];
  }
  store(out, sums);
}

// Where the block's tile starts in the result.
struct Corner {
  int top, left;

  TC_DEVICE Corner(int rows, int columns) {
    const int per_band = kBand * ceil_div(columns, kSize), within = blockIdx.x % per_band;
    const int band_top = blockIdx.x / per_band * kBand, height = min(kBand, ceil_div(rows, kSize) - band_top);
    top = (band_top + within % height) * kSize, left = within / height * kSize;
  }
};

using Sums = Accumulator<kWarpSpan, kWarpSpan>;

// Writes a warp's sums, which start at (top, left) in the result.
template <class Config, class T>
TC_DEVICE void store_sums(Sums& sums, Matrix<T> addend, Matrix<T> out, int top, int left, int rows,
                          int columns) {
  sums.for_each_pair([&](float first, float second, int slot, int offset) {
    const int row = top + sums.row(slot), column = left + offset;
    if (row >= rows || column >= columns) return;
    T *to = out.row(row) + column, *from = addend.row(row) + column;
    if constexpr (Config::aligned) {
      float pair[2] = {first, second};
      finish<Config>(to, from, pair);
    } else {
      float singles[2][1] = {{first}, {second}};
      finish<Config>(to, from, singles[0]);
      if (column + 1 < columns) finish<Config>(to + 1, from + 1, singles[1]);
    }
  });
}

// `Config::aligned` says that every row of every matrix starts and ends on 16 bytes.
template <class Config, class T>
TC_DEVICE void multiply_tile(Matrix<const bf16> a, Matrix<const bf16> b, Matrix<T> addend, Matrix<T> out,
                             int rows, int columns, int depth, Corner corner) {
  struct Stage {
    Slice<!Config::transpose_a> a;
    Slice<Config::transpose_b> b;
  };
  static_assert(Config::threads == 4 * kWarpSize && kStages * sizeof(Stage) <= Config::shared_bytes);
  Stage (&stages)[kStages] = shared_storage<Stage[kStages]>();

  const int top = corner.top, left = corner.left;
  const int down = warp_index() / 2 * kWarpSpan, right = warp_index() % 2 * kWarpSpan;

  Sums sums;
  sums.fill(0.0f);
  for (int step = 1 - kStages; step * kStepDepth < depth; ++step) {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();  // this step's stage has landed, and the one before it is free
    const int ahead = step + kStages - 1, k = ahead * kStepDepth;
    if (k < depth) {
      stages[ahead % kStages].a.template fetch<Config>(a, top, rows, k, depth);
      stages[ahead % kStages].b.template fetch<Config>(b, left, columns, k, depth);
    }
    ptx::cp_async_commit();
    if (step < 0) continue;
    Stage& stage = stages[step % kStages];
    multiply_add<kStepDepth>(sums, stage.a.view().at(down, 0), stage.b.view().at(right, 0).transposed());
  }

  store_sums<Config>(sums, addend, out, top + down, left + right, rows, columns);
}

}  // namespace mma_tile

template <class Config, class T>
TC_DEVICE void matmul(Matrix<const bf16> a, Matrix<const bf16> b, Matrix<T> addend, Matrix<T> out, int rows,
                      int columns, int depth) {
  mma_tile::multiply_tile<Config>(a, b, addend, out, rows, columns, depth, {rows, columns});
}

}  // namespace tc
