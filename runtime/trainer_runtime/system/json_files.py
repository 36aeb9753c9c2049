"""Writes JSON files, and reads those of our own that a crash or a hand may have spoilt."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def json_file(value: object, **style: Any) -> bytes:
    """The contents of an indented JSON file. `style` is more keywords for `json.dumps`."""
    return json.dumps(value, indent=2, **style).encode() + b"\n"


def read_json(path: Path) -> Json:
    """The object in a file, or an empty one if there is none."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        if isinstance(contents := json.loads(path.read_bytes()), dict):
            return contents
    return {}


def read_records(path: Path) -> Iterator[Json]:
    """The lines of a metrics.jsonl, without any that a crash tore."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                record = json.loads(line)
                if isinstance(record, dict) and isinstance(record.get("step"), int):
                    yield record
