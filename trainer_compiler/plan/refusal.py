"""Says what would make a job fit that does not.

Each remedy is proved by a plan that was packed and did fit, and asks for no more than a real node has.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from trainer_compiler.ops.launch.implementation import round_up
from trainer_compiler.plan.amounts import as_flag, rounded_up
from trainer_compiler.plan.draft import Plan
from trainer_compiler.plan.limits import MOST_LAUNCHES, MOST_NODES
from trainer_compiler.plan.planner import Planner
from trainer_compiler.plan.storage import Storage
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.job import format_size
from trainer_compiler.spec.long_rows import context_degrees
from trainer_runtime.errors import UserError

SEARCH_STEPS = 5
# A setting that fits is not improved on by less than this share.
NEAR = 0.04
_MOST_ADVISED_RANKS = 512
# Where no one flag is enough, more GPUs are sought for rows of this length.
_SHORT_ROW = 2048
_USUAL_LORA_R = 32

_Remedy = Callable[[Planner], str | None]


def refuse(planner: Planner) -> UserError:
    job = planner.job
    subject = f"{job.model.name} on {job.gpus} at {job.seq_len:,} tokens"
    if planner.is_too_large:
        return UserError(
            f"{subject} has {planner.roomiest.nodes:,} operators in a step, and the planner "
            f"takes at most {MOST_NODES:,}. {_advice_for_a_large_graph(job)}"
        )
    if planner.is_too_long:
        return UserError(
            f"{subject} would launch {planner.roomiest.launches:,} kernels a step, and a "
            f"build takes at most {MOST_LAUNCHES:,}. {_advice_for_a_long_row(planner)}"
        )
    return UserError(
        f"{subject} does not fit: its leanest plan needs {format_size(planner.smallest.peak_bytes)} a rank, "
        f"and the budget is {format_size(job.memory_budget)}. {_advice(planner)}"
    )


def _advice(planner: Planner) -> str:
    if remedies := _remedies(planner):
        return _offer(remedies)
    short = round_up(_SHORT_ROW, planner.job.row_multiple)
    if planner.job.seq_len > short and (gpus := _more_gpus(_changed(planner, seq_len=short))):
        return f"No one flag is enough, but it would fit with: --seq-len {short} {gpus}."
    return "Use a smaller model."


def _advice_for_a_large_graph(job: JobSpec) -> str:
    adding_operators = {
        f"--precision {job.precision}": job.uses_fp8,
        "--lora-r": job.lora_r,
        "--context-parallel": job.context_parallel > 1,
        "--share-prefixes": job.expanded_len > job.seq_len,
        "--no-fusion": not job.fusion,
    }
    used = ", ".join(flag for flag, is_used in adding_operators.items() if is_used)
    return f"Use a model with fewer layers{f', or leave out one or more of: {used}' if used else ''}."


def _advice_for_a_long_row(planner: Planner) -> str:
    remedies = list(_seek(planner, (_shared_rows, _rows_with_fewer_launches)).values())
    return _offer(remedies) if remedies else "Use a smaller model and a shorter row."


def _offer(remedies: Sequence[str]) -> str:
    return f"It would fit with{' any one of' if len(remedies) > 1 else ''}: {'; '.join(remedies)}."


def _remedies(planner: Planner) -> list[str]:
    job = planner.job
    # These take several plans each, so they wait, unless a long row is what the user is after.
    slow = (_shorter_rows,) if job.seq_len > job.model.seq_len else (_shorter_rows, _shared_rows)
    found = _seek(planner, sorted(_REMEDIES, key=lambda remedy: remedy in slow))
    return [found[remedy] for remedy in _REMEDIES if remedy in found]


def _seek(planner: Planner, remedies: Sequence[_Remedy]) -> dict[_Remedy, str]:
    """Each takes new plans to prove. So after the first that works, others are tried while effort lasts."""
    found: dict[_Remedy, str] = {}
    for remedy in remedies:
        with planner.effort.while_it_lasts() if found else nullcontext():
            if flag := remedy(planner):
                found[remedy] = flag
    return found


def _rows_with_fewer_launches(planner: Planner) -> str | None:
    while planner.is_too_long:
        # Launches grow with the square of the length, or faster.
        excess = planner.roomiest.launches / MOST_LAUNCHES
        seq_len = 2 ** int(math.log2(planner.job.seq_len / math.sqrt(excess)))
        planner = _changed(planner, seq_len=seq_len - seq_len % planner.job.row_multiple)
    if planner.leanest_builds:
        return f"--seq-len {planner.job.seq_len}"
    return _shorter_rows(planner)


def _shared_rows(planner: Planner) -> str | None:
    """The least degree that fits. For a row beyond the model's usual length, it may take a whole node."""
    job, card = planner.job, planner.job.hardware
    if degree := _least_degree(planner):
        return f"--context-parallel {degree}"
    if card.is_cpu or job.ranks >= card.gpus_per_node or job.seq_len <= job.model.seq_len:
        return None
    degree = _least_degree(_changed(planner, ranks=card.gpus_per_node, context_parallel=1))
    gpus = shlex.quote(card.gpus_flag(card.gpus_per_node))
    return f"--gpus {gpus} --context-parallel {degree}" if degree else None


