"""The checksums that a build records, so that a package damaged on its way here is noticed."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from trainer_runtime.errors import UserError
from trainer_runtime.program_file import PROGRAM_FILE

MANIFEST = "manifest.json"
_REMEDY = "Copy the package again, or build it again."


def verify_package(folder: Path) -> int:
    """Gives the number of files that it has read: the program and the CUBINs."""
    try:
        checksums = dict(json.loads((folder / MANIFEST).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {folder / MANIFEST} ({error}). {_REMEDY}") from error
    names = [name for name in checksums if name == PROGRAM_FILE or name.endswith(".cubin")]
    for name in names:
        if not (folder / name).is_file():
            raise UserError(f"{folder / name} is missing. {_REMEDY}")
        if hashlib.sha256((folder / name).read_bytes()).hexdigest() != checksums[name]:
            raise UserError(
                f"{folder / name} is damaged: its checksum is not the one that was built. {_REMEDY}"
            )
    return len(names)
