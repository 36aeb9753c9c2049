// Sums across blocks, in a fixed order: a first kernel leaves a partial sum for each block, and a second
// adds those up.
#pragma once

#include "common/reduce.cuh"

namespace tc {

// The sum of terms[i * pitch] for i = first, first + Stride, ... below `end`, with `Batch` loads in flight.
template <int Stride, int Batch, bool Squares = false, class T>
TC_DEVICE T strided_sum(const T* terms, int first, int end, int64_t pitch = 1) {
  T sum = 0;
  for (; first < end; first += Stride * Batch) {
    T values[Batch];
#pragma unroll
    for (int k = 0, i = first; k < Batch; ++k, i += Stride) values[k] = i < end ? terms[i * pitch] : 0;
#pragma unroll
    for (T value : values) sum += Squares ? value * value : value;
  }
  return sum;
}

// partials[block] = the sum over every `gridDim.x`-th tile of x. Only a thread's few terms of one tile are
// added in fp32. Loads are of single floats, so x may start anywhere and its sum does not depend on where.
template <class Config>
TC_DEVICE void sum_tiles(const float* x, double* partials, int64_t size) {
  constexpr int tile = Config::threads * Config::depth;
  double sum = 0.0;
  for (int64_t start = int64_t{blockIdx.x} * tile; start < size; start += int64_t{gridDim.x} * tile) {
    const int length = size - start < tile ? size - start : tile;
    sum += strided_sum<Config::threads, Config::depth, Config::squares>(x + start, threadIdx.x, length);
  }
  sum = block_sum<Config::threads>(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// One block.
template <class Config>
TC_DEVICE void sum_partials(const double* partials, float* total, int64_t count) {
  constexpr int threads = Config::threads;
  const double sum = block_sum<threads>(strided_sum<threads, 4>(partials, threadIdx.x, count));
  if (threadIdx.x == 0) *total = Config::accumulate ? *total + sum : sum;
}

// sums[column] = the sum of that column of `terms`, [rows, columns]. A block takes `strip` columns, and its
// groups of `strip` threads share out the rows.
template <class Config>
TC_DEVICE void sum_columns(Matrix<float> terms, float* sums, int64_t rows, int64_t columns) {
  constexpr int strip = Config::strip, groups = Config::threads / strip;
  __shared__ float of_group[groups][strip];
  const int group = threadIdx.x / strip, place = threadIdx.x % strip, column = blockIdx.x * strip + place;
  if (column < columns) {
    of_group[group][place] = strided_sum<groups, 16>(terms.data + column, group, rows, terms.pitch);
  }
  __syncthreads();
  if (group == 0 && column < columns) {
    sums[column] = strided_sum<1, groups>(of_group[0] + place, 0, groups, strip);
  }
}

}  // namespace tc
