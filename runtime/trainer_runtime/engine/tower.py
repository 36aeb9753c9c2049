"""Runs a row's images through the vision tower, which leaves their embeddings for the row's own pass."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from trainer_runtime.data import RowImage
from trainer_runtime.errors import UserError
from trainer_runtime.program import Tower, TowerPass
from trainer_runtime.rank import Rank

# In tokens. Up to this size, the host cuts one pass's patches while the GPU runs the pass before.
USUAL_PASS = 8192


def run_tower(rank: Rank, images: Sequence[RowImage]) -> None:
    """Queues the passes for those of a row's images that reach into this rank's part of it."""
    tower, part = rank.program.tower, own_places(rank)
    if tower is None:
        raise UserError("This trainer was built without a vision tower. Build it again with --images.")
    own = [it for it in images if it.start < part.stop and it.start + _tokens(it) > part.start]
    for tower_pass, batch in deal(own, tower.passes):
        write_pass(rank, tower, tower_pass, batch)
        rank.run(tower_pass.entry)


def own_places(rank: Rank) -> range:
    """This rank's part of a row."""
    job = rank.program.job
    start = job.place_of(rank.index)["context"] * job.rank_len
    return range(start, start + job.rank_len)


def mark_images(images: Sequence[RowImage], seq_len: int) -> np.ndarray:
    """The row input IS_IMAGE."""
    is_image = np.zeros(seq_len, np.int32)
    for image in images:
        is_image[image.start : image.start + _tokens(image)] = 1
    return is_image


def deal(
    images: Sequence[RowImage], passes: Sequence[TowerPass]
) -> Iterator[tuple[TowerPass, Sequence[RowImage]]]:
    """Deals whole images to passes that they nearly fill, in their order, which is that of their decoding."""
    sizes, ends = [it.tokens for it in passes], [0, *accumulate(map(_tokens, images))]
    first = 0
    while first < len(images):
        if (least := _tokens(images[first])) > sizes[-1]:
            raise UserError(
                f"An image has {least:,} tokens, and this trainer takes at most {sizes[-1]:,}. "
                "Lower --max-pixels."
            )
        filled = bisect_right(sizes, min(ends[-1] - ends[first], USUAL_PASS)) - 1
        room = sizes[max(filled, bisect_left(sizes, least))]
        stop = bisect_right(ends, ends[first] + room) - 1
        yield passes[bisect_left(sizes, ends[stop] - ends[first])], images[first:stop]
        first = stop


def write_pass(rank: Rank, tower: Tower, ports: TowerPass, images: Sequence[RowImage]) -> None:
    """Writes a pass's ports. After the images, each patch is an image by itself, and goes nowhere."""
    merge, part, patches = tower.merge_size, own_places(rank), ports.pixels.shape[0]
    coordinates, extents = np.zeros((2, patches), np.int32), np.ones((2, patches), np.int32)
    bounds = np.arange(patches, dtype=np.int32) + np.array([[0], [1]], np.int32)
    places, end = np.full(ports.tokens, -1, np.int32), 0
    for image in images:
        start, end = end, end + _tokens(image) * merge**2
        grid = image.rows * merge, image.columns * merge
        rank.write(ports.pixels.rows(start, end), _in_patches(image.pixels(), merge, tower.patch_size))
        coordinates[:, start:end] = _in_patches(np.indices(grid).transpose(1, 2, 0), merge, 1).T
        extents[:, start:end], bounds[:, start:end] = np.reshape(grid, (2, 1)), [[start], [end]]
        places[start // merge**2 : end // merge**2] = image.start - part.start + np.arange(_tokens(image))
    places[places >= len(part)] = -1
    rank.write(ports.levels, images[0].levels)
    rank.write(ports.coordinates, coordinates)
    rank.write(ports.extents, extents)
    rank.write(ports.bounds, bounds)
    rank.write(ports.places, places)


def _in_patches(pixels: np.ndarray, merge: int, side: int) -> np.ndarray:
    """[height, width, channels] as a row for each patch, with the patches of each token together."""
    height, width, channels = pixels.shape
    nested = pixels.reshape(height // (merge * side), merge, side, -1, merge, side * channels)
    return nested.transpose(0, 3, 1, 4, 2, 5).reshape(height * width // side**2, -1)


def _tokens(image: RowImage) -> int:
    return image.rows * image.columns
