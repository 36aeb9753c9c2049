"""Simulates the streams, to predict when each node runs."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

from trainer_compiler.ir import Graph, Value
from trainer_compiler.ops.movement.transfers import Exchange
from trainer_compiler.plan.cost import DUPLEX_COST, CostModel
from trainer_compiler.plan.schedule.prefetch import is_streamed
from trainer_compiler.plan.schedule.stages import StageEdges
from trainer_runtime.program import STREAMS, Stream

# Another stream's buffers are held this many times as long as predicted, so a late one stalls nothing.
HOLD = {"collective": 2.0, "to_host": 1.25, "to_device": 1.0, "exchange": 1.0}


@dataclass(frozen=True)
class Timeline:
    """When each node runs, in seconds from the start of the graph. Lists are indexed by node position."""

    issues: list[float]  # when the compute stream reaches the node's place in the list
    starts: list[float]
    ends: list[float]
    deadlines: dict[int, int]  # for a gradient's reduction, the position that may not start before it ends
    update_start: float  # the end, if the graph has no update
    end: float
    exposed: dict[Stream, float]  # how long the compute stream waits for each of the others
    interference: float  # how much the collective stream's memory traffic slows the compute stream


def simulate(
    graph: Graph, cost: CostModel, depth: int, held_share: float = 0.0, linked: bool = True
) -> Timeline:
    """Runs the graph on paper, with each node at its predicted time.

    Reductions may fall `depth` stages behind; any further, and their buffers would pile up. A running
    collective holds `held_share` of the multiprocessors. Unless `linked`, weights and gradients move only
    within the GPU's own memory.
    """
    edges = StageEdges(graph.nodes)
    deadlines = {
        index: max(index + 1, edges.start(index, depth))
        for index, node in enumerate(graph.nodes)
        if node.operator.trails
    }
    due = {position: index for index, position in deadlines.items()}
    duplex = DUPLEX_COST * any(map(is_streamed, graph.nodes))
    free = dict.fromkeys(STREAMS, 0.0)
    exposed = dict.fromkeys(STREAMS[1:], 0.0)
    ready: dict[Value, tuple[float, Stream]] = {}
    issues, starts = [], []
    ends: list[float] = []
    collectives: list[tuple[float, float]] = []  # the starts and ends of those that may still be running
    update_start, interference, owed = None, 0.0, 0.0

    def wait(until: float, cause: Stream) -> None:
        if until > free["compute"]:
            if update_start is None or cause == "collective":  # moving its state is the update's own work
                exposed[cause] += until - free["compute"]
            free["compute"] = until

    def join() -> float:
        for stream in exposed:
            wait(free[stream], stream)
        return free["compute"]

    for position, node in enumerate(graph.nodes):
        if position in due:
            wait(ends[due[position]], "collective")
        if node.phase == "update" and update_start is None:
            update_start = join()
        issues.append(free["compute"])
        available = max((ready[value] for value in node.inputs if value in ready), default=(0.0, STREAMS[0]))
        stream = node.operator.stream
        if stream is None:
            start = end = free["compute"]
        elif stream == "compute":
            if available[0] > free[stream]:
                wait(*available)
                owed = 0.0  # an idle stream is not slowed
            start, end = free[stream], free[stream] + cost.seconds(node) + owed
            interference, owed = interference + owed, 0.0
            if collectives and cost.is_bound_by_arithmetic(node):
                collectives = sorted(span for span in collectives if span[1] > start)
                end = _slowed_end(start, end, collectives, held_share)
        else:
            start = max(free[stream], free["compute"], available[0])
            end = start + cost.seconds(node)
            if stream == "collective":
                owed += cost.interference(node)
                end = end if linked else min(end, start + cost.interference(node))
            elif stream == "to_device":
                end += duplex * max(0.0, min(end, free["to_host"]) - start)
            elif stream == "to_host":  # fetches that are under way pass the delay on to the next
                free["to_device"] += duplex * max(0.0, min(end, free["to_device"]) - start)
            if held_share and isinstance(node.operator, Exchange):
                collectives.append((start, end))
        if stream:
            free[stream], available = end, (end, stream)
        ready.update(dict.fromkeys(node.outputs, available))
        starts.append(start)
        ends.append(end)
    end = join()
    return Timeline(
        issues,
        starts,
        ends,
        deadlines,
        end if update_start is None else update_start,
        end,
        exposed,
        interference,
    )


def releases(graph: Graph, timeline: Timeline) -> list[int]:
    """For each node, the last position at which it may still be running."""
    last = list(range(len(graph.nodes)))
    for index, node in enumerate(graph.nodes):
        if hold := HOLD.get(str(node.operator.stream)):
            done = timeline.starts[index] + hold * (timeline.ends[index] - timeline.starts[index])
            if node.phase != "update":
                done = min(done, timeline.update_start)  # an entry point ends by waiting for every stream
            free_from = min(bisect_left(timeline.issues, done), timeline.deadlines.get(index, len(last)))
            last[index] = max(index, free_from - 1)
    return last


def _slowed_end(start: float, end: float, collectives: list[tuple[float, float]], held_share: float) -> float:
    """When a kernel ends that would run from `start` to `end` with the whole GPU."""
    for first, last in collectives:
        first = max(first, start)
        overlap = max(0.0, min(last - first, (end - first) / (1 - held_share)))
        start, end = first + overlap, end + held_share * overlap
    return end
