"""The host's memory: how much can be spared, asking for it safely, and getting it close to a GPU."""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.system.free_memory import control_group_room, free_host_bytes, free_machine_bytes
from trainer_runtime.system.terminal_text import format_size

TOUCH_BYTES = 64 << 20  # that a thread brings into memory at a time
_GB = 10**9
# Pinned memory cannot be swapped or reclaimed. The rest is for the system, the page cache and checkpoints.
_PINNED_SHARE = 0.75
_RANK_OVERHEAD = 4 * _GB  # Python, the driver, NCCL and the buffers of loading
_SIGNIFICANT_BITS = 3


def spare_host_memory(ranks: int, root: Path = Path("/"), pinned_share: float = _PINNED_SHARE) -> int:
    """The bytes that each of this machine's `ranks` may pin, which is `--host-memory auto`.

    GPUs that the job leaves alone keep their share of the machine's memory, for the jobs that get them.
    The result is rounded down coarsely, so that a build is found in the cache when free memory has moved.
    """
    gpus = len(list(root.glob("proc/driver/nvidia/gpus/*")))
    shares = [room / ranks for room in control_group_room(root)]
    shares.append((free_machine_bytes(root) or 0) / max(ranks, gpus))
    gigabytes = max(0, int((pinned_share * min(shares) - _RANK_OVERHEAD) / _GB))
    dropped_bits = max(0, gigabytes.bit_length() - _SIGNIFICANT_BITS)
    return (gigabytes >> dropped_bits << dropped_bits) * _GB


def require_host_memory(needed: int, who: str, remedy: str = "build a smaller job") -> None:
    """Refuses `needed` bytes if they are not free. Linux would hand them out, and then kill the process."""
    free = free_host_bytes()
    if free is not None and needed > free:
        raise UserError(
            f"{who} needs {format_size(needed)} of host memory and {format_size(free)} is free. "
            f"Free some, or {remedy}."
        )


def huge_pages(size: int) -> np.ndarray:
    """Zeroed bytes that take memory only once touched, in huge pages if the kernel has them to give."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def touch_pages(memory: np.ndarray) -> None:
    """Brings zeroed bytes into memory, from several threads.

    It raises OSError before the machine runs out, even if other processes are taking memory meanwhile.
    """
    size, threads = memory.size, len(os.sched_getaffinity(0))
    room = min(size, _GB + threads * TOUCH_BYTES)

    def touch(start: int) -> None:
        if (free := free_host_bytes()) is not None and free < room:
            raise OSError(errno.ENOMEM, f"only {format_size(free)} would be left")
        memory[start : start + TOUCH_BYTES : mmap.PAGESIZE] = 0

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(touch, range(0, size, TOUCH_BYTES)))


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


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
