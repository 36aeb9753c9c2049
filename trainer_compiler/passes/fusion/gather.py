"""Lets the experts' matmuls read their tokens where they are, so that no dispatched copy is written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from trainer_compiler.ir import Graph, Node
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.routing.dispatch import Dispatch
from trainer_compiler.passes.fusion.rewrite import Rewrite


def dispatch_into_matmuls(graph: Graph) -> Iterator[Rewrite]:
    """Forward, the rows go to gate_up and its weight's gradient. Backward, they go to down's gradients."""
    for dispatch in graph.nodes:
        if dispatch.operator == Dispatch():
            for matmul in graph.consumers[dispatch.outputs[0]]:
                gathering = _gathering(matmul, dispatch)
                yield Rewrite("dispatch into a matmul", (matmul,), (gathering,), matmul, spared=(dispatch,))


def _gathering(matmul: Node, dispatch: Node) -> Node:
    operator, (x, sources, _), (rows,) = matmul.operator, dispatch.inputs, dispatch.outputs
    assert isinstance(operator, Matmul) and operator.grouping
    factor: Literal["a", "b"] = "a" if matmul.operands["a"] is rows else "b"
    operator = replace(operator, grouping=replace(operator.grouping, gathered=factor))
    return matmul.with_operands(operator, **{factor: x}, sources=sources)
