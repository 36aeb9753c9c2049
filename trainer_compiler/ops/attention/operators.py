"""Causal, grouped-query attention within documents."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require, wide

# Queries that the references score at once: little of a block is masked, and its scores stay small.
REFERENCE_BLOCK = 128
# What dq and dk are sums of: q, k, and a function that gives some queries' score gradients as stored.
Factors = tuple[np.ndarray, np.ndarray, Callable[[np.ndarray, slice], np.ndarray]]


@dataclass(frozen=True)
class Sizes:
    tokens: int
    query_heads: int
    key_heads: int
    head_dim: int

    @classmethod
    def of(cls, inputs: Sequence[Type] | Sequence[np.ndarray], head_dim: int) -> Sizes:
        q, k = inputs[:2]
        return cls(q.shape[0], q.shape[1] // head_dim, k.shape[1] // head_dim, head_dim)

    @property
    def group(self) -> int:
        """The number of query heads that share a key head. Query head h reads key head h // group."""
        return self.query_heads // self.key_heads

    @property
    def scale(self) -> float:
        return float(self.head_dim**-0.5)

    @property
    def head_config(self) -> dict[str, int | float]:
        """What every kernel is specialised on."""
        return {"head_dim": self.head_dim, "scale": self.scale}

    @property
    def matmul_flops(self) -> int:
        """The FLOPs of one matmul over the causal half of every head's scores."""
        return self.query_heads * self.head_dim * self.tokens**2

    def most_matmul_flops(self, longest_document: int) -> int:
        return self.matmul_flops // self.tokens * (longest_document or self.tokens)

    def by_head(self, x: np.ndarray) -> np.ndarray:
        """[T, heads * n] seen as [key head, head within its group, T, n]."""
        return x.reshape(self.tokens, self.key_heads, -1, self.head_dim).transpose(1, 2, 0, 3)


@dataclass(frozen=True)
class Attention(Operator, name="attention"):
    """(q[T, Hq * d], k[T, Hkv * d], v[T, Hkv * d], documents[2, T]) -> (out[T, Hq * d], logsumexp[Hq, T])."""

    head_dim: int
    longest_document: int = 0  # a bound on the documents, if there is one below the row

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(len(inputs) == 4, "takes q, k, v and documents")
        q, k, v, documents = inputs
        require(len(q.shape) == len(k.shape) == 2 and q.dtype == k.dtype, "takes matrices of one dtype")
        require(k == v and q.shape[0] == k.shape[0], "q, k and v must agree")
        require(k.shape[1] % self.head_dim == 0, "k must hold whole heads")
        require(q.shape[1] % k.shape[1] == 0, "every key head must serve as many query heads")
        sizes = Sizes.of(inputs, self.head_dim)
        require(documents == Type("i32", (2, sizes.tokens)), "documents must bound every token")
        return q, Type(wide(q.dtype), (sizes.query_heads, sizes.tokens))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        sizes, documents = Sizes.of(inputs, self.head_dim), inputs[3]
        result = np.empty(inputs[0].shape, inputs[0].dtype)
        q, k, v, out = map(sizes.by_head, (*inputs[:3], result))
        logsumexp = np.empty(q.shape[:3], q.dtype)

        alone = _alone(documents)
        out[:, :, alone] = v[:, :, alone]
        logsumexp[:, :, alone] = (q[:, :, alone] * k[:, :, alone]).sum(-1) * sizes.scale

        for queries, keys in _blocks(documents):
            scores = _scores(q[:, :, queries], k[:, :, keys], sizes.scale)
            peak = scores.max(-1, keepdims=True)
            weights = np.exp(np.subtract(scores, peak, out=scores), out=scores)
            total = weights.sum(-1, keepdims=True)
            out[:, :, queries] = weights @ v[:, :, keys] / total
            logsumexp[:, :, queries] = (peak + np.log(total))[..., 0]
        return result, logsumexp.reshape(sizes.query_heads, sizes.tokens)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        backward = AttentionGrad(self.head_dim, longest_document=self.longest_document)
        return *builder.apply(backward, *node.inputs, *node.outputs, dy), None

    def flops(self, inputs: Sequence[Type]) -> int:
        return 2 * Sizes.of(inputs, self.head_dim).most_matmul_flops(self.longest_document)


