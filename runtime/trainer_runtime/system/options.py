"""Options that are declared once, and serve as a command's flags and as a dataclass for Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, InitVar, dataclass, field, fields, replace
from typing import Any, Self

import click

from trainer_runtime.errors import UserError
from trainer_runtime.system.flags import Decorator, Number, flag_for, gathered


def flag(default: Any, help: str, type: click.ParamType | None = None, **settings: Any) -> Any:
    """Declares a field of `Options`. A default of False makes a switch, () a list, and {} a mapping."""
    metadata = {"help": help, "type": type or (click.BOOL if default is False else click.STRING), **settings}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """Reads each value as its flag would, and knows which were given. None stands for one that was not."""

    _named: InitVar[frozenset[str]] = field(default=frozenset(), kw_only=True)  # `replace` passes it on

    def __new__(cls, *values: Any, **named: Any) -> Self:
        self, positional = super().__new__(cls), [it.name for it in fields(cls)][: len(values)]
        vars(self)["_named"] = named.get("_named", frozenset([*positional, *named]))
        return self

    def __post_init__(self, _named: frozenset[str]) -> None:
        state, given = vars(self), set()
        for it in fields(self):
            value, default = state[it.name], _default(it)
            if value is None:
                state[it.name] = default
            elif it.name in self.given or value != default:
                state[it.name] = self._read(it, value)
                given.add(it.name)
        state["_named"] = frozenset(given)

    @property
    def given(self) -> frozenset[str]:
        """The names of the options that were given, even if at their defaults."""
        return frozenset(vars(self)["_named"])

    def giving(self, **values: Any) -> Self:
        """A copy in which these options count as given."""
        return replace(self, _named=self.given | values.keys(), **values)

    def _read(self, declared: Field[Any], value: Any) -> Any:
        kind = declared.metadata["type"]
        try:
            if declared.default != ():
                is_structured = declared.default is MISSING  # its type also takes a dict or a list
                return kind.convert(value if is_structured else _as_typed(value), None, None)
            is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
            return tuple(kind.convert(_as_typed(it), None, None) for it in ([value] if is_one else value))
        except click.BadParameter as error:
            raise UserError(
                f"{type(self).__name__} has an invalid {declared.name}: {error.message}"
            ) from error


def with_flags(argument: str, kind: type[Options]) -> Decorator:
    """Adds a flag for each field of `kind` to a command, which gets them as one `argument`."""
    return gathered(argument, kind, map(_option, fields(kind)))


def _default(declared: Field[Any]) -> Any:
    return declared.default_factory() if callable(declared.default_factory) else declared.default


def _as_typed(value: Any) -> str:
    """The text that a user would type, so that 1.5 or True is no more an integer here than there."""
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _option(declared: Field[Any]) -> Decorator:
    """The flag's own default is None, so that `Options` sees whether it was given."""
    default = _default(declared)
    settings: dict[str, Any] = {"default": None, **declared.metadata}
    if default is False:
        settings["is_flag"] = True
    elif default == ():
        settings |= {"multiple": True, "callback": lambda context, flag, values: values or None}
    elif isinstance(settings["type"], click.IntRange | Number):
        settings.setdefault("metavar", "X" if isinstance(settings["type"], Number) else "N")
    if settings.pop("show_default", default):
        settings["help"] += f"  [default: {default}]"
    return click.option(flag_for(declared.name), **settings)
