// How attention's backward pass is cut up, in both tiers; docs/attention.md tells why.
//
// Queries go in tiles and keys in blocks, both of kTile tokens. A chunk is a run of tiles whose score
// gradients fit in the workspace, and chunks run from the last tile to the first.
#pragma once

#include "common/attention.cuh"

namespace tc::attention {

constexpr int kTile = 128;
constexpr int kHalf = kTile / 2;

// Score gradients [key, query], as contiguous 8 x 8 matrices. A warp writes each with one coalesced store
// from its registers, and both ldmatrix and wgmma can read them either way round.
struct ScoreTile {
  static constexpr int matrix_bytes = 8 * 8 * sizeof(bf16);
  alignas(matrix_bytes) bf16 at[kHalf / 8][kHalf / 8][8][8];

  TC_DEVICE bf16* pointer(uint32_t row, uint32_t column, uint32_t down, uint32_t right) {
    return &at[row / 8 + down / 8][column / 8 + right / 8][down % 8][right % 8];
  }

  TC_DEVICE TileView<ScoreTile, false> view() { return {*this, 0, 0}; }

  // A warp's 16 keys from `key` on, for the queries from `query` on.
  template <int Queries>
  TC_DEVICE void store(int key, int query, const Operand<16, Queries>& gradients) {
    uint32_t* pairs = reinterpret_cast<uint32_t*>(at[key / 8][query / 8]) + lane_index();
#pragma unroll
    for (int i = 0; i < Queries / 4; ++i) {
      const int matrix = i % 2 * (kHalf / 8) + i / 2;
      pairs[matrix * kWarpSize] = gradients.at[0][i / 4][i % 4];
    }
  }
};

// One head's, between a tile and a block: [half of the keys][half of the queries].
using ScoreBlock = ScoreTile[2][2];

// Each query has two offsets: -logsumexp / scale for its scores, and for its weights' gradients minus
// their mean under the softmax, which is out . dout. A query is a column of those products, so that a lane
// would have to fetch 16 of each; the tensor cores add them instead, as one more step of the matmul.
// For that an offset is split into bf16 terms, whose sum has all of its fp32 bits.
enum Offset { kOfScores, kOfDweights };
constexpr int kOffsetTerms = 4;

// Of one head's half tile: eight 8 x 8 matrices [query, term]. Zero past the last token.
struct alignas(ScoreTile::matrix_bytes) QueryOffsets {
  bf16 terms[kHalf][2][kOffsetTerms];
};

template <class T>
TC_DEVICE T* offsets_of(Matrix<T> all, int head, int query) {
  return all.row(head) + query * 2 * kOffsetTerms;
}

// This lane's pair of the 8 x 8 left operand that sums an offset's terms.
TC_DEVICE uint32_t selector(Offset offset) {
  const float weight = lane_index() % 4 * 2 / kOffsetTerms == offset ? 1.0f : 0.0f;
  return pack(weight, weight);
}

// Turns offset and masked scores [key, query] into softmax weights.
template <int Queries>
TC_DEVICE void to_weights(Accumulator<16, Queries>& scores, float scale) {
  scores.for_each([&](float& score, int, int) { score = fast_exp2(score * (scale * kLog2E)); });
}

// The softmax's gradient rule, for offset `dweights`. The scores' scale is left for the final sums to apply.
template <int Queries>
TC_DEVICE Accumulator<16, Queries> exact_score_gradients(const Accumulator<16, Queries>& weights,
                                                         const Accumulator<16, Queries>& dweights) {
  Accumulator<16, Queries> dscores;
#pragma unroll
  for (int block = 0; block < Queries / 8; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) dscores.at[0][block][i] = weights.at[0][block][i] * dweights.at[0][block][i];
  }
  return dscores;
}

template <int Queries>
TC_DEVICE Operand<16, Queries> score_gradients(const Accumulator<16, Queries>& weights,
                                               const Accumulator<16, Queries>& dweights) {
  return to_operand(exact_score_gradients(weights, dweights));
}

// What `plan_chunks` leaves for the other kernels, in two rows of integers.
struct Plan {
  Matrix<int32_t> table;

  // Tile t's score blocks lie in the slots from `origin(t) + its first block` on.
  TC_DEVICE int32_t& origin(int tile) const { return table.row(0)[tile]; }
  // Chunk c has the tiles [bound(c + 1), bound(c)).
  TC_DEVICE int32_t& bound(int chunk) const { return table.row(1)[chunk]; }
};

// The tiles that a block of keys meets in one chunk. Its steps take them from the last to the first, each
// for every head of the group and both halves, so where chunks end never changes the order of a sum.
template <class Config>
struct KeyWork {
  int key_head, block, last_tile, tiles;
  bool resumes;   // an earlier chunk has begun this block's sums
  bool finishes;  // no later chunk adds to them

