"""What the portable kernels share that copy or sum the elements of a matrix."""

from __future__ import annotations

from dataclasses import replace

from trainer_compiler.ops.launch.implementation import Implementation, Op
from trainer_runtime.tensor import Tensor


class CopyKernel(Implementation[Op]):
    threads = 256

    def obstacle(self) -> str | None:
        dtype = self.inputs[0].dtype
        return None if dtype in ("bf16", "f32") else f"takes bf16 or f32, not {dtype}"


def as_matrix(tensor: Tensor) -> Tensor:
    """A vector becomes one column."""
    return tensor if len(tensor.shape) == 2 else replace(tensor, shape=(tensor.size, 1), pitch=1)
