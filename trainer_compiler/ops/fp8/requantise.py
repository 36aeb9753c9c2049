"""The E4M3 copy that an fp8 matmul takes of an FP8 checkpoint's matrix, with one scale for all its blocks.

As with any weight's copy, the scale is stretched afresh at each update; weights.py says why.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.dequantise import Dequantise, launch_widening
from trainer_compiler.ops.fp8.scales import rounded, scale_for
from trainer_compiler.ops.fp8.weights import SEED_TYPE, stretch
from trainer_compiler.ops.launch.column_groups import vector_obstacle
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements
from trainer_compiler.ops.optimizer import SETTINGS_TYPE
from trainer_runtime.tensor import Tensor

_HEADER = "portable/fp8_requantise.cuh"
_ABOVE_ANY_E4M3 = 512


@dataclass(frozen=True)
class Requantise(Operator, name="requantise"):
    """(`Dequantise`'s inputs, settings, seed) -> (E4M3 [m, n], scales [experts])."""

    experts: int
    salt: int  # tells the matrices apart

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        values, scales, *draw = inputs
        require(draw == [SETTINGS_TYPE, SEED_TYPE], "takes the settings and the seed")
        require(scales.shape[0] % self.experts == 0, "takes whole blocks of each expert")
        return *Dequantise("e4m3").infer([values, scales]), Type("f32", (self.experts,))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        values, blocks, settings, (seed,) = inputs
        (wide,) = Dequantise("f32").reference([values.astype(np.float32), blocks.astype(np.float32)])
        bounds = np.abs(blocks).reshape(self.experts, -1).max(axis=1) * _ABOVE_ANY_E4M3
        scales = (scale_for(bounds) * stretch(settings, seed, self.salt)).astype(np.float32)
        by_expert = rounded(wide.reshape(self.experts, -1) * (1 / scales[:, None]), "e4m3")
        return by_expert.reshape(wide.shape), scales

    def trial_window(self, whole: Whole) -> Window:
        first_expert = (it.leading(it.row_count // self.experts) for it in whole.inputs[:2])
        return Window(replace(self, experts=1), (*first_expert, *whole.inputs[2:]))


@implements(Requantise)
class PortableRequantise(Implementation[Requantise]):
    launches = 2

    def obstacle(self) -> str | None:
        return vector_obstacle(replace(self.inputs[0], dtype="bf16"), self.inputs[0].shape[1])

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (values, blocks, settings, seed), (out, scales), experts = inputs, outputs, self.operator.experts
        config = {"rows": blocks.row_count // experts, "columns": blocks.shape[1], "bound": _ABOVE_ANY_E4M3}
        find_scales = Kernel(_HEADER, "scale_of_blocks", config, threads=1024).launch(
            experts, blocks=blocks, settings=settings, seed=seed, scales=scales, salt=self.operator.salt
        )
        others: dict[str, Tensor | int] = {
            "out": out,
            "out_scales": scales,
            "expert_rows": values.row_count // experts,
        }
        return [find_scales, launch_widening(_HEADER, "requantise", values, blocks, **others)]
