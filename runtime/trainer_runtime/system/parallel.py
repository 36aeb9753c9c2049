"""Overlaps the disk, checksums and conversions, which all release the GIL, within bounded memory."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

_FEWEST_READERS, _MOST_READERS = 4, 16


def reading_threads(ranks: int = 1) -> int:
    """How many threads each rank loads with: its share of the cores, and enough to keep a disk busy."""
    return min(max(len(os.sched_getaffinity(0)) // ranks, _FEWEST_READERS), _MOST_READERS)


def map_ahead(
    function: Callable[[Item], Value], items: Iterable[Item], threads: int = 4, ahead: int = 0
) -> Iterator[tuple[Item, Value]]:
    """Gives each item with its result, in order, and works on at most `threads` items beyond the one given.

    With more items `ahead` than that, the threads do not idle behind a slow one.
    Unlike `Executor.map`, it draws from `items` only as it needs them, and in the caller's thread.
    """
    pending: deque[tuple[Item, Future[Value]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append((item, pool.submit(function, item)))
            if len(pending) > max(threads, ahead):
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for oldest, future in pending:
            yield oldest, future.result()
