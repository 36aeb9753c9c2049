// One matmul for each group of tokens, on any GPU, in bf16 or E4M3. ops/matmul/grouping.py has the operands.
//
// An expert's sums are short, so a block makes a run of tiles side by side, and its stages fill for the next
// tile while it finishes the last. A tile has 128 rows, of which each warp takes 64 by 64 columns.
// With `Config::lag`, the warps of its lower half run a step behind. One half then multiplies while the other
// writes its sums.
//
// Two E4M3 values move through shared memory and into the tensor cores just as one bf16 does, so depths and
// pitches count such pairs.
#pragma once

#include "portable/matmul.cuh"

namespace tc {
namespace mma_tile {

// Copies 16 bytes of a row from `column` on, with zeros from `columns` on, and for a row that is not there.
template <class Config>
TC_DEVICE void copy_chunk(bf16* chunk, const bf16* source, bool has_row, int column, int columns) {
  if constexpr (Config::aligned) {
    ptx::cp_async(chunk, source, has_row && column < columns);
  } else {
#pragma unroll 1
    for (int i = 0; i < kVectorSize; ++i) chunk[i] = has_row && column + i < columns ? source[i] : bf16(0.0f);
  }
}

// A thread's share of copying a factor: `Span` of its `Extent` rows or columns at a time.
template <class Config, bool SumAlongRows, int Span, int Extent, int Pitch, bool Gathered>
struct Factor {
  using Tile = SharedTile<SumAlongRows ? Span : Config::step_depth, SumAlongRows ? Config::step_depth : Span>;
  static constexpr int lanes = Tile::columns / kVectorSize;  // that share a row
  static constexpr int at_once = Config::threads / lanes, chunks = Tile::rows / at_once;
  static constexpr int row_end = SumAlongRows ? Extent : Config::depth;
  static constexpr int column_end = SumAlongRows ? Config::depth : Extent;
  const bf16* data;
  int token = -1;  // of the row of chunk i, in the i-th of the lanes that share it

  static TC_DEVICE TileView<Tile, !SumAlongRows> view(Tile& tile) { return {tile, 0, 0}; }

  // The tokens of a tile's rows, which `sources` starts with.
  static TC_DEVICE int look_up(const int* sources) {
    static_assert(!Gathered || chunks <= lanes);
    return Gathered ? sources[threadIdx.x % chunks * at_once + threadIdx.x / lanes] : 0;
  }

  // Starts one of `parts` parts of its copies of the terms from `k` on. Unless `wanted`, it reads nothing.
  TC_DEVICE void copy(Tile& tile, int first, int k, bool wanted, int part, int parts) const {
    const int down = threadIdx.x / lanes, right = threadIdx.x % lanes * kVectorSize;
    const int row = (SumAlongRows ? first : k) + down, column = (SumAlongRows ? k : first) + right;
    constexpr bool is_whole = column_end % Tile::columns == 0;  // so no column need be checked
    const bf16* source = data + int64_t{Gathered ? 0 : row} * Pitch + column;
#pragma unroll
    for (int i = 0; i < chunks; ++i) {
      if (i * parts / chunks != part) continue;
      const int below = Gathered ? __shfl_sync(kAllLanes, token, i, lanes) : i * at_once;
      const bool has_row = Gathered ? below >= 0 : row_end % Tile::rows == 0 || row + below < row_end;
      copy_chunk<Config>(tile.pointer(i * at_once, 0, down, right), source + int64_t{below} * Pitch,
                         wanted && has_row, is_whole ? 0 : column, column_end);
    }
  }
};

// A warp's operands for 16 terms of its sums.
template <bool Scaled>
struct Terms {
  Operand<kWarpSpan, 16> left;
  uint32_t right[kWarpSpan / 16][4];

  template <class Left, class Right>
  TC_DEVICE void read(const Left& a, const Right& b, int slice) {
    load(left, a.at(0, 16 * slice));
#pragma unroll
    for (int j = 0; j < kWarpSpan / 16; ++j) detail::load_right_block(right[j], b, slice, j);
  }

