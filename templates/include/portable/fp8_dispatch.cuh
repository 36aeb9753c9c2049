// What the experts' fp8 matmuls need of their tokens: each row's scale, and a transposed copy of the rows.
#pragma once

#include "portable/fp8_quantise.cuh"

namespace tc {

// The transposed E4M3 copy of x's rows at `sources`, with zeros where that is negative. Blocks go down
// a stripe a few tiles wide before they start the next, so that a token's later copies may be in L2.
template <class Config>
TC_DEVICE void quantise_gathered(Matrix<const bf16> x, const float* scales, const int32_t* sources,
                                 Matrix<e4m3> transposed, int rows, int columns) {
  constexpr int stripe = Config::stripe;
  const ThreadTile own(blockIdx.x / stripe, blockIdx.y * stripe + blockIdx.x % stripe);
  if (own.row >= rows || own.column >= columns) return;
  Words<ThreadTile::rows> tokens;
  tokens.load(sources + own.row);
  Vector packed[ThreadTile::rows] = {};
#pragma unroll
  for (int i = 0; i < ThreadTile::rows; ++i) {
    if (const int32_t token = tokens.at[i]; token >= 0) packed[i].load(x.row(token) + own.column);
  }
  store_copies<Config>(packed, own, nullptr, scales, {}, transposed);
}

template <class Config>
TC_DEVICE void gather_scales(const float* of_tokens, const int32_t* sources, float* of_rows, int rows) {
  const int row = blockIdx.x * Config::threads + threadIdx.x;
  if (row < rows) of_rows[row] = sources[row] < 0 ? 1.0f : of_tokens[sources[row]];
}

}  // namespace tc
