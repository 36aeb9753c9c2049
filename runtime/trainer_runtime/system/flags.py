"""What the commands' sets of flags have in common."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import click

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class Number(click.FloatRange):
    """A finite number within a range. click's own range type lets NaN and infinity through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not math.isfinite(number := click.FLOAT.convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return float(super().convert(number, param, ctx))


def flag_for(keyword: str) -> str:
    """The flag that sets a keyword: `--lora-r` for `lora_r`."""
    return f"--{keyword.replace('_', '-')}"


def together(*options: Decorator) -> Decorator:
    """One decorator that adds all these flags to a command, in their order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def gathered(argument: str, kind: type, options: Iterable[Decorator]) -> Decorator:
    """Adds a flag for each field of the dataclass `kind` to a command, which gets them as one `argument`."""
    add_flags = together(*options)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(*arguments: Any, **flags: Any) -> Any:
            chosen = kind(**{field.name: flags.pop(field.name) for field in fields(kind)})
            return command(*arguments, **flags, **{argument: chosen})

        return add_flags(gather)

    return decorate
