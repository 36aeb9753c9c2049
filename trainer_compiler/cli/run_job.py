"""The job that `trainer-compiler train` builds.

Each choice comes from its flag, or else from the run that is resumed, or else from the data and the machine.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer_compiler.cli.auto_host import most_host_memory, with_enough_host_memory
from trainer_compiler.cli.auto_row import RunData, fitted_to_data, left_to_the_data, unfitted_job
from trainer_compiler.cli.build_options import AUTO, adapter_keywords
from trainer_compiler.cli.end_rows import with_end_rows
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.job import LONGEST_SEQ_LEN
from trainer_compiler.spec.local_gpus import local_gpus
from trainer_compiler.spec.tower import read_tower
from trainer_runtime.checkpoints.adapter_sources import check_takes_tokens
from trainer_runtime.hosting import Hosting, gather_from_ranks, is_main_process
from trainer_runtime.hosting.launchers import find_place
from trainer_runtime.system.terminal_text import format_size
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.request import Request, stored_accumulation, stored_build
from trainer_runtime.training.startup.end_tokens import base_folder

# A run with other layers is another run. The others depend on the GPUs, and are settled once those are known.
_NOT_INHERITED = (
    "layers",
    "gpus",
    "context_parallel",
    "memory_budget",
    "host_memory",
    "gradient_accumulation_steps",
)


def job_for_run(
    source: str, given: Mapping[str, Any], request: Request, hosting: Hosting, dry_run: bool = False
) -> JobSpec:
    options, output, goes_on = request.options, request.output, bool(request.stored_run())
    stored = stored_build(output) if goes_on else {}
    keywords = {"seq_len": AUTO, "host_memory": AUTO}
    if options.adapter and not stored:
        keywords |= adapter_keywords(Path(options.adapter).expanduser())
    keywords |= {**given, **_inherited(stored, given)}
    if keywords.get("objective") == "dpo":
        keywords.setdefault("share_prefixes", AUTO)

    job = _with_what_still_fits(unfitted_job(source, keywords), stored, given)
    if request.model and job.model.added_tokens:
        check_takes_tokens(base_folder(request.model), options.adapter, job.model.added_tokens)
    kept = stored_accumulation(output, job.data_ranks) if goes_on else None
    job = replace(job, accumulation_steps=options.gradient_accumulation_steps or kept or 1)
    is_auto, usual = str(keywords["host_memory"]).lower() == AUTO, None
    if is_auto and stored and stored.get("gpus", job.gpus) == job.gpus:
        job = replace(job, host_memory=int(stored.get("host_memory", 0)))  # memory can change the last bits
    elif is_auto and not job.hardware.is_cpu:
        usual, most = _host_memory_limits(job, hosting, output.path, dry_run)
        job = replace(job, host_memory=max(usual, most))
    data = RunData(request.model, request.data, options, request.data_options, [output.path])
    if not (goes_on and output.has_results()):
        job = with_end_rows(with_tower_if_needed(job, data), data)
    job = fitted_to_data(job, keywords, data)
    if usual is not None:
        job = with_enough_host_memory(job, usual)
        reason = "which can be spared" if job.host_memory == usual else "as the job needs so much"
        amount = format_size(job.host_memory)
        Console(is_main_process()).say(f"--host-memory auto is {amount} a GPU, {reason}.")
    return job


def _host_memory_limits(job: JobSpec, hosting: Hosting, output: Path, dry_run: bool) -> tuple[int, int]:
    """What every node can spare for each GPU, and the most that it can pin for a job that needs more."""
    each = gather_from_ranks([job.host_memory, most_host_memory(job)], hosting, output)
    usual, most = map(min, zip(*each, strict=True))
    is_for_another_machine = dry_run and not local_gpus()
    return usual, max(most, job.hardware.host_bytes) if is_for_another_machine else most


def with_tower_if_needed(job: JobSpec, data: RunData) -> JobSpec:
    """Adds --images if the model has a vision tower and the data has an image."""
    if job.tower or not (job.model.vision and data.model):
        return job
    sources = (data.names, data.is_held_out), (data.options.eval_data, True)
    if not any(names and data.read(job, names, LONGEST_SEQ_LEN, held).images for names, held in sources):
        return job
    Console(is_main_process()).say("--images is on, as the data has images.")
    return replace(job, tower=read_tower(job.model))


def _with_what_still_fits(job: JobSpec, stored: Mapping[str, Any], given: Mapping[str, Any]) -> JobSpec:
    """Takes over the resumed run's split rows and memory budget, where the job's GPUs allow them."""
    split = replace(job, context_parallel=stored.get("context_parallel", 1))
    divides = job.ranks % split.context_parallel == 0 and job.seq_len % split.row_multiple == 0
    if divides and "context_parallel" not in given:
        job = split
    if stored.get("gpus", "").endswith(job.hardware.name) and "memory_budget" not in given:
        job = replace(job, memory_budget=stored["memory_budget"] or job.memory_budget)
    return job


def _inherited(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The resumed run's choices, for the flags that were left out or left to the data."""
    inherited = {
        name: value
        for name, value in stored.items()
        if name not in _NOT_INHERITED and (name not in given or name in left_to_the_data(given))
    }
    if "gpus" in stored and "gpus" not in given:
        inherited["gpus"] = _nearest_gpus(stored["gpus"])
    if inherited.get("precision") == "fp32":  # the CPU's default, which no GPU takes
        del inherited["precision"]
    if given.get("precision", "fp8") != "fp8":  # no other precision has an fp8 base
        inherited.pop("base_precision", None)
    return inherited


def _nearest_gpus(earlier: str) -> str:
    """As many GPUs as a run had, of the kind that this machine has, unless it has fewer."""
    count = re.match(r"(\d+)x", earlier)
    if not count or earlier[count.end() :] == "cpu" or not (here := len(local_gpus())):
        return earlier
    place = find_place()
    return f"{place.size if place else min(int(count[1]), here)}x{AUTO}"
