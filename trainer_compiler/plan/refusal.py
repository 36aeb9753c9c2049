"""Says what would make a job fit that does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from trainer_compiler.plan.planner import Plan, Planner
from trainer_compiler.plan.storage import Storage
from trainer_compiler.spec.hardware import MOST_RANKS
from trainer_compiler.spec.job import format_size
from trainer_runtime.errors import UserError

SEARCH_STEPS = 5
# A setting that fits is not improved on by less than this share.
NEAR = 0.04


def refuse(planner: Planner) -> UserError:
    """Every figure in the message comes from a plan that was packed and did fit."""
    job, needed = planner.job, planner.leanest.peak_bytes
    remedies = []
    most = job.hardware.memory_bytes // (job.ranks if job.hardware.is_cpu else 1)
    if needed <= most:
        unit = 10 ** max(0, len(str(needed)) - 3)
        rounded = min(math.ceil(needed / unit) * unit, most)
        remedies.append(f"--memory-budget {format_size(rounded).replace(' ', '')}")
    if seq_len := _longest_sequence(planner.leanest):
        remedies.append(f"--seq-len {seq_len}")
    if not job.hardware.is_cpu and (ranks := _fewest_ranks(planner.leanest)):
        remedies.append(f"--gpus {ranks}x{job.hardware.name}")
    advice = f"It would fit with any one of: {'; '.join(remedies)}." if remedies else "Use a smaller model."
    if not remedies and not job.hardware.is_cpu:
        advice = "No one flag makes it fit: use both more GPUs and a shorter --seq-len."
    if not job.host_memory and not job.hardware.is_cpu:
        advice += " --host-memory lets activations wait on the host, and lowers the need."
    return UserError(
        f"{job.model.name} on {job.gpus} at {job.seq_len:,} tokens does not fit: its leanest plan "
        f"needs {format_size(needed)} a rank, and the budget is {format_size(job.memory_budget)}. {advice}"
    )


def _longest_sequence(lean: Plan) -> int | None:
    def next_guess(plan: Plan) -> int | None:
        activations = _bytes_at_peak(plan, lambda storage: storage.kind in ("saved", "transient"))
        room = plan.job.memory_budget - (plan.peak_bytes - activations)
        tokens = min(plan.job.seq_len * room // max(activations, 1), lean.job.seq_len - 1)
        return tokens - tokens % (256 if tokens >= 2048 else 16) if tokens >= 16 else None

    if lean.draft.analysis.problem.update_bytes > lean.job.memory_budget:
        return None
    return max(_fitting(lean, "seq_len", next_guess), default=None)


def _fewest_ranks(lean: Plan) -> int | None:
    def next_guess(plan: Plan) -> int | None:
        sharded = _bytes_at_peak(plan, lambda s: s.kind == "state" or s.name.endswith("/reduce_scatter"))
        room = plan.job.memory_budget - (plan.peak_bytes - sharded)
        ranks = math.ceil(plan.job.ranks * sharded / room) if room > 0 else MOST_RANKS + 1
        return max(ranks, lean.job.ranks + 1) if ranks <= MOST_RANKS else None

    # One rank holds whole gradients and exchanges nothing, so it says little about several.
    start = lean if lean.job.ranks > 1 else Planner(replace(lean.job, ranks=2)).leanest
    return min(_fitting(start, "ranks", next_guess), default=None)


def _fitting(plan: Plan, setting: str, next_guess: Callable[[Plan], int | None]) -> Iterator[int]:
    """Values of a setting that fit. Each guess scales the bytes that depend on it, so few are needed."""
    tried = {getattr(plan.job, setting)}
    for remaining in reversed(range(SEARCH_STEPS + 1)):
        value, guess = getattr(plan.job, setting), next_guess(plan)
        if plan.peak_bytes <= plan.job.memory_budget:
            yield value
            if guess and abs(guess - value) <= NEAR * value:
                return
        if guess is None or guess in tried or not remaining:
            return
        tried.add(guess)
        changes: dict[str, Any] = {setting: guess}
        plan = Planner(replace(plan.job, **changes)).leanest


def _bytes_at_peak(plan: Plan, counts: Callable[[Storage], bool]) -> int:
    storages = plan.training.storages
    chosen = [storage for storage in storages.all if storage.arena == "device" and counts(storage)]
    return int(storages.live_bytes(chosen)[storages.live_bytes().argmax()])
