"""Names the fields that a record holds and that nothing reads, so that no text vanishes in silence."""

import difflib
from functools import lru_cache
from typing import Any

from trainer_runtime.system.terminal_text import quoted


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def is_bookkeeping(name: str) -> bool:
    """Whether a field only identifies or links a message, a part or a call, and so holds no text to train."""
    return name in ("id", "type", "index", "status") or name.endswith("_id")


@lru_cache(256)
def unused_field(name: str, optional: tuple[str, ...]) -> str:
    """`optional` are the fields that the record's form would read, of which this may be a misspelling."""
    close = [it for it in difflib.get_close_matches(name, optional, n=1, cutoff=0.8) if it != name]
    remedy = "name the fields to read with --data-fields"
    if close and name.isidentifier():
        remedy = f"to read it as {close[0]!r}, add ,field.{close[0]}={name} to the name of the data"
    return f"with the field {quoted(name)}, which is not used; {remedy}"


def unused_within(owner: str, fields: dict[str, Any]) -> list[str]:
    """A warning for each field that is left of a content part, a call or a segment."""
    return [
        f"with {quoted(name)} in {owner}, which is not used; move what must be trained on into the content"
        for name, value in fields.items()
        if not (is_empty(value) or is_bookkeeping(name))
    ]
