// Gated DeltaNet's gates, for one token of one head: beta = sigmoid(b) and
// g = -exp(a_log) * softplus(a + dt_bias).
#pragma once

#include "common/math.cuh"

namespace tc::delta_gates {

// Keeps its relative accuracy for very negative x, which is where the slowest decays come from.
TC_DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(fast_exp(-fabsf(x))); }

struct Gate {
  float beta, g;
};

// `da` is also the token's share of dt_bias's gradient.
struct Gradients {
  float db, da, da_log;
};

struct Head {
  bf16 a_log, dt_bias;

  TC_DEVICE float rate() const { return -expf(float(a_log)); }
  TC_DEVICE Gate gate(float b, float a) const { return {sigmoid(b), rate() * softplus(a + float(dt_bias))}; }

  TC_DEVICE Gradients gradients(float b, float a, Gate dgate) const {
    const float biased = a + float(dt_bias), dsoftplus = rate() * dgate.g;
    return {dgate.beta * sigmoid(b) * sigmoid(-b), dsoftplus * sigmoid(biased), dsoftplus * softplus(biased)};
  }
};

}  // namespace tc::delta_gates
