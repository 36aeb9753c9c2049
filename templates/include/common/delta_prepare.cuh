// The part of the delta rule that needs no state, for all chunks at once. A block takes one chunk of one key
// head, and writes for each of its value heads the gates, and the transposes of
//   inverse = (I + strictly_lower(K K^T * D) diag(beta))^-1   and   scores = (Q K^T * D) diag(beta).
#pragma once

#include "common/delta_chunk.cuh"
#include "portable/tile.cuh"

namespace tc::delta {
namespace preparing {

constexpr int kWarps = 4;
constexpr float kNormEpsilon = 1e-6f;
// Nothing survives this log-decay in fp32. Anything lower would only swamp its neighbours in a running sum.
constexpr float kLowestLogDecay = -160.0f;

using HalfTile = SharedTile<kWarpSize, kChunk>;

struct HeadGates {
  float log_decay[kChunk], beta[kChunk];
};

template <class Config>
struct Storage {
  union {
    struct {
      KeyTile<Config> q, k;
    } inputs;
    struct {
      HalfTile inverse, scores;
    } results[kWarps];
  };
  // Of the normalised rows: K K^T above the diagonal, Q K^T on and below it. Padded against bank conflicts.
  float products[kChunk][kChunk + 8];
  float query_scale[kChunk], key_scale[kChunk];
  HeadGates heads[Config::group];
};

// By one warp. `beta` and `g` start at the chunk's first token and at the head.
TC_DEVICE void read_gates(HeadGates& head, Matrix<const float> beta, Matrix<const float> g,
                          const int (&starts)[2], int valid_rows, float lowest_beta) {
  float sums[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = half * kWarpSize + lane_index();
    const float strength = i < valid_rows ? *beta.row(i) : 0.0f;
    const float exponent = i < valid_rows ? *g.row(i) * kLog2E : 0.0f;
    // Not fmaxf, which would hide a NaN.
    head.beta[i] = strength < lowest_beta ? lowest_beta : strength;
    sums[half] = exponent < kLowestLogDecay ? kLowestLogDecay : exponent;
  }
  sum_within_documents(sums, starts);
  head.log_decay[lane_index()] = sums[0], head.log_decay[kWarpSize + lane_index()] = sums[1];
}

// By one warp.
template <class Config>
TC_DEVICE void write_gates(Gates& gates, const Storage<Config>& s, const HeadGates& head,
                           const int (&starts)[2]) {
  const int last_start = __shfl_sync(kAllLanes, starts[1], kWarpSize - 1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = half * kWarpSize + lane_index();
    const float carried = decay(starts[half] < 0, head.log_decay[i]), strength = head.beta[i] * s.key_scale[i];
    gates.carried[i] = carried;
    gates.query_read[i] = carried * s.query_scale[i];
    gates.key_read[i] = carried * s.key_scale[i];
    gates.write[i] = strength * decay(i >= last_start, head.log_decay[kChunk - 1] - head.log_decay[i]);
    gates.log_decay[i] = head.log_decay[i];
    gates.strength[i] = strength;
    gates.query_scale[i] = s.query_scale[i];
    gates.key_scale[i] = s.key_scale[i];
  }
}

// The factors that bring a warp's 16 rows to a length, from the diagonal of their product with themselves.
template <int Depth>
TC_DEVICE void find_scales(float* scales, const Operand<16, Depth>& rows, float length) {
  Accumulator<16, 16> squares;
  squares.fill(0.0f);
  multiply_add<Depth>(squares, rows, rows.transposed());
  squares.for_each([&](float square, int slot, int column) {
    if (squares.row(slot) == column) scales[column] = length * rsqrtf(square + kNormEpsilon);
  });
}

// The block of `products` in this warp's rows and the 16 columns from `left` on, on one side of the diagonal.
template <bool Above, class Config>
TC_DEVICE void multiply_block(Storage<Config>& s, const Operand<16, Config::key_dim>& rows, int left) {
  Accumulator<16, 16> block;
  block.fill(0.0f);
  multiply_add<Config::key_dim>(block, rows, s.inputs.k.at(left, 0).transposed());
  block.for_each([&](float product, int slot, int column) {
    const int i = warp_row() + block.row(slot), j = left + column;
    if ((j > i) == Above) s.products[i][j] = product * (Above ? s.key_scale : s.query_scale)[i] * s.key_scale[j];
  });
}

template <class Config>
TC_DEVICE void multiply_rows(Storage<Config>& s) {
  Operand<16, Config::key_dim> q, k;
  load(q, s.inputs.q.at(warp_row(), 0));
  load(k, s.inputs.k.at(warp_row(), 0));
  find_scales(s.query_scale + warp_row(), q, rsqrtf(Config::key_dim));
  find_scales(s.key_scale + warp_row(), k, 1.0f);
  __syncthreads();
  for (int left = 0; left <= warp_row(); left += 16) multiply_block<false>(s, q, left);
  for (int left = warp_row(); left < kChunk; left += 16) multiply_block<true>(s, k, left);
}

// One step of forward substitution: x[i] -= products[j][i] * amount, for the rows i below j.
TC_DEVICE void eliminate(float (&x)[kChunk], const float* products, int j, float amount) {
#pragma unroll
  for (int top = 0; top < kChunk; top += 4) {
    if (top + 3 <= j) continue;
    float four[4];
    load(four, products + top);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (top + i > j) x[top + i] = fmaf(-four[i], amount, x[top + i]);
    }
  }
}

// A lane finds the column `First + lane` of both matrices, whose document ends at `end`. The triangular
// system is solved in fp32, because its rounding would compound from row to row. It is solved without the
// decays, which multiply along any path from j to i to the same D_ij, and so can be applied afterwards.
template <int First, class Config>
TC_DEVICE void solve_columns(Storage<Config>& s, const HeadGates& head, int end) {
  auto& results = s.results[warp_index()];
  const int column = First + lane_index();
  const float own_log_decay = head.log_decay[column], own_beta = head.beta[column];
  const uint32_t span = end - column;
  float x[kChunk];
#pragma unroll
  for (int i = First; i < kChunk; ++i) x[i] = i < First + kWarpSize && i == column ? 1.0f : 0.0f;
#pragma unroll
  for (int top = 0; top < kChunk; top += kVectorSize) {
    float inverse[kVectorSize] = {}, scores[kVectorSize] = {};
    if (top >= First) {
      float log_decay[kVectorSize], beta[kVectorSize];
      load(log_decay, head.log_decay + top);
      load(beta, head.beta + top);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const int row = top + i;
        const float between = decay(uint32_t(row - column) < span, log_decay[i] - own_log_decay);
        inverse[i] = x[row] * between;
        scores[i] = s.products[row][column] * own_beta * between;
        eliminate(x, s.products[row], row, x[row] * beta[i]);
      }
    }
    store(results.inverse.pointer(0, top, lane_index(), 0), inverse);
    store(results.scores.pointer(0, top, lane_index(), 0), scores);
  }
}

