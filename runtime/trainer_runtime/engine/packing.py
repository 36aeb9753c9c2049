"""Packs a call's documents. The caller decides which share a row, and each rank builds its own rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainer_runtime.data import Row, empty_row, packing
from trainer_runtime.data.images.decoding import Image
from trainer_runtime.data.images.placing import FIRST_IMAGE
from trainer_runtime.data.prefixes import packing as shared_packing
from trainer_runtime.data.prefixes.rows import share
from trainer_runtime.data.prefixes.tree import PrefixTree
from trainer_runtime.engine.documents import Documents
from trainer_runtime.engine.losses import Loss
from trainer_runtime.program import (
    EXTRA_TARGETS,
    EXTRA_WEIGHTS,
    NO_TARGET,
    POLICY,
    POLICY_COLUMNS,
    TOKEN_WEIGHTS,
    Program,
)


@dataclass(frozen=True)
class RowContents:
    """The documents of one row, end to end. All but the tokens are given only at their S scored places."""

    lengths: np.ndarray
    shared: list[int]  # the first tokens that each document has in common with the one before it
    tokens: np.ndarray
    scored: np.ndarray  # [S], as indices of `tokens`
    targets: np.ndarray  # [S, K]
    weights: np.ndarray  # [S, K]
    old_logprobs: np.ndarray | None  # [S]
    images: dict[int, Image]  # by their numbers

    def build(self, program: Program, loss: Loss) -> tuple[Row, np.ndarray]:
        """The row, and the token in it that predicts each scored place."""
        seq_len, size, slots = program.job.seq_len, len(self.tokens), self.scored - 1
        row, ends = empty_row(program.expanded_len), np.cumsum(self.lengths)
        row.tokens[:size], row.targets[slots] = self.tokens, self.targets[:, 0]
        row.documents[:, :size] = np.repeat([ends - self.lengths, ends], self.lengths, axis=1)
        row = replace(row, num_tokens=size, num_targets=len(slots))
        if program.expanded_len > seq_len:
            row = share(row, self.shared, seq_len)
            row.inputs["target_counts"][:] = 1  # the weights add up instead, and the losses stay single
            slots = row.inputs["sources"][slots]
        row = row.with_images(self.images.__getitem__)
        return replace(row, inputs=row.inputs | self._loss_inputs(program, loss, slots)), slots

    def _loss_inputs(self, program: Program, loss: Loss, slots: np.ndarray) -> dict[str, np.ndarray]:
        """Every port that the loss reads, since each keeps what an earlier call wrote."""
        seq_len, extra = program.job.seq_len, program.targets_per_token - 1
        inputs = {
            TOKEN_WEIGHTS: np.bincount(slots, self.weights[:, 0], seq_len).astype(np.float32),
            POLICY: np.zeros((seq_len, len(POLICY_COLUMNS)), np.float32),
        }
        if self.old_logprobs is not None:
            counts = self.weights[:, 0] != 0  # the others may be shared
            inputs[POLICY][slots[counts]] = loss.port_values(self.old_logprobs[counts])
        if extra:
            inputs[EXTRA_TARGETS] = np.full((seq_len, extra), NO_TARGET, np.int32)
            inputs[EXTRA_WEIGHTS] = np.zeros((seq_len, extra), np.float32)
            given = slots, slice(self.targets.shape[1] - 1)
            inputs[EXTRA_TARGETS][given] = self.targets[:, 1:]
            inputs[EXTRA_WEIGHTS][given] = self.weights[:, 1:]
        return inputs


class Share(NamedTuple):
    """One rank's part of a call."""

    rows: list[RowContents]  # one for each micro-step
    num_rows: int  # of all ranks, without the empty ones


class PackedDocuments:
    """A call's rows, dealt round the ranks. A document with no scored place is in none."""

    def __init__(self, documents: Documents, program: Program) -> None:
        self._documents, self._job = documents, program.job
        self._is_scored = documents.targets[:, 0] != NO_TARGET
        numbers = np.flatnonzero(np.logical_or.reduceat(self._is_scored, documents.bounds[:-1]))
        lay_out = self._shared_rows if program.expanded_len > program.job.seq_len else self._plain_rows
        rows = list(lay_out(numbers, program.expanded_len)) if len(numbers) else []
        self._num_rows = len(rows)
        self._rows = rows + [(numbers[:0], [])] * (-len(rows) % program.job.data_ranks)
        self._places = [self._places_of(members) for members, _ in self._rows]

    def share(self, rank_index: int) -> Share:
        documents, contents = self._documents, []
        for number in self._rows_of(rank_index):
            (members, shared), places = self._rows[number], self._places[number]
            scored = np.flatnonzero(self._is_scored[places])
            chosen, old = places[scored], documents.old_logprobs
            given = documents.targets[chosen], documents.weights[chosen], None if old is None else old[chosen]
            tokens = documents.tokens[places]
            images = {it: documents.images[it] for it in np.unique(tokens[tokens < 0] - FIRST_IMAGE).tolist()}
            contents.append(RowContents(documents.lengths[members], shared, tokens, scored, *given, images))
        return Share(contents, self._num_rows)

    def logprobs(self, losses_by_rank: list[bytes]) -> np.ndarray:
        """The documents' [N, K] log-probabilities, from each rank's losses at its rows' scored places."""
        logprobs, width = np.zeros_like(self._documents.weights), np.size(self._documents.targets, 1)
        for index, losses in enumerate(losses_by_rank if self._rows else ()):
            places = np.concatenate([self._places[number] for number in self._rows_of(index)])
            # Ranks that share a row each give zeros outside their own part of it.
            logprobs[places[self._is_scored[places]]] -= np.frombuffer(losses, np.float32).reshape(-1, width)
        return logprobs

    def _rows_of(self, rank_index: int) -> range:
        return range(self._job.place_of(rank_index)["data"], len(self._rows), self._job.data_ranks)

    def _places_of(self, members: np.ndarray) -> np.ndarray:
        starts, lengths = self._documents.bounds[members], self._documents.lengths[members]
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        places: np.ndarray = shifts + np.arange(lengths.sum())
        return places

    def _plain_rows(self, numbers: np.ndarray, row_len: int) -> Iterator[tuple[np.ndarray, list[int]]]:
        members, bounds = packing.pack(self._documents.lengths[numbers], row_len)
        return ((numbers[members[start:end]], []) for start, end in pairwise(bounds))

    def _shared_rows(self, numbers: np.ndarray, expanded_len: int) -> Iterator[tuple[np.ndarray, list[int]]]:
        documents, seq_len = self._documents, self._job.seq_len
        starts, lengths = documents.bounds[numbers], documents.lengths[numbers]
        tree = PrefixTree.of_tokens(documents.tokens, starts, lengths, documents.shareable()[numbers])
        # In the tree's own order, so that documents share wherever the caller has put them.
        in_order = replace(tree, documents=np.arange(len(numbers)))
        layout = shared_packing.pack(in_order, seq_len, expanded_len, shuffle=False)
        for start, end in pairwise(layout.bounds):
            nodes = np.sort(layout.members[start:end])
            shared = [int(tree.shared[one + 1 : other + 1].min()) for one, other in pairwise(nodes.tolist())]
            yield numbers[tree.documents[nodes]], [0, *shared]
