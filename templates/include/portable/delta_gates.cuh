// Gated DeltaNet's gates: beta = sigmoid(b) and g = -exp(a_log) * softplus(a + dt_bias), with ba = [b | a].
// They are small and have any number of heads, so elements are moved one by one. A thread takes one head of a
// strip of tokens, and loads all of it first: the kernels are too short to hide a second wait for memory.
//
// Config: heads, strip.
#pragma once

#include "common/reduce.cuh"

namespace tc::delta_gates {

// Keeps its relative accuracy for very negative x, which is where the slowest decays come from.
TC_DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(fast_exp(-fabsf(x))); }

template <class Config>
struct Strip {
  static constexpr int size = Config::strip;
  const uint32_t thread = blockIdx.x * Config::threads + threadIdx.x;
  const int index = thread / Config::heads, head = thread % Config::heads, first = index * size;
  const int count;  // at most 0 in the threads beyond the last strip

  TC_DEVICE explicit Strip(int tokens) : count(min(tokens - first, size)) {}

  // Beyond the row's end, the last token again.
  template <class T>
  TC_DEVICE void load(float (&values)[size], Matrix<const T> matrix, int column) const {
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] = float(matrix.row(first + min(i, count - 1))[column]);
  }
};

template <class Config>
TC_DEVICE void forward(Matrix<const bf16> ba, const bf16* a_log, const bf16* dt_bias, Matrix<float> beta,
                       Matrix<float> g, int tokens) {
  const Strip<Config> strip(tokens);
  if (strip.count <= 0) return;
  const int head = strip.head;
  float b[Config::strip], a[Config::strip];
  strip.load(b, ba, head), strip.load(a, ba, Config::heads + head);
  const float rate = -expf(__bfloat162float(a_log[head])), bias = __bfloat162float(dt_bias[head]);
#pragma unroll
  for (int i = 0; i < Config::strip; ++i) {
    if (i == strip.count) break;
    beta.row(strip.first + i)[head] = sigmoid(b[i]);
    g.row(strip.first + i)[head] = rate * softplus(a[i] + bias);
  }
}

// partial_sums[strip] is a strip of tokens' share of [da_log | ddt_bias].
template <class Config>
TC_DEVICE void backward(Matrix<const bf16> ba, const bf16* a_log, const bf16* dt_bias,
                        Matrix<const float> dbeta, Matrix<const float> dg, Matrix<bf16> dba,
                        Matrix<float> partial_sums, int tokens) {
  const Strip<Config> strip(tokens);
  if (strip.count <= 0) return;
  const int head = strip.head;
  float b[Config::strip], a[Config::strip], dbetas[Config::strip], dgs[Config::strip];
  strip.load(b, ba, head), strip.load(a, ba, Config::heads + head);
  strip.load(dbetas, dbeta, head), strip.load(dgs, dg, head);
  const float rate = -expf(__bfloat162float(a_log[head])), bias = __bfloat162float(dt_bias[head]);
  float da_log = 0.0f, ddt_bias = 0.0f;
#pragma unroll
  for (int i = 0; i < Config::strip; ++i) {
    if (i == strip.count) break;
    const float dsoftplus = rate * dgs[i], da = dsoftplus * sigmoid(a[i] + bias);
    bf16* row = dba.row(strip.first + i);
    row[head] = __float2bfloat16_rn(dbetas[i] * sigmoid(b[i]) * sigmoid(-b[i]));
    row[Config::heads + head] = __float2bfloat16_rn(da);
    da_log += dsoftplus * softplus(a[i] + bias);
    ddt_bias += da;
  }
  partial_sums.row(strip.index)[head] = da_log;
  partial_sums.row(strip.index)[Config::heads + head] = ddt_bias;
}

// A block for each column of the partial sums.
template <class Config>
TC_DEVICE void sum_strips(Matrix<const float> partial_sums, float* da_log, float* ddt_bias, int strips) {
  const int column = blockIdx.x;
  float sum = 0.0f;
#pragma unroll 8
  for (int strip = threadIdx.x; strip < strips; strip += Config::threads) {
    sum += partial_sums.row(strip)[column];
  }
  sum = block_sum<Config::threads>(sum);
  if (threadIdx.x == 0) (column < Config::heads ? da_log : ddt_bias)[column % Config::heads] = sum;
}

}  // namespace tc::delta_gates
