"""Gives a policy to each checkpoint tensor, and cuts a stacked weight whose tensors get different ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

from trainer_compiler.ir import Builder, Graph, Node, Value, require
from trainer_compiler.models import Definition, Parameter
from trainer_compiler.models.network import StoredTensor
from trainer_compiler.models.policy import Policy
from trainer_compiler.ops.bias import AddBias
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.movement.views import Concat, Split


def assign_policies(model: Definition, choose: Callable[[Parameter, StoredTensor], Policy]) -> Definition:
    """Applies `choose` to each tensor of each parameter. Neighbours with one policy stay one parameter."""
    parameters: list[Parameter] = []
    parts: dict[Value, list[Value]] = {}
    for parameter in model.parameters:
        grouped = groupby(parameter.rows, lambda rows: choose(parameter, rows.source))  # noqa: B023
        runs = [(policy, tuple(run)) for policy, run in grouped]
        for policy, rows in runs:
            value = parameter.value
            if len(runs) > 1:
                padding = (
                    value.shape[0] - sum(run.count for run in parameter.rows) if rows is runs[-1][1] else 0
                )
                shape = (sum(run.count for run in rows) + padding, *value.shape[1:])
                value = Value(rows[0].source.name, replace(value.type, shape=shape), value.role)
                parts.setdefault(parameter.value, []).append(value)
            parameters.append(replace(parameter, value=value, rows=rows, policy=policy))
    return replace(model, graph=_with_cut_weights(model.graph, parts), parameters=tuple(parameters))


def _with_cut_weights(graph: Graph, parts: dict[Value, list[Value]]) -> Graph:
    """Gives each part of a cut weight or bias a node of its own, which writes its columns of the result."""
    inputs = {name: value for name, value in graph.inputs.items() if value not in parts}
    builder = Builder.over(inputs | {part.name: part for cut in parts.values() for part in cut})
    replaced: set[Node] = set()
    for node in graph.nodes:
        if parts.keys().isdisjoint(node.inputs):
            if node not in replaced:
                builder.append(node)
            continue
        require(node.operator in (Matmul(), AddBias()), "only projections stack several tensors")
        (x, weight), (result,) = node.inputs, node.outputs
        sizes, readers = tuple(part.shape[0] for part in parts[weight]), graph.consumers[result]
        splits, columns = _split_by_part(readers[0], sizes) if len(readers) == 1 else [], []
        with builder.within(node.scope):
            xs = [x] * len(sizes) if node.operator == Matmul() else builder.apply(Split(1, sizes), x)
            for index, pair in enumerate(zip(xs, parts[weight], strict=True)):
                columns.append(builder(node.operator, *pair, name=f"{result.label}_{index}"))
                if splits:
                    builder.append(replace(splits[index], inputs=(columns[-1],)))
        if splits:
            replaced.update(readers)
        else:
            builder.append(replace(node, operator=Concat(1), inputs=tuple(columns)))
    return builder.finish(graph.outputs)


def _split_by_part(reader: Node, sizes: tuple[int, ...]) -> list[Node]:
    """A Split for each part, if `reader` splits the result at every cut. The parts then need no joining."""
    # The two halves of a SwiGLU stay joined, which its gradient's fusion needs.
    if not isinstance(reader.operator, Split) or len(reader.outputs) == 2:
        return []
    edges = [0, *accumulate(reader.operator.sizes)]
    cuts = [edges.index(edge) for edge in (0, *accumulate(sizes)) if edge in edges]
    spans = [slice(*ends) for ends in pairwise(cuts)]
    if len(spans) < len(sizes):
        return []
    return [
        replace(reader, operator=Split(1, reader.operator.sizes[span]), outputs=reader.outputs[span])
        for span in spans
    ]
