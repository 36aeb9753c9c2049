// What an fp8 matmul adds to the bf16 one: scales on its sums, and the scales of its results.
#pragma once

#include "common/fp8.cuh"
#include "sm90/leading_bits.cuh"
#include "sm90/matmul_loop.cuh"

namespace tc::sm90::gemm {

// The scales of a lane's two rows. Rows past the end have sums of zero, which must stay so.
struct RowScales {
  float at[2];

  TC_DEVICE RowScales(const float* scales, int first_row, int rows) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int row = first_row + Sums::row(slot);
      at[slot] = row < rows ? scales[row] : 0.0f;
    }
  }
};

// For an activation or gradient, with a scale for each token, times a weight, with one in all or one for
// each group.
struct TimesWeight {
  static constexpr int drain_steps = Unscaled::drain_steps;
  const float *a_scales, *b_scales;
  int rows;
  const int* offsets;

  template <class Config>
  TC_DEVICE void finish(Steps<Config>& steps, int count, Place place) const {
    RowScales factors(a_scales, place.row, rows);  // they arrive during the last steps
    const float of_weight = b_scales[Config::groups > 0 ? group_of(place.row, offsets, Config::groups) : 0];
    steps.finish(count);
    for (float& factor : factors.at) factor *= of_weight;
    steps.sums.for_each([&](float& sum, int slot, int) { sum *= factors.at[slot]; });
  }
};

// For a weight gradient, whose operands both have a scale for each channel, which all groups share.
// Its sums run over a long row of tokens, so their leading bits move aside every 4,096.
struct OverTokens {
  static constexpr int fold_steps = 32, drain_steps = fold_steps;
  const float *a_scales, *b_scales;
  int rows, columns;

  template <class Config>
  TC_DEVICE void finish(Steps<Config>& steps, int count, Place place) const {
    LeadingBits leading;
    // The warpgroups fold at different steps, so that one keeps the tensor cores busy meanwhile.
#pragma unroll 1
    for (int stop = fold_steps + steps.warp / 4 * (fold_steps / 2); stop < count; stop += fold_steps) {
      steps.run_until(stop);
      await_products<0>(steps.sums);
      leading.take_from(steps.sums);
    }
    const RowScales of_row(a_scales, Config::groups > 0 ? place.row % rows : place.row, rows);
    steps.finish(count);
    leading.for_each_whole_pair(steps.sums, [&](float& first, float& second, uint32_t&, int slot, int right) {
      float of_column[2];
      load(of_column, b_scales + min(place.column + right, columns - 2));
      first = first * of_row.at[slot] * of_column[0];
      second = second * of_row.at[slot] * of_column[1];
    });
  }
};

// Raises the scales of a result's rows and columns, from its 16 x 16 blocks as an epilogue rounds them.
// NoScales in swiglu_matmul.cuh is what an epilogue is given when none are wanted.
template <bool OfRows, bool OfColumns>
struct ScaleFinder {
  float *row_scales, *column_scales;
  int rows, width;  // of a result, or of each of its halves
  uint32_t of_row[2] = {};

  // Of two blocks that lie side by side, from `column` on.
  TC_DEVICE void note_neighbours(const Block& first, const Block& second, int column) {
    note(first, second, column, 16, 0);
  }

  // Of the blocks at `column` of the result's left and right halves.
  TC_DEVICE void note_halves(const Block& left, const Block& right, int column) {
    note(left, right, column, 0, width);
  }

  // The second block lies `distance` columns on within its half, which lies `offset` columns on.
  TC_DEVICE void note(const Block& first, const Block& second, int column, int distance, int offset) {
    using ptx::larger_magnitudes;
#pragma unroll
    for (int j = 0; OfRows && j < 4; ++j) {
      of_row[j % 2] = larger_magnitudes(of_row[j % 2], larger_magnitudes(first[j], second[j]));
    }
    if constexpr (OfColumns) {
      // Eight lanes hold each column. They halve what they hold at each exchange, and end with a column each.
      const int lane = lane_index();
      const bool takes_second = lane & 16, takes_right = lane & 8, takes_odd = lane & 4;
      const auto traded = [](uint32_t one, uint32_t other, bool takes_other, int lanes) {
        const uint32_t received = __shfl_xor_sync(kAllLanes, takes_other ? one : other, lanes);
        return larger_magnitudes(takes_other ? other : one, received);
      };
      const auto side = [&](int j) {
        const uint32_t of_first = larger_magnitudes(first[j], first[j + 1]);
        return traded(of_first, larger_magnitudes(second[j], second[j + 1]), takes_second, 16);
      };
      const uint32_t left = side(0), right = side(2), some = traded(left, right, takes_right, 8);
      const uint32_t all = traded(some, some, false, 4);
      const int own = column + takes_second * distance + takes_right * 8 + lane % 4 * 2 + takes_odd;
      if (own < width) raise_scale(column_scales + own + takes_second * offset, half_of_pair(all, takes_odd));
    }
  }

  // After the last blocks of a warp's part of a tile.
  TC_DEVICE void finish(int first_row) {
#pragma unroll
    for (int slot = 0; OfRows && slot < 2; ++slot) {
      const int largest = warp_max<4>(int(larger_of_pair(of_row[slot]))), row = first_row + Sums::row(slot);
      if (lane_index() % 4 == 0 && row < rows) raise_scale(row_scales + row, largest);
      of_row[slot] = 0;
    }
  }
};

}  // namespace tc::sm90::gemm
