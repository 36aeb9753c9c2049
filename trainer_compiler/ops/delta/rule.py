"""The gated delta rule, with the normalisation of its queries and keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require, wide
from trainer_compiler.ops.delta.chunked_reference import CHUNK, ChunkedDeltaRule
from trainer_compiler.ops.delta.gates import DeltaGates, DeltaGatesGrad
from trainer_compiler.ops.small_weights import SumsWeightGradients

# What the kernels' scratch buffers may take, if one key head's fit in it. Results do not depend on it.
WORKSPACE_BYTES = 1_500_000_000


@dataclass(frozen=True)
class DeltaRule(Operator, name="delta_rule"):
    """(q, k, v, beta, g, documents[, a_log, dt_bias]) -> out.

    Per token and value head, with k at unit length, q at length key_dim^-0.5, and S zero at a document's
    start: S = exp(g) S; S += k (beta (v - S^T k))^T; out = S^T q. Consecutive value heads share a key head.
    With a_log and dt_bias, the logits b and a take the place of beta and g, and DeltaGates is applied first.
    """

    operands = ("q", "k", "v", "beta", "g", "documents", "a_log", "dt_bias")

    key_dim: int
    value_dim: int
    workspace_bytes: int = WORKSPACE_BYTES
    # Whether kernels that would leave most of the GPU idle may scan segments of the row side by side, which
    # rounds differently.
    in_segments: bool = False

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        q, k, v, beta, g, documents, *per_head = inputs
        require(len(q.shape) == len(v.shape) == 2, "takes matrices")
        tokens, key_heads, value_heads = q.shape[0], q.shape[1] // self.key_dim, v.shape[1] // self.value_dim
        require(q == k == Type(q.dtype, (tokens, key_heads * self.key_dim)), "q and k must be whole heads")
        require(v == Type(q.dtype, (tokens, value_heads * self.value_dim)), "v must be whole heads")
        require(value_heads % key_heads == 0, "each key head must serve as many value heads")
        if per_head:
            require(beta == g == Type(q.dtype, (tokens, value_heads)), "needs logits per value head")
            beta, g = DeltaGates().infer([replace(beta, shape=(tokens, 2 * value_heads)), *per_head])
        require(beta == g == Type(wide(q.dtype), (tokens, value_heads)), "needs wide gates per value head")
        require(documents == Type("i32", (2, tokens)), "needs each token's document")
        return (v,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        q, k, v, beta, g, documents, *per_head = inputs
        if per_head:
            beta, g = DeltaGates().reference([np.hstack([beta, g]), *per_head])
        return (ChunkedDeltaRule(self.key_dim, self.value_dim, (q, k, v, beta, g, documents)).output(),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        backward = DeltaRuleGrad(self.key_dim, self.value_dim, self.workspace_bytes, self.in_segments)
        results = builder.apply(backward, *node.inputs[:6], dy, *node.inputs[6:])
        return *results[:5], None, *results[5:]

    def flops(self, inputs: Sequence[Type]) -> int:
        """Three matmuls with the state, and the lower triangles of four within the chunk."""
        per_token = 6 * self.key_dim * self.value_dim + 2 * CHUNK * (self.key_dim + self.value_dim)
        return inputs[3].size * per_token


@dataclass(frozen=True)
class DeltaRuleGrad(SumsWeightGradients, name="delta_rule_backward"):
    """(q, k, v, beta, g, documents, dout) -> (dq, dk, dv, dbeta, dg).

    With logits for gates, a_log and dt_bias follow the inputs, and their gradients follow the outputs.
    """

    operands = ("q", "k", "v", "beta", "g", "documents", "dout", "a_log", "dt_bias")
    weight_gradients = (5, 6)

    key_dim: int
    value_dim: int
    workspace_bytes: int = WORKSPACE_BYTES
    in_segments: bool = False

    @property
    def forward(self) -> DeltaRule:
        return DeltaRule(self.key_dim, self.value_dim)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (out,) = self.forward.infer([*inputs[:6], *inputs[7:]])
        require(tuple(inputs[6:7]) == (out,), "dout must have the output's type")
        return self.kept(*inputs[:5], *(weight.widened() for weight in inputs[7:]))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        q, k, v, b, a, documents, dout, *per_head = inputs
        if not per_head:
            return ChunkedDeltaRule(self.key_dim, self.value_dim, inputs[:6]).gradients(dout)
        logits = np.hstack([b, a]), *per_head
        dq, dk, dv, *dgates = self.reference([q, k, v, *DeltaGates().reference(logits), documents, dout])
        dba, *dper_head = DeltaGatesGrad().reference([*logits, *dgates])
        return self.kept(dq, dk, dv, *np.hsplit(dba, 2), *dper_head)

    def flops(self, inputs: Sequence[Type]) -> int:
        return 2 * self.forward.flops(inputs[:6])
