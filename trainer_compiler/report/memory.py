"""What is in memory, when, and what was chosen for each value that backward needs."""

from __future__ import annotations

from collections import defaultdict

from trainer_compiler.ops.movement import Fetch
from trainer_compiler.plan.planner import Plan
from trainer_compiler.report import Row
from trainer_compiler.report.step import NANOSECONDS


def memory_at_peak(plan: Plan) -> dict[str, int]:
    """Bytes by kind when the most are live. With what packing leaves `unused`, they fill the arena."""
    storages = plan.training.storages
    position = int(storages.live_bytes().argmax())
    kinds: dict[str, int] = defaultdict(int)
    for storage in storages.all:
        if storage.arena == "device" and storage.first <= position <= storage.last:
            kinds[storage.kind] += storage.size
    largest_first = dict(sorted(kinds.items(), key=lambda kind: -kind[1]))
    return largest_first | {"unused": plan.peak_bytes - sum(kinds.values())}


def buffer_rows(plan: Plan) -> list[Row]:
    """The training step's buffers, each with the span of predicted time for which it is held."""
    timeline = plan.training.timeline
    clock = [round(time, NANOSECONDS) for time in (*timeline.issues, timeline.end)]
    return [
        {
            "name": storage.name,
            "kind": storage.kind,
            "arena": storage.arena,
            "offset": plan.memory.buffers[plan.memory.index[storage]].offset,
            "size": storage.size,
            "start": clock[storage.first],
            "end": clock[storage.last + 1],
        }
        for storage in plan.training.storages.all
    ]


def saved_rows(plan: Plan) -> list[Row]:
    """Each choice that the planner made, beside what the alternatives cost in one micro-step."""
    problem = plan.draft.analysis.problem
    rerun = {
        value.name
        for node in plan.training.graph.nodes
        if node.phase == "recompute" and not isinstance(node.operator, Fetch)
        for value in node.outputs
    }
    # The outputs of one node are one row, unless they go different ways.
    outputs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, item in problem.items.items():
        if item.keepable and (plan.choices[name] != "recompute" or name in rerun):
            outputs[item.producer][plan.choices[name]].append(name)
    rows = []
    for producer, by_choice in outputs.items():
        for choice, names in by_choice.items():
            block, _, value = (producer.removesuffix(".0") if len(by_choice) == 1 else names[0]).partition(
                "/"
            )
            size = sum(problem.items[name].nbytes for name in names)
            parkable = all(problem.items[name].parkable for name in names)
            rows.append(
                {
                    "block": block,
                    "value": _alike_in_every_block(block, value),
                    "choice": choice,
                    "bytes": size,
                    "recompute_seconds": round(problem.steps[producer].seconds, NANOSECONDS),
                    "transfer_seconds": round(size / problem.host_rate, NANOSECONDS) if parkable else None,
                }
            )
    return rows


def _alike_in_every_block(block: str, value: str) -> str:
    if value.startswith("weights/"):
        return "gathered weights"
    return value if "/" in value else f"{block}/{value}"
