"""`trainer-compiler train`: builds for this machine, through a cache, and becomes the package's `train`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from trainer_compiler import api
from trainer_compiler.cli.auto_row import choose_row, choose_sharing
from trainer_compiler.cli.build_options import build_options, job_from_flags
from trainer_compiler.cli.config import account_for_config, config_option, is_foreign
from trainer_compiler.spec.model_sources import names_checkpoint
from trainer_runtime import cli as runtime
from trainer_runtime.hosting import is_main_process
from trainer_runtime.system.commands import COMMAND_VARIABLE
from trainer_runtime.training.adapting import with_adapters_template
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.output_folder import OutputFolder

_FORWARDED = [p for p in runtime.train.params if isinstance(p, click.Option) and p.expose_value]
_Options = TypeVar("_Options", api.TrainingOptions, api.DataOptions)


class _OrAuto(click.ParamType):
    name = "number or auto"

    def __init__(self, number: click.ParamType) -> None:
        self._number = number

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return "auto" if str(value).lower() == "auto" else self._number.convert(value, param, ctx)


@click.command()
@click.argument("source", metavar="[MODEL]", required=False)
@build_options
@config_option
@click.option(
    "--ignore-unsupported",
    is_flag=True,
    help="Go on without the keys of TRL's or Axolotl's --config that cannot be honoured.",
)
def train(source: str | None, ignore_unsupported: bool = False, **flags: Any) -> None:
    """Build for this machine, or reuse an earlier build, and train.

    A MODEL that is a Hugging Face folder or a hub id also gives the weights. It may be left to --config.
    With --dry-run nothing is built, so any --gpus can be forecast on any machine.
    """
    ctx = click.get_current_context()
    model_was_typed = ctx.get_parameter_source("model") is ParameterSource.COMMANDLINE
    if (
        source
        and names_checkpoint(source)
        and not model_was_typed
        and (is_foreign(ctx) or not flags["model"])
    ):
        flags["model"] = source
    account_for_config(ctx, ignore_unsupported, {"model"} if source and flags["model"] == source else set())
    source = source or flags["model"]
    if not source:
        raise click.UsageError("Name a MODEL, or a --config that names one.", ctx)

    given = {option: flags.pop(str(option.name)) for option in _FORWARDED}
    arguments = [word for option, value in given.items() for word in _as_typed(option, value)]
    # Mistakes in the training flags are reported now, not after the build.
    with runtime.train.make_context("train", arguments.copy(), ctx.parent) as parsed:
        run = parsed.params
    options, data_options = _gathered(api.TrainingOptions, run), _gathered(api.DataOptions, run)
    flags["gradient_accumulation_steps"] = options.gradient_accumulation_steps or 1
    data_options = with_adapters_template(data_options, options.adapter)
    about_the_data = run["model"], run["data"], OutputFolder(run["output_dir"]), options, data_options
    console, unshared = Console(is_main_process()), {"share_prefixes": 1}
    if flags["seq_len"] == "auto":
        job = job_from_flags(source, flags | unshared | {"seq_len": None})
        flags["seq_len"], reason = choose_row(job, *about_the_data)
        console.say(f"--seq-len auto is {flags['seq_len']:,}, {reason}.")
    if flags["share_prefixes"] == "auto":
        job = job_from_flags(source, flags | unshared)
        flags["share_prefixes"], reason = choose_sharing(job, *about_the_data)
        console.say(f"--share-prefixes auto is {flags['share_prefixes']:g}, {reason}.")
    job = job_from_flags(source, flags)

    if run["dry_run"]:
        inputs = run["model"], run["data"], run["output_dir"], options, data_options
        runtime.print_once(api.forecast(job, *inputs, from_scratch=run["from_scratch"]))
        return
    package = api.build(job).package.folder
    sys.stdout.flush()
    os.environ[COMMAND_VARIABLE] = ctx.find_root().command_path
    os.execv(sys.executable, [sys.executable, str(package), "train", *arguments])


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
for _option in train.params:
    if _option.name in ("seq_len", "share_prefixes"):  # only this command has the data to choose them from
        _option.type, _option.metavar = _OrAuto(_option.type), f"{_option.metavar}|auto"
