"""The lines of `check`'s verdict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warning", "FAILED"]
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:8}{self.subject}: {self.detail}"
