"""The contents of report.json."""

from __future__ import annotations

import math
from typing import Any

from trainer_compiler.plan.planner import Plan


def figures(plan: Plan) -> dict[str, Any]:
    job, seconds, steps = plan.job, plan.predicted_seconds, plan.job.accumulation_steps
    step = steps * seconds["micro_step"] + seconds["update"]
    executed = sum(node.operator.flops(node.input_types) for node in plan.training.graph.nodes)
    return {
        "model": job.model.name,
        "gpus": job.gpus,
        "parameters": sum(math.prod(p.value.shape) for p in plan.draft.model.parameters),
        "peak_bytes": plan.peak_bytes,
        "host_bytes": plan.memory.arena_bytes["host"],
        "model_flops": steps * plan.model_flops,
        "recomputed_flops": steps * (executed - plan.model_flops),
        "predicted_step_seconds": step,
        "predicted_tokens_per_second": steps * job.ranks * job.seq_len / step,
    }
