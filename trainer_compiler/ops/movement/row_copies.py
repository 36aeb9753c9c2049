"""Moves rows between a row's distinct tokens and its whole documents, in which a shared token has copies.

A vector counts as one column. `trainer_runtime.data.prefixes.indices` says what the index vectors hold.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.launch.column_groups import vector_lanes
from trainer_compiler.ops.launch.implementation import (
    Call,
    CType,
    Kernel,
    KernelCall,
    Op,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.movement.copy_kernel import CopyKernel, as_matrix
from trainer_runtime.program import TRIAL_TOKENS
from trainer_runtime.tensor import Tensor

HEADER = "portable/row_copies.cuh"


def _index(length: int) -> Type:
    return Type("i32", (length,))


def take_rows(x: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Copies x's rows at the index, with zeros where it is negative."""
    taken = x[index]
    taken[index < 0] = 0
    return taken


@dataclass(frozen=True)
class TakeRows(Operator):
    """(x, index, ...) -> x's rows at the index, and zeros where it is negative.

    The inputs after the index describe its inverse, for the gradient.
    """

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (take_rows(*inputs[:2]),)


@dataclass(frozen=True)
class _OverCopies(Operator):
    """An operator whose last input has the bounds of each token's copies."""

    def trial_window(self, whole: Whole) -> Window:
        *per_token, bounds = whole.inputs
        return Window(self, [*(t.leading(TRIAL_TOKENS) for t in per_token), bounds.leading(TRIAL_TOKENS + 1)])


@dataclass(frozen=True)
class ExpandRows(_OverCopies, TakeRows, name="expand_rows"):
    """(x [T, C], sources [E], copies [E], copy_bounds [T + 1]) -> [E, C], where a row may appear often."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, sources, *inverse = inputs
        expanded = Type(x.dtype, (sources.size, *x.shape[1:]))
        require(sources == _index(sources.size), "takes a source for each row")
        require(SumCopies().infer([expanded, *inverse]) == (x,), "takes the copies of each row")
        return (expanded,)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder(SumCopies(), dy, *node.inputs[2:]), None, None, None

    def traffic(self, inputs: Sequence[Type]) -> int:
        return 2 * self.infer(inputs)[0].nbytes  # a long prefix has left the cache before its next copy


@dataclass(frozen=True)
class SelectRows(TakeRows, name="select_rows"):
    """(x [M, C], index [N], inverse [M]) -> [N, C], where no row appears twice. x may be a vector."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, index, inverse = inputs
        require(index == _index(index.size), "takes an index")
        require(inverse == _index(x.shape[0]), "takes the place that each row goes to")
        return (Type(x.dtype, (index.size, *x.shape[1:])),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        _, index, inverse = node.inputs
        return builder(SelectRows(), dy, inverse, index), None, None

    def traffic(self, inputs: Sequence[Type]) -> int:
        (selected,) = self.infer(inputs)
        return selected.nbytes + min(selected.nbytes, inputs[0].nbytes)


@dataclass(frozen=True)
class SumCopies(_OverCopies, name="sum_copies"):
    """(x [E, C], copies [E], copy_bounds [T + 1]) -> [T, C]: each token's copies, added up in their order."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, copies, bounds = inputs
        require(copies == _index(x.shape[0]), "takes an order of its rows")
        require(bounds == _index(bounds.size), "takes the bounds of each token's copies")
        return (Type(x.dtype, (bounds.size - 1, *x.shape[1:])),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, copies, bounds = inputs
        sums, copied = np.zeros((len(bounds) - 1, *x.shape[1:]), x.dtype), np.diff(bounds) > 0
        sums[copied] = np.add.reduceat(x[copies[: bounds[-1]]], bounds[:-1][copied], axis=0)
        return (sums,)


class PortableRowCopies(CopyKernel[Op]):
    depth = 4  # vectors that a thread has in flight

    def config(self) -> dict[str, int]:
        return {}

    def launch(self, function: str, x: Tensor, out: Tensor, **indices: Tensor) -> KernelCall:
        x, out = as_matrix(x), as_matrix(out)
        rows, width = out.shape
        lanes = vector_lanes(x.dtype, (n for t in (x, out) for n in (t.offset, t.pitch_bytes, t.row_bytes)))
        config = {"width": width, "lanes": lanes, "depth": self.depth, **self.config()}
        kernel = Kernel(HEADER, function, {"Element": CType(x.dtype), **config}, self.threads)
        per_row = ceil_div(width // lanes, self.depth)
        return kernel.launch_threads(rows * per_row, x=x, **indices, out=out, rows=rows)


@implements(ExpandRows, SelectRows)
class PortableTakeRows(PortableRowCopies[TakeRows]):
    def obstacle(self) -> str | None:
        return None if self.inputs[0].dtype == "i32" else super().obstacle()

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        return [self.launch("take_rows", inputs[0], outputs[0], index=inputs[1])]


@implements(SumCopies)
class PortableSumCopies(PortableRowCopies[SumCopies]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        x, copies, bounds = inputs
        return [self.launch("sum_copies", x, outputs[0], copies=copies, bounds=bounds)]
