"""Where the time of a step goes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trainer_compiler.ir import Node
from trainer_compiler.plan.plan import Plan
from trainer_compiler.report import Row
from trainer_runtime.program import Compute, Entry, Program, Transfer, Work

ENTRIES: tuple[Entry, ...] = ("micro_step", "update")
NANOSECONDS = 9  # decimal places


@dataclass(frozen=True)
class TimedNode:
    """A node, the instruction that it became, and when that is predicted to run."""

    node: Node
    work: Work
    entry: Entry
    index: int  # in the Program's entry point, which is how a profile names it
    tier: str  # or, for work that is no kernel, its stream
    start: float
    seconds: float
    repeats: int  # in a step

    @property
    def flops(self) -> int:
        return self.node.operator.flops(self.node.input_types)

    @property
    def is_fp8(self) -> bool:
        return self.flops > 0 and any(type.dtype == "e4m3" for type in self.node.input_types)

    @property
    def moved_bytes(self) -> int:
        """What a kernel reads and writes; of a collective or a transfer, just what is sent."""
        if isinstance(self.work, Compute):
            return self.node.operator.traffic(self.node.input_types)
        return sum(type.nbytes for type in self.node.input_types)

    @property
    def part(self) -> str:
        """Which line of the step's breakdown this counts towards."""
        if self.work.stream != "compute":
            return "host transfers" if isinstance(self.work, Transfer) else "collectives"
        if self.node.phase in ("recompute", "update"):
            return "recomputation" if self.node.phase == "recompute" else "optimizer"
        if not self.flops:
            return "memory-bound kernels"
        family = family_of(self.node.operator.name)
        return "matrix products" if "matmul" in family else family.replace("_", " ")


def family_of(operator: str) -> str:
    """The name that an operator and its gradient share."""
    return re.sub(r"_(with_grad|grad|backward)$", "", operator)


def spans_of(plan: Plan, program: Program) -> list[TimedNode]:
    """The timed nodes of one micro-step, followed by those of the update."""
    timeline = plan.training.timeline
    timed = zip(plan.training.graph.nodes, timeline.starts, timeline.ends, strict=True)
    running = [(node, start, end) for node, start, end in timed if node.operator.stream]
    instructions = [
        (work, entry, index)
        for entry in ENTRIES
        for index, work in enumerate(program.entries[entry])
        if isinstance(work, Work)
    ]
    repeats = {"micro_step": plan.job.accumulation_steps, "update": 1}
    return [
        TimedNode(node, work, entry, index, _tier(plan, node, work), start, end - start, repeats[entry])
        for (node, start, end), (work, entry, index) in zip(running, instructions, strict=True)
    ]


def step_parts(plan: Plan, spans: Sequence[TimedNode]) -> list[Row]:
    """The compute stream's time, longest part first. The parts add up to the step."""
    parts: dict[str, float] = defaultdict(float)
    for span in spans:
        if span.entry == "micro_step" and span.work.stream == "compute":
            parts[span.part] += span.repeats * span.seconds
    exposed, steps = plan.training.timeline.exposed, plan.job.accumulation_steps
    parts["optimizer"] = plan.predicted_seconds["update"]
    parts["waiting for host transfers"] = steps * (exposed["to_host"] + exposed["to_device"])
    parts["waiting for exchanges"] = steps * exposed["exchange"]
    parts["waiting for collectives"] = plan.step_seconds - sum(parts.values())
    rounded = {part: round(parts[part], NANOSECONDS) for part in sorted(parts, key=lambda p: -parts[p])}
    return [{"part": part, "seconds": seconds} for part, seconds in rounded.items() if seconds > 0]


def timeline_rows(spans: Sequence[TimedNode]) -> list[Row]:
    return [
        {
            "entry": span.entry,
            "index": span.index,
            "label": span.work.label,
            "stream": span.work.stream,
            "block": span.node.block,
            "phase": span.node.phase,
            "operator": span.node.operator.variant,
            "tier": span.tier,
            "part": span.part,
            "start": round(span.start, NANOSECONDS),
            "seconds": round(span.seconds, NANOSECONDS),
            "flops": span.flops,
            "fp8": span.is_fp8,
            "bytes": span.moved_bytes,
        }
        for span in spans
    ]


def fusion_rows(plan: Plan) -> list[Row]:
    """A row for each pattern and pass, with its savings in one step before any recomputation."""
    steps, rows = plan.job.accumulation_steps, dict[tuple[str, str], Row]()
    for fusion in plan.lowered.fusions:
        empty = {"name": fusion.name, "phase": fusion.phase, "count": 0, "bytes_saved": 0, "seconds_saved": 0}
        row = rows.setdefault((fusion.name, fusion.phase), empty)
        row["count"] += 1
        row["bytes_saved"] += steps * fusion.bytes_saved
        if math.isfinite(fusion.seconds_saved):  # it is not, where only the fused form has a kernel
            row["seconds_saved"] += steps * fusion.seconds_saved
    return sorted(rows.values(), key=lambda row: -row["seconds_saved"])


def _tier(plan: Plan, node: Node, work: Work) -> str:
    if not isinstance(work, Compute):
        return work.stream
    implementation = plan.cost.select(node).implementation
    return implementation.tier if implementation else "cpu"
