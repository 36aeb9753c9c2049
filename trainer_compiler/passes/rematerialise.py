"""Carries out, for each value that backward needs from forward, the choice of how it gets there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from trainer_compiler.ir import Builder, Graph, Node, Value
from trainer_compiler.ops.movement.transfers import Fetch, Offload
from trainer_compiler.ops.movement.views import View

Choice = Literal["keep", "recompute", "offload"]


def rematerialise(graph: Graph, choices: Mapping[Value, Choice]) -> Graph:
    """Adds the recomputations and transfers that `choices` call for.

    A value is kept unless `choices` says otherwise. It comes back once, just before it is first needed.
    """
    builder = Builder.over(graph.inputs)
    offloaded: dict[Value, Value] = {}
    restored: dict[Value, Value] = {}

    def restore(value: Value) -> Value:
        producer = graph.producers.get(value)
        if value in restored or producer is None or producer.phase != "forward":
            return restored.get(value, value)
        if value in offloaded:
            restored[value] = value.again()
            builder.append(
                Node(Fetch(), (offloaded[value],), (restored[value],), producer.scope, "recompute")
            )
        elif isinstance(producer.operator, View):
            if restore(producer.inputs[0]) is not producer.inputs[0]:
                rerun(producer)
        elif choices.get(value) == "recompute":
            rerun(producer)
        return restored.get(value, value)

    def rerun(node: Node) -> None:
        inputs = tuple(map(restore, node.inputs))
        outputs = tuple(value.again() for value in node.outputs)
        builder.append(replace(node, inputs=inputs, outputs=outputs, phase="recompute"))
        for old, new in zip(node.outputs, outputs, strict=True):
            if isinstance(node.operator, View) or choices.get(old) == "recompute":
                restored[old] = new

    for node in graph.nodes:
        if node.phase != "forward":
            builder.append(node.substituted({value: restore(value) for value in node.inputs}))
            continue
        builder.append(node)
        for value in node.outputs:
            if choices.get(value) == "offload":
                offloaded[value] = value.again("host")
                builder.append(Node(Offload(), (value,), (offloaded[value],), node.scope, "forward"))
    return builder.finish(graph.outputs).pruned()
