"""An fp8 matmul's unscaled sums, and the operators that scale them as they read them.

cuBLASLt cannot apply a scale for each row on every GPU. A reader that does so spares a pass over the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.fp8.scales import SCALE_TYPE, rounded, scales_type
from trainer_compiler.ops.launch.implementation import Tensors
from trainer_runtime.tensor import Tensor

_Operand = TypeVar("_Operand")


@dataclass(frozen=True)
class ReadsSums(Operator):
    """Mixed into an operator whose first input may be unscaled sums.

    Its last `pending` inputs are then the rows' scales, the weight's scale and an optional addend. It rounds
    the scaled sums to bf16 before it uses them, and so gives the bits that it would after a scaled matmul.
    """

    pending: int = field(default=0, kw_only=True)

    def parted(self, inputs: Sequence[_Operand]) -> tuple[Sequence[_Operand], Sequence[_Operand]]:
        """Its own inputs, and the pending ones."""
        return inputs[: len(inputs) - self.pending], inputs[len(inputs) - self.pending :]

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        own, pending = self.parted(inputs)
        expected = scales_type(own[0], "rows"), SCALE_TYPE, own[0]
        require(tuple(pending) in ((), expected[:2], expected), "takes the sums' scales, and any addend")
        return super().infer(own)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (first, *others), pending = self.parted(inputs)
        if pending:
            row_scales, weight_scale, *addend = pending
            first = rounded(first * row_scales[:, None] * weight_scale + sum(addend), "bf16")
        return super().reference([first, *others])

    def traffic(self, inputs: Sequence[Type]) -> int:
        """Counts the rows' scales twice, so that no fold ties with a matmul that applies them for free."""
        return super().traffic(inputs) + sum(type.nbytes for type in self.parted(inputs)[1][:1])

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return super().overwritable(self.parted(inputs)[0])

    def trial_window(self, whole: Whole) -> Window:
        own, pending = self.parted(whole.inputs)
        window = super().trial_window(whole._replace(inputs=own))
        rows = window.inputs[0].shape[0]
        return window._replace(inputs=[*window.inputs, *(tensor.leading(rows) for tensor in pending)])

    def pending_arguments(self, inputs: Tensors) -> dict[str, Tensor]:
        """The fields of `Pending` in portable/fp8_rescale.cuh. Any bytes will do for those that it lacks."""
        unused = replace(inputs[0], dtype="f32", shape=(1,), pitch=1)
        tensors = *self.parted(inputs)[1], *(unused, unused, inputs[0])[self.pending :]
        return dict(zip(("sum_scales", "weight_scale", "sum_addend"), tensors, strict=True))
