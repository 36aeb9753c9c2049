"""`trainer-compiler train`: builds for this machine, through a cache, and becomes the package's `train`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar

import click

from trainer_compiler import api
from trainer_compiler.cli.build_options import (
    given_keywords,
    machine_options,
    objective_options,
    trained_tensor_options,
)
from trainer_compiler.cli.config import ConfiguredCommand
from trainer_compiler.cli.run_job import job_for_run
from trainer_compiler.cli.stand_in import write_stand_in
from trainer_compiler.spec.model_sources import names_checkpoint
from trainer_runtime import cli as runtime
from trainer_runtime.checkpoints.adapter_sources import is_adapter
from trainer_runtime.errors import UserError
from trainer_runtime.system.commands import COMMAND_VARIABLE
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.request import Request, with_stored
from trainer_runtime.training.startup.resuming import newest_readable
from trainer_runtime.weights.hub import model_folder
from trainer_runtime.weights.layout import CONFIG_FILE

_FORWARDED = [p for p in runtime.train.params if isinstance(p, click.Option) and p.expose_value]
_Options = TypeVar("_Options", api.TrainingOptions, api.DataOptions, api.Hosting)


@click.command(cls=ConfiguredCommand)
@click.argument("source", metavar="[MODEL]", required=False)
@machine_options(reads_data=True, host_memory="auto")
@objective_options
@trained_tensor_options
def train(source: str | None, **flags: Any) -> None:
    """Build for this machine, or reuse an earlier build, and train.

    A MODEL that is a Hugging Face folder or a hub id also gives the weights. It may be left to --config,
    or to the run that is resumed. With --dry-run nothing is built, so any --gpus can be forecast anywhere.
    """
    ctx = click.get_current_context()
    if source and names_checkpoint(source) and not flags["model"]:
        flags["model"] = source
    arguments = [word for option in _FORWARDED for word in _as_typed(option, flags.pop(str(option.name)))]
    # Mistakes in the training flags are reported now, not after the build.
    with runtime.train.make_context("train", arguments.copy(), ctx.parent) as parsed:
        run = parsed.params
    options = _gathered(api.TrainingOptions, run), _gathered(api.DataOptions, run)
    output = OutputFolder(run["output_dir"])
    request = with_stored(Request(run["model"], run["data"], output, *options, run["from_scratch"]))
    if not (source := _source_of_sizes(source or request.model, request)):
        raise click.UsageError("Name a MODEL, or a --config that names one.", ctx)
    if not request.data:
        raise click.UsageError("Name the --data to train on.", ctx)
    if not (request.model or request.from_scratch):
        if not run["dry_run"]:
            raise UserError(
                f"{source} gives a model's sizes, and no weights to start from. Name a Hugging Face folder "
                "or a hub id in its place or as --model, or pass --from-scratch."
            )
        request = replace(request, model=write_stand_in(source))

    job = job_for_run(source, given_keywords(flags), request, _gathered(api.Hosting, run), run["dry_run"])
    if run["dry_run"]:
        runtime.print_once(api.describe_run(job, request))
        return
    package = api.build(job).package.folder
    sys.stdout.flush()
    os.environ[COMMAND_VARIABLE] = ctx.find_root().command_path
    os.execv(sys.executable, [sys.executable, str(package), "train", *arguments])


def _source_of_sizes(name: str | None, request: Request) -> str | None:
    """The model to build for. A resumed run that has lost its model, or had none, uses its checkpoint."""
    checkpoint = newest_readable(request.output) if request.options.resume else None
    if not checkpoint or is_adapter(checkpoint) or (name and not names_checkpoint(name)):
        return name
    with suppress(UserError):
        if name and model_folder(name, [CONFIG_FILE]):
            return name
    return str(checkpoint)


def _gathered(kind: type[_Options], flags: Mapping[str, Any]) -> _Options:
    return kind(**{field.name: flags[field.name] for field in fields(kind)})


def _as_text(option: click.Option) -> click.Option:
    """The same flag, with its value left as it was typed."""
    if option.is_flag:
        names = [f"{option.opts[0]}/{option.secondary_opts[0]}"] if option.secondary_opts else option.opts
        return click.Option([*names, str(option.name)], is_flag=True, default=None, help=option.help)
    return click.Option(
        [*option.opts, str(option.name)],
        type=click.UNPROCESSED,
        multiple=option.multiple,
        metavar=option.metavar or option.type.name.upper(),
        help=(option.get_help_record(click.Context(runtime.train)) or ("", ""))[1],
        hidden=option.hidden,
    )


def _as_typed(option: click.Option, value: Any) -> list[str]:
    if value is None:
        return []
    if option.is_flag:
        return (option.opts if value else option.secondary_opts)[:1]
    return [f"{max(option.opts, key=len)}={item}" for item in (value if option.multiple else [value])]


train.params += map(_as_text, _FORWARDED)
