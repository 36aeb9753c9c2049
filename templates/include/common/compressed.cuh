// Sixteen values in sixteen bytes. ops/fp8/compressed.py has the same arithmetic in NumPy.
//
// A byte holds a multiple of the group's step, offset by 64, under one bit of that step, which is a bf16. So
// a thread needs no neighbour's values to choose a scale, and no second tensor to keep it in.
#pragma once

#include "common/fp8.cuh"

namespace tc {

struct Compressed {
  static constexpr uint32_t kStepBits = 0x80808080;
  Words<4> words;

  // `pair(i)` is the i-th two values, in bf16.
  template <class Pair>
  static TC_DEVICE Compressed of(Pair pair) {
    uint32_t largest = pair(0);
#pragma unroll
    for (int i = 1; i < 8; ++i) largest = ptx::larger_magnitudes(largest, pair(i));
    const uint32_t step = pack(fmaf(__uint_as_float(larger_of_pair(largest)), 1.0f / 63, 0x1p-126f), 0.0f);
    const float inverse = ptx::reciprocal(unpack(step).x);
    // Beside 2^23 a float has no fraction, so the addition rounds, and leaves the integer in the low byte.
    const auto two = [&](int i) {
      const auto bits = [&](float value) { return __float_as_uint(fmaf(value, inverse, 0x1p23f + 64)); };
      return __byte_perm(bits(unpack(pair(i)).x), bits(unpack(pair(i)).y), 0x40);
    };
    const uint32_t nibbles = step | step << 20;  // one in the high half of each byte
    Compressed group;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      group.words.at[i] = __byte_perm(two(2 * i), two(2 * i + 1), 0x5410) | (nibbles << i & kStepBits);
    }
    return group;
  }

  TC_DEVICE float step() const {
    uint32_t nibbles = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) nibbles |= (words.at[i] & kStepBits) >> i;
    return unpack(nibbles | nibbles >> 20).x;
  }

  TC_DEVICE float2 pair(int i, float step) const {
    const auto value = [&](int byte) {  // a fraction under the exponent of 128
      const uint32_t bits = __byte_perm(words.at[i / 2] & ~kStepBits, 0x43000000, 0x7044 + (byte << 8));
      return fmaf(__uint_as_float(bits), step, -192 * step);
    };
    return make_float2(value(i % 2 * 2), value(i % 2 * 2 + 1));
  }
};

}  // namespace tc
