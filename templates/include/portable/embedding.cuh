// The token embedding and its gradient.
//
// The gradient adds each row of dy to its token's row. To do so in a fixed order, positions are first sorted
// by token; a token's rows are then a span of that order, which one block adds up. A token may fill a whole
// sequence, so whole chunks of a long span are added up beforehand, side by side.
#pragma once

#include "common/vector.cuh"
#include "portable/token_sort.cuh"

namespace tc {

// A block copies one token's row.
template <class Config>
TC_DEVICE void embedding(Matrix<bf16> table, const int32_t* tokens, Matrix<bf16> out) {
  constexpr int vectors = ceil_div(Config::width, Config::threads * kVectorSize);
  const bf16* source = table.row(tokens[blockIdx.x]);
  const auto column = [](int vector) { return (vector * Config::threads + threadIdx.x) * kVectorSize; };
  Words<kVectorSize / 2> values[vectors] = {};
#pragma unroll
  for (int v = 0; v < vectors; ++v) {
    if (column(v) < Config::width) values[v].load(source + column(v));
  }
#pragma unroll
  for (int v = 0; v < vectors; ++v) {
    if (column(v) < Config::width) values[v].store(out.row(blockIdx.x) + column(v));
  }
}

// A block rounds one token's row of the master weights.
template <class Config>
TC_DEVICE void embedding(Matrix<float> table, const int32_t* tokens, Matrix<bf16> out) {
  const float* source = table.row(tokens[blockIdx.x]);
  for (int column = threadIdx.x * kVectorSize; column < Config::width; column += Config::threads * kVectorSize) {
    float values[kVectorSize];
    load(values, source + column);
    store(out.row(blockIdx.x) + column, values);
  }
}

// A thread's vector of columns of a sum of rows. Blocks along y share the columns.
template <class Config>
struct RowSum {
  const int column = (blockIdx.y * Config::threads + threadIdx.x) * kVectorSize;
  float sum[kVectorSize] = {};

  // Adds row(i) for i from `first` to `end`, in order, with a batch of loads in flight.
  template <class Row>
  TC_DEVICE void add(int first, int end, Row row) {
    using Vector = Words<kVectorSize * sizeof(*row(0)) / sizeof(uint32_t)>;
    constexpr int batch = Config::batch_bytes / sizeof(Vector);
#pragma unroll 1
    for (; first < end; first += batch) {
      Vector vectors[batch] = {};
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (first + k < end) vectors[k].load(row(first + k) + column);
      }
#pragma unroll
      for (int k = 0; k < batch; ++k) add(vectors[k]);
    }
  }

  TC_DEVICE void add(const Words<kVectorSize>& floats) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum[i] += __uint_as_float(floats.at[i]);
  }

  TC_DEVICE void add(const Words<kVectorSize / 2>& pairs) {
    float values[kVectorSize];
    unpack(values, pairs);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum[i] += values[i];
  }

  TC_DEVICE void add_places(int first, int end, Matrix<bf16> dy, SortedTokens order) {
    add(first, end, [&](int place) { return dy.row(order.position(place)); });
  }
};

// Block x adds up chunk x of the sorted order, if all of it is one token.
template <class Config>
TC_DEVICE void sum_token_chunks(Matrix<bf16> dy, Matrix<int32_t> sorted, Matrix<float> chunk_sums) {
  const SortedTokens order{sorted};
  const int first = blockIdx.x * Config::chunk, end = first + Config::chunk;
  RowSum<Config> total;
  if (total.column >= Config::width || order.token(first) != order.token(end - 1)) return;
  total.add_places(first, end, dy, order);
  store(chunk_sums.row(blockIdx.x) + total.column, total.sum);
}

// Block x adds up the span that starts at place x, if one does. Rows of absent tokens are not touched.
template <class Config>
TC_DEVICE void embedding_grad(Matrix<bf16> dy, Matrix<int32_t> sorted, Matrix<float> chunk_sums,
                              Matrix<float> dtable, int64_t count) {
  constexpr int chunk = Config::chunk;
  const SortedTokens order{sorted};
  const int first = blockIdx.x, token = order.token(first);
  RowSum<Config> total;
  if (total.column >= Config::width || (first > 0 && order.token(first - 1) == token)) return;

  const int end = order.end_of_span(first, count);
  const int first_chunk = ceil_div(first, chunk), end_chunk = max(end / chunk, first_chunk);
  float* destination = dtable.row(token) + total.column;
  if constexpr (Config::accumulate) load(total.sum, destination);
  total.add_places(first, min(first_chunk * chunk, end), dy, order);
  total.add(first_chunk, end_chunk, [&](int index) { return chunk_sums.row(index); });
  total.add_places(end_chunk * chunk, end, dy, order);
  store(destination, total.sum);
}

}  // namespace tc
