"""The gated delta rule, with the normalisation of its queries and keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, require, wide
from trainer_compiler.ops.delta_chunks import CHUNK, ChunkedDeltaRule

# What the kernels' scratch buffers may take, if one key head's fit in it. Results do not depend on it.
WORKSPACE_BYTES = 1_500_000_000


@dataclass(frozen=True)
class DeltaRule(Operator):
    """(q, k, v, beta, g, documents) -> out.

    Per token and value head, with k at unit length, q at length key_dim^-0.5, and S zero at a document's
    start: S = exp(g) S; S += k (beta (v - S^T k))^T; out = S^T q. Consecutive value heads share a key head.
    """

    key_dim: int
    value_dim: int
    workspace_bytes: int = WORKSPACE_BYTES

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        q, k, v, beta, g, documents = inputs
        require(len(q.shape) == len(v.shape) == 2, "takes matrices")
        tokens, key_heads, value_heads = q.shape[0], q.shape[1] // self.key_dim, v.shape[1] // self.value_dim
        require(q == k == Type(q.dtype, (tokens, key_heads * self.key_dim)), "q and k must be whole heads")
        require(v == Type(q.dtype, (tokens, value_heads * self.value_dim)), "v must be whole heads")
        require(value_heads % key_heads == 0, "each key head must serve as many value heads")
        require(beta == g == Type(wide(q.dtype), (tokens, value_heads)), "needs wide gates per value head")
        require(documents == Type("i32", (2, tokens)), "needs each token's document")
        return (v,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (ChunkedDeltaRule(self.key_dim, self.value_dim, inputs).output(),)

    def gradient(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        dout = gradients[0]
        assert dout is not None
        backward = DeltaRuleBackward(self.key_dim, self.value_dim, self.workspace_bytes)
        return *builder.apply(backward, *node.inputs, dout), None

    def flops(self, inputs: Sequence[Type]) -> int:
        """Three products with the state, and the lower triangles of four within the chunk."""
        per_token = 6 * self.key_dim * self.value_dim + 2 * CHUNK * (self.key_dim + self.value_dim)
        return inputs[3].size * per_token


@dataclass(frozen=True)
class DeltaRuleBackward(Operator):
    """(q, k, v, beta, g, documents, dout) -> (dq, dk, dv, dbeta, dg)."""

    key_dim: int
    value_dim: int
    workspace_bytes: int = WORKSPACE_BYTES

    @property
    def forward(self) -> DeltaRule:
        return DeltaRule(self.key_dim, self.value_dim)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(tuple(inputs[6:]) == self.forward.infer(inputs[:6]), "dout must have the output's type")
        return tuple(inputs[:5])

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return ChunkedDeltaRule(self.key_dim, self.value_dim, inputs[:6]).gradients(inputs[6])

    def flops(self, inputs: Sequence[Type]) -> int:
        return 2 * self.forward.flops(inputs[:6])
