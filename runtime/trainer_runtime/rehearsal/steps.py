"""Timed updates, on random rows or on those of real data."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trainer_runtime.data import Packing, Row, empty_row
from trainer_runtime.data.prefixes.rows import share
from trainer_runtime.engine.ports import for_mean_loss
from trainer_runtime.engine.rank_engine import Outcome, RankEngine
from trainer_runtime.errors import UserError
from trainer_runtime.program import NO_TARGET, Program
from trainer_runtime.rehearsal.lone_rank import LoneRank
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.work import row_seconds

OPTIONS = TrainingOptions()


@dataclass(frozen=True)
class TimedStep:
    seconds: float
    host_seconds: float  # spent queueing it
    outcome: Outcome
    num_tokens: int = 0
    predicted_seconds: float = 0.0


def take_steps(rank: LoneRank, data: Packing | None = None) -> Iterator[TimedStep]:
    """Runs one update after another for as long as it is asked to. The rank must have its weights."""
    program, random = rank.program, np.random.default_rng(OPTIONS.seed)
    rows = _full_rows(data) if data else (_random_row(program, random) for _ in itertools.count())
    engine = RankEngine(rank, OPTIONS.seed)
    engine.wait()  # so that earlier work is not timed
    updates = (list(itertools.islice(rows, program.job.accumulation_steps)) for _ in itertools.count())
    for present, _ in itertools.pairwise(updates):  # as in a run, the next one's images are decoded meanwhile
        yield _take_step(rank, engine, present)


def _take_step(rank: LoneRank, engine: RankEngine, rows: list[Row]) -> TimedStep:
    started, waited = time.perf_counter(), rank.waited_seconds
    # The other ranks add nothing to the loss, so their targets are not counted either.
    num_targets = sum(_own_targets(rank.program, row) for row in rows)
    engine.forward_backward(for_mean_loss(row, num_targets) for row in rows)
    engine.optim_step(OPTIONS, num_targets)
    host_seconds = time.perf_counter() - started - (rank.waited_seconds - waited)
    outcome = engine.outcome()
    if not (math.isfinite(outcome.loss) and math.isfinite(outcome.grad_norm)):
        raise UserError(
            f"The rehearsal gave a loss of {outcome.loss} and a gradient norm of {outcome.grad_norm}, so its "
            "times mean nothing. Run this package's `check` to find the kernel at fault."
        )
    seconds, tokens = time.perf_counter() - started, np.array([row.num_tokens for row in rows])
    squares = np.array([np.diff(row.documents[:, : row.num_tokens], axis=0).sum() for row in rows])
    targets = np.array([row.num_targets for row in rows])
    predicted = row_seconds(rank.program, "micro_step", tokens, squares, targets).sum()
    predicted += (
        rank.program.job.predicted_seconds["update"] - len(rows) * rank.program.job.unrehearsed_seconds
    )
    return TimedStep(seconds, host_seconds, outcome, int(tokens.sum()), float(predicted))


def _own_targets(program: Program, row: Row) -> int:
    """Counts the targets in rank 0's part of the row: a shared token's, once for each of its documents."""
    if program.job.context_ranks == 1:
        return row.num_targets
    return int(row.inputs.get("target_counts", row.targets != NO_TARGET)[: program.job.rank_len].sum())


def _full_rows(data: Packing) -> Iterator[Row]:
    """An epoch's rows, again and again. The emptiest is left out, as it only holds what was left over."""
    epoch = data.epoch(OPTIONS.seed)
    positions = np.delete(np.arange(len(epoch)), epoch.num_tokens.argmin()).tolist() or [0]
    return map(epoch.row, itertools.cycle(positions))


def _random_row(program: Program, random: np.random.Generator) -> Row:
    """One document, which is the most work that a row can be."""
    length = program.job.seq_len
    tokens = random.integers(program.model.vocab_size, size=length, dtype=np.int32)
    targets = np.append(tokens[1:], np.int32(NO_TARGET))
    documents = np.repeat(np.array([[0], [length]], np.int32), length, axis=1)
    row = Row(tokens, targets, documents, num_tokens=length, num_targets=length - 1, origins=())
    return _repeated(row, program.expanded_len) if program.expanded_len > length else row


def _repeated(row: Row, expanded_len: int) -> Row:
    """Where prefixes are shared, the most work is as many copies of the longest document as fit."""
    seq_len, whole = len(row.tokens), empty_row(expanded_len)
    copies = min(-(-expanded_len // seq_len), seq_len - 1)
    length, shared, end = seq_len - copies + 1, [], 0  # each copy needs a place for its own last token
    for start in range(0, min(copies * length, expanded_len), length):
        end = min(start + length, expanded_len)
        whole.tokens[start:end] = row.tokens[: end - start]
        whole.targets[start : end - 1] = whole.tokens[start + 1 : end]
        whole.documents[:, start:end] = [[start], [end]]
        shared.append(end - start - 1 if start else 0)
    return share(replace(whole, num_tokens=end, num_targets=end - len(shared)), shared, seq_len)
