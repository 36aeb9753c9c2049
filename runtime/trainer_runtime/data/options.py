"""The choices that shape a corpus, and their command-line flags."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import click


@dataclass(frozen=True)
class DataOptions:
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    train_on: Literal["assistant", "last", "all"] = "assistant"
    overlong: Literal["drop", "truncate"] = "drop"
    skip_bad_records: bool = False
    data_encoding: str | None = None


class JsonObject(click.ParamType):
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        try:
            parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
        except (ValueError, TypeError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            self.fail("""give a JSON object, such as '{"enable_thinking": false}'.""", param, ctx)
        return parsed


_FLAGS: dict[str, dict[str, Any]] = {
    "chat_template": {
        "metavar": "FILE|NAME",
        "help": "A jinja file, another checkpoint's folder, or one of this checkpoint's named templates.",
    },
    "chat_template_kwargs": {
        "type": JsonObject(),
        "default": "{}",
        "help": "Variables for the chat template, as a JSON object.",
    },
    "train_on": {
        "type": click.Choice(["assistant", "last", "all"]),
        "default": "assistant",
        "show_default": True,
        "help": "The targets of a chat: every assistant turn, the last one, or every token.",
    },
    "overlong": {
        "type": click.Choice(["drop", "truncate"]),
        "default": "drop",
        "show_default": True,
        "help": "What becomes of a chat that is longer than a row. Text is always split.",
    },
    "skip_bad_records": {"is_flag": True, "help": "Skip and count malformed records instead of stopping."},
    "data_encoding": {
        "metavar": "NAME",
        "help": "The encoding of files that are not Unicode, such as cp1252.",
    },
}


def with_data_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the data flags to a click command, which receives them as one argument, `data_options`."""

    @functools.wraps(command)
    def gather(*arguments: Any, **flags: Any) -> Any:
        options = DataOptions(**{option.name: flags.pop(option.name) for option in fields(DataOptions)})
        return command(*arguments, data_options=options, **flags)

    for name, settings in reversed(_FLAGS.items()):
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        click.option(*spellings, name, **settings)(gather)
    return gather
