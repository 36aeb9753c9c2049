"""The commands of a built package: `python DIR train`, `eval`, `data`, `export`, `check` and `rehearse`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from trainer_runtime import api
from trainer_runtime.checking.command import check
from trainer_runtime.data import DataOptions, with_data_options
from trainer_runtime.data.command import make_data_command
from trainer_runtime.hosting import Hosting, hosting_options, is_main_process
from trainer_runtime.package import Package
from trainer_runtime.rank import References
from trainer_runtime.rehearsal.command import rehearse
from trainer_runtime.system.commands import discard_unwritable, run_command, typed_command
from trainer_runtime.system.flags import Decorator, together
from trainer_runtime.training import commands
from trainer_runtime.training.commands import Interrupted, RunFailed
from trainer_runtime.training.config_file import ConfiguredCommand
from trainer_runtime.training.lora_variants import checking_dropout, refusing_lora_variants
from trainer_runtime.training.options import TrainingOptions, with_training_options
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.request import Request
from trainer_runtime.training.startup.sequence import prepare_run

# Flags may be written with hyphens or underscores.
CONTEXT_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "token_normalize_func": lambda token: token.replace("_", "-"),
    "max_content_width": 110,
}


class Folder(click.ParamType):
    """A folder's path. An empty name, as from an unset shell variable, is not taken for the current one."""

    name = "folder"

    def convert(self, value: str | Path, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if not str(value).strip() or "\0" in str(value):
            self.fail("give the name of a folder.", param, ctx)
        return Path(os.path.expanduser(value))


def _model_option(required: bool) -> Decorator:
    return click.option(
        "--model",
        "--model-name-or-path",
        "model",
        required=required,
        metavar="CHECKPOINT",
        help="A Hugging Face folder, a hub id, or a checkpoint-N folder.",
    )


def _data_option(required: bool) -> Decorator:
    return click.option(
        "--data",
        multiple=True,
        required=required,
        metavar="FILE",
        help="A file, folder, glob or hub id, with choices such as ,split=test or ,weight=2; repeatable.",
    )


evaluation_options = together(
    click.option("--adapter", type=Folder(), help="A PEFT folder or a LoRA checkpoint, to put on the model."),
    _data_option(required=True),
    click.option(
        "--per-record",
        type=click.Path(dir_okay=False),
        metavar="FILE",
        help="Write each record's file, line, loss and exact match there, as JSON lines.",
    ),
    with_data_options,
    hosting_options,
)


@click.group(context_settings=CONTEXT_SETTINGS)
def trainer() -> None:
    """A trainer that was compiled for one model on one kind of machine."""


@trainer.command(cls=ConfiguredCommand)
@_model_option(required=False)
@click.option("--from-scratch", is_flag=True, help="Start from random weights; --model lends its tokenizer.")
@_data_option(required=False)
@click.option("--output-dir", type=Folder(), required=True, help="For metrics, checkpoints and final/.")
@click.option("--dry-run", is_flag=True, help="Print the rows, updates, time and disk needed, and stop.")
@click.option(
    "--skip-check", is_flag=True, help="Do not run `check` first on a GPU that is new to the project."
)
@with_training_options
@refusing_lora_variants
@checking_dropout
@with_data_options
@hosting_options
@click.pass_obj
def train(
    package: Package,
    model: str | None,
    from_scratch: bool,
    data: tuple[str, ...],
    output_dir: Path,
    dry_run: bool,
    skip_check: bool,
    options: TrainingOptions,
    data_options: DataOptions,
    hosting: Hosting,
) -> int:
    """Fine-tune a model, and write it to OUTPUT_DIR/final."""
    request = Request(model, data, OutputFolder(output_dir), options, data_options, from_scratch)
    if dry_run:
        print_once(commands.dry_run(package.program, prepare_run(package.program, request)))
        return 0
    try:
        result = api.train_on_request(api.Trainer(package, hosting), request, skip_check)
    except RunFailed:
        return 1
    except Interrupted as interruption:
        return 128 + interruption.signal
    figures = {"step": result.step, "loss": result.loss, "eval_loss": result.eval_loss}
    if result.best:
        figures |= {f"best_{name}": value for name, value in reversed(result.best._asdict().items())}
    known = {name: value for name, value in figures.items() if value is not None}
    try:
        print_once(json.dumps(known | {"model": str(result.model), "curves": str(request.output.curves)}))
    except OSError:  # the model is written, whether or not anybody is left to hear of it
        discard_unwritable(sys.stdout)
    return 0


def print_once(text: str) -> None:
    """Prints to stdout, which under a launcher only the first rank's process does."""
    if is_main_process():
        click.echo(text)


@trainer.command("eval", cls=ConfiguredCommand)
@_model_option(required=True)
@evaluation_options
@click.pass_obj
def evaluate(package: Package, hosting: Hosting, **arguments: Any) -> None:
    """Print a model's loss, token accuracy and exact match on some data, as JSON."""
    print_once(json.dumps(api.Trainer(package, hosting).evaluate(**arguments)))


@trainer.command()
@click.argument("folder", type=Folder())
@click.option("-o", "--output-dir", type=Folder(), required=True, help="A new or empty folder.")
@click.option("--merge", is_flag=True, help="Add an adapter into its base, and write the whole model.")
@click.option("--model", metavar="BASE", help="The base to merge into.  [default: the adapter's own]")
@click.option("--text-only-names", is_flag=True, help="Name an adapter's tensors as a text-only class does.")
def export(folder: Path, output_dir: Path, **choices: Any) -> None:
    """Write a checkpoint as a Hugging Face model or a PEFT adapter, or merge an adapter. Needs no GPU.

    FOLDER is a checkpoint-N folder, a PEFT folder, or a run's output folder.
    """
    api.export(folder, output_dir, **choices)
    click.echo(output_dir)


def _built_row(*_: object) -> int:
    package: Package = click.get_current_context().obj
    return package.program.job.seq_len


trainer.add_command(check)
trainer.add_command(make_data_command(default_row=_built_row))
trainer.add_command(rehearse)


def main(package: Path, references: References | None, args: Sequence[str] | None = None) -> NoReturn:
    command = typed_command()
    run_command(trainer, command, args, Package(package, references, command))
