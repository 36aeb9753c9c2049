"""Puts a graph in its final order, and predicts when each node runs and how long it holds its buffers."""

from __future__ import annotations

from dataclasses import dataclass

from trainer_compiler.ir import Graph
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.memory.storage import Storages
from trainer_compiler.plan.schedule.overlap import overlap_exchanges
from trainer_compiler.plan.schedule.prefetch import prefetch
from trainer_compiler.plan.schedule.timeline import Timeline, releases, simulate


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    timeline: Timeline
    prefetch_depth: int
    storages: Storages


def schedule(graph: Graph, cost: CostModel, prefetch_depth: int) -> Schedule:
    for node in graph.nodes:
        if cost.seconds(node) == float("inf"):
            cost.select(node)  # says why
    ordered = prefetch(overlap_exchanges(graph, cost), cost, prefetch_depth)
    alone = simulate(ordered, cost, prefetch_depth)
    timeline = simulate(ordered, cost, prefetch_depth, cost.held_share) if cost.held_share else alone
    # Where the kernels run fastest, transfers span the most of them, and so hold their buffers longest.
    return Schedule(ordered, timeline, prefetch_depth, Storages(ordered, cost, releases(ordered, alone)))
