// What attention's kernels share across tiers: masks, the running softmax and the final stores. All of it
// works on one warp's rows of an accumulator.
#pragma once

#include "common/fragments.cuh"

namespace tc::attention {

// For each of a lane's rows, the columns [first, stop) that it meets. Neither falls from row to row.
template <int Rows>
struct Windows {
  static constexpr int slots = Rows / 8;
  int first[slots], stop[slots];

  // Rows are keys, which the rest of their document sees.
  static TC_DEVICE Windows of_keys(Matrix<const int32_t> documents, int first_key, int tokens) {
    Windows windows;
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      windows.first[slot] = first_key + Accumulator<Rows, 8>::row(slot);
      windows.stop[slot] = documents.row(1)[min(windows.first[slot], tokens - 1)];
    }
    return windows;
  }

  // Only blocks on the diagonal or on a document's edge get past the first line.
  template <int Columns>
  TC_DEVICE void mask(Accumulator<Rows, Columns>& scores, int first_column) const {
    if (first_column >= first[slots - 1] && first_column + Columns <= stop[0]) return;
    const int own_column = first_column + scores.column(0);
    scores.for_each([&](float& score, int slot, int column) {
      const int offset = column - scores.column(0);  // a constant, once unrolled
      if (offset < first[slot] - own_column || offset >= stop[slot] - own_column) score = -kInfinity;
    });
  }
};

// A softmax over blocks of keys that arrive one by one, in powers of two.
template <int Rows>
struct RunningSoftmax {
  static constexpr int slots = Rows / 8;
  // Finite, so that a row whose keys have all been masked so far never subtracts two infinities.
  static constexpr float kNoPeak = -1e30f;
  float peak[slots], total[slots];  // `total` is this lane's share of its row's
  float shrink[slots];              // what the last block's new peak did to all before it

  TC_DEVICE RunningSoftmax() {
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) peak[slot] = kNoPeak, total[slot] = 0.0f;
  }

  // Turns a block of masked scores into weights, relative to the highest score so far.
  template <int Columns>
  TC_DEVICE void weigh(Accumulator<Rows, Columns>& scores, float scale) {
    const float to_exponent = scale * kLog2E;
    float highest[slots];
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) highest[slot] = -kInfinity;
    scores.for_each([&](float score, int slot, int) { highest[slot] = fmaxf(highest[slot], score); });
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      const float new_peak = fmaxf(peak[slot], warp_max<4>(highest[slot]) * to_exponent);
      shrink[slot] = fast_exp2(peak[slot] - new_peak);
      peak[slot] = new_peak;
      total[slot] *= shrink[slot];
    }
    scores.for_each([&](float& score, int slot, int) {
      score = fast_exp2(fmaf(score, to_exponent, -peak[slot]));
      total[slot] += score;
    });
  }

  // Brings the weighted sum of the earlier blocks to the last one's peak. Most blocks raise no peak.
  template <int Columns>
  TC_DEVICE void rescale(Accumulator<Rows, Columns>& sum) const {
    bool raised = false;
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) raised |= shrink[slot] != 1.0f;
    if (raised) sum.for_each([&](float& value, int slot, int) { value *= shrink[slot]; });
  }

  // Makes the weighted sum a mean, and writes the first `valid_rows` rows' natural logsumexp.
  template <int Columns>
  TC_DEVICE void finish(Accumulator<Rows, Columns>& sum, float* logsumexp, int valid_rows) const {
    float inverse[slots];
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      const float row_total = warp_sum<4>(total[slot]);
      inverse[slot] = ptx::reciprocal(row_total);
      if (sum.column(0) == 0 && sum.row(slot) < valid_rows) {
        logsumexp[sum.row(slot)] = (peak[slot] + ptx::log2(row_total)) * kLn2;
      }
    }
    sum.for_each([&](float& value, int slot, int) { value *= inverse[slot]; });
  }
};

// Transposes the 4 x 4 words that four neighbouring lanes hold.
TC_DEVICE void transpose_among_four_lanes(Words<4>& words) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      uint32_t &low = words.at[i], &high = words.at[i + distance];
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

// Writes `factor` times the first `valid_rows` rows, 16 bytes a lane, without the help of shared memory.
template <int Rows, int Columns>
TC_DEVICE void store_rows(Matrix<bf16> destination, Accumulator<Rows, Columns>& source, int valid_rows,
                          float factor = 1.0f) {
  source.for_each([&](float& value, int, int) { value *= factor; });
  if constexpr (Columns % 32 != 0) {
    store(destination, source, valid_rows);
  } else {
#pragma unroll
    for (int slot = 0; slot < Rows / 8; ++slot) {
      bf16* row = destination.row(source.row(slot)) + lane_index() % 4 * kVectorSize;
#pragma unroll
      for (int column = 0; column < Columns; column += 32) {
        Words<4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = source.at[slot / 2][column / 8 + i] + slot % 2 * 2;
          words.at[i] = pack(pair[0], pair[1]);
        }
        transpose_among_four_lanes(words);
        if (source.row(slot) < valid_rows) words.store(row + column);
      }
    }
  }
}

// The queries of a forward block. The grid is (head within its group, tile, key head): blocks that run
// together read the same keys, and the tiles with the most keys start first.
template <class Config>
struct QueryTile {
  int head, key_head, first_query, stop_key;
  int steps;

  TC_DEVICE QueryTile(Matrix<const int32_t> documents, int /*tokens*/) {
    key_head = blockIdx.z;
    head = key_head * gridDim.x + blockIdx.x;
    first_query = (gridDim.y - 1 - blockIdx.y) * Config::tile_queries;
    stop_key = first_query + Config::tile_queries;
    steps = ceil_div(stop_key - documents.row(0)[first_query], Config::step_keys);
  }

  // Steps go back from the diagonal, so that a query's order of summation depends on no other document.
  TC_DEVICE int first_key(int step) const { return stop_key - (step + 1) * Config::step_keys; }

  // Those of a warp's queries, which see their document up to themselves.
  template <int Rows>
  static TC_DEVICE Windows<Rows> windows(Matrix<const int32_t> documents, int first_query, int tokens) {
    Windows<Rows> windows;
#pragma unroll
    for (int slot = 0; slot < windows.slots; ++slot) {
      const int query = first_query + Accumulator<Rows, 8>::row(slot);
      windows.first[slot] = documents.row(0)[min(query, tokens - 1)];
      windows.stop[slot] = query + 1;
    }
    return windows;
  }

  // The part of a warp's sums that is its result.
  static constexpr int out_dim = Config::head_dim;
  template <int Rows>
  static TC_DEVICE Accumulator<Rows, out_dim>& result(Accumulator<Rows, out_dim>& sum) {
    return sum;
  }
};

}  // namespace tc::attention
