"""The launch that the tower's kernels share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from trainer_compiler.ops.launch.column_groups import ColumnGroups, GroupTuning, vector_obstacle
from trainer_compiler.ops.launch.implementation import Call, Implementation, Op, Tensors

HEADER = "portable/tower.cuh"


class RowKernel(Implementation[Op]):
    """Streams the first input's rows through registers, in a function named after the operator."""

    tuning: ClassVar[GroupTuning] = GroupTuning(vectors=2, depth=2, resident_threads=1024, steps=1)

    def config(self) -> Mapping[str, bool | int | float]:
        return self.operator.attributes

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.inputs[0].shape[1])

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        rows = ColumnGroups(self.inputs[0], self.inputs[0].shape[1], self.tuning, self.target)
        tensors = self.operator.named(inputs) | {"out": outputs[0]}
        return [rows.launch(HEADER, self.operator.name, self.config(), **tensors)]
