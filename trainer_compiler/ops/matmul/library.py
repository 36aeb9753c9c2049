"""The matmul through cuBLASLt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Type, require
from trainer_compiler.ops.fp8.quantise import size_obstacle
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, require_aligned
from trainer_compiler.ops.launch.implementation import Call, Kernel, Tensors, implements
from trainer_compiler.ops.matmul.epilogues import Store
from trainer_compiler.ops.matmul.layout import Axes, Layout
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.ops.matmul.two_pass import TwoPassMatmul
from trainer_runtime.program import Gemm
from trainer_runtime.tensor import Tensor

# What cuBLASLt's documentation recommends for Hopper and Blackwell.
_WORKSPACE = Type("u8", (32 << 20,))


@dataclass(frozen=True)
class _Deferred(Scaling, kind="deferred_scaling"):
    """E4M3 factors whose scales are no operands of the matmul."""

    @property
    def axes(self) -> Axes:
        return {}

    def check(self, operands: Mapping[str, Type]) -> None:
        require(operands["a"].dtype == "e4m3", "takes E4M3")

    def applied(self, sums: np.ndarray, operands: Mapping[str, np.ndarray]) -> np.ndarray:
        return sums


_DEFERRED = _Deferred()


@dataclass(frozen=True)
class UnscaledMatmul(Matmul, name="unscaled_matmul"):
    """(a, b), both in E4M3 -> their sums in bf16. The kernel that reads those applies the scales."""

    scaling: Scaling | None = _DEFERRED


@implements(Matmul, UnscaledMatmul)
class LibraryMatmul(TwoPassMatmul):
    """Calls cuBLASLt. Its vector scales exist only on Hopper, so a kernel of ours applies any afterwards.

    That is `rescale`, or for an `UnscaledMatmul` the kernel that reads its result.

    Powers of two commute with rounding. A weight's scale is not one, so a bf16 result is rounded twice.
    """

    tier = "library"

    @classmethod
    def takes(cls, operator: Matmul) -> bool:
        return isinstance(operator.epilogue, Store) and not operator.grouping

    def obstacle(self) -> str | None:
        return size_obstacle(*self.inputs[0].shape, *self.inputs[1].shape) if self.operator.scaling else None

    def workspace(self) -> Sequence[Type]:
        """cuBLASLt's scratch memory, and room for unscaled sums where the result holds an earlier term."""
        holds_term = self.operator.low_rank or self.operator.overwritable(self.inputs)
        return (
            _WORKSPACE,
            *(self.operator.infer(self.inputs) if self.operator.scaling and holds_term else ()),
        )

    def extra_traffic(self) -> int:
        rescales = "a_scales" in self.operator.operands
        rescaling = 2 * self.operator.infer(self.inputs)[0].nbytes if rescales else 0
        return super().extra_traffic() + rescaling

    def multiply(
        self, layout: Layout, operands: Mapping[str, Tensor], out: Tensor, workspace: Tensors
    ) -> Sequence[Call]:
        a, b, addend, scaling = operands["a"], operands["b"], operands.get("addend"), self.operator.scaling
        transposes = layout.transpose_a, layout.transpose_b
        if not scaling or a.dtype != "e4m3":
            return [Gemm(a, b, addend, out, *transposes, workspace[0])]
        sums, (rows, columns) = workspace[1] if len(workspace) > 1 else out, out.shape
        gemm = Gemm(a, b, None, sums, *transposes, workspace[0], fast_sums=not scaling.per_column)
        if scaling == _DEFERRED:
            return [gemm]
        require_aligned(out, addend or out)
        config = {"add": bool(addend), "scale_columns": scaling.per_column}
        kernel = Kernel("portable/fp8_rescale.cuh", "rescale", config, threads=256)
        launch = kernel.launch_threads(
            out.size // VECTOR_SIZE,
            sums=sums,
            row_scales=operands["a_scales"],
            column_scales=operands["b_scales"],
            addend=addend or out,
            out=out,
            rows=rows,
            vectors_per_row=columns // VECTOR_SIZE,
        )
        return [gemm, launch]
