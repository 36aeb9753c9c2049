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

// The grid is (half tile, query head).
template <class Config>
TC_DEVICE void query_statistics(Matrix<const bf16> out, Matrix<const bf16> dout,
                                Matrix<const float> logsumexp, Matrix<float> statistics, int tokens) {
  constexpr int lanes = Config::threads / kHalf;  // to a query
  const int row = threadIdx.x / lanes, query = blockIdx.x * kHalf + row, head = blockIdx.y;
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
  if (threadIdx.x % lanes == 0) {
    QueryStatistics& result = reinterpret_cast<QueryStatistics*>(statistics.row(head))[blockIdx.x];
    result.exponent[row] = query < tokens ? logsumexp.row(head)[query] * kLog2E : 0.0f;
    result.mean[row] = mean;
  }
}

}  // namespace tc::attention
