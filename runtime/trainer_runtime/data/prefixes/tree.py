"""Finds every common prefix among a corpus's documents, in memory that grows only with their number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trainer_runtime.data.fitting import pair_sizes
from trainer_runtime.data.images.placing import before_image
from trainer_runtime.data.packing import permutation
from trainer_runtime.data.tokens.token_cache import NO_LABELS, Entry
from trainer_runtime.program import NO_TARGET

ROOT = -1
_ENDED = -1  # in place of the next token of a document that has none
_BATCH = 1 << 18  # tokens compared at a time
_FIRST_WIDTH, _LAST_WIDTH = 8, 512


@dataclass(frozen=True)
class PrefixTree:
    """The tree's nodes are the documents, in an order in which those with a common prefix are neighbours.

    A node's first `shared` tokens are also its parent's, which comes earlier. The rest are its own. The last
    token of a common prefix is never shared, because it has another target in each document.
    """

    documents: np.ndarray  # each node's place in the corpus's index
    lengths: np.ndarray
    shared: np.ndarray
    parents: np.ndarray  # the node whose own token is the last that this one shares, or ROOT
    pair_lengths: np.ndarray | None = None  # where each node is a pair: the tokens of both its documents

    @classmethod
    def of(cls, entry: Entry, index: np.ndarray) -> PrefixTree:
        documents, common = _sort_by_prefix(np.asarray(entry.tokens), index["start"], index["length"])
        needed = np.maximum(common, np.append(common[1:], 0))
        plain = _plainly_labelled(entry, index, documents, needed)
        return cls._of_sorted(entry.tokens, index["start"], index["length"], documents, common, plain)

    @classmethod
    def of_tokens(
        cls, tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, shareable: np.ndarray
    ) -> PrefixTree:
        """The tree of documents in memory, of which only the first `shareable` tokens count as common."""
        documents, common = _sort_by_prefix(tokens, starts, lengths)
        return cls._of_sorted(tokens, starts, lengths, documents, common, shareable[documents])

    @classmethod
    def _of_sorted(
        cls,
        tokens: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        documents: np.ndarray,
        common: np.ndarray,
        limits: np.ndarray,
    ) -> PrefixTree:
        shared = np.maximum(np.minimum(common, np.minimum(limits, np.roll(limits, 1))) - 1, 0)
        for node in np.flatnonzero(tokens[starts[documents] + shared] < 0):  # an image is shared only whole
            shared[node] = before_image(tokens[starts[documents[node]] :], shared[node])
        return cls(documents, lengths[documents], shared, _parents(shared))

    @classmethod
    def of_pairs(cls, entry: Entry, index: np.ndarray, shares: bool) -> PrefixTree:
        """A tree whose nodes are pairs, each known by its chosen document. They share only their prompts."""
        prompts, distinct, whole = pair_sizes(index)
        if not shares:
            numbers = np.arange(len(whole))
            return cls(2 * numbers, whole, np.zeros_like(whole), np.full_like(whole, ROOT), whole)
        chosen = index[::2].copy()
        chosen["length"] = prompts
        order = (tree := cls.of(entry, chosen)).documents
        return replace(tree, documents=2 * order, lengths=distinct[order], pair_lengths=whole[order])

    @property
    def expanded(self) -> np.ndarray:
        """The tokens that each node stands for."""
        return self.lengths if self.pair_lengths is None else self.pair_lengths

    @property
    def stem(self) -> int:
        """How many tokens all the documents share."""
        return int(self.shared[1:].min()) if len(self.shared) > 1 else 0


def _sort_by_prefix(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """An order of the documents, and how many first tokens each has in common with the one before it.

    It is a quicksort of strings that never looks at a token twice. Each round compares the documents of
    every unsorted group with its first, and splits the group by where and how they depart from that one.
    """
    order = permutation(len(starts), "pivots")
    common = np.zeros(len(order), np.int64)
    places = np.arange(len(order))  # in `order`, of the documents whose groups are not sorted yet
    opens = places == 0  # whether each is the first of its group
    depths = np.zeros(len(order), np.int64)  # the tokens that its group is known to have in common
    while len(places):
        documents, groups = order[places], np.cumsum(opens)
        pivots = documents[opens][groups - 1]
        limits = np.minimum(lengths[documents], lengths[pivots])
        agree = partial(_agree, tokens, starts[documents], starts[pivots])
        depths = _run_ends(np.where(opens, limits, depths), limits, agree)
        ended = depths == lengths[documents]
        following = np.where(ended, _ENDED, tokens.take(starts[documents] + depths, mode="clip"))

        moves = np.lexsort((following, depths, groups))
        order[places], depths, following = documents[moves], depths[moves], following[moves]
        common[places[~opens]] = np.roll(depths, 1)[~opens]
        opens |= (following == _ENDED) | (following != np.roll(following, 1)) | (depths != np.roll(depths, 1))
        unsorted = ~(opens & np.append(opens[1:], True))
        places, opens, depths = places[unsorted], opens[unsorted], depths[unsorted] + 1
    return order, common


def _plainly_labelled(
    entry: Entry, index: np.ndarray, documents: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """How many first tokens, up to `limits`, are their own labels or have none.

    Tokenized files may give any label, or several. Two documents could then disagree on a token's targets.
    """
    tokens, labels = np.asarray(entry.tokens), np.asarray(entry.labels)
    starts, label_starts = index["start"][documents], index["label_start"][documents]
    has_many = index["width"][documents] > 1
    limits = np.where(has_many & (label_starts == NO_LABELS), np.minimum(limits, 1), limits)

    def is_plain(chosen: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        given = _read(labels, label_starts[chosen], offsets)
        is_own = (given == _read(tokens, starts[chosen], offsets)) & ~has_many[chosen, None]
        plain: np.ndarray = (given == NO_TARGET) | is_own
        return plain

    return _run_ends(np.where(label_starts == NO_LABELS, limits, np.minimum(limits, 1)), limits, is_plain)


def _read(array: np.ndarray, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return array.take(starts[:, None] + offsets, mode="clip")


def _agree(
    tokens: np.ndarray, starts: np.ndarray, others: np.ndarray, chosen: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    equal: np.ndarray = _read(tokens, starts[chosen], offsets) == _read(tokens, others[chosen], offsets)
    return equal


def _run_ends(
    firsts: np.ndarray, limits: np.ndarray, holds: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """For each item, the first offset from `firsts` at which `holds(items, offsets)` fails, or its limit."""
    ends, width = firsts.copy(), _FIRST_WIDTH
    running = np.flatnonzero(ends < limits)
    while len(running):
        unbroken = []
        for items in np.array_split(running, 1 + len(running) * width // _BATCH):
            held = holds(items, ends[items, None] + np.arange(width))
            whole = held.all(axis=1)
            ends[items] = np.minimum(ends[items] + np.where(whole, width, held.argmin(axis=1)), limits[items])
            unbroken.append(items[whole & (ends[items] < limits[items])])
        running, width = np.concatenate(unbroken), min(2 * width, _LAST_WIDTH)
    return ends


def _parents(shared: np.ndarray) -> np.ndarray:
    """For each node, the nearest earlier one that shares fewer tokens."""
    parents = np.empty(len(shared), np.int64)
    ancestors = [(-1, ROOT)]
    for node, count in enumerate(map(int, shared)):
        while ancestors[-1][0] >= count:
            ancestors.pop()
        parents[node] = ancestors[-1][1]
        ancestors.append((count, node))
    return parents
