// E4M3 weights times their blocks' scales. It needs no fp8 instruction, so it runs on Ampere too.
#pragma once

#include "common/vector.cuh"

namespace tc {

// The E4M3 value in a word's highest byte. Its bits move to their places in a float, whose exponent's bias
// is 120 more; subnormals stay subnormal until the multiplication. The loader has refused NaN.
TC_DEVICE float e4m3_value(uint32_t word) {
  return __uint_as_float(static_cast<int32_t>(word) >> 4 & 0x87f00000) * 0x1p120f;
}

// Calls `use(row, column, vector)` with the widened values of each of this thread's few vectors.
// It loads them all before any is used.
template <class Config, class Use>
TC_DEVICE void for_each_widened(Matrix<e4m3> values, Matrix<float> scales, int64_t rows, Use use) {
  constexpr uint32_t per_row = Config::width / kVectorSize;
  const uint32_t first = blockIdx.x * Config::threads * Config::vectors + threadIdx.x;
  Words<kVectorSize / 4> bytes[Config::vectors];
  float factors[Config::vectors];
#pragma unroll
  for (int i = 0; i < Config::vectors; ++i) {
    const uint32_t vector = first + i * Config::threads;
    const uint32_t row = vector / per_row, column = vector % per_row * kVectorSize;
    if (row >= rows) break;
    bytes[i].load(values.row(row) + column);
    factors[i] = scales.row(row / Config::block_height)[column / Config::block_width];
  }
#pragma unroll
  for (int i = 0; i < Config::vectors; ++i) {
    const uint32_t vector = first + i * Config::threads;
    const uint32_t row = vector / per_row, column = vector % per_row * kVectorSize;
    if (row >= rows) break;
    float wide[kVectorSize];
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) {
      wide[j] = e4m3_value(bytes[i].at[j / 4] << (24 - j % 4 * 8)) * factors[i];
    }
    use(row, column, wide);
  }
}

template <class Config>
TC_DEVICE void dequantise(Matrix<e4m3> values, Matrix<float> scales, Matrix<bf16> out, int64_t rows) {
  for_each_widened<Config>(values, scales, rows, [&](uint32_t row, uint32_t column, const auto& wide) {
    store(out.row(row) + column, wide);
  });
}

}  // namespace tc
