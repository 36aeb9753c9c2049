// Stands in for templates/include/common/ptx.cuh.
#pragma once

#include "common/types.cuh"

namespace tc::ptx {

using emulator::cp_async_commit;
using emulator::dynamic_shared;
using emulator::shared_address;
using emulator::transpose_8x8;

inline float flush_subnormal(float x) { return fabsf(x) < __FLT_MIN__ ? 0.0f * x : x; }
inline float exp2(float x) { return flush_subnormal(exp2f(x)); }
inline float log2(float x) { return log2f(flush_subnormal(x)); }
inline float reciprocal(float x) { return flush_subnormal(1.0f / flush_subnormal(x)); }

inline uint32_t to_fp8(float x, int fraction_bits, int least_exponent, float largest) {
  const uint32_t sign = __float_as_uint(x) >> 31 << 7;
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), largest);
  const int exponent = max(int(__float_as_uint(magnitude) >> 23) - 127, least_exponent);
  const int significand = rintf(magnitude * exp2f(fraction_bits - exponent));
  return sign | (((exponent - least_exponent) << fraction_bits) + significand);
}

inline uint32_t pack_e4m3(float a, float b) { return to_fp8(a, 3, -6, 448) | to_fp8(b, 3, -6, 448) << 8; }
inline uint32_t pack_e5m2(float a, float b) { return to_fp8(a, 2, -14, 57344) | to_fp8(b, 2, -14, 57344) << 8; }

inline uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  const auto half = [](uint32_t x, uint32_t y) {
    const uint32_t larger = max(x & 0x7fff, y & 0x7fff);
    return larger > 0x7f80 ? 0x7fff : larger | ((x ^ y) & 0x8000);
  };
  return half(a, b) | half(a >> 16, b >> 16) << 16;
}

inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(d, a, b0, b1, false);
}

// Exact, as two multiplications in bf16: of each register's low two values, and of its high two.
inline void mma_e4m3(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const auto widened = [](uint32_t bits) {
    const float magnitude = (bits & 0x7f) == 0x7f ? __builtin_nanf("") : __uint_as_float((bits & 0x7f) << 20);
    return __float_as_uint(magnitude * 0x1p120f) >> 16 | (bits & 0x80) << 8;
  };
  for (int shift = 0; shift < 32; shift += 16) {
    const auto pair = [&](uint32_t four) { return widened(four >> shift) | widened(four >> (shift + 8)) << 16; };
    const uint32_t pairs[4] = {pair(a[0]), pair(a[1]), pair(a[2]), pair(a[3])};
    mma_bf16(d, pairs, pair(b0), pair(b1));
  }
}

inline void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(d, a, b0, b1, true);
}

inline void ldmatrix(uint32_t (&out)[4], const void* row) { emulator::ldmatrix(out, row, false); }
inline void ldmatrix_transposed(uint32_t (&out)[4], const void* row) { emulator::ldmatrix(out, row, true); }

inline void cp_async(void* shared, const void* global, bool valid = true) {
  emulator::cp_async(shared, global, 16, valid);
}

template <int Pending>
void cp_async_wait() { emulator::cp_async_wait(Pending); }

inline void barrier_sync(int id, int threads) { emulator::barrier(id, threads, true); }
inline void barrier_arrive(int id, int threads) { emulator::barrier(id, threads, false); }

}  // namespace tc::ptx
