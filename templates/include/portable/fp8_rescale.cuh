// Applies an fp8 matmul's scales, or undoes them, outside the kernel that forms its sums.
#pragma once

#include "common/vector.cuh"

namespace tc {

// Scales the sums that cuBLASLt has formed, and adds any addend. `out` may be `sums` or `addend`. Unless
// `scale_columns`, all columns share one scale.
template <class Config, class T>
TC_DEVICE void rescale(Matrix<T> sums, const float* row_scales, const float* column_scales, Matrix<T> addend,
                       Matrix<T> out, int64_t rows, int64_t vectors_per_row) {
  const int64_t vector = int64_t{blockIdx.x} * Config::threads + threadIdx.x;
  const int64_t row = vector / vectors_per_row, column = (vector - row * vectors_per_row) * kVectorSize;
  if (row >= rows) return;
  float values[kVectorSize], of_column[kVectorSize], terms[kVectorSize];
  load(values, sums.row(row) + column);
  if constexpr (Config::scale_columns) load(of_column, column_scales + column);
  if constexpr (Config::add) load(terms, addend.row(row) + column);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    values[i] = values[i] * row_scales[row] * (Config::scale_columns ? of_column[i] : *column_scales);
    if constexpr (Config::add) values[i] += terms[i];
  }
  store(out.row(row) + column, values);
}

// What `rescale` would have applied, for a kernel that reads the sums itself. Config::pending counts these
// operands: none, if the matrix is a finished result; the scales; or the addend too.
template <class Config>
struct Pending {
  static constexpr bool scales = Config::pending > 0, adds = Config::pending > 2;
  const float* row_scales;
  float weight_scale;
  Matrix<const bf16> addend;

  template <int N>
  struct Sums {
    Words<N / 2> sums, terms;
    float row_scale;
  };

  TC_DEVICE Pending(const float* row_scales, const float* weight_scale, Matrix<const bf16> addend)
      : row_scales(row_scales), weight_scale(scales ? *weight_scale : 1.0f), addend(addend) {}

  template <int N>
  TC_DEVICE Sums<N> read(Matrix<const bf16> matrix, int row, int column) const {
    Sums<N> loaded = {};
    loaded.sums.load(matrix.row(row) + column);
    if constexpr (adds) loaded.terms.load(addend.row(row) + column);
    if constexpr (scales) loaded.row_scale = row_scales[row];
    return loaded;
  }

  TC_DEVICE float scaled(float sum, float row_scale, float term) const {
    const float value = sum * row_scale * weight_scale;
    return adds ? value + term : value;
  }

  // In bf16, as `rescale` would have stored them.
  template <int N>
  TC_DEVICE Words<N / 2> scaled(const Sums<N>& loaded) const {
    if constexpr (!scales) return loaded.sums;
    float values[N], terms[N];
    unpack(values, loaded.sums);
    unpack(terms, loaded.terms);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = scaled(values[i], loaded.row_scale, terms[i]);
    return pack(values);
  }
};

// Divides the thin operand of an fp8 matmul by the scales that will multiply the matmul's sums. They are
// taken one at a time: a row of zeros has the least scale there is, and the two together would underflow.
// With `offsets`, each group of rows has its own weight scale.
template <class Config, class... Offsets>
TC_DEVICE void unscale(Matrix<const bf16> thin, const float* row_scales, const float* weight_scales,
                       Matrix<bf16> out, int rows, Offsets... offsets) {
  const int64_t element = int64_t{blockIdx.x} * Config::threads + threadIdx.x;
  const int row = element / Config::columns, column = element % Config::columns;
  if (row >= rows) return;
  float value[1];
  load(value, thin.row(row) + column);
  const int group = (0 + ... + group_of(row, offsets, Config::groups));
  value[0] = value[0] / row_scales[row] / weight_scales[group];
  store(out.row(row) + column, value);
}

}  // namespace tc
