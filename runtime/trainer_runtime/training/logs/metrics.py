"""metrics.jsonl: a line for each update and each evaluation."""

from __future__ import annotations

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_runtime.system import durable_files
from trainer_runtime.system.commands import describe_os_error
from trainer_runtime.system.json_files import read_records
from trainer_runtime.training.batches import Progress
from trainer_runtime.training.logs.console import Console

MetricsLine = dict[str, Any]


def finite_or_none(value: float | None) -> float | None:
    """The value, or None in place of NaN or an infinity, which JSON cannot hold."""
    return value if value is not None and math.isfinite(value) else None


class MetricsFile:
    """Appends to metrics.jsonl. It first drops what came after `start`, so each step is there once."""

    def __init__(self, path: Path, start: Progress, console: Console) -> None:
        self._path, self._console = path, console
        kept = [
            record
            for record in read_records(path)
            if record["step"] <= (start.evaluated_step if "eval_loss" in record else start.step)
        ]
        durable_files.replace_file(path, b"".join(map(_line, kept)))
        self._file = path.open("ab", buffering=0)
        self._unwritten = bytearray()

    def report(self, record: MetricsLine) -> None:
        """Appends a line. On a full disk, lines wait in memory until there is room."""
        was_behind = bool(self._unwritten)
        self._unwritten += _line(record)
        try:
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            if not was_behind:
                self._console.warn(f"Cannot write to {self._path}. {describe_os_error(error)}")

    def sync(self) -> None:
        with suppress(OSError):  # the checkpoint that follows reports a failing disk
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _line(record: MetricsLine) -> bytes:
    return json.dumps(record).encode() + b"\n"
