"""`rehearse`: the time and memory of one rank at full size, on one device."""

from __future__ import annotations

import json
import math
import statistics
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from trainer_runtime.data import Row
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.options import cuda_graphs_option
from trainer_runtime.package import Package
from trainer_runtime.program import NO_TARGET, Program
from trainer_runtime.rehearsal.profile import PROFILE_FILE, Profile
from trainer_runtime.rehearsal.stage import LoneRank, run_alone
from trainer_runtime.rehearsal.weights import fill_weights
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.update import Outcome, queue_micro_steps, read_outcome

OPTIONS = TrainingOptions()


@dataclass(frozen=True)
class _Step:
    seconds: float
    host_seconds: float  # spent queueing it
    outcome: Outcome


@click.command()
@click.option(
    "--steps", type=click.IntRange(min=1), default=3, show_default=True, help="After one to warm up."
)
@click.option(
    "--profile", is_flag=True, help="Time each instruction of one more step, and print where it went."
)
@click.option(
    "--profile-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"Profile, and write the times here instead of the package's {PROFILE_FILE}.",
)
@cuda_graphs_option
@click.pass_obj
def rehearse(
    package: Package, steps: int, profile: bool, profile_file: Path | None, cuda_graphs: bool
) -> None:
    """Time one rank at full size on one device, with random weights and tokens.

    Collectives stay in the rank's own memory, so waits on the other ranks and their links are left out.
    """
    profile_file = profile_file or (package.folder / PROFILE_FILE if profile else None)
    result, timings = run_alone(package, partial(_rehearse, steps, profile_file is not None), cuda_graphs)
    click.echo(json.dumps(result))  # first, so that a file that cannot be written does not lose it
    if profile_file:
        profile_file.write_text(json.dumps(result | timings), encoding="utf-8")
        click.echo(f"The time of each instruction is in {profile_file}.", err=True)


def _rehearse(steps: int, profiling: bool, rank: LoneRank) -> tuple[dict[str, Any], dict[str, Any]]:
    program, random = rank.program, np.random.default_rng(OPTIONS.seed)
    fill_weights(rank, OPTIONS.seed)
    rank.read(program.ports.rank)
    taken = []
    for number in range(steps + 1):
        rows = [_random_row(program, random) for _ in range(program.job.accumulation_steps)]
        taken.append(step := _take_step(rank, rows, number + 1))
        name = f"step {number}" if number else "warm-up"
        click.echo(f"{name}: {step.seconds:.4f} s, loss {step.outcome.loss:.4f}", err=True)
    result = _summarise(rank, taken[1:])
    if not profiling:
        return result, {}
    profile = Profile(program, {"micro_step": rank.profile("micro_step"), "update": rank.profile("update")})
    click.echo(f"\n{profile.describe()}\n", err=True)
    result["compute_idle_share"] = profile.compute_idle_share
    return result, profile.to_json() | {"algorithms": rank.algorithms()}


def _take_step(rank: LoneRank, rows: list[Row], number: int) -> _Step:
    started, waited = time.perf_counter(), rank.waited_seconds
    # The other ranks add nothing to the loss, so their targets are not counted either.
    num_targets = sum(row.num_targets for row in rows)
    queue_micro_steps(rank, rows, OPTIONS, rate=OPTIONS.learning_rate, step=number, num_targets=num_targets)
    rank.run("update")
    host_seconds = time.perf_counter() - started - (rank.waited_seconds - waited)
    outcome = read_outcome(rank)
    if not (math.isfinite(outcome.loss) and math.isfinite(outcome.grad_norm)):
        raise UserError(
            f"The rehearsal gave a loss of {outcome.loss} and a gradient norm of {outcome.grad_norm}, so its "
            "times mean nothing. Run this package's `check` to find the kernel at fault."
        )
    return _Step(time.perf_counter() - started, host_seconds, outcome)


def _random_row(program: Program, random: np.random.Generator) -> Row:
    """One document, which is the most work that a row can be."""
    length = program.job.seq_len
    tokens = random.integers(program.model.vocab_size, size=length, dtype=np.int32)
    targets = np.append(tokens[1:], np.int32(NO_TARGET))
    documents = np.repeat(np.array([[0], [length]], np.int32), length, axis=1)
    return Row(tokens, targets, documents, num_tokens=length, num_targets=length - 1, origins=())


def _summarise(rank: LoneRank, steps: list[_Step]) -> dict[str, Any]:
    job = rank.program.job
    seconds, micro_steps = statistics.median(step.seconds for step in steps), job.accumulation_steps
    return {
        "card": rank.device_name,
        "step_seconds": seconds,
        "tokens_per_second_per_gpu": micro_steps * job.seq_len / seconds,
        "peak_bytes": rank.allocated_bytes,
        "host_bytes": rank.program.arena_bytes["host"],
        "loss": steps[-1].outcome.loss,
        "grad_norm": steps[-1].outcome.grad_norm,
        "predicted_step_seconds": micro_steps * job.predicted_seconds["micro_step"]
        + job.predicted_seconds["update"],
        "host_seconds_per_step": statistics.median(step.host_seconds for step in steps),
        "each_step_seconds": [step.seconds for step in steps],
    }