// `inverse` and `scores` start at the head's record.
template <int First, class Config>
TC_DEVICE void write_columns(Storage<Config>& s, const HeadGates& head, int end, Matrix<bf16> inverse,
                             Matrix<bf16> scores) {
  solve_columns<First>(s, head, end);
  __syncwarp();
  store_tile<kWarpSize>(inverse.at(First, 0), s.results[warp_index()].inverse, kWarpSize, lane_index());
  store_tile<kWarpSize>(scores.at(First, 0), s.results[warp_index()].scores, kWarpSize, lane_index());
  __syncwarp();
}

}  // namespace preparing

template <class Config>
TC_DEVICE void prepare(Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const float> beta,
                       Matrix<const float> g, Matrix<const int32_t> documents, Matrix<float> gates,
                       Matrix<bf16> inverses, Matrix<bf16> scores, int tokens, float lowest_beta) {
  using namespace preparing;
  static_assert(Config::threads == kWarps * kWarpSize && sizeof(Storage<Config>) <= Config::shared_bytes);
  auto& s = shared_storage<Storage<Config>>();
  const int chunk = blockIdx.x / Config::key_heads, key_head = blockIdx.x % Config::key_heads;
  const int first = chunk * kChunk, valid_rows = tokens - first, first_head = key_head * Config::group;
  const int warp = warp_index(), lane = lane_index(), first_record = record_index<Config>(chunk, first_head);
  load_async<Config::threads>(s.inputs.q, q.at(first, key_head * Config::key_dim), valid_rows);
  load_async<Config::threads>(s.inputs.k, k.at(first, key_head * Config::key_dim), valid_rows);
  ptx::cp_async_commit();

  // The left half of the columns costs about three times the right half, so one warp takes all right halves.
  const bool left = warp < kWarps - 1;
  const int column = left ? lane : kWarpSize + lane;
  const int end = column < valid_rows ? documents.row(1)[first + column] - first : column + 1;
  const int starts[2] = {document_start(documents, chunk, lane, tokens),
                         document_start(documents, chunk, kWarpSize + lane, tokens)};
  for (int h = warp; h < Config::group; h += kWarps) {
    const int head = first_head + h;
    read_gates(s.heads[h], beta.at(first, head), g.at(first, head), starts, valid_rows, lowest_beta);
  }
  ptx::cp_async_wait<0>();
  __syncthreads();
  multiply_rows(s);
  __syncthreads();

  for (int h = left ? warp : 0; h < Config::group; h += left ? kWarps - 1 : 1) {
    const int64_t record = first_record + h, top = record * kChunk;
    if (left) {
      write_gates(*reinterpret_cast<Gates*>(gates.row(record)), s, s.heads[h], starts);
      write_columns<0>(s, s.heads[h], end, inverses.at(top, 0), scores.at(top, 0));
    } else {
      write_columns<kWarpSize>(s, s.heads[h], end, inverses.at(top, 0), scores.at(top, 0));
    }
  }
}

}  // namespace tc::delta