  // Tensor cores may truncate an fp8 sum, so each such instruction starts from zero and is added on in fp32.
  TC_DEVICE void add_to(Sums& sums) const {
#pragma unroll
    for (int j = 0; j < kWarpSpan / 8; ++j) {
      const uint32_t* pair = right[j / 2] + j % 2 * 2;
#pragma unroll
      for (int n = 0; n < kWarpSpan / 16; ++n) {
        const int i = j % 2 ? kWarpSpan / 16 - 1 - n : n;  // to and fro, so that neighbours share an operand
        if constexpr (Scaled) {
          float terms[4] = {};
          ptx::mma_e4m3(terms, left.at[i][0], pair[0], pair[1]);
#pragma unroll
          for (int term = 0; term < 4; ++term) sums.at[i][j][term] += terms[term];
        } else {
          ptx::mma_bf16(sums.at[i][j], left.at[i][0], pair[0], pair[1]);
        }
      }
    }
  }
};

// Writes a warp's sums in bf16. The four lanes of a row trade pairs first, so that each writes 16 bytes.
template <class Config>
TC_DEVICE void store_rounded(const Sums& sums, Matrix<bf16> out, int top, int left) {
  const int lane = lane_index() % 4;
#pragma unroll
  for (int slot = 0; slot < Sums::lane_rows; ++slot) {
#pragma unroll
    for (int block = 0; block < kWarpSpan / 8; block += 4) {
      Words<4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = sums.at[slot / 2][block + i] + slot % 2 * 2;
        pairs.at[i] = pack(pair[0], pair[1]);
      }
#pragma unroll
      for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i & bit) continue;
          uint32_t &low = pairs.at[i], &high = pairs.at[i + bit];
          const uint32_t traded = __shfl_xor_sync(kAllLanes, lane & bit ? low : high, bit);
          low = lane & bit ? traded : low, high = lane & bit ? high : traded;
        }
      }
      const int row = top + Sums::row(slot), column = left + 8 * (block + lane);
      if (row < Config::rows && column < Config::columns) pairs.store(out.row(row) + column);
    }
  }
}

// A block's work: some tiles from (top, left) on, each summed over `steps` steps from the term `first` on.
template <class Config>
struct Run {
  static constexpr int across = ceil_div(Config::columns, Config::run * Config::tile_columns);
  static constexpr int down = ceil_div(Config::rows, kSize);
  const int top = blockIdx.x / across % down * kSize;
  const int left = blockIdx.x % across * Config::run * Config::tile_columns;
  const int tiles = min(Config::run, ceil_div(Config::columns - left, Config::tile_columns));
  int group, first = 0, steps;

  TC_DEVICE Run(const int* offsets, const int* sources) {
    if constexpr (Config::groups_along_depth) {
      constexpr int per_term = Config::scaled ? 2 : 1;
      group = blockIdx.x / across / down, first = offsets[group] / per_term;
      steps = (offsets[group + 1] / per_term - first) / Config::step_depth;
      if constexpr (Config::gather_a || Config::gather_b) {  // the last step may be all padding
        steps -= sources[offsets[group + 1] - Config::step_depth] < 0;
      }
    } else {
      group = group_of(top, offsets, Config::groups);
      steps = top < offsets[Config::groups] ? ceil_div(Config::depth, Config::step_depth) : 0;
    }
  }
};

}  // namespace mma_tile

