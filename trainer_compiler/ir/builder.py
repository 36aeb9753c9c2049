"""Appends type-checked nodes to a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from trainer_compiler.ir.graph import Graph, Node, Phase, Role, Value
from trainer_compiler.ir.operator import Operator
from trainer_compiler.ir.scope import EMBEDDING, Scope
from trainer_compiler.ir.types import GraphError, Type, require


class Builder:
    def __init__(self, start: Graph | None = None) -> None:
        self.inputs: dict[str, Value] = dict(start.inputs) if start else {}
        self.nodes: list[Node] = list(start.nodes) if start else []
        self.producers: dict[Value, Node] = dict(start.producers) if start else {}
        self.scope = EMBEDDING
        self.phase: Phase = "forward"

    @classmethod
    def over(cls, inputs: Mapping[str, Value]) -> Builder:
        """A builder that has these inputs and no nodes yet, in which a pass writes a graph anew."""
        return cls(Graph(inputs, (), {}))

    def input(self, name: str, type: Type, role: Role = "port") -> Value:
        require(name not in self.inputs, f"two inputs are called {name}")
        self.inputs[name] = Value(name, type, role)
        return self.inputs[name]

    def port(self, name: str, type: Type) -> Value:
        """An input that several passes may want, declared by the first."""
        return self.inputs.get(name) or self.input(name, type)

    @contextmanager
    def within(self, scope: Scope, phase: Phase | None = None) -> Iterator[None]:
        outer = self.scope, self.phase
        self.scope, self.phase = scope, phase or self.phase
        yield
        self.scope, self.phase = outer

    def apply(
        self, operator: Operator, *inputs: Value, name: str = "", roles: Sequence[Role | None] = ()
    ) -> tuple[Value, ...]:
        input_types = [value.type for value in inputs]
        try:
            types = operator.infer(input_types)
        except GraphError as error:
            given = ", ".join(map(str, input_types))
            raise GraphError(f"{self.scope}: {operator.name}({given}): {error}") from None
        stem = name or operator.variant
        labels = [stem] if len(types) == 1 else [f"{stem}.{i}" for i in range(len(types))]
        described = zip(labels, types, roles or [None] * len(types), strict=True)
        outputs = tuple(Value(*it, self.scope) for it in described)
        self.append(Node(operator, inputs, outputs, self.scope, self.phase))
        return outputs

    def __call__(
        self, operator: Operator, *inputs: Value, name: str = "", roles: Sequence[Role | None] = ()
    ) -> Value:
        """`apply`, for an operator with one output."""
        (output,) = self.apply(operator, *inputs, name=name, roles=roles)
        return output

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.append(node)

    def finish(self, outputs: Mapping[str, Value]) -> Graph:
        return Graph(dict(self.inputs), tuple(self.nodes), dict(outputs))
