"""Operators that move no bytes: they only say where values lie within one another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require
from trainer_compiler.ops.movement.transfers import Duplicate
from trainer_runtime.tensor import Tensor


@dataclass(frozen=True)
class Layout(Operator):
    """Relates a whole to its parts. No instruction comes of it."""

    stream = None

    def windows(self, whole: Tensor, parts: Sequence[Type]) -> list[Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class View(Layout):
    """The outputs are windows onto the input."""


@dataclass(frozen=True)
class Assembly(Layout):
    """The inputs are computed straight into their windows of the output."""


@dataclass(frozen=True)
class _AlongAxis(Layout):
    axis: int

    def windows(self, whole: Tensor, parts: Sequence[Type]) -> list[Tensor]:
        cut = whole.columns if self.axis == len(whole.shape) - 1 else whole.rows
        edges = accumulate((part.shape[self.axis] for part in parts), initial=0)
        return [cut(*span) for span in pairwise(edges)]


@dataclass(frozen=True)
class _EndToEnd(Layout):
    def windows(self, whole: Tensor, parts: Sequence[Type]) -> list[Tensor]:
        spans = pairwise(accumulate((part.size for part in parts), initial=0))
        return [
            replace(whole.columns(*span), shape=part.shape, pitch=part.shape[-1])
            for span, part in zip(spans, parts, strict=True)
        ]


@dataclass(frozen=True)
class Split(_AlongAxis, View, name="split"):
    sizes: tuple[int, ...]

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (whole,) = inputs
        require(sum(self.sizes) == whole.shape[self.axis], "the sizes must add up to the axis")
        return [_resized(whole, self.axis, size) for size in self.sizes]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return np.split(inputs[0], list(accumulate(self.sizes[:-1])), self.axis)

    def backward(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        parts = [part for part in gradients if part is not None]
        require(len(parts) == len(self.sizes), "every part of a split must have a gradient")
        return (concat(builder, parts, self.axis),)


@dataclass(frozen=True)
class Concat(_AlongAxis, Assembly, name="concat"):
    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        total = sum(part.shape[self.axis] for part in inputs)
        wholes = {_resized(part, self.axis, total) for part in inputs}
        require(len(wholes) == 1, "the parts may differ only along the axis")
        return list(wholes)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (np.concatenate(inputs, self.axis),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder.apply(Split(self.axis, tuple(part.shape[self.axis] for part in node.inputs)), dy)


@dataclass(frozen=True)
class Unpack(_EndToEnd, View, name="unpack"):
    """A flat buffer as the dense tensors that lie end to end in it."""

    shapes: tuple[tuple[int, ...], ...]

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (flat,) = inputs
        require(flat.shape == (sum(map(math.prod, self.shapes)),), "the shapes must fill the vector")
        return [Type(flat.dtype, shape) for shape in self.shapes]


@dataclass(frozen=True)
class Pack(_EndToEnd, Assembly, name="pack"):
    """The inverse of Unpack."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(len({part.dtype for part in inputs}) == 1, "the parts must have one dtype")
        return (Type(inputs[0].dtype, (sum(part.size for part in inputs),)),)


def concat(builder: Builder, parts: Sequence[Value], axis: int) -> Value:
    """Joins values, undoing a split if that is where they came from, and copying any that cannot move."""
    first = builder.producers.get(parts[0])
    if first and first.outputs == tuple(parts) and first.operator == Split(axis, _sizes(parts, axis)):
        return first.inputs[0]

    def movable(part: Value) -> bool:
        producer = builder.producers.get(part)
        return producer is not None and not isinstance(producer.operator, View) and parts.count(part) == 1

    return builder(Concat(axis), *(part if movable(part) else builder(Duplicate(), part) for part in parts))


def _sizes(parts: Sequence[Value], axis: int) -> tuple[int, ...]:
    return tuple(part.shape[axis] for part in parts)


def _resized(type: Type, axis: int, size: int) -> Type:
    return Type(type.dtype, (*type.shape[:axis], size, *type.shape[axis + 1 :]))