// `sources` and the scales are read only where the Config asks for them.
template <class Config, class Input, class T, class Scale>
TC_DEVICE void grouped_matmul(Matrix<Input> a, Matrix<Input> b, Matrix<T> addend, Matrix<T> out,
                              const int* offsets, const int* sources, const Scale* a_scales,
                              const Scale* b_scales) {
  using namespace mma_tile;
  constexpr int width = Config::tile_columns, stages = Config::stages, slices = Config::step_depth / 16;
  constexpr bool stacks_result = Config::groups_along_depth;
  using A = Factor<Config, !Config::transpose_a, kSize, Config::rows, Config::a_pitch, Config::gather_a>;
  using B = Factor<Config, Config::transpose_b, width, Config::columns, Config::b_pitch, Config::gather_b>;
  struct Stage {
    typename A::Tile a;
    typename B::Tile b;
  };
  static_assert(Config::threads == width && stages * sizeof(Stage) <= Config::shared_bytes);
  Stage (&ring)[stages] = shared_storage<Stage[stages]>();

  const Run<Config> run(offsets, sources);
  const int64_t of_b = stacks_result ? 0 : run.group, of_out = stacks_result ? run.group : 0;
  A from_a{reinterpret_cast<const bf16*>(a.data)};
  B from_b{reinterpret_cast<const bf16*>(b.row(of_b * B::row_end))};
  addend = addend.at(of_out * Config::rows, 0), out = {out.row(of_out * Config::rows), Config::out_pitch};

  // What is fetched next. Along the depth, its tokens were looked up a step earlier.
  int next_stage = 0, next_step = 0, next_tile = run.steps > 0 ? 0 : run.tiles;
  const auto look_up = [&](int step) {
    const int* first = sources + (stacks_result ? run.first + step * Config::step_depth : run.top);
    return Config::gather_a ? A::look_up(first) : B::look_up(first);
  };
  from_a.token = from_b.token = look_up(0);
  int later_token = stacks_result ? look_up(run.steps > 1) : 0;
  const auto fetch = [&](int part, int parts) {
    const int k = run.first + next_step * Config::step_depth;
    from_a.copy(ring[next_stage].a, run.top, k, next_tile < run.tiles, part, parts);
    from_b.copy(ring[next_stage].b, run.left + next_tile * width, k, next_tile < run.tiles, part, parts);
    if (part + 1 < parts) return;
    ptx::cp_async_commit();
    next_stage = next_stage + 1 == stages ? 0 : next_stage + 1;
    if (++next_step >= run.steps) next_step = 0, ++next_tile;
    if constexpr (stacks_result) {
      from_a.token = from_b.token = later_token;
      later_token = look_up(next_step + 1 < run.steps ? next_step + 1 : 0);
    }
  };

  constexpr int across = width / kWarpSpan;
  const int down = warp_index() / across * kWarpSpan, right = warp_index() % across * kWarpSpan;
  Terms<Config::scaled> terms[2];
  int stage = 0;
  const auto read = [&](int slice) {
    const auto of_a = A::view(ring[stage].a).at(down, 0);
    terms[slice % 2].read(of_a, B::view(ring[stage].b).at(right, 0).transposed(), slice);
  };

  constexpr int ahead = stages - 1 - Config::lag;  // steps in flight
  const auto await_next_step = [] {
    ptx::cp_async_wait<ahead - 1>();
    ptx::barrier_sync(1, Config::threads);  // which the halves reach at different places in the code
  };
  const bool lags = Config::lag && down > 0;
  const bool is_padding = Config::gather_a && !stacks_result && sources[run.top + down] < 0;

#pragma unroll 1
  for (int step = 0; step < ahead + lags; ++step) {
    fetch(0, 1);
    if (step + 1 >= ahead) await_next_step();
  }
  read(0);
#pragma unroll 1
  for (int tile = 0; tile < run.tiles; ++tile) {
    Sums sums;
    sums.fill(0.0f);
#pragma unroll 1
    for (int step = 0; step < run.steps && is_padding; ++step) fetch(0, 1), await_next_step();
#pragma unroll 1
    for (int step = 0; step < run.steps && !is_padding; ++step) {
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) {
        if constexpr (Config::scaled) terms[slice % 2].add_to(sums);  // no registers are left to read ahead
        if (slice + 1 == slices) await_next_step(), stage = stage + 1 == stages ? 0 : stage + 1;
        read((slice + 1) % slices);
        if (slice + 1 < slices) fetch(slice, slices - 1);
        if constexpr (!Config::scaled) terms[slice % 2].add_to(sums);
      }
    }
    const int top = run.top + down, left = run.left + tile * width + right;
    if constexpr (Config::scaled) {
      sums.for_each([&](float& sum, int slot, int offset) {
        const int row = min(top + Sums::row(slot), Config::rows - 1);
        const int column = min(left + offset, Config::columns - 1);
        sum = sum * a_scales[row] * b_scales[stacks_result ? column : run.group];
      });
    }
    constexpr bool only_rounds = sizeof(T) == sizeof(bf16) && Config::aligned && !Config::add;
    if constexpr (only_rounds) store_rounded<Config>(sums, out, top, left);
    else store_sums<Config>(sums, addend, out, top, left, Config::rows, Config::columns);
  }
  if (Config::lag && !lags) await_next_step();
  ptx::cp_async_wait<0>();
}

}  // namespace tc
