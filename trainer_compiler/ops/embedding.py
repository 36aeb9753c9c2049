"""The token embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, require, wide


@dataclass(frozen=True)
class Embedding(Operator):
    """(table [V, H], tokens [T]) -> the tokens' rows, [T, H]."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        table, tokens = inputs
        require(
            len(table.shape) == 2 and tokens == Type("i32", (tokens.size,)), "takes a table and token ids"
        )
        return (Type(table.dtype, (tokens.size, table.shape[1])),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        table, tokens = inputs
        return (table[tokens],)

    def gradient(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        (dy,), (table, tokens) = gradients, node.inputs
        assert dy is not None
        return builder(EmbeddingGrad(table.shape[0]), dy, tokens), None


@dataclass(frozen=True)
class EmbeddingGrad(Operator):
    """(dy [T, H], tokens [T][, addend]) -> [V, H]: the addend, or zeros, plus each token's rows of dy."""

    vocab_size: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        dy, tokens, *addend = inputs
        require(len(dy.shape) == 2 and tokens == Type("i32", dy.shape[:1]), "takes a token id for each row")
        result = Type(wide(dy.dtype), (self.vocab_size, dy.shape[1]))
        require(addend in ([], [result]), "the addend must have the result's type")
        return (result,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dy, tokens, *addend = inputs
        result = addend[0].copy() if addend else np.zeros((self.vocab_size, dy.shape[1]), dy.dtype)
        order = np.argsort(tokens, kind="stable")
        present, starts = np.unique(tokens[order], return_index=True)
        result[present] += np.add.reduceat(dy[order], starts, axis=0, dtype=np.float64)
        return (result,)

    def updates(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(0, 2)] if len(inputs) == 3 else []
