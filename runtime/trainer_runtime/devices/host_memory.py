"""How much of the host's memory is free. Linux hands out more than it has and then kills the process."""

from __future__ import annotations

import re
from pathlib import Path

from trainer_runtime.errors import UserError


def free_host_bytes(root: Path = Path("/")) -> int | None:
    """The lesser of what the machine and the container have left; None where that cannot be known."""
    limits = []
    if available := _figure(root / "proc/meminfo", r"MemAvailable:\s*(\d+) kB"):
        limits.append(available * 1024)
    if most := _figure(root / "sys/fs/cgroup/memory.max", r"(\d+)"):
        # Cached file pages count against the limit too, but the kernel takes those back.
        limits.append(most - _figure(root / "sys/fs/cgroup/memory.stat", r"(?m)^anon (\d+)"))
    return min(limits, default=None)


def require_host_memory(needed: int, who: str, remedy: str = "build a smaller job") -> None:
    free = free_host_bytes()
    if free is not None and needed > free:
        raise UserError(
            f"{who} needs {needed / 1e9:.1f} GB of host memory and {free / 1e9:.1f} GB is free. "
            f"Free some, or {remedy}."
        )


def _figure(path: Path, pattern: str) -> int:
    try:
        found = re.search(pattern, path.read_text(encoding="ascii"))
    except OSError:
        return 0
    return int(found[1]) if found else 0
