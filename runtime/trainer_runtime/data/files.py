"""Finds the files that `--data` names."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer_runtime.errors import UserError


@dataclass(frozen=True)
class DataFile:
    path: Path

    def place(self, line: int) -> str:
        return f"{self.path}:{line}"


def find_files(arguments: Sequence[str | os.PathLike[str]]) -> tuple[DataFile, ...]:
    found = []
    for argument in map(os.fspath, arguments):
        matches = [argument] if os.path.exists(argument) else sorted(glob.glob(argument, recursive=True))
        if not matches:
            raise UserError(f"No file matches {argument}. Give --data a file, a folder or a glob.")
        for match in map(Path, matches):
            found += (
                sorted(path for path in match.rglob("*") if path.is_file()) if match.is_dir() else [match]
            )
    return tuple(map(DataFile, found))
