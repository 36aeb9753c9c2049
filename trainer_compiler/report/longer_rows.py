"""Estimates how long a row would hide a job's wait for its collectives and its streamed weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainer_compiler.plan.choose.estimator import Estimator
from trainer_compiler.plan.plan import Plan
from trainer_compiler.report import Row
from trainer_compiler.report.wording import HIDDEN_SHARE, NOTABLE_SHARE
from trainer_compiler.spec.job import LONGEST_SEQ_LEN

_MOST_DOUBLINGS = 5


def longer_row(plan: Plan, step_parts: Sequence[Row]) -> Row | None:
    """Doubles the row until the wait is hidden or the job no longer fits, and gives the last that fitted.

    Weights and gradients take as long to move whatever the row, while the work that hides them grows.
    """
    shares = {row["part"]: row["seconds"] / plan.step_seconds for row in step_parts}
    streaming = shares.get("waiting for host transfers", 0) if plan.solution.placement.streamed else 0
    if shares.get("waiting for collectives", 0) < NOTABLE_SHARE and streaming < HIDDEN_SHARE:
        return None
    job, found = plan.job, None
    longest = min(job.model.sliding_window or LONGEST_SEQ_LEN, LONGEST_SEQ_LEN // job.share_prefixes)
    for _ in range(_MOST_DOUBLINGS):
        if (job := replace(job, seq_len=2 * job.seq_len)).seq_len > longest:
            break
        estimator = Estimator(job, plan.cost.timings)
        ranked = estimator.ranked(job.memory_budget, job.host_memory)
        if not (
            fitting := [(it, bound) for it, bound in ranked if bound.peak_bytes <= job.memory_budget + 1]
        ):
            break
        strategy, bound = fitting[0]
        # The exchanges of a split row grow with it, and so keep about their share.
        waiting = estimator.solver(strategy).problem.waiting_share - shares.get("waiting for exchanges", 0)
        waiting += bound.waiting_seconds / bound.seconds
        found = {"seq_len": job.seq_len, "waiting_share": round(max(waiting, 0), 3)}
        if waiting < HIDDEN_SHARE:
            break
    return found
