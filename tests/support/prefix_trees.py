"""Documents with common prefixes, drawn at random, and corpora that hold them in memory."""

from pathlib import Path

import numpy as np

from trainer_runtime.data import Corpus
from trainer_runtime.data.tokens.token_cache import INDEX, NO_LABELS, Entry
from trainer_runtime.data.tokens.tokenized import count_targets
from trainer_runtime.program import NO_TARGET

# Around the convolution's taps and the delta rule's chunk.
FORKS = (1, 2, 3, 63, 64, 65)


def draw_documents(rng, count, forks=FORKS, longest_branch=12, vocab_size=101):
    """Pairs of ids and labels. Each forks from an earlier one, extends it, cuts it, repeats it, or is new.

    Labels mask nothing, everything, a prompt or random tokens. A few differ from their tokens.
    """
    documents = [rng.integers(vocab_size, size=max(forks) + rng.integers(1, longest_branch))]
    for _ in range(count - 1):
        earlier = documents[rng.integers(len(documents))]
        branch, fork = rng.integers(vocab_size, size=rng.integers(1, longest_branch)), rng.choice(forks)
        forked = np.append(documents[0][:fork], [(documents[0][fork] + 1) % vocab_size, *branch[1:]])
        cut = earlier[: rng.integers(1, len(earlier) + 1)]
        kinds = forked, forked, np.append(cut, branch), np.append(earlier, branch), cut, earlier, branch
        documents.append(kinds[rng.integers(len(kinds))].astype(np.int64))
    return [(ids, _draw_labels(rng, ids, vocab_size)) for ids in documents]


def _draw_labels(rng, ids, vocab_size):
    draws, prompt = rng.random(len(ids)), np.arange(len(ids)) < rng.integers(len(ids))
    scattered = np.where(draws < 0.5, NO_TARGET, ids)
    odd = np.where(draws < 0.05, rng.integers(vocab_size, size=len(ids)), ids)
    kinds = ids, np.full(len(ids), NO_TARGET), np.where(prompt, NO_TARGET, ids), scattered, odd
    return kinds[rng.choice(len(kinds), p=[0.25, 0.1, 0.3, 0.25, 0.1])]


def corpus_of(documents, seq_len):
    """A document's `line` is its number, from 0. One whose labels are its ids has none stored, as a text."""
    lengths = np.array([len(ids) for ids, _ in documents])
    index = np.zeros(len(documents), INDEX)
    index["start"], index["length"], index["line"] = (
        np.cumsum(lengths) - lengths,
        lengths,
        range(len(lengths)),
    )
    index["label_start"] = np.where([ids is labels for ids, labels in documents], NO_LABELS, index["start"])
    index["targets"] = [count_targets(labels) for _, labels in documents]
    tokens, labels = (np.concatenate(arrays).astype(np.int32) for arrays in zip(*documents, strict=True))
    return _NumberedCorpus((), Entry(Path(), tokens, labels, index, (), {}), index, seq_len, (), ())


class _NumberedCorpus(Corpus):
    def origin(self, file, line):
        return str(line)


def rows_of(packing, seed=0, epoch=0):
    rows = packing.epoch(seed, epoch)
    return [rows.row(position) for position in range(len(rows))]
