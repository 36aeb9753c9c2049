// Keeps a long sum of fp8 products exact enough.
//
// The tensor cores keep only about 14 bits of an fp8 sum and truncate the rest. The registers have no room
// for a second fp32 accumulator, but they have for a bf16 one. So now and then the sums' leading bits move
// there, and the matmuls go on with the remainder.
#pragma once

#include "sm90/tile.cuh"

namespace tc::sm90 {

struct LeadingBits {
  using Sums = Accumulator<16, 256>;
  uint32_t pairs[256 / 8][2] = {};

  // No matmul may be in flight. What it leaves depends only on the whole sums.
  TC_DEVICE void take_from(Sums& sums) {
    for_each_whole_pair(sums, [&](float& first, float& second, uint32_t& pair, int, int) {
      pair = pack(first, second);
      first -= unpack(pair).x, second -= unpack(pair).y;
    });
    pin(sums);
  }

  // Makes the sums whole, and calls visit(first, second, their leading bits, slot, column) for each pair.
  template <class Visit>
  TC_DEVICE void for_each_whole_pair(Sums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < 256 / 4; ++i) {
      float &first = sums.at[0][i / 2][i % 2 * 2], &second = sums.at[0][i / 2][i % 2 * 2 + 1];
      uint32_t& pair = pairs[i / 2][i % 2];
      first += unpack(pair).x, second += unpack(pair).y;
      visit(first, second, pair, i % 2, Sums::column(i / 2));
    }
  }

  TC_DEVICE void give_back(Sums& sums) {
    for_each_whole_pair(sums, [](float&, float&, uint32_t&, int, int) {});
  }
};

}  // namespace tc::sm90
