"""How a group of weights is held: whether it is trained, and its dtype and sharding between steps."""

from __future__ import annotations

from dataclasses import dataclass

from trainer_compiler.ir import require
from trainer_runtime.tensor import DType


@dataclass(frozen=True)
class Policy:
    trained: bool = True
    dtype: DType = "f32"  # as it is stored; each use casts it to the dtype of the activations
    sharded: bool = True  # otherwise every rank holds all of it, and nothing is gathered
    fp8: bool = False  # the backward pass's matmuls take an E4M3 copy, for which the group has one scale
    fp8_forward: bool = False  # and so do the forward pass's

    def __post_init__(self) -> None:
        is_master = self.dtype == "f32" and self.sharded
        require(is_master or not self.trained, "trained weights are f32 and sharded, as their gradients are")

    @property
    def state(self) -> tuple[str, ...]:
        """The names of the flat buffers that last from update to update. The weights come first."""
        return ("master", "first_moment", "second_moment") if self.trained else ("frozen",)


TRAINED = Policy()
