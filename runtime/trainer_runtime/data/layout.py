"""Which documents share a row, and the shuffles. Everything here is arithmetic on lengths."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import islice

import numpy as np

# How many documents ahead a row may look for one that fills its gap.
LOOKAHEAD = 2048


def permutation(size: int, *key: object) -> np.ndarray:
    """A shuffle that depends on `key` alone. NumPy's generators may change between its versions."""
    stream = hashlib.shake_128(" ".join(map(str, key)).encode()).digest(8 * size)
    return np.argsort(np.frombuffer(stream, "<u8"), kind="stable")


def pack(lengths: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `members` and `bounds`: row r holds the documents `members[bounds[r] : bounds[r + 1]]`.

    A row takes documents in their order while there is room for any that is waiting, and then closes its gap
    with the longest that fit. So rows are nearly full, yet not sorted by length as best-fit-decreasing
    would leave them, and no document comes later than the row that was begun when its turn came.
    """
    arrivals = enumerate(map(int, lengths))
    waiting: OrderedDict[int, int] = OrderedDict()  # document -> length, oldest first
    by_length: list[tuple[int, int]] = []  # (length, -document), so that the oldest of a length is last
    members, bounds = array("q"), array("q", [0])
    row: list[int] = []
    room = seq_len
    while True:
        for document, length in islice(arrivals, LOOKAHEAD - len(waiting)):
            waiting[document] = length
            insort(by_length, (length, -document))
        if row and (not waiting or by_length[0][0] > room):
            members.extend(sorted(row))
            bounds.append(len(members))
            row, room = [], seq_len
        if not waiting:
            return np.array(members, np.int64), np.array(bounds, np.int64)
        oldest, length = next(iter(waiting.items()))
        if not row or by_length[-1][0] < room:
            position = bisect_left(by_length, (length, -oldest))
        else:
            position = bisect_left(by_length, (room + 1,)) - 1
        length, negated = by_length.pop(position)
        del waiting[-negated]
        row.append(-negated)
        room -= length


def exchange_equals(lengths: np.ndarray, *key: object) -> np.ndarray:
    """A shuffle in which documents trade places only with others of their length, so a layout still fits."""
    shuffled = permutation(len(lengths), *key)
    exchanged = np.empty_like(shuffled)
    exchanged[np.argsort(lengths, kind="stable")] = shuffled[np.argsort(lengths[shuffled], kind="stable")]
    return exchanged
