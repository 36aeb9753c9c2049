"""Packs buffers with lifetimes into one arena."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trainer_compiler.plan.storage import Storage

# Packing stops trying other orders once it is this close to the peak of live bytes, which no order beats.
GOOD_ENOUGH = 1.002


def pack(storages: Sequence[Storage], base: int) -> tuple[dict[Storage, int], int]:
    """Offsets from `base` up, such that buffers that are live together never overlap; and the end."""
    if not storages:
        return {}, base
    first, last, size = (
        np.array(c, np.int64) for c in zip(*((s.first, s.last, s.size) for s in storages), strict=True)
    )
    live = np.zeros(last.max() + 2, np.int64)
    np.add.at(live, first, size)
    np.add.at(live, last + 1, -size)
    live = np.cumsum(live)

    # Saved activations nest like a stack, so the longest-lived go lowest. What is live at the peak goes in
    # before anything else, and so leaves no gap there.
    duration, at_peak = last - first + 1, (first <= live.argmax()) & (live.argmax() <= last)
    pressure = np.array([live[a : b + 1].max() for a, b in zip(first, last, strict=True)])
    long_lived = duration > 4 * np.median(duration[size >= np.median(size)])
    orders = (
        (-np.where(at_peak, duration, size), ~at_peak),
        (-np.where(at_peak & long_lived, duration, size), ~(at_peak & long_lived)),
        (-size, -duration, -pressure),
        (-size, -duration),
        (-duration, -size),
    )
    best, height = None, math.inf
    for keys in orders:
        if (offsets := _lowest_fit(np.lexsort(keys), first, last, size, height)) is not None:
            best, height = offsets, (offsets + size).max()
        if base + height <= GOOD_ENOUGH * (base + live.max()):
            break
    assert best is not None
    return dict(zip(storages, (base + best).tolist(), strict=True)), base + int(height)


def _lowest_fit(
    order: np.ndarray, first: np.ndarray, last: np.ndarray, size: np.ndarray, to_beat: float
) -> np.ndarray | None:
    """Gives each buffer in turn the lowest offset that is free throughout its life.

    It gives up once a buffer ends at `to_beat` or above.
    """
    first, last, size = first[order].astype(np.int32), last[order].astype(np.int32), size[order]
    starts, ends = np.zeros(len(order), np.int64), size.copy()
    for index in range(len(order)):
        (rivals,) = ((first[:index] <= last[index]) & (last[:index] >= first[index])).nonzero()
        # With both sorted, a gap is between the nth end and the start after the nth.
        lows, highs = starts[rivals], ends[rivals]
        lows.sort()
        highs.sort()
        if len(rivals) and lows[0] < size[index]:
            (gaps,) = (lows[1:] - highs[:-1] >= size[index]).nonzero()
            starts[index] = highs[gaps[0] if len(gaps) else -1]
            ends[index] += starts[index]
        if ends[index] >= to_beat:
            return None
    offsets = np.empty_like(starts)
    offsets[order] = starts
    return offsets
