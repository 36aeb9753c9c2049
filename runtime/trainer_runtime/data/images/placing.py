"""Images among tokens, and in a row.

Until a row is built, each token of image n is `FIRST_IMAGE + n`. So whatever compares tokens, such as the
search for common prefixes, tells different images apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from trainer_runtime.data.images.decoding import THREADS, Image
from trainer_runtime.data.images.processor import levels_of

FIRST_IMAGE = -(2**31)

ImageOf = Callable[[int], Image]  # by its number
Found = list[tuple[int, Image]]  # images, each after the place of its first token


@dataclass(frozen=True)
class RowImage:
    start: int  # the place of its first placeholder in the row's distinct tokens
    rows: int  # of tokens
    columns: int
    pixels: Callable[[], np.ndarray]  # waits for the resized uint8 [height, width, 3]
    levels: np.ndarray  # f32 [3, 256]: each channel's normalised value of each byte


def find_images(tokens: np.ndarray, image_of: ImageOf) -> Found:
    places, passed, found = np.flatnonzero(tokens < 0), 0, []
    while passed < len(places):
        image = image_of(int(tokens[places[passed]]) - FIRST_IMAGE)
        found.append((int(places[passed]), image))
        passed += image.tokens
    return found


def before_image(tokens: np.ndarray, end: int) -> int:
    """The last place up to `end` that does not follow a token of an image."""
    return int(np.flatnonzero(tokens[:end] >= 0).max(initial=-1)) + 1


def rope_positions(found: Found, starts: np.ndarray) -> np.ndarray:
    """M-RoPE's i32 [3, E] positions, for tokens whose documents begin at `starts`.

    An image at p has (p, p + row, p + column), and the text after it goes on from p + its longer side.
    """
    steps, offsets = np.ones(len(starts), np.int32), np.zeros((3, len(starts)), np.int32)
    for start, image in found:
        end = start + image.tokens
        steps[start:end] = 0
        steps[end - 1] = max(image.rows, image.columns)
        offsets[1:, start:end] = np.indices((image.rows, image.columns)).reshape(2, -1)
    passed = np.cumsum(steps, dtype=np.int32) - steps
    positions: np.ndarray = offsets + (passed - passed[starts])
    return positions


def row_images(found: Found, decode_now: bool) -> tuple[RowImage, ...]:
    """A row's images. Threads decode them from now on, or else once the first is asked for."""
    decoder = _RowDecoder([image for _, image in found])
    if decode_now:
        decoder.start(range(len(found)))
    return tuple(
        RowImage(start, it.rows, it.columns, partial(decoder.take, number), levels_of(it.processor))
        for number, (start, it) in enumerate(found)
    )


class _RowDecoder:
    """Decodes ahead of the rank that takes the pixels, and keeps none that it has handed over."""

    def __init__(self, images: Sequence[Image]) -> None:
        self._images = images
        self._started: dict[int, Future[np.ndarray]] = {}

    def start(self, numbers: range) -> None:
        for number in numbers:
            if number not in self._started:
                self._started[number] = _threads().submit(self._images[number].pixels)

    def take(self, number: int) -> np.ndarray:
        self.start(range(number, min(number + 2 * THREADS, len(self._images))))
        return self._started.pop(number).result()


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "images")
