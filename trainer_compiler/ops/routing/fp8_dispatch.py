"""What the experts' fp8 matmuls need of their tokens: each row's scale, and a transposed copy of the rows.

A row has its token's scale and a column has its channel's, so the rows need never exist in bf16.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.fp8.quantise import TILE, Quantise, size_obstacle
from trainer_compiler.ops.launch.column_groups import require_aligned
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.movement.row_copies import take_rows
from trainer_runtime.program import TRIAL_TOKENS

HEADER = "portable/fp8_dispatch.cuh"
_TRANSPOSED = Quantise(("columns",))


@dataclass(frozen=True)
class DispatchScales(Operator, name="dispatch_scales"):
    """(scales [T], sources [R]) -> [R]: each row's token's scale, or 1 for padding."""

    tried_whole = True

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        scales, sources = inputs
        require((scales.dtype, sources.dtype) == ("f32", "i32"), "takes scales and each row's token")
        return (replace(scales, shape=sources.shape),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        scales, sources = inputs
        return (np.where(sources < 0, 1, scales[sources]),)


@dataclass(frozen=True)
class DispatchQuantise(Operator, name="dispatch_quantise"):
    """(x [T, C], its columns' scales, sources [R]) -> [C, R]: the transposed copy of Dispatch's rows."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, scales, sources = inputs
        require(sources == Type("i32", (sources.size,)), "takes each row's token")
        return _TRANSPOSED.infer([replace(x, shape=(sources.size, x.shape[1])), scales])

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, scales, sources = inputs
        return _TRANSPOSED.reference([take_rows(x, sources), scales])

    def typical_indices(self, inputs: Sequence[Type]) -> Mapping[int, np.ndarray]:
        return {len(inputs) - 1: np.random.default_rng(0).integers(inputs[0].shape[0], size=inputs[-1].size)}

    def traffic(self, inputs: Sequence[Type]) -> int:
        """The bytes that it moves, if half of the rows are found in L2."""
        return super().traffic(inputs) + self.infer(inputs)[0].size

    def trial_window(self, whole: Whole) -> Window:
        """Takes a few columns of all tokens, since the first rows may come from any of them."""
        (x, scales, sources), columns = whole.inputs, min(TILE, whole.inputs[0].shape[1])
        return Window(self, (x.columns(0, columns), scales.leading(columns), sources.leading(TRIAL_TOKENS)))


@implements(DispatchScales)
class PortableDispatchScales(Implementation[DispatchScales]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        kernel, rows = Kernel(HEADER, "gather_scales", {}, threads=256), outputs[0].size
        tensors = dict(zip(("of_tokens", "sources", "of_rows"), (*inputs, *outputs), strict=True))
        return [kernel.launch_threads(rows, **tensors, rows=rows)]


@implements(DispatchQuantise)
class PortableDispatchQuantise(Implementation[DispatchQuantise]):
    stripe = 2  # tiles across, of which 32,768 tokens take 17 MB
    min_blocks = 3

    def obstacle(self) -> str | None:
        x, _, sources = self.inputs
        return size_obstacle(x.shape[1], sources.size) if x.dtype == "bf16" else "takes bf16"

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (x, scales, sources), (out,) = inputs, outputs
        require_aligned(x, out)
        (columns, rows), config = out.shape, {"by_rows": False, "by_columns": True, "stripe": self.stripe}
        kernel = Kernel(HEADER, "quantise_gathered", config, threads=TILE, min_blocks=self.min_blocks)
        grid = ceil_div(rows, TILE) * self.stripe, ceil_div(columns, TILE * self.stripe)
        return [kernel.launch(grid, x=x, scales=scales, sources=sources, out=out, rows=rows, columns=columns)]
