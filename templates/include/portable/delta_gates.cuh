// Gated DeltaNet's gates: beta = sigmoid(b) and g = -exp(a_log) * softplus(a + dt_bias), with ba = [b | a].
// They are small and have any number of heads, so elements are moved one by one.
//
// Config: heads, strip (tokens per thread, in the backward pass).
#pragma once

#include "common/reduce.cuh"

namespace tc::delta_gates {

// Keeps its relative accuracy for very negative x, which is where the slowest decays come from.
TC_DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }

template <class Config>
TC_DEVICE void forward(Matrix<const bf16> ba, const bf16* a_log, const bf16* dt_bias, Matrix<float> beta,
                       Matrix<float> g, int64_t tokens) {
  const int64_t index = int64_t{blockIdx.x} * Config::threads + threadIdx.x, token = index / Config::heads;
  const int head = index % Config::heads;
  if (token >= tokens) return;
  const float b = __bfloat162float(ba.row(token)[head]);
  const float a = __bfloat162float(ba.row(token)[Config::heads + head]) + __bfloat162float(dt_bias[head]);
  beta.row(token)[head] = sigmoid(b);
  g.row(token)[head] = -expf(__bfloat162float(a_log[head])) * softplus(a);
}

// partial_sums[strip] is a strip of tokens' share of [da_log | ddt_bias].
template <class Config>
TC_DEVICE void backward(Matrix<const bf16> ba, const bf16* a_log, const bf16* dt_bias,
                        Matrix<const float> dbeta, Matrix<const float> dg, Matrix<bf16> dba,
                        Matrix<float> partial_sums, int64_t tokens) {
  const int64_t index = int64_t{blockIdx.x} * Config::threads + threadIdx.x, strip = index / Config::heads;
  const int64_t first = strip * Config::strip;
  const int head = index % Config::heads;
  if (first >= tokens) return;
  const float rate = -expf(__bfloat162float(a_log[head])), bias = __bfloat162float(dt_bias[head]);
  float da_log = 0.0f, ddt_bias = 0.0f;
  for (int64_t token = first; token < first + Config::strip && token < tokens; ++token) {
    const float b = __bfloat162float(ba.row(token)[head]);
    const float a = __bfloat162float(ba.row(token)[Config::heads + head]) + bias;
    const float dsoftplus = rate * dg.row(token)[head], da = dsoftplus * sigmoid(a);
    dba.row(token)[head] = __float2bfloat16_rn(dbeta.row(token)[head] * sigmoid(b) * sigmoid(-b));
    dba.row(token)[Config::heads + head] = __float2bfloat16_rn(da);
    da_log += dsoftplus * softplus(a);
    ddt_bias += da;
  }
  partial_sums.row(strip)[head] = da_log;
  partial_sums.row(strip)[Config::heads + head] = ddt_bias;
}

// A block for each column of the partial sums.
template <class Config>
TC_DEVICE void sum_strips(Matrix<const float> partial_sums, float* da_log, float* ddt_bias, int strips) {
  const int column = blockIdx.x;
  float sum = 0.0f;
  for (int strip = threadIdx.x; strip < strips; strip += Config::threads) {
    sum += partial_sums.row(strip)[column];
  }
  sum = block_sum<Config::threads>(sum);
  if (threadIdx.x == 0) (column < Config::heads ? da_log : ddt_bias)[column % Config::heads] = sum;
}

}  // namespace tc::delta_gates