def _least_degree(planner: Planner) -> int | None:
    job = planner.job

    def fits(degree: int) -> bool:
        shared = _changed(planner, context_parallel=degree)
        return not (planner.is_too_long and shared.is_too_long) and shared.leanest_builds

    degrees = [
        degree
        for degree in context_degrees(job.model, job.ranks)
        if degree > job.context_parallel
        and job.seq_len % replace(job, context_parallel=degree).row_multiple == 0
    ]
    if not degrees or not fits(degrees[-1]):
        return None
    with planner.effort.while_it_lasts():
        return next(filter(fits, degrees[:-1]), degrees[-1])
    return degrees[-1]


def _larger_budget(planner: Planner) -> str | None:
    job, card = planner.job, planner.job.hardware
    # The CPU's reserve is a guess at NumPy's temporaries. A GPU's is for the driver, which does take it.
    most = card.memory_bytes // job.ranks if card.is_cpu else card.default_budget(job.ranks)
    if planner.smallest.peak_bytes > most:
        return None
    return f"--memory-budget {as_flag(min(planner.least_budget, most))}"


def _more_host_memory(planner: Planner) -> str | None:
    job, most = planner.job, planner.job.hardware.host_bytes

    def looks_enough(host: int, margin: float) -> bool:
        return margin * planner.least_estimate(host) <= job.memory_budget

    if job.hardware.is_cpu or job.host_memory >= most or not looks_enough(most, margin=1):
        return None
    amounts = [most]
    while (half := rounded_up(amounts[-1] // 2, 2)) > max(job.host_memory, 1000):
        if not looks_enough(half, margin=1 + NEAR):  # the solver knows nothing of packing
            break
        amounts.append(half)
    for host in dict.fromkeys((amounts[-1], most)):
        if planner.leanest_with(host).peak_bytes <= job.memory_budget:
            return f"--host-memory {as_flag(host)}"
    return None


def _shorter_rows(planner: Planner) -> str | None:
    lean = planner.leanest

    def next_guess(plan: Plan) -> int | None:
        activations = _bytes_at_peak(plan, lambda storage: storage.kind in ("saved", "transient"))
        room = plan.job.memory_budget - (plan.peak_bytes - activations)
        tokens = min(plan.job.seq_len * room // max(activations, 1), lean.job.seq_len - 1)
        multiple = (256 if tokens >= 2048 else 16) * lean.job.context_parallel
        return tokens - tokens % multiple if tokens >= multiple else None

    if lean.draft.analysis.problem.update_bytes > lean.job.memory_budget:
        return None
    seq_len = max(_fitting(planner, "seq_len", next_guess), default=None)
    return f"--seq-len {seq_len}" if seq_len else None


def _more_gpus(planner: Planner) -> str | None:
    job, card = planner.job, planner.job.hardware

    def next_guess(plan: Plan) -> int | None:
        sharded = _bytes_at_peak(plan, lambda s: s.kind == "state" or s.name.endswith("/reduce_scatter"))
        room = plan.job.memory_budget - (plan.peak_bytes - sharded)
        if room <= 0:
            return None
        ranks = max(math.ceil(plan.job.ranks * sharded / room), job.ranks + 1)
        ranks = round_up(ranks, card.gpus_per_node) if ranks > card.gpus_per_node else ranks
        ranks = round_up(ranks, job.context_parallel)
        return ranks if ranks <= _MOST_ADVISED_RANKS else None

    if card.is_cpu:
        return None
    # One rank holds whole gradients and exchanges nothing, so it says little about several.
    start = planner if job.ranks > 1 else _changed(planner, ranks=2)
    ranks = min(_fitting(start, "ranks", next_guess), default=None)
    return f"--gpus {shlex.quote(card.gpus_flag(ranks))}" if ranks else None


def _adapters(planner: Planner) -> str | None:
    job = planner.job
    if job.lora_r or job.freeze or job.model.added_tokens or job.model.hidden_size < _USUAL_LORA_R:
        return None
    return f"--lora-r {_USUAL_LORA_R}" if _changed(planner, lora_r=_USUAL_LORA_R).leanest_builds else None


# Each gives a flag that makes the job fit by itself, or None. The cheapest for the user come first.
_REMEDIES: tuple[_Remedy, ...] = (
    _larger_budget,
    _shared_rows,
    _more_host_memory,
    _shorter_rows,
    _adapters,
    _more_gpus,
)


def _changed(planner: Planner, **changes: Any) -> Planner:
    return Planner(replace(planner.job, **changes), planner.cost.timings, planner.effort)


def _fitting(planner: Planner, setting: str, next_guess: Callable[[Plan], int | None]) -> Iterator[int]:
    """Values of a setting that fit. Each guess scales the bytes that depend on it, so few are needed."""
    tried = {getattr(planner.job, setting)}
    for remaining in reversed(range(SEARCH_STEPS + 1)):
        value, guess = getattr(planner.job, setting), next_guess(planner.leanest)
        if planner.leanest_builds:
            yield value
            if planner.effort.is_spent or (guess and abs(guess - value) <= NEAR * value):
                return
        if guess is None or guess in tried or not remaining:
            return
        tried.add(guess)
        planner = _changed(planner, **{setting: guess})


def _bytes_at_peak(plan: Plan, counts: Callable[[Storage], bool]) -> int:
    storages = plan.training.storages
    chosen = [storage for storage in storages.all if storage.arena == "device" and counts(storage)]
    return int(storages.live_bytes(chosen)[storages.live_bytes().argmax()])
