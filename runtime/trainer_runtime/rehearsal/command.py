"""`rehearse`: the time and memory of one rank at full size, on one device."""

from __future__ import annotations

import json
import statistics
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click

from trainer_runtime.checkpoints.weight_sources import side_folder
from trainer_runtime.data import TOKENIZER_FILES, DataOptions, Packing, pack_rows, with_data_options
from trainer_runtime.hosting.options import cuda_graphs_option
from trainer_runtime.package import Package
from trainer_runtime.program import PEAK_LOAD, Job
from trainer_runtime.rehearsal.lone_rank import LoneRank, run_alone
from trainer_runtime.rehearsal.profile import PROFILE_FILE, Profile
from trainer_runtime.rehearsal.routing import ForcedRouting
from trainer_runtime.rehearsal.steps import OPTIONS, TimedStep, take_steps
from trainer_runtime.rehearsal.weights import fill_weights
from trainer_runtime.training.startup.training_data import read_corpus
from trainer_runtime.weights.hub import model_folder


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
@click.option("--data", multiple=True, metavar="FILE", help="Time full rows of this data, not random tokens.")
@click.option("--model", metavar="CHECKPOINT", help="Lends --data its tokenizer. Its weights are not read.")
@click.option(
    "--busy-share",
    type=click.FloatRange(0, 1),
    help="Force a mixture's routing: a tenth of the experts get this share of the tokens. 0.1 is even.",
)
@with_data_options
@cuda_graphs_option
@click.pass_obj
def rehearse(
    package: Package,
    steps: int,
    profile: bool,
    profile_file: Path | None,
    cuda_graphs: bool,
    data: tuple[str, ...],
    model: str | None,
    busy_share: float | None,
    data_options: DataOptions,
) -> None:
    """Time one rank at full size on one device, with random weights.

    Collectives stay in the rank's own memory, so waits on the other ranks and their links are left out.
    """
    profile_file = profile_file or (package.folder / PROFILE_FILE if profile else None)
    if model and not data:
        raise click.UsageError("--model only lends its tokenizer to --data. Give both, or neither.")
    rows = _read_rows(package, data, model, data_options) if data else None
    routing = None if busy_share is None else ForcedRouting.of(package.program, busy_share)
    work = partial(_rehearse, steps, profile_file is not None, rows, routing)
    result, timings = run_alone(package, work, cuda_graphs, changed=routing.program if routing else None)
    click.echo(json.dumps(result))  # first, so that a file that cannot be written does not lose it
    if profile_file:
        profile_file.write_text(json.dumps(result | timings), encoding="utf-8")
        click.echo(f"The time of each instruction is in {profile_file}.", err=True)


def _read_rows(package: Package, data: tuple[str, ...], model: str | None, options: DataOptions) -> Packing:
    tokenizer = side_folder(model_folder(model, TOKENIZER_FILES)) if model else None
    corpus = read_corpus(package.program, data, tokenizer, options)
    rows = pack_rows(corpus, True, package.program.expanded_len)
    click.echo(rows.describe(), err=True)
    return rows


def _rehearse(
    steps: int, profiling: bool, data: Packing | None, routing: ForcedRouting | None, rank: LoneRank
) -> tuple[dict[str, Any], dict[str, Any]]:
    fill_weights(rank, OPTIONS.seed)
    if routing:
        routing.write(rank)
    taken = []
    for number, step in enumerate(islice(take_steps(rank, data), steps + 1)):
        taken.append(step)
        name = f"step {number}" if number else "warm-up"
        click.echo(f"{name}: {step.seconds:.4f} s, loss {step.outcome.loss:.4f}", err=True)
    result = _summarise(rank, taken[1:])
    if (peak_load := taken[-1].outcome.sums.get(f"{PEAK_LOAD}_sum")) is not None:
        result[PEAK_LOAD] = peak_load / rank.program.job.accumulation_steps
    if data:
        tokens, seconds = sum(it.num_tokens for it in taken[1:]), sum(it.seconds for it in taken[1:])
        result["data_tokens_per_second_per_gpu"] = tokens / seconds / rank.program.job.context_ranks
        result["predicted_step_seconds"] = statistics.median(it.predicted_seconds for it in taken[1:])
    if not profiling:
        return result, {}
    profile = Profile(rank.program, {entry: rank.profile(entry) for entry in ("micro_step", "update")})
    click.echo(f"\n{profile.describe()}\n", err=True)
    result["compute_idle_share"] = profile.compute_idle_share
    build = {"algorithms": rank.algorithms(), "planned_step_seconds": _planned_seconds(rank.program.job)}
    return result, profile.to_json() | build


def _planned_seconds(job: Job) -> float:
    """The report's prediction, by which it knows a profile of its own build."""
    return job.accumulation_steps * job.predicted_seconds["micro_step"] + job.predicted_seconds["update"]


def _summarise(rank: LoneRank, steps: list[TimedStep]) -> dict[str, Any]:
    job = rank.program.job
    seconds, micro_steps = statistics.median(step.seconds for step in steps), job.accumulation_steps
    return {
        "card": rank.device_name,
        "step_seconds": seconds,
        "tokens_per_second_per_gpu": micro_steps * job.rank_len / seconds,
        "peak_bytes": rank.allocated_bytes,
        "host_bytes": rank.program.arena_bytes["host"],
        "loss": steps[-1].outcome.loss,
        "grad_norm": steps[-1].outcome.grad_norm,
        "predicted_step_seconds": _planned_seconds(job) - micro_steps * job.unrehearsed_seconds,
        "host_seconds_per_step": statistics.median(step.host_seconds for step in steps),
        "each_step_seconds": [step.seconds for step in steps],
    }
