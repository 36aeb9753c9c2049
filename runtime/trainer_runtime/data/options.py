"""The choices that shape a corpus, and their command-line flags."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any, Literal

import click

from trainer_runtime.system.options import Options, flag, with_flags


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


class Day(click.ParamType):
    name = "yyyy-mm-dd"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return date.fromisoformat(str(value)).isoformat()
        except ValueError:
            self.fail(f"{value!r} is not a date. Give one such as 2025-12-31.", param, ctx)


@dataclass(frozen=True)
class DataOptions(Options):
    chat_template: str | None = flag(
        None,
        "A jinja file or text, another checkpoint's folder, or a name such as chatml, llama3 or qwen3.",
        metavar="FILE|NAME",
    )
    chat_template_kwargs: dict[str, Any] = flag(  # noqa: RUF009
        {}, "Variables for the chat template, as a JSON object.", JsonObject()
    )
    train_on: Literal["assistant", "last", "all", "completion"] = flag(
        "assistant",
        "The targets of a chat: every assistant turn, the last one, every token, or as in TRL "
        "every token that is not in a record's prompt field.",
        click.Choice(["assistant", "last", "all", "completion"]),
    )
    overlong: Literal["error", "drop", "truncate"] = flag(
        "error",
        "What becomes of a chat that is longer than a row. Text is always split.",
        click.Choice(["error", "drop", "truncate"]),
    )
    skip_bad_records: bool = flag(False, "Skip and count malformed records instead of stopping.")
    data_encoding: str | None = flag(
        None, "The encoding of files that are not Unicode, such as cp1252.", Encoding()
    )
    data_fields: dict[str, str] = flag(  # noqa: RUF009  # our name -> the record's
        {},
        "Read only these fields of a record, renamed as in prompt=problem,completion=solution.",
        FieldNames(),
    )
    eos_token: str | None = flag(
        None, "The token that ends texts and answers, and stops the model.", metavar="TOKEN"
    )
    max_length: int | None = flag(
        None, "The most tokens in a document, if that is to be fewer than a row holds.", click.IntRange(min=2)
    )
    split_special_tokens: bool = flag(
        False, "Read every special token as plain text, in texts and completions too."
    )
    documents_per_row: int | None = flag(
        None,
        "The most documents in a row, as in a batch without packing. The rest of the row is padding.",
        click.IntRange(min=1),
    )
    max_pixels: int | None = flag(
        None,
        "Scale larger images down to so many pixels. The default is that of the model's image processor.",
        click.IntRange(min=1),
    )
    template_date: str | None = flag(
        None,
        "The date that the chat template takes for today. A run keeps the one that it began with.",
        Day(),
    )

    @property
    def template_day(self) -> str:
        """The date that templates see. Today's is taken in UTC, so that all machines of a job agree."""
        return self.template_date or datetime.now(UTC).date().isoformat()


def _split_tokens(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(token.replace(r"\,", ",") for value in values for token in re.split(r"(?<!\\),", value))


add_tokens_option = click.option(
    "--add-tokens",
    multiple=True,
    metavar="A,B",
    callback=_split_tokens,
    help="Grow the tokenizer, and the embedding and the head if they lack room.",
)


with_data_options = with_flags("data_options", DataOptions)
