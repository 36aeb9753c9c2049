// Gated DeltaNet's gates as kernels of their own, for a build without fusion. ba is [b | a].
// They are small and have any number of heads, so elements are moved one by one. A thread takes one head of a
// strip of tokens, and loads all of it first: the kernels are too short to hide a second wait for memory.
//
// Config: heads, strip.
#pragma once

#include "common/delta_gate_functions.cuh"
#include "common/reduce.cuh"

namespace tc::delta_gates {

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
  const Head parameters = {a_log[head], dt_bias[head]};
#pragma unroll
  for (int i = 0; i < Config::strip; ++i) {
    if (i == strip.count) break;
    const Gate gate = parameters.gate(b[i], a[i]);
    beta.row(strip.first + i)[head] = gate.beta;
    g.row(strip.first + i)[head] = gate.g;
  }
}

// partial_sums[strip] is a strip of tokens' share of [da_log | ddt_bias], unless Config::frozen.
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
  const Head parameters = {a_log[head], dt_bias[head]};
  float da_log = 0.0f, ddt_bias = 0.0f;
#pragma unroll
  for (int i = 0; i < Config::strip; ++i) {
    if (i == strip.count) break;
    const Gradients of = parameters.gradients(b[i], a[i], {dbetas[i], dgs[i]});
    bf16* row = dba.row(strip.first + i);
    row[head] = __float2bfloat16_rn(of.db);
    row[Config::heads + head] = __float2bfloat16_rn(of.da);
    da_log += of.da_log;
    ddt_bias += of.da;
  }
  if (Config::frozen) return;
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
