"""A corpus packed into rows that share prefixes, and the arrays of such a row."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trainer_runtime.data.fitting import pair_sizes
from trainer_runtime.data.packing import exchange_equals, permutation
from trainer_runtime.data.prefixes import packing
from trainer_runtime.data.prefixes.indices import PADDING, copy_indices
from trainer_runtime.data.prefixes.tree import PrefixTree
from trainer_runtime.data.rows import Documents, Epoch, Packing, Row, unweighted
from trainer_runtime.errors import UserError
from trainer_runtime.program import NO_TARGET
from trainer_runtime.system.terminal_text import counted


def pack_rows(corpus: Documents, shuffle: bool, expanded_len: int, even_ends: bool = False) -> Packing:
    """The rows for a Program, which shares prefixes if its `expanded_len` is above the row's length."""
    if expanded_len > corpus.seq_len or corpus.paired:
        if corpus.documents_per_row and not corpus.paired:
            raise UserError(
                "Shared prefixes need packed rows. Leave out --documents-per-row, which a config of TRL or "
                "Axolotl sets when its packing is off; or build without --share-prefixes."
            )
        return SharedPacking(corpus, shuffle, expanded_len, even_ends)
    return Packing(corpus, shuffle, even_ends)


def share(whole: Row, shared: Iterable[int], seq_len: int) -> Row:
    """The row of `seq_len` distinct tokens that stands for a longer row of whole documents.

    Each document shares so many first tokens with the one before it, whose targets there must not conflict.
    """
    sources = np.full(len(whole.tokens), PADDING)
    previous = start = distinct = 0
    for count in shared:
        end = whole.documents[1, start]
        own = end - start - count
        sources[start : start + count] = sources[previous : previous + count]
        sources[start + count : end] = np.arange(distinct, distinct + own)
        previous, start, distinct = start, end, distinct + own

    tokens, targets = np.zeros(seq_len, np.int32), np.full(seq_len, NO_TARGET, np.int32)
    has_target = whole.targets != NO_TARGET
    tokens[sources[:start]] = whole.tokens[:start]
    targets[sources[has_target]] = whole.targets[has_target]
    counts = np.bincount(sources[has_target], minlength=seq_len).astype(np.float32)
    inputs = copy_indices(sources, seq_len) | {"target_counts": counts}
    row = replace(whole, tokens=tokens, targets=targets, inputs=inputs, whole_targets=whole.targets)
    if whole.weighted is None:
        return row
    weighted = unweighted(seq_len, whole.weighted.shape[1])
    weighted[sources[has_target]] = whole.weighted[has_target]
    # The counts multiply a shared place's loss, so its weight is the mean of its copies'.
    sums = np.bincount(sources[has_target], whole.weighted["weight"][has_target, 0], seq_len)
    weighted["weight"][:, 0] = sums / np.maximum(counts, 1)
    return replace(row, weighted=weighted)


class SharedPacking(Packing):
    """A row has at most `corpus.seq_len` distinct tokens, which stand for at most `expanded_len`.

    It also packs pairs, each within one row, even if the two lengths are equal and nothing is shared.
    """

    def __init__(self, corpus: Documents, shuffle: bool, expanded_len: int, even_ends: bool = False) -> None:
        self.expanded_len = expanded_len
        super().__init__(corpus, shuffle, even_ends)

    def _lay_out(self) -> tuple[np.ndarray, np.ndarray]:
        corpus, seq_len, most = self.corpus, self.corpus.seq_len, self.corpus.documents_per_row
        if corpus.paired:
            self._tree = PrefixTree.of_pairs(corpus.entry, self._index, self.expanded_len > seq_len)
        else:
            self._tree = PrefixTree.of(corpus.entry, self._index)
        self._layout = packing.pack(self._tree, seq_len, self.expanded_len, self.shuffle, most_nodes=most)
        if self.even_ends and not most:
            self._layout = packing.evened(self._layout, self._tree, seq_len, self.expanded_len)
        return _documents(self._tree, self._layout.members, self._layout.bounds)

    @property
    def distinct_tokens(self) -> int:
        return int(self._layout.distinct.sum())

    def describe(self) -> str:
        tokens, distinct = self.counts.tokens, self.distinct_tokens
        if self.expanded_len == self.corpus.seq_len:
            return super().describe()
        return (
            f"{super().describe()}\n  shared prefixes: {distinct:,} distinct tokens stand for all {tokens:,} "
            f"({tokens / distinct:.2f} times as many), so an epoch has {counted(self.counts.rows, 'row')} "
            f"where it would have at least {-(-tokens // self.corpus.seq_len):,} without sharing"
        )

    def epoch(self, seed: int = 0, epoch: int = 0) -> Epoch:
        layout, order = self._layout, np.arange(self.counts.rows)
        if self.shuffle:
            exchanged = exchange_equals(packing.interchangeable(self._tree), "documents", seed, epoch)
            layout = replace(layout, members=exchanged[layout.members])
            order = permutation(self.counts.rows, "rows", seed, epoch)
        return _SharedEpoch(self.corpus, self._index, self._tree, layout, order, self.expanded_len)


def _documents(tree: PrefixTree, nodes: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The members and bounds of a layout, in documents. A pair's rejected one follows its chosen one."""
    each = 1 if tree.pair_lengths is None else 2
    return (tree.documents[nodes, None] + np.arange(each)).ravel(), each * bounds


class _SharedEpoch(Epoch):
    def __init__(
        self,
        corpus: Documents,
        index: np.ndarray,
        tree: PrefixTree,
        layout: packing.Layout,
        order: np.ndarray,
        row_len: int,
    ) -> None:
        # In the tree's order, a document shares no more with any earlier one than with its neighbour.
        rows = np.repeat(np.arange(len(order)), np.diff(layout.bounds))
        self._tree, self._nodes = tree, layout.members[np.lexsort((layout.members, rows))]
        self._node_bounds = layout.bounds
        super().__init__(corpus, index, *_documents(tree, self._nodes, layout.bounds), order)
        self._row_len, self.distinct_tokens = row_len, layout.distinct[order]

    def _row(self, position: int) -> Row:
        seq_len, held, shared = self._corpus.seq_len, packing.DistinctTokens(self._tree), []
        if self._row_len == seq_len:
            return super()._row(position)
        if position < len(self):
            number = self._order[position]
            for node in self._nodes[self._node_bounds[number] : self._node_bounds[number + 1]].tolist():
                before = held.count
                held.add(node, seq_len)
                shared.append(self._tree.lengths[node] - (held.count - before))
        if self._corpus.paired:
            prompts, _, _ = pair_sizes(self._index[self.members(position)])
            shared = np.column_stack([shared, prompts - 1]).ravel().tolist()
        return share(super()._row(position), shared, seq_len)
