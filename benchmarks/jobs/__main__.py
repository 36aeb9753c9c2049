"""Draws jobs, times them, and ranks them by their distance from a floor: tables, and then a line of JSON.

An update's floor is the model's arithmetic, without recomputation, at the GPU's best sustained matmul rate,
plus one pass of AdamW over its state at the memory's rate. In fp8, every matmul counts at twice that rate.
A start's floor is the time in which the bf16 weights cross the host's link, plus one update's floor.

Jobs run smallest first, with random weights in a warm page cache. A job's first command builds with an empty
cache. Those that need more than --most-gpus, or that --time-limit leaves no time for, are listed.

\b
    python -m benchmarks.jobs --predict             # needs no GPU
    python -m benchmarks.jobs --time-limit 90
"""

import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.jobs.draw import MODELS, Drawn, count_parameters, draw_jobs
from benchmarks.jobs.floors import Gap, evaluation_gap, start_floor, update_gap
from benchmarks.jobs.interfaces import OutOfTime, Trial
from benchmarks.processes import print_table
from trainer_compiler.plan.plan import Plan
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import load_model, make_job
from trainer_runtime.errors import UserError
from trainer_runtime.system.commands import run_command

INTERFACES = ("train", "python", "eval")
FEWEST_UPDATES = 3


class Finding(NamedTuple):
    job: str
    interface: str
    each: Gap  # of an update, or of an evaluated row
    start: Gap | None = None


def planned(model: str, keywords: dict[str, Any]) -> Plan | None:
    return Planner(make_job(load_model(model), **keywords)).fastest()


def timed(trial: Trial, plan: Plan, interfaces: Sequence[str], profile: bool) -> Iterator[Finding]:
    update, remainder = update_gap(plan), "beyond the prediction"
    for interface in sorted(interfaces, key=INTERFACES.index):
        stages, seconds = getattr(trial, interface)()
        if interface == "eval":
            frozen = planned(trial.drawn.model, trial.drawn.evaluated)
            assert frozen, "what trains also evaluates"
            each = evaluation_gap(frozen).measured(seconds, "beyond the prediction")
        else:
            if profile:
                update, remainder, profile = update_gap(plan, trial.profile()), "idle", False
            each = update.measured(seconds, remainder)
        floor = start_floor(plan, count_parameters(trial.drawn.model), each)
        yield Finding(str(trial.drawn), interface, each, Gap(sum(stages.values()), floor, stages))


def print_ranking(title: str, unit: str, gaps: Sequence[tuple[Finding, Gap]]) -> None:
    def shown(seconds: float) -> str:
        return f"{seconds * (1e3 if unit == 'ms' else 1):,.1f}"

    rows = (
        [
            *(finding.job, finding.interface, shown(gap.seconds), shown(gap.floor), f"{gap.ratio:.2f}x"),
            "; ".join(f"{name} {shown(seconds)}" for name, seconds in gap.largest_parts()),
        ]
        for finding, gap in gaps
    )
    if gaps:
        print_table([title, "Through", unit, "Floor", "Ratio", "The gap's largest parts"], rows)
        click.echo()


@click.command(help=__doc__)
@click.option("--seed", default=0, show_default=True)
@click.option("--jobs", "count", type=click.IntRange(min=1), default=12, show_default=True)
@click.option("--gpu", default="H100", show_default=True)
@click.option("--most-gpus", default=1, show_default=True, help="That a timed job may use.")
@click.option("--model", "models", multiple=True, default=MODELS, help="Draw among these.")
@click.option("--rows", type=(int, int), default=(1_000, 32_768), show_default=True, metavar="LEAST MOST")
@click.option("--interface", "interfaces", multiple=True, type=click.Choice(INTERFACES), default=INTERFACES)
@click.option("--predict", is_flag=True, help="Rank the planner's predictions, and run nothing.")
@click.option("--profile", is_flag=True, help="Split an update's gap by measured kernel times.")
@click.option("--time-limit", default=math.inf, metavar="SECONDS", help="Stop then, and rank what was timed.")
@click.option("--seconds", default=2.0, show_default=True, help="Of updates, through each interface.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="Where weights are written.")
def jobs(
    seed: int,
    count: int,
    gpu: str,
    most_gpus: int,
    models: tuple[str, ...],
    rows: tuple[int, int],
    interfaces: tuple[str, ...],
    predict: bool,
    profile: bool,
    time_limit: float,
    seconds: float,
    folder: str | None,
) -> None:
    deadline, findings, left_out, failed = time.time() + time_limit, list[Finding](), dict[str, str](), False

    def examine(drawn: Drawn) -> str | None:
        """Adds a job's findings, or says why it has none."""
        if not predict and drawn.ranks > most_gpus:
            return "It needs more GPUs."
        if time.time() > deadline:
            raise OutOfTime
        if not (plan := planned(drawn.model, drawn.keywords)):
            return "It does not fit."
        if predict:
            findings.append(Finding(str(drawn), "prediction", update_gap(plan)))
            return None
        updates = max(FEWEST_UPDATES, round(seconds / plan.step_seconds))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for finding in timed(Trial(drawn, Path(scratch), updates, deadline), plan, interfaces, profile):
                findings.append(finding)
        return None

    draw = islice(draw_jobs(seed, models, gpu, rows), count)
    for drawn in sorted(draw, key=lambda it: (count_parameters(it.model), it.seq_len)):
        click.echo(drawn, err=True)
        try:
            reason = examine(drawn)
        except OutOfTime:
            reason = "The time ran out."
        except UserError as error:
            reason, failed = str(error), True
        left_out |= {str(drawn): reason} if reason else {}

    findings.sort(key=lambda it: -it.each.ratio)
    print_ranking("Each update or evaluated row", "ms", [(it, it.each) for it in findings])
    starts = [(it, it.start) for it in findings if it.start]
    print_ranking("To the end of the first", "s", sorted(starts, key=lambda it: it[1].floor - it[1].seconds))
    for job, reason in left_out.items():
        click.echo(f"{job}: {reason}")
    records = [it._asdict() for it in findings]
    click.echo(json.dumps({"findings": records, "left_out": left_out}, default=asdict))
    sys.exit(failed)


if __name__ == "__main__":
    run_command(jobs, "python -m benchmarks.jobs")
