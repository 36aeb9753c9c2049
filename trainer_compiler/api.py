"""Builds, trains, evaluates and exports from Python. docs/python.md is the guide to it."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import trainer_compiler
import trainer_runtime
from trainer_compiler import spec
from trainer_compiler.assets import TEMPLATES
from trainer_compiler.emit.folder import is_intact
from trainer_compiler.ops import run_reference
from trainer_compiler.spec import JobSpec, ModelSpec
from trainer_compiler.tuning.store import load_tuning
from trainer_runtime.api import Data, Trainer, export, make_request
from trainer_runtime.checkpoints.weight_sources import is_checkpoint, refuse_an_adapter, side_folder
from trainer_runtime.data import DataOptions
from trainer_runtime.engine.client import Engine
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting
from trainer_runtime.package import Package
from trainer_runtime.system.arguments import Location, absolute, checking_types
from trainer_runtime.system.cache import cache_folder
from trainer_runtime.system.commands import describing_os_errors
from trainer_runtime.system.locks import locked_if_possible
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.system.terminal_text import format_size
from trainer_runtime.training.callbacks import Callback, Verdict
from trainer_runtime.training.commands import Interrupted, Result, dry_run
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.output_folder import weights_name
from trainer_runtime.training.request import Request
from trainer_runtime.training.startup.sequence import prepare_run

__all__ = [
    "Callback",
    "DataOptions",
    "Engine",
    "Hosting",
    "Interrupted",
    "JobSpec",
    "Result",
    "Trainer",
    "TrainingOptions",
    "UserError",
    "Verdict",
    "build",
    "export",
    "forecast",
    "load",
    "load_model",
    "make_job",
]


make_job = checking_types(spec.make_job)


@checking_types
def load_model(name: Location, add_tokens: Sequence[str] = ()) -> ModelSpec:
    """Reads a bundled model, a spec file, a Hugging Face or checkpoint-N folder, a run's, or a hub id."""
    refuse_an_adapter(path := Path(name := weights_name(name)).expanduser())
    return spec.load_model(os.fspath(side_folder(path) if is_checkpoint(path) else name), add_tokens)


@checking_types
@describing_os_errors()
def build(job: JobSpec, folder: Location | None = None, hosting: Hosting | None = None) -> Trainer:
    """Compiles a trainer into `folder`. Without one it uses the cache, which may hold it already."""
    if folder is None:
        return load(_build_in_cache(job), hosting)
    _compile_into(job, absolute(folder), with_tradeoffs=True)
    return load(folder, hosting)


@checking_types
def load(folder: Location, hosting: Hosting | None = None) -> Trainer:
    """Opens a package that was built earlier."""
    return Trainer(Package(absolute(folder), run_reference), hosting or Hosting())


@checking_types
@describing_os_errors()
def forecast(
    job: JobSpec,
    model: Location | None,
    data: Data,
    output_dir: Location,
    options: TrainingOptions | None = None,
    data_options: DataOptions | None = None,
    *,
    from_scratch: bool = False,
) -> str:
    """Describes a run on any GPUs. It plans but does not build, so it needs no nvcc and no GPU."""
    return describe_run(job, make_request(model, data, output_dir, options, data_options, from_scratch))


def describe_run(job: JobSpec, request: Request) -> str:
    from trainer_compiler import pipeline  # SciPy is slow to import, and only planning needs it

    program = pipeline.compile_job(job, load_tuning(job.hardware.name, job.hardware.architecture)).program
    run = prepare_run(program, request)
    memory = f"{format_size(program.arena_bytes['device'])} of {format_size(job.memory_budget)}"
    if pinned := program.arena_bytes.get("host"):
        memory += f", and {format_size(pinned)} of host memory,"
    plan = f"{job.model.name} on {job.gpus}, {job.precision}, rows of {job.seq_len:,}; {memory} a rank"
    return f"{'Plan:':<10}{plan}\n{dry_run(program, run, on_this_machine=False)}"


def _compile_into(job: JobSpec, folder: Path, with_tradeoffs: bool) -> None:
    from trainer_compiler import pipeline

    tuning = load_tuning(job.hardware.name, job.hardware.architecture)
    pipeline.build(job, folder, tuning, with_tradeoffs=with_tradeoffs)


def _build_in_cache(job: JobSpec) -> Path:
    key = hashlib.sha256(repr((job, load_tuning(job.hardware.name, job.hardware.architecture))).encode())
    for root in (Path(trainer_compiler.__file__).parent, Path(trainer_runtime.__file__).parent, TEMPLATES):
        for path in sorted(root.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                key.update(path.read_bytes())
    folder = cache_folder("packages") / f"{job.slug}-{key.hexdigest()[:16]}"
    # Under srun or torchrun every rank gets here; one builds, and the others find it done.
    with ExitStack() as lock:
        with ProgressBar(f"Waiting for another process to build {job.slug}"):
            lock.enter_context(locked_if_possible(Path(f"{folder}.lock")))
        if not is_intact(folder):
            Console(speaks=True).say(f"Building {job.slug} in {folder}")
            shutil.rmtree(folder, ignore_errors=True)  # with a damaged manifest, a build would refuse it
            _compile_into(job, folder, with_tradeoffs=False)  # someone is waiting to start
    return folder
