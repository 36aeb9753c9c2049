"""Gradients of the small weights, which a backward kernel sums on its way through the activations."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

from trainer_compiler.ir import Node, Operator
from trainer_runtime.tensor import Tensor

_Output = TypeVar("_Output")


@dataclass(frozen=True)
class SumsWeightGradients(Operator):
    """Mixed into such an operator. One that is `frozen` neither sums those gradients nor outputs them."""

    weight_gradients: ClassVar[tuple[int, ...]] = (1,)  # their places among the outputs

    frozen: bool = field(default=False, kw_only=True)

    def kept(self, *outputs: _Output) -> Sequence[_Output]:
        return tuple(it for i, it in enumerate(outputs) if not (self.frozen and i in self.weight_gradients))

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        if self.frozen or not {*self.weight_gradients} <= {*unread}:
            return node
        frozen = replace(self, frozen=True)
        return replace(node, operator=frozen, outputs=tuple(frozen.kept(*node.outputs)))


def no_sums(operand: Tensor) -> Tensor:
    """Stands for the partial sums. A frozen kernel leaves them alone, so any operand's bytes will do."""
    return replace(operand, dtype="f32", shape=(1, 1), pitch=1)
