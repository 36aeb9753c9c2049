"""What every command of a built package is given."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainer_runtime import program_file
from trainer_runtime.manifest import verify_package
from trainer_runtime.program import Program
from trainer_runtime.rank import References


@dataclass
class Package:
    folder: Path
    references: References | None = None
    command: str = "python DIR"  # how the user started it, for messages

    @cached_property
    def program(self) -> Program:
        verify_package(self.folder)
        return program_file.load(self.folder)
