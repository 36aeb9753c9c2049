"""Rotary position embeddings, alone and fused with the norm of queries and keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, require
from trainer_compiler.ops.norm import Norm


@dataclass(frozen=True)
class RopeTable(Operator):
    """(documents [2, T]) -> f32 [T, 2 * len(frequencies)]: the cosines, then the sines, of each token's angles.

    An angle is the position in the document times the frequency, rounded to f32 as transformers rounds it.
    """

    frequencies: tuple[float, ...]

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (documents,) = inputs
        tokens = documents.shape[-1]
        require(documents == Type("i32", (2, tokens)), "takes the documents' bounds")
        return (Type("f32", (tokens, 2 * len(self.frequencies))),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        starts = inputs[0][0]
        positions = (np.arange(len(starts)) - starts).astype(np.float32)
        angles = np.outer(positions, np.array(self.frequencies, np.float32)).astype(np.float64)
        return (np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32),)

    def gradient(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        return (None,)


@dataclass(frozen=True)
class Rope(Operator):
    """(x [T, heads * head_dim], table [T, 2 * n]) -> x, with dimensions i and i + n of each head rotated."""

    head_dim: int
    inverse: bool = False

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, table = inputs
        _check_table(x, table, self.head_dim)
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, table = inputs
        return (_rotate(x, table, self.head_dim, inverse=self.inverse),)

    def gradient(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        (dy,) = gradients
        assert dy is not None
        return builder(Rope(self.head_dim, not self.inverse), dy, node.inputs[1]), None

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(0, 0)]


@dataclass(frozen=True)
class NormRope(Norm):
    """(x, w, table) -> Rope(RmsNorm(x, w), table), for heads of `width`."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, w, table = inputs
        self.check(x, w)
        _check_table(x, table, self.width)
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, w, table = inputs
        return (_rotate(self.normalise(x, w), table, self.width, inverse=False),)

    def gradient(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        (dy,) = gradients
        assert dy is not None
        return *builder.apply(NormRopeGrad(*self.attributes), dy, *node.inputs), None

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(0, 0)]


@dataclass(frozen=True)
class NormRopeGrad(Norm):
    """(dy, x, w, table) -> (dx, dw)."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        dy, x, w, table = inputs
        self.check(x, w, dy)
        _check_table(x, table, self.width)
        return x, w.widened()

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dy, x, w, table = inputs
        return self.differentiate(_rotate(dy, table, self.width, inverse=True), x, w)

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(0, 0), (0, 1)]


def _check_table(x: Type, table: Type, head_dim: int) -> None:
    require(len(x.shape) == 2 and x.shape[1] % head_dim == 0, f"takes rows of heads of {head_dim}")
    rotated = table.shape[-1]
    require(table == Type("f32", (x.shape[0], rotated)), "takes an f32 table with a row for each token")
    require(rotated % 2 == 0 and rotated <= head_dim, "the table must hold pairs that fit in a head")


def _rotate(x: np.ndarray, table: np.ndarray, head_dim: int, *, inverse: bool) -> np.ndarray:
    pairs = table.shape[1] // 2
    cos, sin = table[:, None, :pairs], table[:, None, pairs:]
    if inverse:
        sin = -sin
    heads = x.reshape(len(x), -1, head_dim)
    low, high, rest = np.split(heads, [pairs, 2 * pairs], axis=2)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=2).reshape(x.shape)
