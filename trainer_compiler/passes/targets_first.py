"""Moves the tokens that have a target to the front of a head's input, so that its matmuls can stop early.

The objective's results go back to the row's own order. `emit/shortcuts.py` writes the shorter matmuls.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from trainer_compiler.ir import Builder, Graph, Node
from trainer_compiler.ops.movement.order_targets import OrderTargets
from trainer_compiler.ops.movement.row_copies import SelectRows


def put_targets_first(graph: Graph) -> Graph:
    """Reorders each loss that reads the row's `targets`, which are those that the host counts."""
    builder, targets = Builder.over(graph.inputs), graph.inputs["targets"]
    for scope, run in groupby(graph.nodes, lambda node: node.scope):
        nodes = list(run)
        if scope.part == "loss" and any(targets in node.inputs for node in nodes):
            with builder.within(scope.at(None)):
                _append_ordered(builder, graph, nodes)
        else:
            builder.extend(nodes)
    return builder.finish(graph.outputs)


def _append_ordered(builder: Builder, graph: Graph, region: Sequence[Node]) -> None:
    targets = graph.inputs["targets"]
    order, places, ordered_targets = builder.apply(OrderTargets(), targets)
    ordered = {targets: ordered_targets} | {value: value.again() for node in region for value in node.outputs}
    for value in (value for node in region for value in node.inputs):
        if value.role != "weight" and value not in ordered:
            ordered[value] = builder(SelectRows(), value, order, places, name=f"ordered_{value.label}")
    for node in region:
        builder.append(replace(node.substituted(ordered), outputs=tuple(ordered[v] for v in node.outputs)))
    for value in graph.escaping(region):
        builder.append(
            Node(SelectRows(), (ordered[value], places, order), (value,), builder.scope, "forward")
        )
