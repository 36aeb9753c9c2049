"""Finds the positions of a row that have a target, so that the head can take those first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Operator, Type, require
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements


@dataclass(frozen=True)
class OrderTargets(Operator, name="order_targets"):
    """(targets [T]) -> (order, places, ordered), each [T] and -1 where there is no target.

    `order` lists the positions that have a target, `places` is its inverse, and `ordered` has their targets.
    """

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (targets,) = inputs
        require(targets == Type("i32", (targets.size,)), "takes the targets")
        return (targets,) * 3

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (targets,) = inputs
        positions = np.flatnonzero(targets >= 0)
        order, places, ordered = np.full((3, len(targets)), -1, np.int32)
        order[: len(positions)], ordered[: len(positions)] = positions, targets[positions]
        places[positions] = np.arange(len(positions))
        return order, places, ordered


@implements(OrderTargets)
class PortableOrderTargets(Implementation[OrderTargets]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (targets,), (order, places, ordered) = inputs, outputs
        kernel = Kernel("portable/order_targets.cuh", "order_targets", {}, threads=1024)
        return [
            kernel.launch(
                1, targets=targets, order=order, places=places, ordered=ordered, tokens=targets.size
            )
        ]
