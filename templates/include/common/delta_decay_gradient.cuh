// dg for one chunk of one head. A token's g is part of every decay that spans it, so its gradient is the sum,
// over those decays, of the gradient of their logarithm. Decays that span no token never enter, which keeps
// dg accurate even when it is many orders of magnitude below the other gradients.
#pragma once

#include "common/delta_chunk.cuh"

namespace tc::delta::differentiating {

constexpr int kWarps = 8;

// This thread's part of the sum of two tiles' elementwise product.
template <int Threads, class Tile>
TC_DEVICE float partial_dot(const Tile& a, const Tile& b) {
  static_assert(Tile::bytes % (Threads * kVectorBytes) == 0);
  float sums[2] = {};
#pragma unroll
  for (int first = 0; first < Tile::bytes; first += Threads * kVectorBytes) {
    float x[kVectorSize], y[kVectorSize];
    load(x, reinterpret_cast<const bf16*>(a.storage + first) + threadIdx.x * kVectorSize);
    load(y, reinterpret_cast<const bf16*>(b.storage + first) + threadIdx.x * kVectorSize);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sums[i % 2] += x[i] * y[i];
  }
  return sums[0] + sums[1];
}

// Sums an accumulator's columns down a warp's rows. Each round halves the blocks that a lane is left with,
// until `sums[0]` holds the columns 2 * lane and the next.
template <int Blocks = kChunk / 16>
TC_DEVICE void sum_columns(float (&sums)[kChunk / 8][2]) {
  const bool upper = lane_index() & 4 * Blocks;
#pragma unroll
  for (int i = 0; i < 2 * Blocks; ++i) {
    const float low = sums[i / 2][i % 2], high = sums[Blocks + i / 2][i % 2];
    sums[i / 2][i % 2] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 4 * Blocks);
  }
  if constexpr (Blocks > 1) sum_columns<Blocks / 2>(sums);
}

struct alignas(16) DecayTerms {
  // Decays that begin after a token count for all later tokens, until they end at one and are taken out again.
  float begun[kWarps][kChunk];
  float begun_less_ended[2][kChunk];  // by warpgroup; these begin at a write, and last to the chunk's end
  float from_start[2][kChunk];        // by warpgroup: decays from the chunk's start to a token
  float across[kWarps];
  float dbeta[kChunk];

  // By every thread, with its own part of each sum.
  TC_DEVICE void record(float (&columns)[kChunk / 8][2], const float (&read)[2], const float (&written)[2],
                        float carried) {
    sum_columns(columns);
    store(begun[warp_index()] + 2 * lane_index(), columns[0]);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int warpgroup = threadIdx.x / kWarpgroup, i = warp_row() + Accumulator<16, kChunk>::row(slot);
      const float read_sum = warp_sum<4>(read[slot]), written_sum = warp_sum<4>(written[slot]);
      if (lane_index() % 4 == 0) from_start[warpgroup][i] = read_sum, begun_less_ended[warpgroup][i] = written_sum;
    }
    carried = warp_sum(carried);
    if (lane_index() == 0) across[warp_index()] = carried;
  }

  // By one warp, after a barrier. The matrices start at the chunk's first token and at the head.
  TC_DEVICE void write(Matrix<float> dbeta_out, Matrix<float> dg, const int (&starts)[2], int valid_rows) const {
    const int lane = lane_index();
    float open[2], later[2], whole = 0.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = half * kWarpSize + lane, before = max(i - 1, 0), mirrored = kChunk - 1 - i;
      float sum = begun_less_ended[0][before] + begun_less_ended[1][before];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += begun[warp][before];
      open[half] = i > max(starts[half], 0) ? sum : 0.0f;
      later[half] = from_start[0][mirrored] + from_start[1][mirrored];
    }
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) whole += across[warp];
    sum_within_documents(open, starts);
    sum_within_documents(later, {0, 0});  // later documents add only zeros
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = half * kWarpSize + lane;
      const float from_here_on = __shfl_sync(kAllLanes, later[1 - half], kWarpSize - 1 - lane);
      if (i < valid_rows) *dg.row(i) = open[half] + from_here_on + whole, *dbeta_out.row(i) = dbeta[i];
    }
  }
};

}  // namespace tc::delta::differentiating
