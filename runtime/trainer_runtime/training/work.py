"""The work and the time of real rows. A Program's own figures are for full rows of the longest documents."""

from __future__ import annotations

import numpy as np

from trainer_runtime.data import Corpus, Epoch, Packing
from trainer_runtime.program import Entry, Program

# Attention's tiles overhang a document, so it takes about as long as if it were this many tokens longer.
_OVERHANG = 512


def model_flops(program: Program, distinct_tokens: int, squared_lengths: int, targets: int) -> float:
    """The useful FLOPs of rows with these totals. `squared_lengths` is summed over their documents."""
    job = program.job
    layers = (job.model_flops - job.attention_flops - job.head_flops) * distinct_tokens
    attention = job.attention_flops * squared_lengths / program.expanded_len
    return (layers + attention + job.head_flops * min(targets, distinct_tokens)) / job.rank_len


def row_seconds(
    program: Program, entry: Entry, tokens: np.ndarray, squared_lengths: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """The predicted time of each row. Only attention's and the head's depend on what the row holds."""
    job = program.job
    share = (squared_lengths + _OVERHANG * tokens) / (program.expanded_len * (job.seq_len + _OVERHANG))
    spared = job.attention_seconds.get(entry, 0) * (1 - share)
    spared += job.head_seconds.get(entry, 0) * np.maximum(1 - targets / job.seq_len, 0)
    seconds: np.ndarray = job.predicted_seconds[entry] - spared
    return seconds


def epoch_seconds(program: Program, entry: Entry, epoch: Epoch) -> float:
    """Rows are dealt round the ranks, which wait for the slowest in each round."""
    seconds = row_seconds(program, entry, epoch.num_tokens, epoch.squared_lengths, epoch.num_targets)
    rounds = np.arange(0, len(seconds), program.job.data_ranks)
    return float(np.maximum.reduceat(seconds, rounds).sum())


def tower_seconds(program: Program, data: Packing) -> float:
    """The predicted time of the vision tower for an epoch, if each of its distinct images is seen once."""
    corpus = data.corpus
    if not (program.tower and isinstance(corpus, Corpus) and corpus.images):
        return 0.0
    sizes, seconds = zip(
        (0, 0.0), *((it.tokens, it.predicted_seconds) for it in program.tower.passes), strict=True
    )
    return float(np.interp(corpus.images.tokens, sizes, seconds).sum()) / program.job.ranks
