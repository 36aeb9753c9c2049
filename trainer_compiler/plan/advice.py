"""Says why a job does not fit, and which flags would each make it.

The solver's estimates find each flag's value. Unless that leaves ample room, a packed plan then proves it.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.plan.amounts import as_flag, rounded_up
from trainer_compiler.plan.choose.estimator import MOST_LAUNCHES, Estimator
from trainer_compiler.plan.choose.strategy import Strategy
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.job import FIRST_WITH_FP8
from trainer_compiler.spec.long_rows import context_degrees
from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import format_size

_MOST_ADVISED_RANKS = 512
_USUAL_LORA_R, _SMALL_LORA_R = 32, 8
_SHORT_ROW = 2048
_HOST_FOR_FROZEN = 1.25  # of their size, which leaves room for state and activations
_FP8_BASE = "--base-precision fp8"
_FP8_BASE_COST = " An fp8 base costs loss: on SmolLM2-135M, a sixth of what the adapter gained."


class Change(NamedTuple):
    """Flags, and the fields of the job that they set."""

    flags: str
    fields: dict[str, Any]


class Remedy(NamedTuple):
    """A flag that may help."""

    changes: Callable[[JobSpec], Iterator[Change]]  # its values, from the least change to the greatest
    load: Callable[[JobSpec], float] = lambda job: 0  # the memory needed grows about linearly with this
    slope: Callable[[Planner], float] | None = None  # a guess at how fast, which picks the first value to try


def refusal(planner: Planner) -> UserError:
    """The error for a job that has no plan."""
    job, gpu = planner.job, planner.job.hardware
    flags = list(_working_flags(planner))
    if least := planner.estimator.smallest(job.host_memory):
        # The CPU's reserve is a guess at NumPy's temporaries. A GPU's is for the driver, which does take it.
        most = gpu.memory_bytes // job.ranks if gpu.is_cpu else gpu.default_budget(job.ranks)
        needed = f"about {format_size(least[1].peak_bytes)}"
        if (planner.fits(most) or least[1].peak_bytes <= most) and planner.smallest:
            needed = format_size(peak := planner.smallest.peak_bytes)
            flags[:0] = [f"--memory-budget {as_flag(min(rounded_up(peak, 4), most))}"] * (peak <= most)
        budget = format_size(job.memory_budget)
        fault = f"does not fit: its smallest plan needs {needed} a rank, and the budget is {budget}"
        fault += f", with {format_size(job.host_memory)} of host memory" * (job.host_memory > 0)
    else:
        launches = planner.estimator.solver(Strategy(planner.estimator.tilings[0])).problem.launches
        fault = f"would launch {launches:,} kernels a step, and a build takes at most {MOST_LAUNCHES:,}"
    advice = _advice(planner, flags)
    advice += _FP8_BASE_COST * (_FP8_BASE in advice)
    return UserError(f"{job.model.name} on {job.gpus} at {job.seq_len:,} tokens {fault}. {advice}")


def _advice(planner: Planner, flags: Sequence[str]) -> str:
    if flags:
        return f"It would fit with{' any one of' if len(flags) > 1 else ''}: {'; '.join(flags)}."
    for first in _first_steps(planner.job):
        for second in _working_flags(_changed(planner, first)):
            return f"No one flag is enough, but it would fit with: {first.flags} {second}."
    return "Use a smaller model."


def _working_flags(planner: Planner) -> Iterator[str]:
    return (change.flags for remedy in _REMEDIES if (change := _least_that_fits(planner, remedy)))


def _least_that_fits(planner: Planner, remedy: Remedy) -> Change | None:
    """Finds the flag's value by the secant method on the estimates, and goes on if that does not pack."""
    job, budget = planner.job, planner.job.memory_budget
    changed = [(it, replace(job, **it.fields)) for it in (Change("", {}), *remedy.changes(job))]
    changes = [change for change, it in changed if it.seq_len % it.row_multiple == 0]
    loads = [remedy.load(replace(job, **change.fields)) for change in changes]
    planner_at = cache(lambda index: _changed(planner, changes[index]))

    over, under = [0], len(changes)  # those that are known to be too little, and the least that is enough
    fits_in_a_row = 0
    while between := range(over[-1] + 1, under):
        known = [over[-1], under] if under < len(changes) else over[-2:]
        points = [(loads[index], _least_bytes(planner_at(index)) - budget) for index in known]
        if len(points) == 1 and remedy.slope and points[0][1] < math.inf:
            points.append((points[0][0] + 1, points[0][1] + remedy.slope(planner)))
        index = between[0] if len(points) < 2 else _nearest_root(points, loads, between)
        if fits_in_a_row > 1:  # secants creep along a flat stretch
            index = between[len(between) // 2]
        if _least_bytes(planner_at(index)) > budget:
            over, fits_in_a_row = [*over, index], 0
        else:
            under, fits_in_a_row = index, fits_in_a_row + 1
    further = range(under, len(changes))
    return next(
        (changes[it] for it in (*further[:3], *further[3:][-1:]) if planner_at(it).fits(budget)), None
    )


def _nearest_root(points: Sequence[tuple[float, float]], loads: Sequence[float], among: range) -> int:
    """The first index whose load is past the zero of the line through two points of load and excess bytes."""
    (first_load, first_excess), (load, excess) = points
    if math.inf in (first_excess, excess):
        return among[-1 if excess > 0 else len(among) // 2]
    slope = (first_excess - excess) / (first_load - load) if first_load != load else 0
    return next((index for index in among if excess + slope * (loads[index] - load) <= 0), among[-1])


def _changed(planner: Planner, change: Change) -> Planner:
    if not change.fields:
        return planner
    job, estimator = replace(planner.job, **change.fields), planner.estimator
    is_same_graph = change.fields.keys() == {"host_memory"}
    return Planner(job, estimator if is_same_graph else Estimator(job, estimator.cost.timings))


def _least_bytes(planner: Planner) -> float:
    """The least GPU memory, by the solver's estimate or the state alone. Infinite if no budget would do."""
    if (state := planner.estimator.least_state_bytes(planner.job.host_memory)) > planner.job.memory_budget:
        return state
    with suppress(UserError):  # no kernel takes the new sizes or precision
        if least := planner.estimator.smallest(planner.job.host_memory):
            return least[1].peak_bytes
    return math.inf


def _bytes_per_token(planner: Planner) -> float:
    """The memory that each token of a row takes, if all but the state grew with the row."""
    job = planner.job
    return (_least_bytes(planner) - planner.estimator.least_state_bytes(job.host_memory)) / job.seq_len


def _shared_rows(job: JobSpec) -> Iterator[Change]:
    """Higher degrees of context parallelism.

    A row beyond the model's usual length may also take a whole node.
    """
    gpu = job.hardware
    if job.objective == "dpo":
        return
    degrees = [it for it in context_degrees(job.model, job.ranks) if it > job.context_parallel]
    for degree in degrees:
        yield Change(f"--context-parallel {degree}", {"context_parallel": degree})
    if not gpu.is_cpu and job.ranks < gpu.gpus_per_node and job.seq_len > job.model.seq_len:
        node = _with_ranks(job, gpu.gpus_per_node)
        for degree in context_degrees(job.model, gpu.gpus_per_node):
            if degree >= max(degrees, default=job.context_parallel + 1):
                fields = node.fields | {"context_parallel": degree}
                yield Change(f"{node.flags} --context-parallel {degree}", fields)


def _more_host_memory(job: JobSpec) -> Iterator[Change]:
    """Amounts of host memory in steps of 3%, up to a usual node's or to room for a frozen model."""
    if job.hardware.is_cpu:
        return
    model = define_trainable(job)
    frozen = sum(it.value.type.nbytes for it in model.parameters if not it.policy.trained)
    most = max(job.hardware.host_bytes, rounded_up(round(_HOST_FOR_FROZEN * frozen / job.ranks), 2))
    amount = max(job.host_memory, most >> 12)
    while amount < most:
        amount = min(most, rounded_up(amount * 103 // 100, 2))
        yield Change(f"--host-memory {as_flag(amount)}", {"host_memory": amount})


def _plain(flags: str, field: str, value: Any) -> Remedy:
    """A flag's usual value, for a job that has another."""
    return Remedy(lambda job: iter([Change(flags, {field: value})] * (getattr(job, field) != value)))


def _bf16(job: JobSpec) -> Iterator[Change]:
    """A change to bf16, which halves fp32's activations, and spares fp8's copies."""
    if job.precision == "fp32" or (job.uses_fp8 and not job.has_fp8_base):
        yield Change("--precision bf16", {"precision": "bf16"})


def _fp8(job: JobSpec) -> Iterator[Change]:
    """A change to fp8, which halves the gathered weights, and then one that halves an adapter's base too."""
    if job.hardware.is_cpu or job.hardware.capability < FIRST_WITH_FP8:
        return
    if flags := ["--precision fp8"] * (job.precision != "fp8"):
        yield Change(flags[0], {"precision": "fp8"})
    if job.lora_r and not job.has_fp8_base:
        yield Change(" ".join([*flags, _FP8_BASE]), {"precision": "fp8", "base_precision": "fp8"})


def _shorter_rows(job: JobSpec) -> Iterator[Change]:
    """Shorter rows, each by about a sixteenth of the one before."""
    tokens = job.seq_len * 31 // 32
    while tokens := tokens - tokens % ((256 if tokens >= _SHORT_ROW else 16) * job.context_parallel):
        yield Change(f"--seq-len {tokens}", {"seq_len": tokens})
        tokens = tokens * 15 // 16


def _adapters(job: JobSpec) -> Iterator[Change]:
    if not (job.freeze or job.train_only or job.model.added_tokens or job.model.mtp_head):
        for rank in (_USUAL_LORA_R, _SMALL_LORA_R):
            if rank < (job.lora_r or job.model.hidden_size):
                yield Change(f"--lora-r {rank}", {"lora_r": rank})


def _more_gpus(job: JobSpec) -> Iterator[Change]:
    """More GPUs: any number within a node, and then whole nodes."""
    node = job.hardware.gpus_per_node
    for ranks in () if job.hardware.is_cpu else range(job.ranks + 1, _MOST_ADVISED_RANKS + 1):
        if ranks % job.context_parallel == 0 and (ranks <= node or ranks % node == 0):
            yield _with_ranks(job, ranks)


def _with_ranks(job: JobSpec, ranks: int) -> Change:
    return Change(f"--gpus {shlex.quote(job.hardware.gpus_flag(ranks))}", {"ranks": ranks})


def _first_steps(job: JobSpec) -> Iterator[Change]:
    """Changes that save much, after which one more flag may be enough."""
    shorter = [it for it in _shorter_rows(job) if it.fields["seq_len"] <= _SHORT_ROW < job.seq_len]
    yield from shorter[:1]
    yield from islice(_adapters(job), job.lora_r is None)


# Those that change the run least come first.
_REMEDIES = (
    Remedy(_shared_rows, lambda job: job.rank_len),
    Remedy(_more_host_memory, lambda job: -job.host_memory, lambda planner: 1),
    _plain("--kernels auto", "kernels", "auto"),
    _plain("--share-prefixes 1", "share_prefixes", 1.0),
    _plain("--gradient-accumulation-steps 1", "accumulation_steps", 1),
    Remedy(_bf16),
    Remedy(_fp8),
    Remedy(_shorter_rows, lambda job: job.seq_len, _bytes_per_token),
    Remedy(_adapters),
    Remedy(_more_gpus, lambda job: 1 / job.ranks),
)
