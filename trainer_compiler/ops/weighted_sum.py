"""Adds up a row's losses under their weights, for the log."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Operator, Type, require
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements
from trainer_compiler.ops.movement.copy_kernel import as_matrix


@dataclass(frozen=True)
class WeightedSum(Operator, name="weighted_sum"):
    """(values, weights, total [1]) -> total + the sum of the values times their weights, added up in f64."""

    tried_whole = True
    must_overwrite = ((0, 2),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        values, weights, total = inputs
        require(values == weights == Type("f32", values.shape), "takes a weight for each value")
        require(total == Type("f32", (1,)), "takes the total so far")
        return (total,)

    @np.errstate(over="ignore", invalid="ignore")  # the update is skipped if a loss is not finite
    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        values, weights, total = inputs
        added = np.multiply(values, weights, dtype=np.float64).sum()
        return ((total + added).astype(total.dtype),)


@implements(WeightedSum)
class PortableWeightedSum(Implementation[WeightedSum]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        values, weights = map(as_matrix, inputs[:2])
        rows, columns = values.shape
        kernel = Kernel("portable/weighted_sum.cuh", "weighted_sum", {"columns": columns}, threads=1024)
        return [kernel.launch(1, values=values, weights=weights, total=outputs[0], rows=rows)]
