"""Issues gathers and fetches early enough to hide them, and no earlier, since they hold memory."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby

import numpy as np

from trainer_compiler.ir import Graph, Node
from trainer_compiler.ops.movement.transfers import Fetch
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.schedule.stages import StageEdges, stages

# Multiples of the predicted time. A collective also waits for the slowest rank, so it gets more room.
LEAD = {"collective": 4.0, "to_device": 1.5}
# The share of nodes that are shorter than what counts as a long kernel.
LONG_KERNEL = 0.95


def streamed_ahead(depth: int) -> int:
    """How many blocks' frozen weights may be on their way while one block runs.

    With one more than the depth, the link stays busy through the blocks whose weights are on the GPU.
    """
    return depth + (depth > 0)


def prefetch(graph: Graph, cost: CostModel, depth: int) -> Graph:
    """Moves gathers and fetches ahead of their readers, by at most `depth` stages."""
    nodes = _streamed_first(graph.nodes)
    clock = list(
        accumulate((cost.seconds(n) if n.operator.stream == "compute" else 0 for n in nodes), initial=0.0)
    )
    # A matmul holds every multiprocessor to its end, so a cast or a gather may first have to wait for one.
    queueing = {"collective": float(np.quantile(np.diff(clock), LONG_KERNEL)), "to_device": 0.0}
    edges = StageEdges(nodes)
    position = {node: index for index, node in enumerate(nodes)}
    update = next((index for index, node in enumerate(nodes) if node.phase == "update"), len(nodes))

    streamed = _earliest_streaming(nodes, edges, depth)

    issued: dict[Node, int] = {}
    next_start = dict.fromkeys(LEAD, clock[-1])
    next_position = dict.fromkeys(LEAD, len(nodes))
    for index in reversed(range(len(nodes))):
        node, stream = nodes[index], str(nodes[index].operator.stream)
        if not node.operator.prefetched:
            continue
        earliest, due = streamed.get(node, edges.start(index, -depth)), index
        if isinstance(node.operator, Fetch):
            offload = graph.producers.get(node.inputs[0])  # weights and optimizer state have none
            earliest = max(earliest, position[offload] + 1 if offload else update * (node.phase == "update"))
            # Weights may be read by a cast, which has itself been moved ahead.
            due = min([index, *(issued.get(reader, index) for reader in graph.consumers[node.outputs[0]])])
        start = min(clock[due], next_start[stream]) - LEAD[stream] * cost.seconds(node) - queueing[stream]
        issued[node] = min(due, max(earliest, min(next_position[stream], bisect_right(clock, start) - 1)))
        next_start[stream], next_position[stream] = max(start, clock[issued[node]]), issued[node]
    order = sorted(nodes, key=lambda n: (issued.get(n, position[n]), n not in issued, position[n]))
    return Graph(graph.inputs, tuple(order), graph.outputs)


def is_streamed(node: Node) -> bool:
    return isinstance(node.operator, Fetch) and node.inputs[0].role == "frozen"


def _streamed_first(nodes: Sequence[Node]) -> Sequence[Node]:
    """Puts each fetch of frozen weights at the start of its stage, ahead of the stage's other fetches."""
    if not any(map(is_streamed, nodes)):
        return nodes
    runs = groupby(zip(nodes, stages(nodes), strict=True), lambda it: it[1])
    return [node for _, run in runs for node, _ in sorted(run, key=lambda it: not is_streamed(it[0]))]


def _earliest_streaming(nodes: Sequence[Node], edges: StageEdges, depth: int) -> dict[Node, int]:
    """For each fetch of frozen weights, the first position where it has room and delays no other fetch."""
    earliest, ahead = {}, streamed_ahead(depth)
    starts, latest, after_others = [0] * ahead, None, 0
    for index, node in enumerate(nodes):
        if is_streamed(node):
            if latest != (latest := (node.scope.kind, node.scope.layer, node.phase == "forward")):
                starts.append(index)
            earliest[node] = max(starts[-1 - ahead], after_others)
        elif isinstance(node.operator, Fetch):  # the link carries them in the order of their issue
            after_others = edges.start(index, -depth)
    return earliest
