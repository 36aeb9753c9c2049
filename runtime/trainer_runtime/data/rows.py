"""A corpus packed into rows, the order of those rows in an epoch, and the arrays of one row."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from trainer_runtime.data import packing
from trainer_runtime.data.images.placing import ImageOf, RowImage, find_images, rope_positions, row_images
from trainer_runtime.data.tokens.token_cache import NO_LABELS, WEIGHTED, Entry
from trainer_runtime.data.tokens.tokenized import Tally
from trainer_runtime.program import EXTRA_TARGETS, EXTRA_WEIGHTS, NO_TARGET, TOKEN_WEIGHTS
from trainer_runtime.system.terminal_text import counted


class Documents(Protocol):
    """What packing needs of a corpus."""

    @property
    def entry(self) -> Entry: ...
    @property
    def images(self) -> ImageOf | None: ...
    @property
    def index(self) -> np.ndarray: ...
    @property
    def seq_len(self) -> int: ...
    @property
    def documents_per_row(self) -> int | None: ...
    @property
    def paired(self) -> bool: ...
    @property
    def tallies(self) -> tuple[Tally, ...]: ...
    @property
    def fingerprint(self) -> str: ...
    def origin(self, file: int, line: int) -> str: ...
    def remarks(self) -> list[str]: ...


@dataclass(frozen=True)
class Row:
    """The contents of `Ports.tokens`, `targets` and `documents` for one micro-step."""

    tokens: np.ndarray
    targets: np.ndarray
    documents: np.ndarray
    num_tokens: int  # without padding
    num_targets: int
    origins: tuple[str, ...]  # of each document, such as "chats.jsonl:12"
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # for `Ports.row_inputs`
    weighted: np.ndarray | None = None  # [T, K] of `id` and `weight`, if the data has weights
    members: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # as `Epoch.members` gives
    whole_targets: np.ndarray | None = None  # where prefixes are shared, those of the whole documents
    images: tuple[RowImage, ...] = ()
    positions: np.ndarray | None = None  # M-RoPE's i32 [3, E] of the whole documents, if there are images

    def with_images(self, image_of: ImageOf, decode_now: bool = True) -> Row:
        """The row with the images that its tokens stand for, and with placeholders in their places."""
        if not (found := find_images(self.tokens, image_of)):
            return self
        in_documents = found
        if (sources := self.inputs.get("sources")) is not None:
            in_documents = find_images(self.tokens[sources[: self.num_tokens]], image_of)
        return replace(
            self,
            tokens=np.where(self.tokens < 0, np.int32(found[0][1].processor.token_id), self.tokens),
            images=row_images(found, decode_now),
            positions=rope_positions(in_documents, self.documents[0]),
        )

    def weight_inputs(self, scale: float, targets_per_token: int) -> dict[str, np.ndarray]:
        """The row inputs that give each of its targets its weight times `scale`."""
        inputs = {TOKEN_WEIGHTS: np.full(len(self.targets), scale, np.float32)}
        if self.weighted is None and targets_per_token == 1:
            return inputs
        weighted = unweighted(len(self.targets), targets_per_token)
        if self.weighted is not None:
            weighted[:, : self.weighted.shape[1]] = self.weighted
            inputs[TOKEN_WEIGHTS] *= weighted["weight"][:, 0]
        if targets_per_token > 1:
            extra = weighted[:, 1:]
            inputs[EXTRA_TARGETS] = np.where(extra["weight"] != 0, extra["id"], np.int32(NO_TARGET))
            inputs[EXTRA_WEIGHTS] = extra["weight"] * np.float32(scale)
        return inputs


def unweighted(length: int, width: int) -> np.ndarray:
    """Weighted targets of which the first at each place has the weight 1, and the others none."""
    weighted = np.zeros((length, width), WEIGHTED)
    weighted["weight"][:, 0] = 1
    return weighted


def empty_row(seq_len: int) -> Row:
    """A row of padding: documents of one token each, without targets."""
    positions = np.arange(seq_len, dtype=np.int32)
    targets = np.full(seq_len, NO_TARGET, np.int32)
    return Row(np.zeros(seq_len, np.int32), targets, np.stack([positions, positions + 1]), 0, 0, ())


@dataclass(frozen=True)
class Counts:
    documents: int  # each piece of a split text is one
    rows: int
    tokens: int
    targets: int
    drops: dict[str, int]  # by cause


class Packing:
    """The rows of a corpus. Their number is the same in every epoch and for every seed.

    With `even_ends`, which is for training, no row and no update is left with only a few tokens.
    """

    def __init__(self, corpus: Documents, shuffle: bool, even_ends: bool = False) -> None:
        self.corpus, self.shuffle, self.even_ends = corpus, shuffle, even_ends
        self._index = corpus.index
        self._members, self._bounds = self._lay_out()
        if even_ends and not corpus.paired and (recut := self._with_last_piece_recut()) is not None:
            self._index = recut
            self._members, self._bounds = self._lay_out()
        lengths = self._index["length"]
        self.counts = Counts(
            documents=len(lengths),
            rows=len(self._bounds) - 1,
            tokens=int(lengths.sum()),
            targets=int(corpus.index["targets"].sum()),
            drops={tally.cause: tally.count for tally in corpus.tallies if tally.dropped},
        )

    def _lay_out(self) -> tuple[np.ndarray, np.ndarray]:
        lengths, seq_len = self._index["length"], self.corpus.seq_len
        order = packing.permutation(len(lengths), "layout") if self.shuffle else np.arange(len(lengths))
        most = self.corpus.documents_per_row
        members, bounds = (
            packing.batch(lengths[order], seq_len, most) if most else packing.pack(lengths[order], seq_len)
        )
        members, admit = order[members], packing.within(seq_len, lengths)
        if self.even_ends and not most:
            return packing.even_out(members, bounds, lengths, admit)
        if self.even_ends and len(bounds) > 2:  # the last two batches, by their numbers of documents
            first = bounds[-3]
            members[first:], ends = packing.even_out(
                members[first:], bounds[-3:] - first, np.ones_like(lengths), admit
            )
            bounds[-3:] = ends + first
        return members, bounds

    def _with_last_piece_recut(self) -> np.ndarray | None:
        """If the short end of a long text has a row to itself, an index with its last two pieces even."""
        index, bounds = self._index, self._bounds
        row = packing.nearly_empty_row(np.add.reduceat(index["length"][self._members], bounds[:-1]))
        for piece in () if row is None else self._members[bounds[row] : bounds[row + 1]]:
            before, start = index[piece - 1], index["start"][piece]
            if before["start"] + before["length"] == start and start not in self.corpus.entry.index["start"]:
                moved, index = (before["length"] - index["length"][piece]) // 2, index.copy()
                index["start"][piece] -= moved
                index["weight_start"][piece] -= moved * index["width"][piece]
                for name in ("length", "targets"):
                    index[name][[piece - 1, piece]] += -moved, moved
                return index
        return None

    @property
    def distinct_tokens(self) -> int:
        """The places in the rows that are not padding."""
        return self.counts.tokens

    def epoch(self, seed: int = 0, epoch: int = 0) -> Epoch:
        if not self.shuffle:
            return Epoch(self.corpus, self._index, self._members, self._bounds, np.arange(self.counts.rows))
        exchanged = packing.exchange_equals(self._index["length"], "documents", seed, epoch)
        order = packing.permutation(self.counts.rows, "rows", seed, epoch)
        return Epoch(self.corpus, self._index, exchanged[self._members], self._bounds, order)

    def describe(self) -> str:
        """The counts on one line, then a line for each cause of a drop or a warning."""
        counts, seq_len = self.counts, self.corpus.seq_len
        contents = (
            counted(counts.documents // 2, "pair")
            if self.corpus.paired
            else counted(counts.documents, "document")
        )
        totals = (
            f"{contents} in {counted(counts.rows, 'row')} of {seq_len:,} "
            f"({self.distinct_tokens / (counts.rows * seq_len):.1%} full): {counts.tokens:,} tokens, "
            f"{counts.targets:,} targets, {sum(counts.drops.values()):,} dropped"
        )
        return "\n  ".join([totals, *self.corpus.remarks()])


class Epoch:
    """Rows by position. Its arrays hold a count for every row, without building any."""

    def __init__(
        self, corpus: Documents, index: np.ndarray, members: np.ndarray, bounds: np.ndarray, order: np.ndarray
    ) -> None:
        self._corpus, self._members, self._bounds, self._order = corpus, members, bounds, order
        self._index, self._row_len, lengths = index, corpus.seq_len, index["length"][members]
        self._width = int(index["width"].max(initial=0))
        self.num_tokens: np.ndarray = np.add.reduceat(lengths, bounds[:-1])[order]
        self.distinct_tokens, self.num_documents = self.num_tokens, np.diff(bounds)[order]
        self.squared_lengths: np.ndarray = np.add.reduceat(lengths**2, bounds[:-1])[order]  # attention's work
        self.num_targets: np.ndarray = np.add.reduceat(index["targets"][members], bounds[:-1])[order]

    def __len__(self) -> int:
        return len(self._order)

    def members(self, position: int) -> np.ndarray:
        """The places in the corpus's index of a row's documents, in the row's order."""
        if position >= len(self):
            return self._members[:0]
        number = self._order[position]
        return self._members[self._bounds[number] : self._bounds[number + 1]]

    def row(self, position: int, decode_now: bool = True) -> Row:
        """Builds a row. Past the last come empty ones, which fill an epoch's last update.

        Unless `decode_now`, its images take no memory until it is run.
        """
        row, images = self._row(position), self._corpus.images
        return row.with_images(images, decode_now) if images else row

    def _row(self, position: int) -> Row:
        corpus, row = self._corpus, empty_row(self._row_len)
        if position >= len(self):
            return row
        documents = self._index[members := self.members(position)]
        tokens, labels = corpus.entry.tokens, corpus.entry.labels
        end = 0
        for source, label_source, length in documents[["start", "label_start", "length"]].tolist():
            start, end = end, end + length
            row.tokens[start:end] = tokens[source : source + length]
            if label_source == NO_LABELS:
                row.targets[start : end - 1] = row.tokens[start + 1 : end]
            else:
                row.targets[start : end - 1] = labels[label_source + 1 : label_source + length]
            row.documents[0, start:end] = start
            row.documents[1, start:end] = end
        origins = tuple(corpus.origin(file, line) for file, line in documents[["file", "line"]].tolist())
        row = replace(
            row, num_tokens=end, num_targets=int(self.num_targets[position]), origins=origins, members=members
        )
        return self._with_weights(row, documents) if self._width and not corpus.paired else row

    def _with_weights(self, row: Row, documents: np.ndarray) -> Row:
        weighted = unweighted(len(row.targets), self._width)
        for document, end in zip(documents, documents["length"].cumsum(), strict=True):
            if (its := self._corpus.entry.weights_of(document)) is not None:
                places = slice(end - len(its), end - 1)
                weighted[places, : its.shape[1]] = its[1:]
                row.targets[places] = np.where(row.targets[places] == NO_TARGET, NO_TARGET, its["id"][1:, 0])
        return replace(row, weighted=weighted)
