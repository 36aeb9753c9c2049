"""Widens a frozen matrix of an FP8 checkpoint, so that it takes a byte a weight until it is used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, vector_obstacle
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    KernelCall,
    Tensors,
    ceil_div,
    implements,
)
from trainer_runtime.tensor import DType, Tensor
from trainer_runtime.weights.fp8_checkpoints import BLOCK

_TRIAL_SCALE_ROWS = 4
_THREADS, _VECTORS = 256, 4  # of a block, and of a thread


@dataclass(frozen=True)
class Dequantise(Operator, name="dequantise"):
    """(E4M3 [m, n], scales [m / k, ceil(n / 128)]) -> each value times the scale of its k x 128 block.

    They are multiplied in fp32 and rounded once to `dtype`, as transformers does it.
    """

    dtype: DType

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        values, scales = inputs
        require((values.dtype, scales.dtype) == ("e4m3", "f32"), "takes E4M3 values and f32 scales")
        (height, width), (rows, columns) = values.shape, scales.shape
        require(height % rows == 0 and columns == ceil_div(width, BLOCK), "takes a scale for each block")
        return (Type(self.dtype, values.shape),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        values, scales = inputs
        factors = scales.repeat(BLOCK, axis=1)[:, None, : values.shape[1]]
        return ((values.reshape(len(scales), -1, values.shape[1]) * factors).reshape(values.shape),)

    def trial_window(self, whole: Whole) -> Window:
        values, scales = whole.inputs
        rows = values.row_count // scales.row_count * _TRIAL_SCALE_ROWS
        return Window(self, (values.leading(rows), scales.leading(_TRIAL_SCALE_ROWS)))


@implements(Dequantise)
class PortableDequantise(Implementation[Dequantise]):
    def obstacle(self) -> str | None:
        (result,) = self.operator.infer(self.inputs)
        return vector_obstacle(result, result.shape[1])

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        return [
            launch_widening("portable/dequantise.cuh", "dequantise", inputs[0], inputs[1], out=outputs[0])
        ]


def launch_widening(
    header: str, function: str, values: Tensor, scales: Tensor, **others: Tensor | int
) -> KernelCall:
    """Launches a kernel that reads a matrix through `for_each_widened`."""
    config = {
        "vectors": _VECTORS,
        "width": values.shape[1],
        "block_width": BLOCK,
        "block_height": values.row_count // scales.row_count,
    }
    blocks = ceil_div(values.size, _THREADS * _VECTORS * VECTOR_SIZE)
    kernel = Kernel(header, function, config, _THREADS)
    return kernel.launch(blocks, values=values, scales=scales, **others, rows=values.row_count)
