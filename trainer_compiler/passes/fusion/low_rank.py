"""Merges an adapter's thin matmul into the matmul of the weight that it adapts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from trainer_compiler.ir import Graph, Node
from trainer_compiler.ops.dropout import DroppedLinear
from trainer_compiler.ops.matmul.low_rank import LowRank
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.pointwise import Pointwise
from trainer_compiler.passes.fusion.rewrite import Rewrite, sole_producer

_NAME, _ADD = "adapter into its matmul", Pointwise.single("add", 2)


def low_rank_term_into_matmul(graph: Graph) -> Iterator[Rewrite]:
    """Makes one matmul of a sum. Forward, that is x W' + (x A') B', and backward dy W + (dy B) A."""
    for add in graph.nodes:
        if add.operator != _ADD:
            continue
        first, thin = (sole_producer(graph, value) for value in add.inputs)
        if not first or not thin or not isinstance(plain := thin.operator, Matmul):
            continue
        # Where other matmuls read the same input, their gradients have been added to the large one's.
        large = sole_producer(graph, first.inputs[1]) if first.operator == _ADD else first
        if not large or not _is_low_rank_term(graph, thin, large):
            continue
        inputs = *large.inputs[:2], *thin.inputs
        fused = replace(add, operator=replace(plain, low_rank=LowRank(plain.layout)), inputs=inputs)
        if large is first:
            yield Rewrite(_NAME, (large, thin, add), (fused,), add)
        else:
            term = large.outputs[0].again()
            new = replace(fused, outputs=(term,)), replace(add, inputs=(first.inputs[0], term))
            yield Rewrite(_NAME, (large, thin, first, add), new, add)


def _is_low_rank_term(graph: Graph, thin: Node, large: Node) -> bool:
    """Whether `thin` is the second of two matmuls in a row that start from the same matrix as `large`."""
    inner = graph.producers.get(thin.inputs[0])
    if inner is None or thin.operator != large.operator:
        return False
    if inner.operator != thin.operator and not isinstance(inner.operator, DroppedLinear):
        return False
    return inner.inputs[0] is large.inputs[0] and large.lacks("addend")
