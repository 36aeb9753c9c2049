"""The host's memory: how much is free, and which of it is close to a card."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import numpy as np

from trainer_runtime.errors import UserError

TOUCH_BYTES = 64 << 20  # that a thread brings into memory at a time
# In versions 2 and 1: the mount, the files of the limit and the use, and the prefix of a subtree's figures.
_CONTROL_GROUPS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def free_host_bytes(root: Path = Path("/")) -> int | None:
    """The least of the machine's free memory and its control groups' room; None where that is not known."""
    available = _figure(root / "proc/meminfo", r"MemAvailable:\s*(\d+) kB")
    return max(0, min([available * 1024, *_control_group_room(root)])) if available else None


def _control_group_room(root: Path) -> Iterator[int]:
    """Slurm and Docker set their limits on this process's group, or on one above it."""
    for membership in _read(root / "proc/self/cgroup").splitlines():
        group = Path(membership.split(":", 2)[-1].lstrip("/"))
        for ancestor, (mount, limit, usage, scope) in product((group, *group.parents), _CONTROL_GROUPS):
            folder = root / "sys/fs/cgroup" / mount / ancestor
            if most := _figure(folder / limit, r"(\d+)"):
                # The use includes cached files, such as the last checkpoint, which the kernel gives back.
                lists = (rf"(?m)^{scope}{state}_file (\d+)" for state in ("active", "inactive"))
                cached = sum(_figure(folder / "memory.stat", pattern) for pattern in lists)
                yield most - _figure(folder / usage, r"(\d+)") + cached


def require_host_memory(needed: int, who: str, remedy: str = "build a smaller job") -> None:
    """Asked beforehand, because Linux hands out more than it has and then kills the process."""
    free = free_host_bytes()
    if free is not None and needed > free:
        raise UserError(
            f"{who} needs {needed / 1e9:.1f} GB of host memory and {free / 1e9:.1f} GB is free. "
            f"Free some, or {remedy}."
        )


def huge_pages(size: int) -> np.ndarray:
    """Zeroed bytes, all of them in memory, and in huge pages if the kernel has them to give."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        parts = (memory[start : start + TOUCH_BYTES : mmap.PAGESIZE] for start in range(0, size, TOUCH_BYTES))
        list(pool.map(lambda part: part.fill(0), parts))
    return memory


@contextmanager
def near_device(pci_address: str) -> Iterator[None]:
    """Moves this thread to the device's socket, where Linux puts the pages that it and its helpers touch."""
    allowed = os.sched_getaffinity(0)
    mask = _read(Path("/sys/bus/pci/devices", pci_address.lower(), "local_cpus")).replace(",", "")
    os.sched_setaffinity(0, {cpu for cpu in allowed if int(mask or "0", 16) >> cpu & 1} or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _figure(path: Path, pattern: str) -> int:
    found = re.search(pattern, _read(path))
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