@dataclass(frozen=True)
class AttentionGrad(Operator, name="attention_grad"):
    """(q, k, v, documents, out, logsumexp, dout) -> (dq, dk, dv)."""

    head_dim: int
    # What the kernels' scratch buffers may take, if they can run in so little. Results do not depend on it.
    workspace_bytes: int = 2_500_000_000
    longest_document: int = 0

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        out, logsumexp = Attention(self.head_dim).infer(inputs[:4])
        require(list(inputs[4:]) == [out, logsumexp, out], "takes attention's outputs, and out's gradient")
        return inputs[:3]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        sizes, documents = Sizes.of(inputs, self.head_dim), inputs[3]
        results = [np.zeros(x.shape, x.dtype) for x in inputs[:3]]
        q, k, v, out, dout, dq, dk, dv = map(sizes.by_head, (*inputs[:3], inputs[4], inputs[6], *results))
        logsumexp = inputs[5].reshape(*q.shape[:3], 1)
        # Each query's mean of dweights, weighted by its softmax.
        mean = (out * dout).sum(-1, keepdims=True)
        q_factor, k_factor, as_stored = self.factors(q, k, v, dout)

        alone = _alone(documents)
        dv[:, :, alone] = dout[:, :, alone].sum(1, keepdims=True)

        for queries, keys in _blocks(documents):
            scores = _scores(q[:, :, queries], k[:, :, keys], sizes.scale)
            weights = np.exp(np.subtract(scores, logsumexp[:, :, queries], out=scores), out=scores)
            dscores = dout[:, :, queries] @ v[:, :, keys].swapaxes(2, 3)
            dscores -= mean[:, :, queries]
            dscores = as_stored(np.multiply(dscores, weights, out=dscores), queries)
            dq[:, :, queries] = dscores @ k_factor[:, :, keys] * sizes.scale
            scaled_q = q_factor[:, :, queries] * sizes.scale
            dk[:, :, keys] += _stacked(dscores).swapaxes(2, 3) @ _stacked(scaled_q)
            dv[:, :, keys] += _stacked(weights).swapaxes(2, 3) @ _stacked(dout[:, :, queries])
        return results

    def factors(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, dout: np.ndarray) -> Factors:
        return q, k, lambda dscores, _: dscores

    def flops(self, inputs: Sequence[Type]) -> int:
        return 4 * Sizes.of(inputs, self.head_dim).most_matmul_flops(self.longest_document)


def _alone(documents: np.ndarray) -> np.ndarray:
    """The tokens that are a document by themselves, as padding is."""
    return np.flatnonzero(documents[1] - documents[0] == 1)


def _blocks(documents: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Blocks of queries, each with the keys that it sees, of every document of several tokens."""
    starts, ends = documents
    for start in np.unique(starts[ends - starts > 1]):
        for first in range(start, ends[start], REFERENCE_BLOCK):
            stop = min(first + REFERENCE_BLOCK, ends[start])
            yield slice(first, stop), slice(start, stop)


def _scores(q: np.ndarray, k: np.ndarray, scale: float) -> np.ndarray:
    """The causally masked scores, where the queries are the last few of the keys' tokens."""
    count = q.shape[2]
    scores: np.ndarray = (q * scale) @ k.swapaxes(2, 3)
    np.copyto(scores[..., -count:], -np.inf, where=~np.tri(count, dtype=bool))
    return scores


def _stacked(x: np.ndarray) -> np.ndarray:
    """A group's heads one below another, so that a matmul over rows also sums over the group."""
    return x.reshape(x.shape[0], 1, -1, x.shape[3])
