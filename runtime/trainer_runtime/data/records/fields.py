"""Looks into the objects of a record, forgiving the spellings that different tools use."""

import unicodedata
from typing import Any

from trainer_runtime.data.formats.json_records import parse_embedded
from trainer_runtime.data.problems import BadRecord, wrong_type
from trainer_runtime.system.terminal_text import quoted


def keyword(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lower()


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object with its keys in lower case. A null field is an absent one."""
    value = parse_embedded(value, what) if isinstance(value, str) and value.startswith("{") else value
    if not isinstance(value, dict):
        raise wrong_type(what, value, "an object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and fields.setdefault(keyword(key), item) is not item:
            raise BadRecord(f"{what} has {quoted(keyword(key))} twice, in different spellings", "Keep one.")
    return fields


def listed(fields: dict[str, Any]) -> str:
    return ", ".join(map(quoted, sorted(fields)[:12]))


def take(fields: dict[str, Any], *names: str) -> Any:
    """Removes and returns the field that has any of these names, or None. An empty one gives way."""
    if fields.keys().isdisjoint(names):
        return None
    given = {name: fields.pop(name) for name in names if name in fields}
    if len(given) == 1:
        return given.popitem()[1]
    filled = {name: value for name, value in given.items() if value not in ("", [], {})} or given
    values = list(filled.values())
    if values[0] and any(value != values[0] for value in values):
        raise BadRecord(
            f"{' and '.join(map(quoted, filled))} are both given, and differ", "Keep one of them."
        )
    return values[0]


def list_of(value: Any, what: str) -> list[Any]:
    """Reads a list, which may also be stored as a JSON string or as its only item, or be absent."""
    value = parse_embedded(value, what)
    if value is None or isinstance(value, dict):
        return [value] if value else []
    if not isinstance(value, list):
        raise wrong_type(what, value, "a list")
    return [item for item in value if item is not None]


def text_of(value: Any, what: str) -> str:
    """Reads a string. A whole number counts as one, since a spreadsheet turns the answer "42" into it."""
    if value is None:
        return ""
    if not (isinstance(value, str) or type(value) is int):
        raise wrong_type(what, value, "a string")
    return str(value)
