"""What is in memory, when, and what was chosen for each value that backward needs."""

from __future__ import annotations

import re
from collections import defaultdict

from trainer_compiler.plan.choose.activations import Activation
from trainer_compiler.plan.memory.storage import Storage
from trainer_compiler.plan.plan import Plan
from trainer_compiler.report import Row
from trainer_compiler.report.step import NANOSECONDS
from trainer_runtime.program import IMAGE_EMBEDDINGS


def memory_at_peak(plan: Plan) -> dict[str, int]:
    """Bytes by kind when the most are live. With what packing leaves `unused`, they fill the arena."""
    storages = plan.training.storages
    position = int(storages.live_bytes().argmax())
    kinds: dict[str, int] = defaultdict(int)
    for storage in storages.all:
        if storage.arena == "device" and storage.first <= position <= storage.last:
            kinds[_kind(storage)] += storage.size
    if plan.estimator.tower:
        kinds["tower"] += plan.estimator.tower.lasting_bytes
    largest_first = dict(sorted(kinds.items(), key=lambda kind: -kind[1]))
    return largest_first | {"unused": plan.peak_bytes - sum(kinds.values())}


def buffer_rows(plan: Plan) -> list[Row]:
    """The training step's buffers, each with the span of predicted time for which it is held."""
    timeline = plan.training.timeline
    clock = [round(time, NANOSECONDS) for time in (*timeline.issues, timeline.end)]
    return [
        {
            "name": storage.name,
            "kind": _kind(storage),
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
    graph, blocks = plan.training.graph, plan.activations.blocks
    seconds = {name: it.seconds for block in blocks for name, it in block.recomputations.items()}
    remade = (value for node in graph.nodes if node.phase == "recompute" for value in node.outputs)
    wanted_again = {value.name for value in remade if graph.consumers[value]}
    # The numbered outputs of a node are one row, unless they go different ways.
    groups: dict[tuple[str, str], list[Activation]] = defaultdict(list)
    for name, item in plan.activations:
        if item.keepable and (plan.choices[name] != "recompute" or name in wanted_again):
            groups[re.sub(r"\.\d+$", "", name), plan.choices[name]].append(item)
    # One kernel may make several rows' values. Its time is shared among those that it runs again for, or if
    # there are none, among all of them.
    siblings: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key, items in groups.items():
        siblings[items[0].producer].append(key)
    sizes = {key: sum(item.nbytes for item in items) for key, items in groups.items()}
    rows = []
    for (name, choice), items in groups.items():
        together = siblings[items[0].producer]
        paying = [key for key in together if key[1] == "recompute"] or together
        share = sizes[name, choice] / sum(map(sizes.__getitem__, paying)) if (name, choice) in paying else 0
        block, _, value = name.partition("/")
        size, offloadable = sizes[name, choice], all(item.offloadable for item in items)
        rows.append(
            {
                "block": block,
                "value": _alike_in_every_block(block, value),
                "choice": "park" if choice == "offload" else choice,  # as stored reports have it
                "bytes": size,
                "recompute_seconds": round(share * seconds[items[0].producer], NANOSECONDS),
                "transfer_seconds": round(size / plan.cost.host_rate, NANOSECONDS) if offloadable else None,
                "made_with": sorted({other.partition("/")[2] for other, _ in together} - {value}),
            }
        )
    return rows


def _kind(storage: Storage) -> str:
    if storage.name == IMAGE_EMBEDDINGS:
        return "tower"
    if storage.role == "frozen":
        return "frozen"
    return "accumulators" if storage.role == "accumulator" else storage.kind


def _alike_in_every_block(block: str, value: str) -> str:
    if value.startswith("weights/"):
        return "gathered weights"
    return value if "/" in value else f"{block}/{value}"
