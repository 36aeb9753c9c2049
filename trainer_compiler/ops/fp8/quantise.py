"""E4M3 copies of an activation or gradient, and the transposed copy of a weight.

fp8 matmuls take both operands with the summed dimension innermost. So a matrix that one matmul sums along
its rows and another down its columns needs two copies.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Node, Operator, Type, Whole, Window, require
from trainer_compiler.ops.fp8.scales import Along, rounded, scales_type
from trainer_compiler.ops.launch.column_groups import require_aligned
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
)
from trainer_runtime.program import TRIAL_TOKENS
from trainer_runtime.tensor import Tensor

SIZE_MULTIPLE = 16  # rows of E4M3 must be whole 16-byte vectors
# As in portable/fp8_quantise.cuh.
HEADER, TILE, _THREADS, _BAND = "portable/fp8_quantise.cuh", 128, 128, 16


def size_obstacle(*sizes: int) -> str | None:
    odd = next((size for size in sizes if size % SIZE_MULTIPLE), None)
    return None if odd is None else f"fp8 needs sizes that are multiples of {SIZE_MULTIPLE}, not {odd}"


@dataclass(frozen=True)
class Quantise(Operator, name="quantise"):
    """(x, a vector of scales for each of `along`) -> x over each, rounded to the nearest E4M3.

    The copy with a scale for each column is transposed, so that either copy has one for each of its own rows.
    """

    along: tuple[Along, ...]

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, *scales = inputs
        require(scales == [scales_type(x, along) for along in self.along], "takes scales for each copy")
        return [Type("e4m3", x.shape if along == "rows" else x.shape[::-1]) for along in self.along]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, *scales = inputs
        copies = (x if along == "rows" else x.T for along in self.along)
        return [rounded(copy / scale[:, None], "e4m3") for copy, scale in zip(copies, scales, strict=True)]

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        (read,) = (index for index in range(len(self.along)) if index not in unread)
        inputs = node.inputs[0], node.inputs[1 + read]
        operator = replace(self, along=(self.along[read],))
        return replace(node, operator=operator, inputs=inputs, outputs=(node.outputs[read],))

    def trial_window(self, whole: Whole) -> Window:
        x, *scales = whole.inputs
        pairs = zip(self.along, scales, strict=True)
        windows = [scale.leading(TRIAL_TOKENS) if along == "rows" else scale for along, scale in pairs]
        return Window(self, (x.leading(TRIAL_TOKENS), *windows))


@dataclass(frozen=True)
class Transpose(Operator, name="transpose"):
    """Transposes each of a stack of matrices, and stacks the results."""

    groups: int = 1

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        require(len(x.shape) == 2 and x.shape[0] % self.groups == 0, "takes a stack of matrices")
        return (Type(x.dtype, (self.groups * x.shape[1], x.shape[0] // self.groups)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (np.vstack([matrix.T for matrix in np.vsplit(inputs[0], self.groups)]),)

    def trial_window(self, whole: Whole) -> Window:
        (x,), groups = whole.inputs, min(self.groups, 2)
        rows = TRIAL_TOKENS if groups == 1 else x.shape[0] // self.groups * groups
        return Window(Transpose(groups), (x.leading(rows),))


def _grid(x: Tensor) -> tuple[int, int, int]:
    """A grid that goes down a band of tiles and then across, so that reads and writes come in long runs."""
    down, across = (ceil_div(size, TILE) for size in x.shape)
    return min(down, _BAND), across, ceil_div(down, _BAND)


@implements(Quantise)
class PortableQuantise(Implementation[Quantise]):
    def obstacle(self) -> str | None:
        return size_obstacle(*self.inputs[0].shape) if self.inputs[0].dtype == "bf16" else "takes bf16"

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (x, *scales), along = inputs, self.operator.along
        require_aligned(*inputs, *outputs)
        config = {f"by_{way}": way in along for way in ("rows", "columns")}
        kernel = Kernel(HEADER, self.operator.name, config, _THREADS, min_blocks=4)
        # A copy that is not wanted is given the other's tensors, and leaves them alone.
        plain, transposed = (along.index(way) if way in along else 0 for way in ("rows", "columns"))
        tensors = {"row_scales": scales[plain], "column_scales": scales[transposed]}
        tensors |= {"plain": outputs[plain], "transposed": outputs[transposed]}
        return [kernel.launch(_grid(x), x=x, **tensors, rows=x.shape[0], columns=x.shape[1])]


@implements(Transpose)
class PortableTranspose(Implementation[Transpose]):
    def obstacle(self) -> str | None:
        (x,) = self.inputs
        return (
            size_obstacle(x.shape[0] // self.operator.groups, x.shape[1])
            if x.dtype == "e4m3"
            else "takes E4M3"
        )

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (x,), (out,) = inputs, outputs
        require_aligned(x, out)
        kernel = Kernel(HEADER, "transpose_e4m3", {"groups": self.operator.groups}, _THREADS, min_blocks=8)
        return [kernel.launch(_grid(x), x=x, transposed=out, rows=x.shape[0], columns=x.shape[1])]
