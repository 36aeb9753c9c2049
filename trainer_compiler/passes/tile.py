"""Cuts token-by-token parts of the forward pass into tiles, so that their intermediates are small.

It runs before differentiation: the tiled backward pass, with weight gradients summed over tiles, follows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from trainer_compiler.ir import Builder, Graph, Node, Value
from trainer_compiler.ir.scope import Part
from trainer_compiler.ops.attention.operators import AttentionGrad
from trainer_compiler.ops.delta.rule import DeltaRuleGrad
from trainer_compiler.ops.movement.views import Concat, Split


def tile(graph: Graph, weights: Collection[Value], tile_tokens: Mapping[Part, int]) -> Graph:
    """Cuts each part that `tile_tokens` names into tiles of at most so many tokens."""
    tokens = graph.inputs["tokens"].shape[0]
    builder = Builder.over(graph.inputs)
    # What a block makes of its weights alone, such as an adapter's spread form, serves every tile.
    derived = (value for node in graph.nodes if node.scope.part == "weights" for value in node.outputs)
    weights = {*weights, *derived}
    for scope, run in groupby(graph.nodes, lambda node: node.scope):
        size = tile_tokens.get(scope.part, tokens) if scope.part else tokens
        if size >= tokens:
            builder.extend(run)
            continue
        sizes = tuple(min(size, tokens - start) for start in range(0, tokens, size))
        with builder.within(scope):
            _tile_region(builder, graph, list(run), weights, sizes)
    return builder.finish(graph.outputs)


def limit_workspaces(graph: Graph, most_bytes: int) -> Graph:
    """Limits the scratch memory of the operators that tile their work themselves to fit it."""

    def limited(node: Node) -> Node:
        if not isinstance(node.operator, AttentionGrad | DeltaRuleGrad):
            return node
        allowed = min(node.operator.workspace_bytes, most_bytes)
        return replace(node, operator=replace(node.operator, workspace_bytes=allowed))

    return Graph(graph.inputs, tuple(map(limited, graph.nodes)), graph.outputs)


def _tile_region(
    builder: Builder, graph: Graph, region: Sequence[Node], weights: Collection[Value], sizes: tuple[int, ...]
) -> None:
    inside = [value for node in region for value in node.outputs]
    entering = dict.fromkeys(
        v for node in region for v in node.inputs if v not in inside and v not in weights
    )
    tiles = {value: list(builder.apply(Split(0, sizes), value)) for value in entering}
    for index in range(len(sizes)):
        for node in region:
            inputs = (tiles[value][index] if value in tiles else value for value in node.inputs)
            # The tiles of a value share a name, and the planner makes one choice for all of them.
            name = f"{node.outputs[0].label}_tile"
            for whole, part in zip(
                node.outputs, builder.apply(node.operator, *inputs, name=name), strict=True
            ):
                tiles.setdefault(whole, []).append(part)
    for value in graph.escaping(region):
        builder.append(replace(region[0], operator=Concat(0), inputs=tuple(tiles[value]), outputs=(value,)))
