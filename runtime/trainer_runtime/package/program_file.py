"""A Program as versioned JSON: each record is an object whose "$" names its class."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from trainer_runtime import program as records
from trainer_runtime.errors import UserError
from trainer_runtime.migrations.programs import OLDEST_FORMAT, upgrade
from trainer_runtime.program import FORMAT_VERSION, Program

PROGRAM_FILE = "program.json"

_CLASSES = {
    name: value
    for name, value in vars(records).items()
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}


def dumps(program: Program) -> str:
    document = {"format_version": FORMAT_VERSION, "program": program}
    return json.dumps(document, default=_encode, separators=(",", ":"))


def require_known_format(version: object) -> None:
    if version not in range(OLDEST_FORMAT, FORMAT_VERSION + 1):
        raise UserError(
            f"The program has format {version} and this runtime reads formats up to {FORMAT_VERSION}. "
            "Use the version of trainer-compiler that built the package, or build it again."
        )


def loads(text: str) -> Program:
    try:
        document = json.loads(text, object_hook=_decode)
    except (KeyError, TypeError):  # as the records of a later format would give
        require_known_format(json.loads(text)["format_version"])
        raise
    require_known_format(document["format_version"])
    program: Program = document["program"]
    return upgrade(program, document["format_version"])


def load(package: Path) -> Program:
    path = package / PROGRAM_FILE
    try:
        return loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Build the package again.") from error


def _encode(record: Any) -> dict[str, Any]:
    return {"$": type(record).__name__} | {name: getattr(record, name) for name in record.__slots__}


def _decode(members: dict[str, Any]) -> Any:
    """Rebuilds a record. Its lists become tuples, as in a free-form table do only those of records."""
    record = members.pop("$", None)
    for name, member in members.items():
        if type(member) is list and (record or any(map(dataclasses.is_dataclass, member[:1]))):
            members[name] = tuple(member)
    return _CLASSES[record](**members) if record else members
