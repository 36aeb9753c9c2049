// An FP8 checkpoint's matrix under one scale, or one for each expert. ops/fp8/requantise.py has the same bits.
#pragma once

#include "portable/dequantise.cuh"
#include "portable/fp8_weights.cuh"

namespace tc {

// A block of threads takes an expert. Its blocks' scales bound its weights, which need not be read.
template <class Config>
TC_DEVICE void scale_of_blocks(Matrix<float> blocks, const double* settings, const int64_t* seed, float* scales,
                               uint32_t salt) {
  float largest = 0;
  for (int i = threadIdx.x; i < Config::rows * Config::columns; i += Config::threads) {
    const float* row = blocks.row(blockIdx.x * Config::rows + i / Config::columns);
    largest = fmaxf(largest, fabsf(row[i % Config::columns]));
  }
  const uint32_t bits = scale_bits(__float_as_uint(block_max<Config::threads>(largest) * Config::bound));
  if (threadIdx.x == 0) scales[blockIdx.x] = __uint_as_float(bits | stretch_bits(settings, seed, salt));
}

template <class Config>
TC_DEVICE void requantise(Matrix<e4m3> values, Matrix<float> scales, Matrix<e4m3> out, const float* out_scales,
                          uint32_t expert_rows, int64_t rows) {
  for_each_widened<Config>(values, scales, rows, [&](uint32_t row, uint32_t column, const auto& wide) {
    const float inverse = 1.0f / out_scales[row / expert_rows];
    Words<kVectorSize / 4> bytes;
#pragma unroll
    for (int i = 0; i < kVectorSize; i += 4) {
      bytes.at[i / 4] =
          pack_e4m3(wide[i] * inverse, wide[i + 1] * inverse, wide[i + 2] * inverse, wide[i + 3] * inverse);
    }
    bytes.store(out.row(row) + column);
  });
}

}  // namespace tc
