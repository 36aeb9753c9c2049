// out = op(a) @ op(b) + addend, in bf16 or fp32.
#pragma once

#include "sm90/matmul_loop.cuh"

namespace tc::sm90 {
namespace gemm {

// The addend is fetched into the registers that will hold the result, so the sum is rounded only once.
template <bool Add>
struct RoundedResult : HeldStrips {
  static constexpr int pauses = Add ? 2 * kStrips : kStrips;
  const CUtensorMap &addend, &out;

  template <class Pause>
  TC_DEVICE void prepare(Staging<bf16>& staging, Place place, Pause pause) {
#pragma unroll
    for (int i = 0; Add && i < kStrips; i += 2) {
      const int column = place.column + i * kStripColumns;
      pause();
      staging.fetch(place.row, addend, column, addend, column + kStripColumns);
      pause();
      staging.await_fetched();
      load(held[i], staging.tiles[0].view());
      load(held[i + 1], staging.tiles[1].view());
    }
  }

  TC_DEVICE void hold(Staging<bf16>&, Place, const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      auto strip = columns_of<kStripColumns>(sums, i * kStripColumns);
      if constexpr (Add) {
        const auto terms = to_accumulator(held[i]);
#pragma unroll
        for (int j = 0; j < kStripColumns / 2; ++j) strip.at[0][j / 4][j % 4] += terms.at[0][j / 4][j % 4];
      }
      held[i] = to_operand(strip);
    }
  }

  template <class Pause>
  TC_DEVICE void drain(Staging<bf16>& staging, Place place, Pause pause) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      pause();
      send_strip(staging, i % 2, held[i], out, place.row, place.column + i * kStripColumns);
    }
  }
};

// Every other lane stores the second of a pair first, so that the warp meets each bank once.
template <int Columns>
TC_DEVICE void store_transposed(SharedTile<Columns, 16, float>& tile, const Accumulator<16, Columns>& sums) {
  const int odd = lane_index() % 2;
#pragma unroll
  for (int block = 0; block < Columns / 8; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = odd ? sums.at[0][block][i ^ 1] : sums.at[0][block][i];
      *tile.pointer(8 * block, i / 2 * 8, sums.column(0) + (i % 2 ^ odd), sums.row(0)) = value;
    }
  }
}

// Registers can hold only part of an fp32 tile; the rest leaves at once. With `Add`, the addend is already
// in `out`, and TMA adds to each element exactly once.
//
// With `StackRows`, `out` is a stack of the groups' transposed sums. Each has so many rows, and `Band` tiles
// across.
template <bool Add, int StackRows = 0, int Band = 1>
struct WideResult {
  using Element = float;
  static constexpr int width = StagingTile<float>::columns, strips = kColumns / width;
  static constexpr int late = 5, early = strips - late, pauses = late;
  const CUtensorMap &out, &spares;
  Accumulator<16, width> held[late];

  TC_DEVICE void send(Staging<float>& staging, Place place, int index, Accumulator<16, width> strip) {
    staging.await_sent<1>();
    if constexpr (StackRows > 0) {
      constexpr int per_group = Band * kTileRows;
      store_transposed(reinterpret_cast<SharedTile<width, 16, float>&>(staging.tiles[index % 2]), strip);
      const int top = place.row / per_group * StackRows + place.column + index * width;
      return staging.send<Add>(index % 2, out, top, place.row % per_group);
    }
    store(staging.tiles[index % 2].view(), strip);
    if (place.spare < 0) staging.send<Add>(index % 2, out, place.row, place.column + index * width);
    else staging.send(index % 2, spares, place.spare * kTileRows + place.row % kTileRows, index * width);
  }

  template <class Pause>
  TC_DEVICE void prepare(Staging<float>&, Place, Pause) {}

  TC_DEVICE void hold(Staging<float>& staging, Place place, const Sums& sums) {
#pragma unroll
    for (int i = 0; i < early; ++i) send(staging, place, i, columns_of<width>(sums, i * width));
#pragma unroll
    for (int i = 0; i < late; ++i) {
      held[i] = columns_of<width>(sums, (early + i) * width);
      // Given a plain copy, ptxas would move the sums instead, and serialise the matmuls to do so.
      held[i].for_each([](float& value, int, int) { value += 0.0f; });
      pin(held[i]);
    }
  }

  template <class Pause>
  TC_DEVICE void drain(Staging<float>& staging, Place place, Pause pause) {
#pragma unroll
    for (int i = early; i < strips; ++i) {
      pause();
      send(staging, place, i, held[i - early]);
    }
  }
};

}  // namespace gemm

template <class Config, class... Optional>
TC_DEVICE void matmul(const CUtensorMap& a, const CUtensorMap& b, int* next_ticket, int down, int across,
                      int steps, int band, bool stream_b, const CUtensorMap& addend, const CUtensorMap& out,
                      const Optional&... optional) {
  using namespace gemm;
  Problem problem{a, b, next_ticket, {down, across, steps, band}, kColumns, kHalf, stream_b};
  problem.with(optional...);
  run<Config>(problem, RoundedResult<Config::add>{{}, addend, out});
}

template <class Config, class... Optional>
TC_DEVICE void wide_matmul(const CUtensorMap& a, const CUtensorMap& b, int* next_ticket, int down, int across,
                           int steps, int band, bool stream_b, int cut, int parts, const CUtensorMap& out,
                           const CUtensorMap& spares, const Optional&... optional) {
  using namespace gemm;
  const Schedule schedule{down, across, steps, band, cut, parts};
  Problem problem{a, b, next_ticket, schedule, kColumns, kHalf, stream_b};
  problem.with(optional...);
  constexpr int tiles = ceil_div(Config::token_width, kTileRows);
  run<Config>(problem, WideResult<Config::add, Config::swapped_rows, tiles>{out, spares});
}

// Completes the tiles that were cut: block (x, y) takes some rows of the y-th, a thread 16 bytes of one.
template <class Config>
TC_DEVICE void add_parts(int tiles_down, int tiles_across, int steps, int band, int cut, int parts,
                         Matrix<const float> spares, Matrix<float> out, int rows, int columns) {
  using namespace gemm;
  constexpr int size = kVectorBytes / sizeof(float), per_row = kColumns / size;
  const Schedule schedule{tiles_down, tiles_across, steps, band, cut, parts};
  const Job job = schedule.tile(schedule.whole() + blockIdx.y);
  const int down = (blockIdx.x * Config::threads + threadIdx.x) / per_row;
  const int right = threadIdx.x % per_row * size;
  const int row = job.down * kTileRows + down, column = job.across * kColumns + right;
  if (row >= rows || column >= columns) return;
  float sums[size], terms[size];
  load(sums, out.row(row) + column);
  for (int spare = blockIdx.y; spare < cut * (parts - 1); spare += cut) {
    load(terms, spares.row(spare * kTileRows + down) + right);
#pragma unroll
    for (int i = 0; i < size; ++i) sums[i] += terms[i];
  }
  store(out.row(row) + column, sums);
}

}  // namespace tc::sm90
