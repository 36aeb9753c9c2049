"""Scales: for each row or column of a matrix, the power of two that brings its values within E4M3's range."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np

from trainer_compiler.ir import Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, WARP_SIZE, require_aligned, vector_obstacle
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Op,
    Tensors,
    ceil_div,
    implements,
)
from trainer_runtime.program import Zero
from trainer_runtime.tensor import LARGEST_E4M3, NUMPY_DTYPES, DType, Tensor

Along = Literal["rows", "columns"]
# Scales that a kernel finds while it writes its results. Each (result, along) is an output after those.
Found = tuple[tuple[int, Along], ...]
SCALE_TYPE = Type("f32", (1,))
_SMALLEST_SCALE = 2.0**-126  # the least whose inverse is finite too


def rounded(values: np.ndarray, dtype: DType) -> np.ndarray:
    """What the values become when they are stored in `dtype` and read again."""
    return values.astype(np.float32, copy=False).astype(NUMPY_DTYPES[dtype]).astype(values.dtype)


def scale_for(magnitudes: np.ndarray) -> np.ndarray:
    """The least power of two that divides each to at most 448. It is NaN for one that is not finite.

    E4M3 has no infinity, so it is the scale that carries such a value on into the matmuls and the loss.
    """
    fraction, exponent = np.frexp(np.maximum(magnitudes / np.float64(LARGEST_E4M3), _SMALLEST_SCALE))
    scales = np.ldexp(1.0, exponent - (fraction == 0.5))
    return np.where(np.isfinite(magnitudes), scales, np.nan).astype(np.float32)


def _scales_of(matrix: np.ndarray, along: Along) -> np.ndarray:
    return scale_for(np.abs(matrix).max(axis=1 if along == "rows" else 0))


def scales_type(matrix: Type, along: Along) -> Type:
    require(len(matrix.shape) == 2, "only a matrix has scales")
    return Type("f32", matrix.shape[:1] if along == "rows" else matrix.shape[1:])


@dataclass(frozen=True)
class Scales(Operator, name="scales"):
    """(x) -> a vector of scales for each of `along`."""

    along: tuple[Along, ...]

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        return [scales_type(x, along) for along in self.along]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [_scales_of(inputs[0], along) for along in self.along]

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        (read,) = (index for index in range(len(self.along)) if index not in unread)
        return replace(node, operator=Scales((self.along[read],)), outputs=(node.outputs[read],))

    def trial_window(self, whole: Whole) -> Window:
        (x,), along = whole.inputs, self.along[0]
        strip = x.columns(0, min(x.shape[1], WARP_SIZE * VECTOR_SIZE))
        window = x.leading(strip.shape[1]) if along == "rows" else strip
        count = scales_type(Type(x.dtype, window.shape), along).size
        return Window(Scales((along,)), (window,), (whole.outputs[0].leading(count),))


def found_types(scales: Found, results: Sequence[Type]) -> list[Type]:
    return [scales_type(results[result], along) for result, along in scales]


def found_values(scales: Found, results: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [_scales_of(rounded(results[result], "bf16"), along) for result, along in scales]


def without_unread_scales(
    scales: Found, outputs: Sequence[Value], unread: Collection[int]
) -> tuple[Sequence[Value], Found, Sequence[Value]]:
    """Parts a node's outputs into its own results, the scales that are read, and those scales' values."""
    count = len(outputs) - len(scales)
    read = [index for index in range(count, len(outputs)) if index not in unread]
    return outputs[:count], tuple(scales[index - count] for index in read), [outputs[index] for index in read]


@dataclass(frozen=True)
class FindsScales(Operator):
    """Mixed into an operator whose kernel can find the scales of its results while it writes them."""

    offered: ClassVar[Found] = ((0, "rows"), (0, "columns"))

    scales: Found = field(default=(), kw_only=True)

    def finding(self, scales: Found) -> FindsScales:
        return replace(self, scales=scales)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require({*self.scales} <= {*self.offered}, "cannot find those scales")
        results = super().infer(inputs)
        return (*results, *found_types(self.scales, results))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = super().reference(inputs)
        return (*results, *found_values(self.scales, results))

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        results, scales, found = without_unread_scales(self.scales, node.outputs, unread)
        own = super().narrowed(replace(node, outputs=tuple(results)), [i for i in unread if i < len(results)])
        assert isinstance(own.operator, FindsScales)
        return replace(own, operator=own.operator.finding(scales), outputs=(*own.outputs, *found))

    def trial_window(self, whole: Whole) -> Window:
        """Leaves the scales out, since rounding may tip one. One that is too small fails the cast's trial."""
        operator, windows, _ = super().trial_window(whole)
        assert isinstance(operator, FindsScales)
        return Window(operator.finding(()), windows)

    def found(self, outputs: Tensors) -> dict[tuple[int, Along], Tensor]:
        return dict(zip(self.scales, outputs[len(outputs) - len(self.scales) :], strict=True))


def scale_arguments(found: Mapping[Along, Tensor], operand: Tensor) -> dict[str, Tensor]:
    """A kernel's two scale arguments. It ignores one that is not asked for, so any bytes will do there."""
    unused = replace(operand, dtype="f32", shape=(1,), pitch=1)
    return {"row_scales": found.get("rows", unused), "column_scales": found.get("columns", unused)}


class ScalesKernel(Implementation[Op]):
    """What the kernels share that are built on `scan_for_scales` in portable/fp8_scales.cuh."""

    threads = 4 * WARP_SIZE
    most_batches = 4  # of 32 rows, that a warp takes before it raises its columns' scales
    warps_per_multiprocessor = 64  # enough to keep the memory busy

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.inputs[0].shape[1])

    def scan_grid(self) -> tuple[tuple[int, int], int]:
        """The grid, and the batches that a warp takes."""
        rows, columns = self.inputs[0].shape
        across, down = ceil_div(columns, WARP_SIZE * VECTOR_SIZE), ceil_div(rows, WARP_SIZE)
        wanted = self.target.multiprocessors * self.warps_per_multiprocessor
        batches = max(1, min(self.most_batches, across * down // wanted))
        return (ceil_div(across * WARP_SIZE, self.threads), ceil_div(down, batches)), batches

    def scan(self, kernel: Kernel, found: Mapping[Along, Tensor], **matrices: Tensor) -> Sequence[Call]:
        require_aligned(*matrices.values())
        (rows, columns), (grid, batches) = self.inputs[0].shape, self.scan_grid()
        config = {**kernel.config, "of_rows": "rows" in found, "of_columns": "columns" in found}
        launch = replace(kernel, config=config).launch(
            grid,
            **scale_arguments(found, next(iter(matrices.values()))),
            rows=rows,
            columns=columns,
            batches=batches,
            **matrices,
        )
        return [*map(Zero, found.values()), launch]


@implements(Scales)
class PortableScales(ScalesKernel[Scales]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        kernel = Kernel("portable/fp8_scales.cuh", "find_scales", {}, self.threads, min_blocks=8)
        return self.scan(kernel, dict(zip(self.operator.along, outputs, strict=True)), x=inputs[0])
