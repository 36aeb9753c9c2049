"""Values, nodes and graphs. All are immutable; a pass returns a new graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from trainer_compiler.ir.operator import Operator
from trainer_compiler.ir.scope import Scope
from trainer_compiler.ir.types import Type
from trainer_runtime.tensor import Arena, DType

Phase = Literal["forward", "recompute", "backward", "update"]
Role = Literal[
    "port",  # an input that the host writes
    "weight",  # an input before sharding, or a rank's share of one
    "state",  # an input that lasts from update to update: master weights and moments
    "frozen",  # the same, for weights that are never updated
    "accumulator",  # the same, for the sum of an update's gradients
    "scale",  # a computed value that is too small to be worth recomputing or offloading
]


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor that is defined once. Values are compared by identity.

    The tiles of a value, and its recomputed copy, share its `scope` and `label`. Its counterpart in another
    layer has the same label and part.
    """

    label: str
    type: Type
    role: Role | None = None
    scope: Scope | None = None  # an input has none
    arena: Arena = "device"

    @property
    def name(self) -> str:
        return f"{self.scope}/{self.label}" if self.scope else self.label

    @property
    def is_state(self) -> bool:
        return self.role in ("state", "frozen", "accumulator")

    def again(self, arena: Arena = "device") -> Value:
        """A new value for the same tensor, which another node will define."""
        return Value(self.label, self.type, None, self.scope, arena)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    operator: Operator
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: Scope
    phase: Phase

    @property
    def block(self) -> str:
        return self.scope.block

    @property
    def input_types(self) -> tuple[Type, ...]:
        return tuple(value.type for value in self.inputs)

    @property
    def operands(self) -> dict[str, Value]:
        """The inputs by name. An optional one that is not given is left out."""
        return self.operator.named(self.inputs)

    def lacks(self, operand: str) -> bool:
        """Whether that optional operand may be appended to the inputs."""
        return self.operator.operands[len(self.inputs) :][:1] == (operand,)

    def with_operands(self, operator: Operator, **operands: Value) -> Node:
        """The node under another operator, which takes these operands and the node's others by name."""
        given = self.operands | operands
        inputs = tuple(given[name] for name in operator.operands if name in given)
        return replace(self, operator=operator, inputs=inputs)

    def substituted(self, replacements: Mapping[Value, Value]) -> Node:
        inputs = tuple(replacements.get(value, value) for value in self.inputs)
        return self if inputs == self.inputs else replace(self, inputs=inputs)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they are issued, between named inputs and named outputs."""

    inputs: Mapping[str, Value]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        """For every value, the nodes that read it, in order and once each."""
        readers: dict[Value, list[Node]] = {value: [] for value in (*self.inputs.values(), *self.producers)}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    @cached_property
    def results(self) -> frozenset[Value]:
        return frozenset(self.outputs.values())

    def escaping(self, region: Sequence[Node]) -> list[Value]:
        """The values that these nodes define, and that are outputs or are read by other nodes."""
        values = (value for node in region for value in node.outputs)
        return [v for v in values if v in self.results or any(r not in region for r in self.consumers[v])]

    def pruned(self) -> Graph:
        """The same graph without the nodes that no output depends on."""
        needed = set(self.results)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, tuple(reversed(kept)), self.outputs)
