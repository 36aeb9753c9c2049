// The three thin matmuls of an adapter whose input is dropped out. ops/dropout.py defines the masks.
//
// No mask or dropped input is ever stored: each kernel draws the masks of a tile while it is in shared memory.
#pragma once

#include "portable/tile.cuh"

namespace tc {
namespace dropout {

constexpr int kThreads = 4 * kWarpSize, kLong = 128, kShort = 64, kStages = 3;
constexpr uint32_t kStride = 0x9e3779b9;

TC_DEVICE uint32_t folded_product(uint32_t word, uint32_t factor) {
  const uint64_t product = uint64_t{word} * factor;
  return uint32_t(product) ^ uint32_t(product >> 32);
}

// Four instructions, so that drawing keeps up with the memory.
TC_DEVICE uint32_t scramble(uint32_t word) { return folded_product(folded_product(word, 0xd2511f53), 0xcd9e8d57); }

struct Masks {
  const int32_t* keys;
  uint32_t site, bias;  // `bias` carries a draw that is kept into its 16th bit
  float gain;

  TC_DEVICE Masks(const int32_t* keys, uint32_t site, uint32_t threshold, float gain)
      : keys(keys), site(site), bias((0x8000 - (*keys ? threshold : 0)) * 0x10001), gain(*keys ? gain : 1.0f) {}

  // Zeroes those that are dropped of a token's eight elements from `column` on.
  TC_DEVICE void apply(Words<4>& pairs, uint32_t key, int column) const {
    const uint32_t first = key + (site + column / 2) * kStride;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t carries = (scramble(first + i * kStride) & 0x7fff7fff) + bias;
      pairs.at[i] &= (carries >> 15 & 0x10001) * 0xffff;
    }
  }
};

// The keys of the rows that `for_each_chunk` gives this thread in a tile of tokens.
template <class Tile>
struct TileKeys {
  static constexpr int per_row = Tile::columns / kVectorSize, rows_at_once = kThreads / per_row;
  uint32_t at[Tile::rows / rows_at_once];

  TC_DEVICE void load(const Masks& masks, int top, int tokens) {
#pragma unroll
    for (int i = 0; i < Tile::rows / rows_at_once; ++i) {
      at[i] = masks.keys[min(top + i * rows_at_once + int(threadIdx.x) / per_row, tokens - 1)];
    }
  }

  // visit(row, column, chunk) for this thread's chunks of a tile that starts at column `left`, each masked.
  template <class Visit>
  TC_DEVICE void for_each_masked(Tile& tile, const Masks& masks, int left, Visit visit) const {
    int i = 0;
    for_each_chunk<kThreads, Tile>(threadIdx.x, [&](int row, int column) {
      Words<4> chunk;
      chunk.load(tile.pointer(row, column));
      masks.apply(chunk, at[i++], left + column);
      visit(row, column, chunk);
    });
  }
};

// Starts to fill a tile from the top left of `source`, with zeros beyond its `rows` and `columns`.
template <bool WholeChunks = true, class Tile>
TC_DEVICE void fetch(Tile& tile, Matrix<const bf16> source, int rows, int columns) {
  for_each_chunk<kThreads, Tile>(threadIdx.x, [&](int row, int column) {
    bf16* chunk = tile.pointer(row, column);
    const bool is_whole = column + kVectorSize <= columns;
    if (WholeChunks || is_whole || row >= rows || column >= columns) {
      ptx::cp_async(chunk, source.row(row) + column, row < rows && is_whole);
    } else {
#pragma unroll 1
      for (int i = 0; i < kVectorSize; ++i) chunk[i] = column + i < columns ? source.row(row)[column + i] : bf16(0.0f);
    }
  });
}

}  // namespace dropout

// A part of the sums of the masked x with `thin`: with A over x's columns, or with the result's gradient over
// its tokens. A block keeps 128 of x's other axis (grid x) and `Config::ranks` of the rank (y), and takes
// `Config::steps` steps of the sum (z). `parts` has a result, [128s, rank], for each z.
template <class Config>
TC_DEVICE void dropped_sums(Matrix<const bf16> x, Matrix<const bf16> thin, const int32_t* keys,
                            Matrix<float> parts, int tokens, int width, int steps, uint32_t site,
                            uint32_t threshold) {
  using namespace dropout;
  constexpr bool over_tokens = Config::over_tokens;
  constexpr int ranks = Config::ranks;
  using XTile = SharedTile<over_tokens ? kShort : kLong, over_tokens ? kLong : kShort>;
  struct Stage {
    XTile x;
    SharedTile<over_tokens ? kShort : ranks, over_tokens ? ranks : kShort> thin;
  };
  static_assert(Config::threads == kThreads && kStages * sizeof(Stage) <= Config::shared_bytes);
  Stage (&stages)[kStages] = shared_storage<Stage[kStages]>();

  const Masks masks(keys, site, threshold, 1.0f);
  const int kept = blockIdx.x * kLong, first_rank = blockIdx.y * ranks, ranks_left = Config::rank - first_rank;
  const int start = blockIdx.z * steps * kShort, end = min(start + steps * kShort, over_tokens ? tokens : width);
  TileKeys<XTile> own;
  own.load(masks, over_tokens ? start : kept, tokens);
  Accumulator<32, ranks> sums;
  sums.fill(0.0f);
  for (int step = 1 - kStages; start + step * kShort < end; ++step) {
    const int k = start + step * kShort, ahead = k + (kStages - 1) * kShort;
    Stage &stage = stages[(step + kStages) % kStages], &later = stages[(step + kStages - 1) % kStages];
    ptx::cp_async_wait<kStages - 2>();
    if (step >= 0) {  // a thread masks the chunks that it has fetched itself, so it needs no barrier first
      own.for_each_masked(stage.x, masks, over_tokens ? kept : k, [&](int row, int column, const Words<4>& chunk) {
        chunk.store(stage.x.pointer(row, column));
      });
      if constexpr (over_tokens) own.load(masks, k + kShort, tokens);
    }
    __syncthreads();  // this step's stage is ready, and the one before it is free
    if (ahead < end) {
      if constexpr (over_tokens) {
        fetch(later.x, x.at(ahead, kept), tokens - ahead, width - kept);
        fetch<Config::rank % kVectorSize == 0>(later.thin, thin.at(ahead, first_rank), tokens - ahead, ranks_left);
      } else {
        fetch(later.x, x.at(kept, ahead), tokens - kept, width - ahead);
        fetch(later.thin, thin.at(first_rank, ahead), ranks_left, width - ahead);
      }
    }
    ptx::cp_async_commit();
    if (step < 0) continue;
    if constexpr (over_tokens) {
      multiply_add<kShort>(sums, stage.x.transposed().at(32 * warp_index(), 0), stage.thin.view());
    } else {
      multiply_add<kShort>(sums, stage.x.at(32 * warp_index(), 0), stage.thin.transposed());
    }
  }
  store(parts.at(int64_t{blockIdx.z} * gridDim.x * kLong + kept + 32 * warp_index(), first_rank), sums);
}

