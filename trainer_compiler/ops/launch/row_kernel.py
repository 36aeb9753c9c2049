"""The launch of a kernel that takes each whole row as one group of columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from trainer_compiler.ops.launch.column_groups import ColumnGroups, GroupTuning, vector_obstacle
from trainer_compiler.ops.launch.implementation import Call, Implementation, Op, Tensors


class RowKernel(Implementation[Op]):
    """Streams the first input's rows through registers, in a function named after the operator."""

    header: ClassVar[str]
    result: ClassVar[str] = "out"  # the parameter after the operator's operands
    tuning: ClassVar[GroupTuning] = GroupTuning(vectors=2, depth=2, resident_threads=1024, steps=1)

    @property
    def rows(self) -> ColumnGroups:
        return ColumnGroups(self.inputs[0], self.inputs[0].shape[1], self.tuning, self.target)

    def config(self) -> Mapping[str, bool | int | float]:
        return self.operator.attributes

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.inputs[0].shape[1])

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        tensors = self.operator.named(inputs) | {self.result: outputs[0]}
        return [self.rows.launch(self.header, self.operator.name, self.config(), **tensors)]
