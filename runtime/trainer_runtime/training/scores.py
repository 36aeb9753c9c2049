"""Runs the forward pass over held-out rows, and sums up how well each document and turn was predicted.

A turn is an unbroken run of targets in a document. A text that was split to fit the row is still one turn.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer_runtime.data import Corpus, Packing, Row
from trainer_runtime.data.tokens.token_cache import NO_LABELS
from trainer_runtime.engine import mtp
from trainer_runtime.engine.ports import for_mean_loss
from trainer_runtime.engine.rank_engine import RankEngine
from trainer_runtime.program import EXTRA_LOSSES, NO_TARGET
from trainer_runtime.system.progress import ProgressBar

_MOST_FILES = 32  # more than this are the shards of one data set
_LOSSES, _HITS = "token_losses", "token_hits"


class _Finding(NamedTuple):
    """What one rank found in its part of a document."""

    number: int  # of the document in the corpus
    loss: float  # summed
    hits: int  # the targets that were the likeliest token
    turns: int
    missed_turns: list[int]  # those with a target that was not
    drafts: tuple[float, int, int]  # the multi-token prediction head's summed loss, hits and scored places


def score(engine: RankEngine, packing: Packing) -> Scores | None:
    """Evaluates every row. All ranks call it and get the same, which is None if a signal cut it short."""
    rank, corpus, epoch = engine.rank, packing.corpus, packing.epoch()
    job, ports = rank.program.job, rank.program.ports
    assert isinstance(corpus, Corpus)
    place, scores = job.place_of(rank.index), Scores(corpus, has_hits=_HITS in ports.metrics)
    wanted = _HITS, mtp.LOSSES, mtp.HITS, *([EXTRA_LOSSES] if corpus.index["width"].max() > 1 else [])
    named = {_LOSSES: ports.token_losses} | {it: ports.metrics[it] for it in wanted if it in ports.metrics}
    outputs = list(named.values())

    def row_at(position: int) -> Row:
        return for_mean_loss(epoch.row(position + place["data"]), 1, rank.program.targets_per_token)

    queued = engine.forward(row := row_at(0), outputs, "evaluate")
    with ProgressBar("Evaluating", len(epoch), rank.index == 0, unit="rows") as bar:
        for first in range(0, len(epoch), job.data_ranks):
            after = first + job.data_ranks
            following = row_at(after)
            engine.wait()
            results = queued
            if after < len(epoch):  # the device works on the next row while the host sums this one up
                queued = engine.forward(following, outputs, "evaluate")
            offset = place["context"] * job.rank_len
            own = list(_findings(corpus, row, offset, dict(zip(named, results, strict=True))))
            findings, signals = zip(*rank.exchange([own, rank.stop_signal()]), strict=True)
            if any(signals):
                return None
            scores.add([_Finding(*finding) for of_rank in findings for finding in of_rank])
            bar.reach(min(after, len(epoch)))
            row = following
    return scores


def _findings(corpus: Corpus, row: Row, offset: int, results: Mapping[str, np.ndarray]) -> Iterator[_Finding]:
    """Sums up each of a row's documents, from the metrics of the row's tokens from `offset` on."""
    own_losses = np.column_stack([results[name] for name in (_LOSSES, EXTRA_LOSSES) if name in results])
    own_hits = results.get(_HITS, results[_LOSSES])
    size, part = len(row.tokens), slice(offset, offset + len(own_losses))
    draft_losses, draft_hits, is_drafted = np.zeros((3, size))
    if mtp.LOSSES in results:
        draft_losses[part], draft_hits[part], is_drafted[part] = results[mtp.LOSSES], results[mtp.HITS], 1
    losses, (hits, misses) = np.zeros((size, own_losses.shape[1])), np.zeros((2, size), bool)
    with np.errstate(invalid="ignore"):
        losses[part], hits[part], misses[part] = own_losses, own_hits > 0, own_hits == 0
        # Where prefixes are shared, a token's loss comes multiplied by the documents that score it.
        losses[:, 0] /= np.maximum(row.inputs.get("target_counts", 1), 1)
    tokens_at = row.inputs.get("sources", np.arange(size))

    start = 0
    for number in row.members.tolist():
        _, labels = corpus.entry.read(corpus.index[number])
        positions = np.flatnonzero(labels[1:] != NO_TARGET)
        opens_turn = np.diff(positions, prepend=-2) > 1
        tokens = tokens_at[start + positions]
        missed = np.unique(np.cumsum(opens_turn)[misses[tokens]]).tolist()
        terms = losses[tokens, 0]
        if (weighted := corpus.entry.weights_of(corpus.index[number])) is not None:
            terms = (losses[tokens, : weighted.shape[1]] * weighted["weight"][positions + 1]).ravel()
        drafted = tokens[~opens_turn]
        drafts = _total(draft_losses[drafted]), int(draft_hits[drafted].sum()), int(is_drafted[drafted].sum())
        yield _Finding(number, _total(terms), int(hits[tokens].sum()), int(opens_turn.sum()), missed, drafts)
        start += len(labels)


class Scores:
    """The sums of each document in a corpus. A Program that counts no hits gives only losses."""

    def __init__(self, corpus: Corpus, has_hits: bool) -> None:
        self._corpus, self._has_hits, count = corpus, has_hits, len(corpus.index)
        self._losses = np.zeros(count)
        self._hits, self._turns, self._missed_turns = np.zeros((3, count), np.int64)
        self._drafts = np.zeros((count, 3))
        # The pieces of a split text are scored apart, and matched together.
        whole = corpus.entry.index
        self._whole = np.searchsorted(whole["start"], corpus.index["start"], "right") - 1
        self._is_piece = (whole["length"][self._whole] > corpus.index["length"]) & (
            corpus.index["label_start"] == NO_LABELS
        )

    def add(self, findings: Sequence[_Finding]) -> None:
        """Takes what all ranks found in one micro-step. A turn may lie across the ranks that share a row."""
        for number, loss, hits, turns, _, drafts in findings:
            self._losses[number] += loss
            self._hits[number] += hits
            self._turns[number] = turns
            self._drafts[number] += drafts
        for number, _ in {(it.number, turn) for it in findings for turn in it.missed_turns}:
            self._missed_turns[number] += 1

    def figures(self, by_file: bool) -> dict[str, float]:
        """The `eval_` figures of the whole corpus and, if `by_file`, each file's `eval_NAME_loss`."""
        index = self._corpus.index
        figures = {f"eval_{name}": mean for name, mean in self._means(np.arange(len(index))).items()}
        for name, files in named_parts(self._corpus).items() if by_file else ():
            key = f"eval_{name}_loss"
            key = f"eval_{name}_file_loss" if key in figures else key  # a file may be called mtp
            figures[key] = self._means(np.flatnonzero(np.isin(index["file"], files)))["loss"]
        return figures

    def records(self) -> Iterator[dict[str, Any]]:
        """The place and the figures of each record that has a target, in the order of the files."""
        index = self._corpus.index
        scored = np.flatnonzero(index["targets"] > 0)
        places, record_of = np.unique(index[["file", "line", "record"]][scored], return_inverse=True)
        ends = np.bincount(record_of).cumsum()
        documents = np.split(scored[np.argsort(record_of, kind="stable")], ends[:-1])
        for (file, line, record), numbers in zip(places.tolist(), documents, strict=True):
            source = self._corpus.files[file]
            place = {"file": source.hub_name or str(source.path), "line": line, "record": record}
            yield place | self._means(numbers) | {"num_targets": int(index["targets"][numbers].sum())}

    def _means(self, numbers: np.ndarray) -> dict[str, float]:
        targets = int(self._corpus.index["targets"][numbers].sum())
        means = {"loss": _total(self._losses[numbers]) / targets}
        if self._has_hits:
            means["mean_token_accuracy"] = int(self._hits[numbers].sum()) / targets
            turns = self._count_turns(self._turns, numbers)
            means["exact_match"] = (turns - self._count_turns(self._missed_turns, numbers)) / turns
        losses, hits, counts = self._drafts[numbers].T
        if drafts := int(counts.sum()):
            means |= {"mtp_loss": _total(losses) / drafts, "mtp_accuracy": int(hits.sum()) / drafts}
        return means

    def _count_turns(self, counts: np.ndarray, numbers: np.ndarray) -> int:
        """Sums `counts` over some documents, of which the pieces of one text add at most one."""
        pieces, unsplit = numbers[self._is_piece[numbers]], numbers[~self._is_piece[numbers]]
        return int(counts[unsplit].sum()) + len(set(self._whole[pieces[counts[pieces] > 0]].tolist()))


def _total(losses: np.ndarray) -> float:
    """An exact sum, which does not depend on the order, and so not on the packing or the number of ranks."""
    return math.fsum(losses.tolist()) if np.isfinite(losses).all() else math.nan


def named_parts(corpus: Corpus) -> dict[str, list[int]]:
    """The numbers of the files behind each name. It is empty if there is one name, or too many to list."""
    parts: dict[tuple[Path, str], list[int]] = {}
    for number in np.unique(corpus.index["file"][corpus.index["targets"] > 0]).tolist():
        file = corpus.files[number]
        parts.setdefault((file.part, file.selection.source.text), []).append(number)
    if not 1 < len(parts) <= _MOST_FILES:
        return {}
    return dict(zip(_short_names([path for path, _ in parts]), parts.values(), strict=True))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The files' names without their endings or, if those are not all different, as much more as it takes."""
    whole = [os.path.abspath(path) for path in paths]
    relative = [os.path.relpath(path, os.path.commonpath([*map(os.path.dirname, whole)])) for path in whole]
    for names in ([path.stem for path in paths], [os.path.splitext(it)[0] for it in relative], relative):
        if len(set(names)) == len(names):
            return names
    return [f"{name}_{number}" for number, name in enumerate(relative, 1)]
