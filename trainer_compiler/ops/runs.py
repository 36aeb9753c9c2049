"""Launches of the kernels that stream activations one run of columns at a time: norms and RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from trainer_compiler.ir import Type
from trainer_compiler.ops.implementation import Kernel, KernelCall, Target, ceil_div, round_up
from trainer_runtime.tensor import Tensor

VECTOR_SIZE = 8  # bf16 values in one 16-byte access
WARP_SIZE = 32
MAX_TEAM = 1024


def vector_obstacle(x: Type, width: int) -> str | None:
    """Why runs of `width` columns cannot be moved as 16-byte vectors of bf16."""
    if x.dtype != "bf16":
        return f"takes bf16, not {x.dtype}"
    return f"a width of {width} is not a multiple of {VECTOR_SIZE}" if width % VECTOR_SIZE else None


@dataclass(frozen=True)
class Tuning:
    vectors: int  # of one run, that a thread should hold
    depth: int  # runs that a thread has in flight
    resident_threads: int  # per multiprocessor, which bounds the registers
    waves: int  # blocks for each that is resident; several, so that a busy multiprocessor delays little
    threads: int = 256
    prefetch: bool = True


@dataclass(frozen=True)
class Runs:
    """How the threads of portable/runs.cuh share out the runs of `width` columns of a matrix like `x`."""

    x: Type
    width: int
    tuning: Tuning
    target: Target

    @property
    def lanes(self) -> int:
        wanted = ceil_div(self.width, self.tuning.vectors * VECTOR_SIZE)
        if wanted <= WARP_SIZE:
            return 1 << (wanted - 1).bit_length()
        return min(round_up(wanted, WARP_SIZE), MAX_TEAM)

    @property
    def threads(self) -> int:
        return self.lanes if self.lanes > WARP_SIZE else self.tuning.threads

    @property
    def resident_blocks(self) -> int:
        return max(1, self.tuning.resident_threads // self.threads)

    @property
    def blocks(self) -> int:
        steps = ceil_div(self.x.size // self.width, self.threads // self.lanes * self.tuning.depth)
        most = self.target.multiprocessors * self.resident_blocks * self.tuning.waves
        return ceil_div(steps, ceil_div(steps, most))

    def launch(
        self, header: str, function: str, config: Mapping[str, bool | int | float], **tensors: Tensor
    ) -> KernelCall:
        layout = {
            "width": self.width,
            "runs_per_row": self.x.shape[1] // self.width,
            "lanes": self.lanes,
            "vectors": ceil_div(self.width, self.lanes * VECTOR_SIZE),
            "depth": self.tuning.depth,
            "prefetch": self.tuning.prefetch,
        }
        kernel = Kernel(header, function, {**layout, **config}, self.threads, min_blocks=self.resident_blocks)
        return kernel.launch(self.blocks, **tensors, tokens=self.x.shape[0])
