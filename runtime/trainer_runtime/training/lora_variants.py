"""Other trainers' flags for LoRA that a package cannot honour. Each is refused by name."""

from __future__ import annotations

import click

from trainer_runtime.errors import UserError
from trainer_runtime.system.flags import Decorator, Number, together

_SMALLER_BASE = (
    "For a base of half the size, at a higher loss, build with --precision fp8 --base-precision fp8."
)


def _refused(flag: str, what: str, remedy: str) -> Decorator:
    def refuse(ctx: click.Context, param: click.Parameter, value: bool) -> None:
        if value:
            raise UserError(f"{flag}: this trainer does not have {what}. {remedy}")

    return click.option(flag, is_flag=True, hidden=True, expose_value=False, callback=refuse)


def _check_dropout(ctx: click.Context, param: click.Parameter, value: float | None) -> None:
    lora = ctx.obj.program.model.lora if value is not None else None
    if value not in (None, built := lora.dropout if lora else 0):
        raise UserError(
            f"This trainer was built with a --lora-dropout of {built:g}. "
            f"Build it again with --lora-dropout {value:g}."
        )


refusing_lora_variants = together(
    _refused("--use-dora", "DoRA", "Leave it out, for plain LoRA."),
    _refused("--load-in-4bit", "4-bit bases (QLoRA)", _SMALLER_BASE),
    _refused("--load-in-8bit", "int8 bases", _SMALLER_BASE),
)
checking_dropout = click.option(
    "--lora-dropout", type=Number(min=0), hidden=True, expose_value=False, callback=_check_dropout
)
