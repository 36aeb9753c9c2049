// The token embedding and its gradient.
//
// The gradient adds each row of dy to its token's row. To do so in a fixed order, positions are first sorted
// by token; a token's rows are then a span of that order, which one block adds up. A token may fill a whole
// sequence, so whole chunks of a long span are added up beforehand, side by side.
#pragma once

#include "common/vector.cuh"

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

// The positions in order of token, and of position among equal tokens.
struct SortedTokens {
  Matrix<int32_t> rows;  // [2, count]

  TC_DEVICE int32_t& token(int place) const { return rows.row(0)[place]; }
  TC_DEVICE int32_t& position(int place) const { return rows.row(1)[place]; }

  // One past the last place with the token of `first`. Most spans are short, so the search starts near.
  TC_DEVICE int end_of_span(int first, int count) const {
    const int32_t wanted = token(first);
    const auto inside = [&](int place) { return place < count && token(place) == wanted; };
    int last = first, step = 1;
    for (; inside(last + step); step *= 2) last += step;
    for (step /= 2; step > 0; step /= 2) last += inside(last + step) ? step : 0;
    return last + 1;
  }
};

// A thread finds its position's place by counting those that come before it. That is quadratic, but it needs
// no exchange among blocks, and costs far less than attention over the same tokens does.
template <class Config>
TC_DEVICE void sort_tokens(const int32_t* tokens, Matrix<int32_t> sorted, int64_t count) {
  constexpr int threads = Config::threads, tile_size = 8 * threads;
  __shared__ __align__(kVectorBytes) int32_t tile[tile_size];
  const int block_start = blockIdx.x * threads, position = block_start + threadIdx.x;
  const int32_t mine = position < count ? tokens[position] : 0;
  int place = 0;
  for (int start = 0; start < count; start += tile_size) {
    __syncthreads();
#pragma unroll
    for (int i = threadIdx.x; i < tile_size; i += threads) {
      tile[i] = start + i < count ? tokens[start + i] : INT32_MAX;
    }
    __syncthreads();
    for (int part = 0; part < tile_size && start + part < count; part += threads) {
      // An equal token comes before this one if it is in an earlier block, or earlier in this block.
      const int32_t bound = mine + (start + part < block_start);
#pragma unroll 32
      for (int i = 0; i < threads; ++i) place += static_cast<uint32_t>(tile[part + i] - bound) >> 31;
      if (start + part == block_start) {
        for (int i = 0; i < threadIdx.x; ++i) place += tile[part + i] == mine;
      }
    }
  }
  if (position < count) {
    SortedTokens{sorted}.token(place) = mine;
    SortedTokens{sorted}.position(place) = position;
  }
}

// A thread's vector of columns of a sum of rows. Blocks along y share the columns.
template <class Config>
struct RowSum {
  const int column = (blockIdx.y * Config::threads + threadIdx.x) * kVectorSize;
  float sum[kVectorSize] = {};

  // Adds row(i) for i from `first` to `end`, in order, with several loads in flight.
  template <class Row>
  TC_DEVICE void add(int first, int end, Row row) {
    constexpr int batch = 4;
    for (; first < end; first += batch) {
      float values[batch][kVectorSize] = {};
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (first + k < end) load(values[k], row(first + k) + column);
      }
#pragma unroll
      for (int k = 0; k < batch; ++k) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) sum[i] += values[k][i];
      }
    }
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
