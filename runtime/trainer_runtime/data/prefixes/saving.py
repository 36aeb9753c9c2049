"""What sharing prefixes would save on a corpus, and the factor that saves most."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trainer_runtime.data.prefixes.packing import pack
from trainer_runtime.data.prefixes.tree import PrefixTree
from trainer_runtime.data.rows import Documents, Packing
from trainer_runtime.system.terminal_text import counted

# An estimate, for chats, of the share of a step that grows with the factor: the mixers and the copies.
_MIXER_SHARE = 0.12
# The mixers' memory grows with the factor too, and beyond this one a plan might no longer fit.
_LARGEST_CHOICE = 4
_FACTORS = np.arange(17, 16 * _LARGEST_CHOICE + 1) / 16
_WORTHWHILE = 1.03
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Saving:
    factor: float
    rows: int
    rows_without: int

    @property
    def speed_up(self) -> float:
        return self.rows_without / (self.rows * _row_cost(self.factor))

    def describe(self) -> str:
        return (
            f"Documents here begin alike. Built with --share-prefixes {self.factor:g}, an epoch is about "
            f"{counted(self.rows, 'row')} instead of {self.rows_without:,}, and an estimated "
            f"{self.speed_up:.2f} times as fast."
        )


def find_saving(unshared: Packing) -> Saving | None:
    """The best factor for these rows and what it saves, or None if sharing would not pay."""
    corpus, counts = unshared.corpus, unshared.counts
    if corpus.documents_per_row or corpus.paired:
        return None
    seq_len, tree = corpus.seq_len, PrefixTree.of(corpus.entry, corpus.index)
    if counts.tokens < _WORTHWHILE * (counts.tokens - tree.shared.sum()):
        return None
    best = _best_saving(tree, seq_len, unshared.shuffle, counts.rows, _FACTORS)
    return best if best.speed_up >= _WORTHWHILE else None


def factor_for_pairs(corpus: Documents, shuffle: bool, longest_other: int = 0) -> float:
    """The factor that trains these pairs fastest, among those with which each fits a row.

    So must another pair, whose documents have `longest_other` tokens.
    """
    tree = PrefixTree.of_pairs(corpus.entry, corpus.index, shares=True)
    least = max(tree.expanded.max(), longest_other) / corpus.seq_len
    factors = _FACTORS[np.searchsorted(_FACTORS, least) :]
    return _best_saving(tree, corpus.seq_len, shuffle, 1, factors, corpus.documents_per_row).factor


def _best_saving(
    tree: PrefixTree,
    seq_len: int,
    shuffle: bool,
    rows_without: int,
    factors: np.ndarray,
    most_nodes: int | None = None,
) -> Saving:
    def sample(factor: float) -> np.ndarray:
        """The tokens of each row, in units of `seq_len`. Once shuffled, the first rows stand for all."""
        most_rows = _SAMPLED_ROWS if shuffle else None
        layout = pack(tree, seq_len, int(factor * seq_len), shuffle, most_rows, most_nodes)
        tokens: np.ndarray = np.add.reduceat(tree.expanded[layout.members], layout.bounds[:-1])
        return tokens / seq_len

    def packed(factor: float) -> Saving:
        return Saving(factor, round(tree.expanded.sum() / seq_len / sample(factor).mean()), rows_without)

    fills = sample(_LARGEST_CHOICE)
    ample = float(factors[np.searchsorted(factors, fills.max())])
    # With a smaller factor the fullest rows spill into others, but every row is cheaper.
    lean = min(factors.tolist(), key=lambda x: np.maximum(fills / x, 1).sum() * _row_cost(x))
    return max(map(packed, sorted({lean, ample})), key=lambda saving: saving.speed_up)


def _row_cost(factor: float) -> float:
    return 1 + _MIXER_SHARE * (factor - 1)
