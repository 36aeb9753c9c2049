"""Shorter forms of the head's products, for rows in which only some tokens have a target.

The targets come first, and nothing reads the logits or their input's gradient after the last. The logits'
gradient is zero there, so the weight's gradient may stop at the same row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from trainer_compiler.ir import Graph, Node, Type
from trainer_compiler.ops.launch.implementation import Call, Implementation, Tensors, ceil_div, round_up
from trainer_compiler.ops.loss import CrossEntropy, CrossEntropyGrad, CrossEntropyWithGrad
from trainer_compiler.ops.matmul.operators import Matmul
from trainer_compiler.ops.movement.order_targets import OrderTargets
from trainer_compiler.plan.aliasing import whole_of

# A tile can stop at this many evenly spaced rows, each a multiple of the products' own tiles.
STOPS, STOP_MULTIPLE = 16, 128


def head_products(graph: Graph) -> dict[Node, int]:
    """The products that make a tile's logits or take their gradient, each with its tile's first row."""
    products: dict[Node, int] = {}
    for loss in graph.nodes:
        if not isinstance(loss.operator, CrossEntropy | CrossEntropyGrad | CrossEntropyWithGrad):
            continue
        logits, targets = loss.inputs[-2:]
        source = graph.producers.get(whole_of(graph, targets))
        if source is None or not isinstance(source.operator, OrderTargets):
            continue
        tiles = (targets,) if targets in source.outputs else graph.producers[targets].outputs
        first_row = sum(tile.shape[0] for tile in tiles[: tiles.index(targets)])
        gradients = [value for value in loss.outputs if value.type == logits.type]
        beside = graph.producers[logits], *(node for value in gradients for node in graph.consumers[value])
        products |= {node: first_row for node in beside if type(node.operator) is Matmul}
    return products


def shorter_calls(
    product: Implementation[Any], inputs: Tensors, outputs: Tensors, workspace: Tensors
) -> Iterator[tuple[int, Sequence[Call]]]:
    """For each stop, its number of rows and the calls that compute just those. The last stop is the whole."""
    tile = inputs[0].shape[0]
    step = round_up(ceil_div(tile, STOPS), STOP_MULTIPLE)
    for rows in sorted({STOP_MULTIPLE, *range(step, tile, step)}):
        if rows >= tile:
            return
        (a, b, *addend), (out,) = inputs, outputs
        if product.operator.transpose_a:  # the weight's gradient, which sums over the rows
            operands = [a.leading(rows), b.leading(rows), *addend]
        else:
            operands, out = [a.leading(rows), b, *(it.leading(rows) for it in addend)], out.leading(rows)
        shorter = type(product)(product.operator, [Type(t.dtype, t.shape) for t in operands], product.target)
        needed = shorter.workspace()
        scratch = [tensor.leading(type.shape[0]) for tensor, type in zip(workspace, needed, strict=False)]
        if shorter.obstacle() is None and [t.shape for t in scratch] == [type.shape for type in needed]:
            yield rows, shorter.calls(operands, [out], scratch)
