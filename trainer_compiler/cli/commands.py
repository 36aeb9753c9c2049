"""The commands of `trainer-compiler`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

import click

from trainer_compiler.cli.auto_row import previewed_row
from trainer_compiler.cli.build_options import (
    given_keywords,
    job_from_keywords,
    machine_options,
    objective_options,
    trained_tensor_options,
)
from trainer_compiler.cli.evaluate import evaluate
from trainer_compiler.cli.report import report
from trainer_compiler.cli.stand_in import write_stand_in
from trainer_compiler.cli.train import train
from trainer_compiler.cli.tune import tune
from trainer_compiler.emit.installer import command_name
from trainer_compiler.report.forms import read_report
from trainer_compiler.spec import bundled_hardware, bundled_models, load_model
from trainer_compiler.spec.model_sources import names_checkpoint
from trainer_compiler.tuning.store import load_tuning
from trainer_runtime import __version__
from trainer_runtime.checkpoints.weight_sources import side_folder
from trainer_runtime.cli import CONTEXT_SETTINGS, Folder, export
from trainer_runtime.data.command import make_data_command
from trainer_runtime.system.terminal_text import format_size
from trainer_runtime.training.output_folder import trained_weights
from trainer_runtime.weights.hub import is_local


@click.group(context_settings=CONTEXT_SETTINGS)
@click.version_option(__version__)
def compiler() -> None:
    """Compile a model into a fully sharded CUDA trainer.

    MODEL is a name from `list`, a spec file, a Hugging Face folder or a hub id.
    """


@compiler.command()
@click.argument("model")
@machine_options(reads_data=False, host_memory="0")
@objective_options
@trained_tensor_options
@click.option(
    "--gradient-accumulation-steps",
    type=int,
    default=1,
    metavar="N",
    help="A build for more than 1 takes any number at `train`.  [default: 1]",
)
@click.option("-o", "--output-dir", type=Folder(), help="[default: generated/<model>-<gpus>]")
@click.option("--plan-only", is_flag=True, help="Write the reports and sources, without nvcc.")
@click.option("--dump-graphs", is_flag=True, help="Also write the graph after each pass, to graphs/.")
def build(model: str, output_dir: Path | None, plan_only: bool, dump_graphs: bool, **flags: Any) -> None:
    """Plan and compile a trainer, and write it as a package that runs with `python DIR`."""
    from trainer_compiler import pipeline  # SciPy is slow to import, and only planning needs it

    job = job_from_keywords(model, given_keywords(flags))
    folder = output_dir or Path("generated", job.slug)
    tuning = load_tuning(job.hardware.name, job.hardware.architecture)
    pipeline.build(job, folder, tuning, plan_only=plan_only, dump_graphs=dump_graphs)
    click.echo(read_report(folder, "text"), nl=False)
    click.echo(f"Wrote {'the plan' if plan_only else 'the package'} to {folder}", err=True)
    if not plan_only:
        path = shlex.quote(os.path.join(os.curdir, folder))  # pip would look a bare name up in its index
        click.echo(f"`pip install {path}` gives it the command {command_name(job)}", err=True)


@compiler.command("list")
def list_specs() -> None:
    """List the bundled models and GPUs."""
    click.echo("Models")
    for model in map(load_model, bundled_models()):
        sizes = f"{len(model.layer_types):>2} layers of {model.hidden_size:>4}"
        click.echo(f"  {model.name:<24} {model.model_type:<8} {sizes}, {model.seq_len:,} tokens a row")
    click.echo("Hardware")
    for gpu in bundled_hardware():
        click.echo(f"  {gpu.name:<24} {gpu.architecture:<8} {format_size(gpu.memory_bytes)}")


def _spec_vocabulary(model: str) -> int | None:
    """A spec has no tokenizer, so `data` shows bytes for it."""
    return None if names_checkpoint(model) else load_model(model).vocab_size


def _with_tokenizer(model: str) -> str:
    """The model's name or, for a run or a checkpoint, the folder in it that has the tokenizer.

    Bytes alone cannot show images, so a spec with a vision tower gets a stand-in.
    """
    if not names_checkpoint(model):
        return write_stand_in(model) if load_model(model).vision else model
    if not is_local(model):
        return model
    return str(side_folder(trained_weights(Path(model).expanduser().absolute())))


for command in (train, evaluate, export, report, tune):
    compiler.add_command(command)
compiler.add_command(make_data_command(_spec_vocabulary, default_row=previewed_row, locate=_with_tokenizer))
