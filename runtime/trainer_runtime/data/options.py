"""The choices that shape a corpus, and their command-line flags."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import click

from trainer_runtime.errors import UserError
from trainer_runtime.system.flags import Decorator, gathered


@dataclass(frozen=True)
class DataOptions:
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    train_on: Literal["assistant", "last", "all", "completion"] = "assistant"
    overlong: Literal["drop", "truncate"] = "drop"
    skip_bad_records: bool = False
    data_encoding: str | None = None
    data_fields: dict[str, str] = field(default_factory=dict)  # our name -> the record's
    eos_token: str | None = None
    max_length: int | None = None
    split_special_tokens: bool = False
    documents_per_row: int | None = None

    def __post_init__(self) -> None:
        """Options that are made in Python are read as the flags' values are, within the same limits."""
        if isinstance(self.chat_template, os.PathLike):
            object.__setattr__(self, "chat_template", os.fspath(self.chat_template))
        for name, settings in _FLAGS.items():
            try:
                if "type" in settings and getattr(self, name) is not None:
                    object.__setattr__(self, name, settings["type"].convert(getattr(self, name), None, None))
            except click.BadParameter as error:
                raise UserError(f"DataOptions has an invalid {name}: {error.message}") from error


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


class FieldNames(click.ParamType):
    name = "fields"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, str]:
        if isinstance(value, dict):
            return {str(ours).lower(): str(theirs) for ours, theirs in value.items()}
        items = map(str, value) if isinstance(value, list) else str(value).split(",")
        pairs = [item.partition("=") for item in items if item.strip()]
        return {ours.strip().lower(): theirs or ours for ours, _, theirs in pairs}


class Encoding(click.ParamType):
    name = "encoding"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            "text".encode(str(value)).decode(str(value), "replace")
        except (LookupError, ValueError):
            self.fail(f"{value!r} is not a text encoding. Give one such as cp1252 or gb18030.", param, ctx)
        return str(value)


_FLAGS: dict[str, dict[str, Any]] = {
    "chat_template": {
        "metavar": "FILE|NAME",
        "help": "A jinja file or text, another checkpoint's folder, a named template of this one, or chatml.",
    },
    "chat_template_kwargs": {
        "type": JsonObject(),
        "default": "{}",
        "help": "Variables for the chat template, as a JSON object.",
    },
    "train_on": {
        "type": click.Choice(["assistant", "last", "all", "completion"]),
        "default": "assistant",
        "show_default": True,
        "help": "The targets of a chat: every assistant turn, the last one, every token, or as in TRL "
        "every token that is not in a record's prompt field.",
    },
    "overlong": {
        "type": click.Choice(["drop", "truncate"]),
        "default": "drop",
        "show_default": True,
        "help": "What becomes of a chat that is longer than a row. Text is always split.",
    },
    "max_length": {
        "type": click.IntRange(min=2),
        "metavar": "N",
        "help": "The most tokens in a document, if that is to be fewer than a row holds.",
    },
    "documents_per_row": {
        "type": click.IntRange(min=1),
        "metavar": "N",
        "help": "The most documents in a row, as in a batch without packing. The rest of the row is padding.",
    },
    "data_fields": {
        "type": FieldNames(),
        "default": "",
        "help": "Read only these fields of a record, renamed as in prompt=problem,completion=solution.",
    },
    "eos_token": {"metavar": "TOKEN", "help": "The token that ends texts and answers, and stops the model."},
    "skip_bad_records": {"is_flag": True, "help": "Skip and count malformed records instead of stopping."},
    "split_special_tokens": {
        "is_flag": True,
        "help": "Read a special token in the data, such as <|im_end|>, as plain text.",
    },
    "data_encoding": {
        "type": Encoding(),
        "help": "The encoding of files that are not Unicode, such as cp1252.",
    },
}


def _split_tokens(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(token.replace(r"\,", ",") for value in values for token in re.split(r"(?<!\\),", value))


add_tokens_option = click.option(
    "--add-tokens",
    multiple=True,
    metavar="A,B",
    callback=_split_tokens,
    help="Grow the tokenizer, and the embedding and the head if they lack room.",
)


def _option(name: str) -> Decorator:
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    return click.option(*spellings, name, **_FLAGS[name])


with_data_options = gathered("data_options", DataOptions, map(_option, _FLAGS))
