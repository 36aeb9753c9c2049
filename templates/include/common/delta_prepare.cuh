// The part of the delta rule that needs no state, for all chunks at once. A block takes one chunk of one key
// head, and writes the gates, the inverse and the scores of each of its value heads.
#pragma once

#include "common/delta_gate_forms.cuh"
#include "common/delta_inverse.cuh"

namespace tc::delta {
namespace preparing {

constexpr int kWarps = kBlocks, kSolvers = kWarps - 1;  // the last warp writes the gates meanwhile
constexpr float kNormEpsilon = 1e-6f;
// Nothing survives this log-decay in fp32. Anything lower would only swamp its neighbours in a running sum.
constexpr float kLowestLogDecay = -160.0f;

template <class Config>
struct Storage {
  union {
    struct {
      KeyTile<Config> q, k;
    } rows;
    Solver solvers[kSolvers];
  };
  KeyHead keys;
  ValueHead heads[ceil_div(Config::group, kWarps) * kWarps];
};

// By one warp, whose lanes hold the gates of the tokens `lane` and `lane + 32`.
TC_DEVICE void keep_gates(ValueHead& head, Gate early, Gate late, const int (&starts)[2], float lowest_beta) {
  float strengths[2] = {early.beta, late.beta}, sums[2] = {early.g * kLog2E, late.g * kLog2E};
  // Not fmaxf, which would hide a NaN.
#pragma unroll
  for (float& sum : sums) sum = sum < kLowestLogDecay ? kLowestLogDecay : sum;
  sum_within_documents(sums, starts);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = half * kWarpSize + lane_index();
    head.beta[i] = strengths[half] < lowest_beta ? lowest_beta : strengths[half];
    head.log_decay[i] = sums[half];
  }
}

// By one warp.
TC_DEVICE void write_gates(Gates& gates, const KeyHead& keys, const ValueHead& head, const int (&starts)[2]) {
  const int last_start = __shfl_sync(kAllLanes, starts[1], kWarpSize - 1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = half * kWarpSize + lane_index();
    const float query_scale = keys.query_scale[i], key_scale = keys.key_scale[i];
    const float log_decay = head.log_decay[i];
    const float carried = decay(starts[half] < 0, log_decay), strength = head.beta[i] * key_scale;
    gates.write[i] = strength * decay(i >= last_start, head.log_decay[kChunk - 1] - log_decay);
    gates.carried[i] = carried;
    gates.query_read[i] = carried * query_scale;
    gates.key_read[i] = carried * key_scale;
    gates.log_decay[i] = log_decay;
    gates.strength[i] = strength;
    gates.query_scale[i] = query_scale;
    gates.key_scale[i] = key_scale;
  }
}

// The product of a warp's 16 rows with themselves. Its diagonal gives the scales that bring them to `length`.
template <int Depth>
TC_DEVICE Block find_scales(float* scales, const Operand<kBlock, Depth>& rows, float length) {
  Block squares;
  squares.fill(0.0f);
  multiply_add<Depth>(squares, rows, rows.transposed());
  const int row = Block::row(0), column = Block::column(0);
  if (row / 2 == column / 2) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float square = row == column ? squares.at[0][slot][2 * slot] : squares.at[0][slot][2 * slot + 1];
      scales[Block::row(slot)] = length * rsqrtf(square + kNormEpsilon);
    }
  }
  return squares;
}