  struct Step {
    int head, tile, half;
    TC_DEVICE int first_query() const { return tile * kTile + half * kHalf; }
  };

  TC_DEVICE int steps() const { return tiles * Config::group * 2; }

  TC_DEVICE Step step(uint32_t index) const {
    const int member = index / 2 % Config::group, tiles_back = index / 2 / Config::group;
    return {key_head * Config::group + member, last_tile - tiles_back, static_cast<int>(index % 2)};
  }

  // Starts the part of a sum over queries whose top left is (row, column) of this block and head.
  template <int Rows, int Columns>
  TC_DEVICE void begin(Accumulator<Rows, Columns>& sum, Matrix<float> carry, int row, int column) const {
    if (resumes) load(sum, carry.at(block * kTile + row, key_head * Config::head_dim + column));
    else sum.fill(0.0f);
  }

  template <int Rows, int Columns>
  TC_DEVICE void end(Accumulator<Rows, Columns>& sum, Matrix<float> carry, Matrix<bf16> result, int row,
                     int column, int tokens, float factor) const {
    const int key = block * kTile + row, feature = key_head * Config::head_dim + column;
    if (finishes) store_rows(result.at(key, feature), sum, tokens - key, factor);
    else store(carry.at(key, feature), sum);
  }
};

// The keys that one head's tile of queries sees, half a block to a step. They all lie in its chunk.
template <class Config>
struct QueryWork {
  int head, tile, first_block;

  TC_DEVICE int steps() const { return (tile + 1 - first_block) * 2; }
  TC_DEVICE int first_key(int step) const { return first_block * kTile + step * kHalf; }

  template <int Rows, int Columns>
  TC_DEVICE void end(Accumulator<Rows, Columns>& sum, Matrix<bf16> dq, int row, int column,
                     int tokens) const {
    const int query = tile * kTile + row;
    store_rows(dq.at(query, head * Config::head_dim + column), sum, tokens - query, Config::scale);
  }
};

// Blocks go in runs of `Config::span` that meet the same tiles, so that a cluster can share its loads.
template <class Config, class Block = ScoreBlock>
struct Chunk {
  static constexpr int span = Config::span, query_heads = Config::key_heads * Config::group;
  Matrix<const int32_t> documents;
  Plan plan;
  Block* slots;  // [slot][query head]
  int tokens, first_tile, stop_tile;
  int first_block, blocks;

  TC_DEVICE Chunk(Matrix<const int32_t> documents, Plan plan, void* dscores, int tokens, int index)
      : documents(documents), plan(plan), slots(static_cast<Block*>(dscores)), tokens(tokens) {
    first_tile = plan.bound(index + 1), stop_tile = plan.bound(index);
    first_block = documents.row(0)[first_tile * kTile] / (span * kTile) * span;
    blocks = ceil_div(stop_tile, span) * span - first_block;
  }

  TC_DEVICE int key_items() const { return blocks * Config::key_heads; }
  TC_DEVICE int query_items() const { return (stop_tile - first_tile) * query_heads; }
  TC_DEVICE int product_items() const { return query_items() + (Config::scores_sum_dk ? 0 : key_items()); }

  // In both orders the longest items of a document come first, and neighbours read the same operands.
  TC_DEVICE KeyWork<Config> key_work(uint32_t item) const {
    const int run = first_block + item / (span * Config::key_heads) * span;
    const int last_key = min((run + span) * kTile, tokens) - 1;
    const int reach = ceil_div(documents.row(1)[last_key], kTile);
    const int stop = min(reach, stop_tile);
    return {.key_head = static_cast<int>(item / span % Config::key_heads),
            .block = run + static_cast<int>(item % span),
            .last_tile = stop - 1,
            .tiles = stop - max(run, first_tile),
            .resumes = reach > stop_tile,
            .finishes = run >= first_tile};
  }

  TC_DEVICE QueryWork<Config> query_work(uint32_t item) const {
    const int tile = stop_tile - 1 - item / query_heads, first = documents.row(0)[tile * kTile] / kTile;
    return {static_cast<int>(item % query_heads), tile, first};
  }

  // This block's share of the second kernel's work. The short items for dk fill in behind those for dq.
  template <class ForDq, class ForDk>
  TC_DEVICE void for_own_items(ForDq for_dq, ForDk for_dk) const {
    int item = blockIdx.x;
    for (; item < query_items(); item += gridDim.x) for_dq(query_work(item));
    if constexpr (!Config::scores_sum_dk) {
      for (; item < product_items(); item += gridDim.x) for_dk(key_work(item - query_items()));
    }
  }

  TC_DEVICE Block& dscores(int head, int tile, int block) const {
    return slots[int64_t{plan.origin(tile) + block} * query_heads + head];
  }
};

}  // namespace tc::attention
