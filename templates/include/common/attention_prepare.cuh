// The two small kernels that open attention's backward pass, in both tiers.
#pragma once

#include "common/attention_chunks.cuh"

namespace tc::attention {

// Fills each chunk with as many tiles as `capacity` slots hold. One warp. The launches that follow are
// enough for a row that is one document; shorter documents leave the later ones nothing to do.
template <class Config>
TC_DEVICE void plan_chunks(Matrix<const int32_t> documents, Matrix<int32_t> table, int tokens, int capacity,
                           int chunks) {
  static_assert(Config::threads == kWarpSize);
  constexpr int span = Config::span;
  const Plan plan{table};
  const int tiles = ceil_div(tokens, kTile);
  const bool writes = lane_index() == 0;
  int chunk = 0, used = 0;
  if (writes) plan.bound(0) = tiles;
  for (int last = tiles - 1; last >= 0; last -= kWarpSize) {
    const int own_start = documents.row(0)[max(last - lane_index(), 0) * kTile];
    for (int tile = last; tile > max(last - kWarpSize, -1); --tile) {
      const int first_block = __shfl_sync(kAllLanes, own_start, last - tile) / (span * kTile) * span;
      const int blocks = (tile / span + 1) * span - first_block;
      if (used + blocks > capacity) {
        ++chunk, used = 0;
        if (writes) plan.bound(chunk) = tile + 1;
      }
      if (writes) plan.origin(tile) = used - first_block;
      used += blocks;
    }
  }
  for (int spare = chunk + 1 + lane_index(); spare <= chunks; spare += kWarpSize) plan.bound(spare) = 0;
}

// Writes each query's two offsets. The grid is (half tile, query head).
template <class Config>
TC_DEVICE void query_offsets(Matrix<const bf16> out, Matrix<const bf16> dout, Matrix<const float> logsumexp,
                             Matrix<bf16> offsets, int tokens) {
  constexpr int lanes = Config::threads / kHalf;  // to a query
  const int query = blockIdx.x * kHalf + threadIdx.x / lanes, head = blockIdx.y;
  float mean = 0.0f;
#pragma unroll
  for (int first = 0; first < Config::head_dim; first += lanes * kVectorSize) {
    const int feature = first + threadIdx.x % lanes * kVectorSize;
    if (query >= tokens || feature >= Config::head_dim) break;
    float values[kVectorSize], gradients[kVectorSize];
    load(values, out.row(query) + head * Config::head_dim + feature);
    load(gradients, dout.row(query) + head * Config::head_dim + feature);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) mean = fmaf(values[i], gradients[i], mean);
  }
  mean = warp_sum<lanes>(mean);
  if (threadIdx.x % lanes != 0) return;

  float rests[2], terms[2 * kOffsetTerms];
  rests[kOfScores] = query < tokens ? -logsumexp.row(head)[query] / Config::scale : 0.0f;
  rests[kOfDweights] = -mean;
#pragma unroll
  for (int i = 0; i < 2 * kOffsetTerms; ++i) {
    terms[i] = round_to_bf16(rests[i / kOffsetTerms]);
    rests[i / kOffsetTerms] -= terms[i];
  }
  store(offsets_of(offsets, head, query), terms);
}

}  // namespace tc::attention
