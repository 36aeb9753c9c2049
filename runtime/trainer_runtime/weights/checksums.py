"""A checksum of all of a model's stored bytes, put together from whatever ranges its loading has read."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from trainer_runtime.rank import FILL_BYTES, Rank
from trainer_runtime.system.parallel import map_ahead, reading_threads
from trainer_runtime.system.progress import ProgressBar

# Polynomials over GF(2) as CRC-32 holds them, with the constant term in the highest bit.
_CRC_POLYNOMIAL, _ONE, _ONE_BYTE_ON = 0xEDB88320, 1 << 31, 1 << 23


class _Run(NamedTuple):
    """Bytes [start, stop) of a tensor, and their CRC-32."""

    start: int
    stop: int
    crc: int


class Checksum:
    """The sum over the tensors of a hash of each one's name and CRC-32. Stored runs record it.

    `sizes` are in bytes, and `read` fills an array from a byte of a tensor.
    """

    def __init__(self, sizes: Mapping[str, int], read: Callable[[str, int, np.ndarray], None]) -> None:
        self._sizes, self._read = sizes, read
        self._runs: dict[str, list[_Run]] = defaultdict(list)

    def read(self, name: str, start: int, out: np.ndarray) -> None:
        """Reads bytes of a tensor, and counts them. Several threads may call it."""
        self._read(name, start, out)
        self._runs[name].append(_Run(start, start + out.nbytes, zlib.crc32(out.view(np.uint8).data)))

    def total(self, rank: Rank | None = None) -> int:
        """Reads what no rank has read yet, and gives the checksum. With a `rank`, every rank calls it."""
        index, ranks = (rank.index, rank.program.job.ranks) if rank else (0, 1)
        exchange: Callable[[Any], list[Any]] = rank.exchange if rank else lambda message: [message]
        self._runs.update({name: list(_joined(runs)) for name, runs in self._runs.items()})

        # A tensor falls to the first rank that has read all of it. The others are dealt out, with their runs.
        marks = exchange("".join("-" if any(self._gaps(name)) else "x" for name in self._sizes))
        holders = dict(zip(self._sizes, ("".join(it).find("x") for it in zip(*marks)), strict=True))  # noqa: B905
        rest = [name for name, holder in holders.items() if holder < 0]
        for theirs in exchange({name: self._runs[name] for name in rest if self._runs[name]}):
            for name, runs in theirs.items():
                self._runs[name] = list(_joined([*self._runs[name], *map(_Run._make, runs)]))
        own = [name for name, holder in holders.items() if holder == index] + rest[index::ranks]

        gaps = [(name, *gap) for name in own for gap in self._gaps(name)]
        unread = sum(size for _, _, size in gaps)
        with ProgressBar("Reading the source model", unread, index == 0, ranks) as progress:
            for (_, _, size), _ in map_ahead(self._read_gap, gaps, reading_threads(ranks)):
                progress.advance(size)
                if rank:
                    rank.heartbeat()
        return int(sum(exchange(sum(map(self._hash, own)))))

    def _gaps(self, name: str) -> Iterator[tuple[int, int]]:
        """The start and the size of each piece of a tensor that has not been read."""
        position, size = 0, self._sizes[name]
        for run in (*self._runs[name], _Run(size, size, 0)):
            for start in range(position, run.start, FILL_BYTES):
                yield start, min(FILL_BYTES, run.start - start)
            position = run.stop

    def _read_gap(self, gap: tuple[str, int, int]) -> None:
        name, start, size = gap
        self.read(name, start, np.empty(size, np.uint8))

    def _hash(self, name: str) -> int:
        (whole,) = list(_joined(self._runs[name])) or [_Run(0, 0, 0)]
        return int.from_bytes(hashlib.sha256(ascii((name, whole.crc)).encode()).digest()[:8], "little")


def _joined(runs: Iterable[_Run]) -> Iterator[_Run]:
    """The runs in order, with neighbours made one. A run that overlaps an earlier one is left out."""
    last = None
    for run in sorted(runs, key=lambda run: (run.start, -run.stop)):
        if last is None or run.start > last.stop:
            yield from filter(None, [last])
            last = run
        elif run.start == last.stop:
            last = _Run(last.start, run.stop, _multiply(last.crc, _shift(run.stop - run.start)) ^ run.crc)
    yield from filter(None, [last])


@cache
def _shift(count: int) -> int:
    """x^(8 count): the factor by which a CRC moves on when `count` more bytes follow."""
    if count < 2:
        return _ONE_BYTE_ON if count else _ONE
    return _multiply(_shift(count // 2), _shift(count - count // 2))


def _multiply(a: int, b: int) -> int:
    result = 0
    for bit in range(31, -1, -1):
        result ^= b * (a >> bit & 1)
        b = b >> 1 ^ _CRC_POLYNOMIAL * (b & 1)
    return result