// Fills in the scales and the products. A warp multiplies 16 keys by earlier keys and later queries.
template <class Config>
TC_DEVICE void multiply_rows(KeyHead& keys, KeyTile<Config>& q_tile, KeyTile<Config>& k_tile) {
  const int top = warp_row();
  Operand<kBlock, Config::key_dim> q, k;
  load(q, q_tile.at(top, 0));
  load(k, k_tile.at(top, 0));
  find_scales(keys.query_scale + top, q, rsqrtf(Config::key_dim));
  Block own = find_scales(keys.key_scale + top, k, 1.0f), blocks[kBlocks];
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    blocks[b].fill(0.0f);
    KeyTile<Config>& others = b * kBlock < top ? k_tile : q_tile;
    multiply_add<Config::key_dim>(blocks[b], k, others.at(b * kBlock, 0).transposed());
  }
  __syncthreads();

  const float row_scale[2] = {keys.key_scale[top + Block::row(0)], keys.key_scale[top + Block::row(1)]};
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const bool overlaps = b * kBlock < top;
    blocks[b].for_each_pair([&](float first, float second, int slot, int j) {
      float pair[2];
      load(pair, (overlaps ? keys.key_scale : keys.query_scale) + b * kBlock + j);
      pair[0] *= first * row_scale[slot], pair[1] *= second * row_scale[slot];
      if (overlaps) pair[0] = round_to_tf32(pair[0]), pair[1] = round_to_tf32(pair[1]);
      store(&keys.products[top + Block::row(slot)][b * kBlock + j], pair);
    });
  }
  own.for_each([&](float product, int slot, int j) {
    const float overlap = product * row_scale[slot] * keys.key_scale[top + j];
    if (j < Block::row(slot)) keys.products[top + Block::row(slot)][top + j] = overlap;
  });
}

}  // namespace preparing

// `beta`, `g` and `rest` are the members of a GateInputs.
template <class Config, class Element, class... Rest>
TC_DEVICE void prepare(Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const int32_t> documents,
                       Matrix<float> gates, Matrix<bf16> inverses, Matrix<bf16> scores, int tokens,
                       float lowest_beta, Matrix<Element> beta, Matrix<Element> g, Rest... rest) {
  using namespace preparing;
  static_assert(Config::threads == kWarps * kWarpSize && sizeof(Storage<Config>) <= Config::shared_bytes);
  auto& s = shared_storage<Storage<Config>>();
  const int chunk = blockIdx.x / Config::key_heads, key_head = blockIdx.x % Config::key_heads;
  const int first = chunk * kChunk, valid_rows = tokens - first, first_head = key_head * Config::group;
  const int warp = uniform(warp_index()), token = threadIdx.x % kChunk;
  const int64_t first_record = record_index<Config>(chunk, first_head);
  load_async<Config::threads>(s.rows.q, q.at(first, key_head * Config::key_dim), valid_rows);
  load_async<Config::threads>(s.rows.k, k.at(first, key_head * Config::key_dim), valid_rows);
  ptx::cp_async_commit();

  // No branch stands between these loads, so they all wait for memory together.
  const int end = documents.row(1)[min(first + token, tokens - 1)];
  const int starts[2] = {document_start(documents, chunk, lane_index(), tokens),
                         document_start(documents, chunk, kWarpSize + lane_index(), tokens)};
  const GateInputs<Element> given = {beta, g, rest...};
#pragma unroll
  for (int h = 0; h < Config::group; h += kWarps) {
    const int head = first_head + min(h + warp, Config::group - 1);
    const auto early = given.read(min(first + lane_index(), tokens - 1), head);
    const auto late = given.read(min(first + kWarpSize + lane_index(), tokens - 1), head);
    keep_gates(s.heads[h + warp], early, late, starts, lowest_beta);
  }
  if (threadIdx.x < kChunk) s.keys.spans[token] = max(end - first - token, 1);
  ptx::cp_async_wait<0>();
  __syncthreads();
  multiply_rows<Config>(s.keys, s.rows.q, s.rows.k);
  __syncthreads();

  if (warp == kSolvers) {
    for (int h = 0; h < Config::group; ++h) {
      write_gates(*reinterpret_cast<Gates*>(gates.row(first_record + h)), s.keys, s.heads[h], starts);
    }
  } else {
    for (int h = warp; h < Config::group; h += kSolvers) {
      const int64_t top = (first_record + h) * kChunk;
      s.solvers[warp].solve(s.keys, s.heads[h], inverses.at(top, 0), scores.at(top, 0));
    }
  }
}

}  // namespace tc::delta
