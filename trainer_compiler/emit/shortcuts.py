"""Shorter forms of the head's matmuls and loss, for rows in which only some tokens have a target.

The targets come first, and nothing reads the logits, losses or input's gradient after the last. The logits'
gradient is zero there, so the weight's gradient may stop at the same row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainer_compiler.ir import Graph, Node, Type, Value
from trainer_compiler.ops.launch.implementation import Call, Implementation, Tensors, ceil_div, round_up
from trainer_compiler.ops.loss import LOSS_OPERATORS
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.movement.order_targets import OrderTargets
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.memory.aliasing import whole_of

# A tile can stop at this many evenly spaced rows, each a multiple of the matmuls' own tiles.
STOPS, STOP_MULTIPLE = 16, 128


def head_matmuls(graph: Graph) -> dict[Node, int]:
    """The matmuls that make a tile's logits or take their gradient, each with its tile's first row."""
    return {
        node: first_row
        for loss, first_row in _losses(graph).items()
        for node in (graph.producers[loss.operands["logits"]], *_gradient_readers(graph, loss))
        if isinstance(node.operator, Matmul) and not _is_factor(graph, node.outputs[0])
    }


def _is_factor(graph: Graph, value: Value) -> bool:
    """Whether a matmul multiplies it, as an adapter's do, which may sum rows that a shortcut leaves out."""
    matmuls = (node for node in graph.consumers[value] if node.operator.flops(node.input_types))
    return any(value is not node.operands.get("addend") for node in matmuls)


def head_shortcuts(
    graph: Graph, cost: CostModel, tensors: Callable[[Node], Sequence[Tensors]]
) -> dict[Node, dict[int, Sequence[Call]]]:
    """Calls, by the most targets that they suffice for. `tensors` gives inputs, outputs and workspace."""
    shortcuts: dict[Node, dict[int, Sequence[Call]]] = {}
    for node, first_row in head_matmuls(graph).items():
        if matmul := cost.select(node).implementation:
            shorter = _shorter_matmuls(matmul, *tensors(node))
            shortcuts[node] = {first_row + rows: calls for rows, calls in shorter}
    for node, first_row in _losses(graph).items():
        # The loss has to write its gradient's zeros as far as anything reads.
        stops = [set(shortcuts.get(reader, ())) for reader in _gradient_readers(graph, node)]
        if stops and (loss := cost.select(node).implementation):
            shortcuts[node] = {
                stop: loss.calls(*([t.leading(stop - first_row) for t in group] for group in tensors(node)))
                for stop in sorted(set.intersection(*stops))
            }
    return shortcuts


def _losses(graph: Graph) -> dict[Node, int]:
    """The loss of each tile of ordered targets, and its gradient, with the tile's first row."""
    first_rows: dict[Node, int] = {}
    for loss in graph.nodes:
        if not isinstance(loss.operator, LOSS_OPERATORS):
            continue
        targets = loss.operands["targets"]
        source = graph.producers.get(whole_of(graph, targets))
        if source is not None and isinstance(source.operator, OrderTargets):
            tiles = (targets,) if targets in source.outputs else graph.producers[targets].outputs
            first_rows[loss] = sum(tile.shape[0] for tile in tiles[: tiles.index(targets)])
    return first_rows


def _gradient_readers(graph: Graph, loss: Node) -> list[Node]:
    gradients = (value for value in loss.outputs if value.type == loss.operands["logits"].type)
    return [node for value in gradients for node in graph.consumers[value]]


def _shorter_matmuls(
    matmul: Implementation[Any], inputs: Tensors, outputs: Tensors, workspace: Tensors
) -> Iterator[tuple[int, Sequence[Call]]]:
    """For each stop, its number of rows and the calls that compute just those. The last stop is the whole."""
    tile = inputs[0].shape[0]
    step = round_up(ceil_div(tile, STOPS), STOP_MULTIPLE)
    for rows in sorted({STOP_MULTIPLE, *range(step, tile, step)}):
        if rows >= tile:
            return
        tokens = matmul.operator.axes["a"][0]  # which are the depth of the weight's gradient
        operands = matmul.operator.cut(inputs, {tokens: (0, rows)})
        out = outputs[0].leading(rows) if tokens == "rows" else outputs[0]
        shorter = type(matmul)(matmul.operator, [Type(t.dtype, t.shape) for t in operands], matmul.target)
        needed = shorter.workspace()
        scratch = [tensor.leading(type.shape[0]) for tensor, type in zip(workspace, needed, strict=False)]
        if shorter.obstacle() is None and [t.shape for t in scratch] == [type.shape for type in needed]:
            yield rows, shorter.calls(operands, [out], scratch)