// Adds up the parts of `dropped_sums`, and makes up for what was dropped. A thread takes an element.
template <class Config, class T>
TC_DEVICE void finish_dropped_sums(Matrix<const float> parts, const int32_t* keys, Matrix<T> addend,
                                   Matrix<T> out, int kept, int count, float gain) {
  const int64_t element = int64_t{blockIdx.x} * Config::threads + threadIdx.x;
  const int place = element / Config::rank, rank = element % Config::rank;
  if (place >= kept) return;
  const int64_t part_rows = ceil_div(kept, dropout::kLong) * dropout::kLong;
  float sum[1] = {0.0f}, earlier[1] = {0.0f};
  for (int part = 0; part < count; ++part) sum[0] += parts.row(part * part_rows + place)[rank];
  const int row = Config::over_tokens ? rank : place, column = Config::over_tokens ? place : rank;
  if constexpr (Config::add) load(earlier, addend.row(row) + column);
  sum[0] = sum[0] * dropout::Masks(keys, 0, 0, gain).gain + earlier[0];
  store(out.row(row) + column, sum);
}

// dx = the masked dy A, plus any addend. A block makes 64 tokens (grid y) by 128 columns (x), and each warp a quarter.
template <class Config>
TC_DEVICE void dropped_input_grad(Matrix<const bf16> dy, Matrix<const bf16> a, const int32_t* keys,
                                  Matrix<const bf16> addend, Matrix<bf16> dx, int tokens, int width,
                                  uint32_t site, uint32_t threshold, float gain) {
  using namespace dropout;
  constexpr int ranks = Config::ranks;
  using OutTile = SharedTile<kShort, kLong>;
  struct Shared {
    OutTile out;
    SharedTile<ranks, kLong> a;
    SharedTile<kShort, ranks> dy;
  };
  static_assert(Config::threads == kThreads && sizeof(Shared) <= Config::shared_bytes);
  Shared& shared = shared_storage<Shared>();

  const Masks masks(keys, site, threshold, gain);
  const int top = blockIdx.y * kShort, left = blockIdx.x * kLong;
  const int down = warp_index() / 2 * 32, right = warp_index() % 2 * 64;
  TileKeys<OutTile> own;
  own.load(masks, top, tokens);
  Accumulator<32, 64> sums;
  sums.fill(0.0f);
  for (int first = 0; first < Config::rank; first += ranks) {
    if (first) __syncthreads();
    fetch<Config::rank % kVectorSize == 0>(shared.dy, dy.at(top, first), tokens - top, Config::rank - first);
    fetch(shared.a, a.at(first, left), Config::rank - first, width - left);
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    __syncthreads();
    multiply_add<ranks>(sums, shared.dy.at(down, 0), shared.a.at(0, right));
  }
  sums.for_each([&](float& sum, int, int) { sum *= masks.gain; });
  store(shared.out.at(down, right), sums);
  __syncthreads();
  own.for_each_masked(shared.out, masks, left, [&](int row, int column, Words<4> chunk) {
    if (top + row >= tokens || left + column >= width) return;
    if constexpr (Config::add) {
      float term[kVectorSize], sum[kVectorSize];
      unpack(term, chunk);
      load(sum, addend.row(top + row) + left + column);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) sum[i] += term[i];
      chunk = pack(sum);
    }
    chunk.store(dx.row(top + row) + left + column);
  });
}

// The next block's keys. Zero stays zero, and no other key becomes it.
template <class Config>
TC_DEVICE void next_dropout_keys(const int32_t* keys, int32_t* next, int tokens) {
  const int token = blockIdx.x * Config::threads + threadIdx.x;
  if (token < tokens) next[token] = keys[token] ? dropout::scramble(keys[token]) >> (32 - Config::bits) | 1 : 0;
}

}  // namespace tc
