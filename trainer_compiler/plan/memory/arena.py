"""Packs buffers with lifetimes into the arenas of the GPU and the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainer_compiler.plan.memory.storage import Placed, Storage, Storages, live_bytes
from trainer_runtime.program import Buffer
from trainer_runtime.tensor import Arena, Tensor

ARENAS: tuple[Arena, ...] = ("device", "host")
ROUNDS = 4
# Packing takes quadratic time, so more buffers than this get one round.
MANY_BUFFERS = 12_000
# Packing stops trying other orders once it is this close to the peak of live bytes, which no order beats.
GOOD_ENOUGH = 1.002


class Memory:
    """Lays out the arenas. Lasting buffers come first; schedules never run together, so reuse the rest."""

    def __init__(self, schedules: Sequence[Storages]) -> None:
        self.buffers: list[Buffer] = []
        self.index: dict[Storage, int] = {}
        lasting: dict[str, int] = {}
        base = dict.fromkeys(ARENAS, 0)
        for storage in (s for one in schedules for s in one.all if s.lasting):
            if storage.name not in lasting:
                lasting[storage.name] = self._add(storage, base[storage.arena])
                base[storage.arena] += storage.size
            self.index[storage] = lasting[storage.name]
        self.arena_bytes = dict(base)
        for one in schedules:
            for arena in ARENAS:
                passing = [it for it in one.all if it.arena == arena and not it.lasting]
                offsets = pack(passing, base[arena], enough=self.arena_bytes[arena])
                for storage, offset in zip(passing, offsets, strict=True):
                    self.index[storage] = self._add(storage, offset)
                    self.arena_bytes[arena] = max(self.arena_bytes[arena], offset + storage.size)

    def tensor(self, placed: Placed) -> Tensor:
        index = self.index[placed.storage]
        return replace(placed.tensor, offset=self.buffers[index].offset + placed.tensor.offset, buffer=index)

    def _add(self, storage: Storage, offset: int) -> int:
        self.buffers.append(
            Buffer(storage.name, storage.kind, storage.arena, offset, storage.size, storage.lasting)
        )
        return len(self.buffers) - 1


def pack(storages: Sequence[Storage], base: int, enough: int) -> list[int]:
    """Offsets from `base` up, such that buffers that are live together never overlap.

    It seeks no lower end than `enough`.
    """
    if not storages:
        return []
    first, last, size = np.array([(it.first, it.last, it.size) for it in storages], np.int64).T
    peak = live_bytes(storages, last.max() + 1).max()
    enough = max(enough, int(GOOD_ENOUGH * (base + peak)))
    # No one order packs every step well. In each round, the buffers that stuck out move up in it.
    duration = last - first + 1.0
    priorities, packings = [duration, duration * size, last + 1.0, size + 0.0], []
    ends: list[int] = []
    for priority in ROUNDS * priorities:
        packings.append(base + _stack(np.lexsort((-duration, -size, -priority)), first, last, size))
        ends.append((packings[-1] + size).max())
        if ends[-1] <= enough or (len(storages) > MANY_BUFFERS and len(ends) == len(priorities)):
            break
        priority[packings[-1] + size > enough] *= 4
    return list(map(int, packings[np.argmin(ends)]))


def _stack(order: np.ndarray, first: np.ndarray, last: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Fills the arena from the bottom, always with the buffer that can lie lowest. `order` breaks ties."""
    first, last = first[order].astype(np.int32), last[order].astype(np.int32)
    offsets, lowest = np.zeros_like(size), np.zeros_like(size)
    for _ in order:
        chosen = lowest.argmin()
        offsets[order[chosen]] = lowest[chosen]
        live_together = (first <= last[chosen]) & (last >= first[chosen])
        np.maximum(lowest, lowest[chosen] + size[order[chosen]], out=lowest, where=live_together)
        lowest[chosen] = np.iinfo(np.int64).max
    return offsets
