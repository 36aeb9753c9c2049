"""Says what would make a job fit that does not."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.hardware import MOST_RANKS
from trainer_compiler.spec.job import format_size
from trainer_runtime.errors import UserError

SEARCH_STEPS = 4


def refuse(planner: Planner) -> UserError:
    """Every figure in the message comes from a plan that was packed and did fit."""
    job, needed = planner.job, planner.leanest.peak_bytes
    remedies = []
    most = job.hardware.memory_bytes // (job.ranks if job.hardware.is_cpu else 1)
    if needed <= most:
        unit = 10 ** max(0, len(str(needed)) - 3)
        rounded = min(math.ceil(needed / unit) * unit, most)
        remedies.append(f"--memory-budget {format_size(rounded).replace(' ', '')}")
    if seq_len := _longest_sequence(planner):
        remedies.append(f"--seq-len {seq_len}")
    if not job.hardware.is_cpu and (ranks := _fewest_ranks(planner)):
        remedies.append(f"--gpus {ranks}x{job.hardware.name}")
    advice = f"It would fit with any one of: {'; '.join(remedies)}." if remedies else "Use a smaller model."
    if not remedies and not job.hardware.is_cpu:
        advice = "No one flag makes it fit: use both more GPUs and a shorter --seq-len."
    if not job.host_memory and not job.hardware.is_cpu:
        advice += " --host-memory lets activations wait on the host, and lowers the need."
    return UserError(
        f"{job.model.name} on {job.gpus} at {job.seq_len:,} tokens needs at least {format_size(needed)} "
        f"a rank, and the budget is {format_size(job.memory_budget)}. {advice}"
    )


def _least_bytes(job: JobSpec) -> int:
    return Planner(job).leanest.peak_bytes


def _longest_sequence(planner: Planner) -> int | None:
    job = planner.job
    if planner.leanest.draft.analysis.problem.update_bytes > job.memory_budget:
        return None

    def rounded(tokens: float) -> int:
        step = 256 if tokens >= 2048 else 16
        return max(step, int(tokens) // step * step)

    shortest = min(rounded(job.seq_len / 16), 2048)
    return _search(planner, job.seq_len, shortest, lambda n: replace(job, seq_len=n), float, rounded)


def _fewest_ranks(planner: Planner) -> int | None:
    job = planner.job

    def rounded(share: float) -> int:
        return math.ceil(1 / share - 1e-9)

    most = min(MOST_RANKS, max(256, 4 * job.ranks))
    return _search(planner, job.ranks, most, lambda n: replace(job, ranks=n), lambda n: 1 / n, rounded)


def _search(
    planner: Planner,
    failing: int,
    fitting: int,
    job_with: Callable[[int], JobSpec],
    load: Callable[[int], float],
    setting: Callable[[float], int],
) -> int | None:
    """Narrows in on the setting that just fits. Memory is nearly linear in its `load`, so few steps do."""
    budget = planner.job.memory_budget
    over, under = planner.leanest.peak_bytes, _least_bytes(job_with(fitting))
    if under > budget:
        return None
    for _ in range(SEARCH_STEPS):
        guess = setting(load(fitting) + (load(failing) - load(fitting)) * (budget - under) / (over - under))
        if not load(fitting) < load(guess) < load(failing):
            break
        needed = _least_bytes(job_with(guess))
        if needed <= budget:
            fitting, under = guess, needed
        else:
            failing, over = guess, needed
    return fitting
