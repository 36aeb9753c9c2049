"""Other trainers' flags for LoRA that a package does not honour. Each is answered by name."""

from __future__ import annotations

from collections.abc import Callable

import click

from trainer_runtime.errors import UserError
from trainer_runtime.hosting import is_main_process
from trainer_runtime.system.flags import Decorator, Number, together
from trainer_runtime.training.logs.console import Console


def _refuse_dora(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    if value:
        raise UserError("--use-dora: this trainer does not have DoRA. Leave it out, for plain LoRA.")


def _note_unquantised(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    if value:
        Console(is_main_process()).say(f"{param.opts[0]}: the run trains over the unquantised base.")


def _switch(flag: str, callback: Callable[[click.Context, click.Parameter, bool], None]) -> Decorator:
    return click.option(flag, is_flag=True, hidden=True, expose_value=False, callback=callback)


def _check_dropout(ctx: click.Context, param: click.Parameter, value: float | None) -> None:
    lora = ctx.obj.program.model.lora if value is not None else None
    if value not in (None, built := lora.dropout if lora else 0):
        raise UserError(
            f"This trainer was built with a --lora-dropout of {built:g}. "
            f"Build it again with --lora-dropout {value:g}."
        )


refusing_lora_variants = together(
    _switch("--use-dora", _refuse_dora),
    _switch("--load-in-4bit", _note_unquantised),
    _switch("--load-in-8bit", _note_unquantised),
)
checking_dropout = click.option(
    "--lora-dropout", type=Number(min=0), hidden=True, expose_value=False, callback=_check_dropout
)
