"""The images with which `check` tries a vision tower."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trainer_runtime.data import Row, RowImage
from trainer_runtime.engine.tower import write_pass
from trainer_runtime.program import ENTRIES, TRIAL_TOKENS, Entry, Program, Tower
from trainer_runtime.rank import Rank

# In tokens. With four patches to each, the second image starts within a tile of attention and spans several.
_GRIDS = (1, 3), (7, 11)
_LEVELS = np.linspace([-1, -2, 0], [1, 1, 2], 256, dtype=np.float32).T


def entries_in_turn(rank: Rank) -> Iterator[Entry]:
    """Gives each entry point when it may run. A tower's come first, each once its ports are written."""
    program = rank.program
    if tower := program.tower:
        for tower_pass in tower.passes:
            write_pass(rank, tower, tower_pass, _images(tower))
            yield tower_pass.entry
    yield from (entry for entry in ENTRIES if entry in program.entries)


def with_images(row: Row, program: Program) -> Row:
    """For a Program with a tower, the row with those images at its start, and positions that vary by axis."""
    if program.tower is None:
        return row
    random = np.random.default_rng(0)
    positions = random.integers(TRIAL_TOKENS, size=(3, program.expanded_len), dtype=np.int32)
    return replace(row, images=_images(program.tower), positions=positions)


def _images(tower: Tower) -> tuple[RowImage, ...]:
    """The images that fit the smallest pass, and whose patches all lie within a trial's window."""
    room = min(tower.passes[0].tokens, TRIAL_TOKENS // tower.merge_size**2)
    random, side = np.random.default_rng(0), tower.merge_size * tower.patch_size
    images, start = [], 0
    for rows, columns in _GRIDS:
        if start + rows * columns <= room:
            pixels = random.integers(256, size=(rows * side, columns * side, 3), dtype=np.uint8)
            images.append(RowImage(start, rows, columns, pixels.copy, _LEVELS))
            start += rows * columns
    return tuple(images)
