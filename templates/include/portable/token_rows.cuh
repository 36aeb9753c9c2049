// Trained rows for a few tokens of a frozen embedding or head, as ops/token_rows.py describes them.
#pragma once

#include "common/vector.cuh"

namespace tc {

// out[row][column] = value(row, column), where a thread takes an element.
template <class Config, class Value>
TC_DEVICE void fill_elements(Matrix<bf16> out, int64_t size, Value value) {
  const int64_t element = int64_t{blockIdx.x} * Config::threads + threadIdx.x;
  const int row = element / Config::width, column = element % Config::width;
  if (element < size) out.row(row)[column] = __float2bfloat16_rn(value(row, column));
}

template <class Config>
TC_DEVICE void one_hot(const int32_t* ids, const int32_t* tokens, Matrix<bf16> out, int64_t size) {
  fill_elements<Config>(out, size, [&](int row, int column) {
    return float((Config::of_tokens ? tokens[row] : row) == ids[column]);
  });
}

template <class Config>
TC_DEVICE void row_changes(Matrix<const bf16> rows, const int32_t* ids, Matrix<const bf16> table,
                           Matrix<bf16> out, int64_t size) {
  fill_elements<Config>(out, size, [&](int row, int column) {
    return __bfloat162float(rows.row(row)[column]) - __bfloat162float(table.row(ids[row])[column]);
  });
}

// A block takes a token.
template <class Config>
TC_DEVICE void with_trained_rows(Matrix<const bf16> rows, const int32_t* ids, Matrix<const bf16> x,
                                 const int32_t* tokens, Matrix<bf16> out, int64_t) {
  const bf16* source = x.row(blockIdx.x);
  for (int i = Config::ids - 1; i >= 0; --i) {
    if (ids[i] == tokens[blockIdx.x]) source = rows.row(i);
  }
  if (source == out.row(blockIdx.x)) return;
  for (int column = threadIdx.x; column < Config::width; column += Config::threads) {
    out.row(blockIdx.x)[column] = source[column];
  }
}

}  // namespace tc
