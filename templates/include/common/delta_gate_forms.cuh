// The two forms in which the delta rule's kernels take their gates: beta and g in fp32, or the bf16 logits
// b and a with each head's a_log and dt_bias. The second spares the gates kernels of their own.
#pragma once

#include "common/delta_gate_functions.cuh"
#include "common/reduce.cuh"

namespace tc::delta {

using delta_gates::Gate;

template <class Element>
struct GateInputs;

// Every lane of a warp calls `write`, for 32 consecutive tokens of one head, of which some may not exist.
// `read` fetches what that needs, so that the caller can do other work while it waits for memory.
// Frozen leaves out the gradients of a_log and dt_bias.
template <class Element, bool Frozen>
struct GateOutputs;

template <>
struct GateInputs<float> {
  Matrix<const float> beta, g;

  TC_DEVICE Gate read(int token, int head) const { return {beta.row(token)[head], g.row(token)[head]}; }
};

template <bool Frozen>
struct GateOutputs<float, Frozen> {
  Matrix<float> dbeta, dg;

  struct Needed {};
  TC_DEVICE Needed read(int, int) const { return {}; }

  TC_DEVICE void write(Needed, Gate dgate, int token, int head, bool exists) const {
    if (exists) dbeta.row(token)[head] = dgate.beta, dg.row(token)[head] = dgate.g;
  }
};

struct Logits {
  bf16 b, a;
  delta_gates::Head head;

  TC_DEVICE operator Gate() const { return head.gate(float(b), float(a)); }
};

template <>
struct GateInputs<bf16> {
  Matrix<const bf16> b, a;
  const bf16 *a_log, *dt_bias;

  TC_DEVICE Logits read(int token, int head) const {
    return {b.row(token)[head], a.row(token)[head], {a_log[head], dt_bias[head]}};
  }
};

template <bool Frozen>
struct GateOutputs<bf16, Frozen> {
  Matrix<bf16> db, da;
  GateInputs<bf16> inputs;
  Matrix<float> da_log_parts, ddt_bias_parts;  // a row for each 32 tokens

  using Needed = Logits;
  TC_DEVICE Needed read(int token, int head) const { return inputs.read(token, head); }

  TC_DEVICE void write(Needed logits, Gate dgate, int token, int head, bool exists) const {
    const auto of = logits.head.gradients(float(logits.b), float(logits.a), dgate);
    if (exists) {
      db.row(token)[head] = __float2bfloat16_rn(of.db);
      da.row(token)[head] = __float2bfloat16_rn(of.da);
    }
    if (Frozen) return;
    const float da_log = warp_sum(exists ? of.da_log : 0.0f), ddt_bias = warp_sum(exists ? of.da : 0.0f);
    if (lane_index() == 0) {
      da_log_parts.row(token / kWarpSize)[head] = da_log;
      ddt_bias_parts.row(token / kWarpSize)[head] = ddt_bias;
    }
  }
};

}  // namespace tc::delta
