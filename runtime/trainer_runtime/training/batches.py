"""Which rows each update takes, and how far a run has come."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from trainer_runtime.data import Epoch, Packing, Row
from trainer_runtime.training.learning_rate import LearningRateSchedule
from trainer_runtime.training.options import TrainingOptions


@dataclass(frozen=True)
class Progress:
    """Stored in checkpoints. With the weights and moments, it is all that a run needs to go on."""

    step: int = 0  # updates made, skipped ones included
    applied: int = 0  # AdamW's step
    non_finite_streak: int = 0
    epoch: int = 0
    row: int = 0  # the next update's first, in that epoch's order
    evaluated_step: int = -1


@dataclass(frozen=True)
class Batch:
    """One update, as one rank sees it."""

    positions: range  # of every rank's rows in the epoch, without the empty ones that fill its last update
    rows: list[Row]  # this rank's, one for each micro-step
    num_tokens: int  # of all ranks
    num_targets: int
    distinct_tokens: int = 0  # fewer than `num_tokens` where prefixes are shared
    squared_lengths: int = 0  # summed over the documents
    num_documents: int = 0


class BatchOrder:
    def __init__(
        self,
        packing: Packing,
        options: TrainingOptions,
        ranks: int,
        accumulation: int,
        context_ranks: int = 1,
    ) -> None:
        """Deals rows to `ranks`, of which each run of `context_ranks` neighbours takes the same ones."""
        self._packing, self._options = packing, options
        self._rows_at_once, self._context_ranks = ranks // context_ranks, context_ranks
        self.rows = packing.counts.rows
        self.rows_per_update = self._rows_at_once * accumulation
        self._current: tuple[int, Epoch] | None = None

    def schedule(self, start: Progress) -> LearningRateSchedule:
        """The schedule of a run that goes on from `start`, which updates of another size may have led to."""
        options = self._options
        if options.max_steps >= 0:
            total = options.max_steps
        else:
            per_epoch = self._updates_for(self.rows)
            done = (start.epoch + 1) * per_epoch - self._updates_for(self.rows - start.row)
            total = start.step + _share_of(per_epoch, options.num_train_epochs) - done
        total = max(total, start.step)
        if options.warmup_steps is None:
            warmup = _share_of(total, options.warmup_ratio)
        else:
            warmup = _count_or_share(total, options.warmup_steps)
        return LearningRateSchedule(
            options.lr_scheduler_type, options.learning_rate, warmup, total, options.min_learning_rate
        )

    def with_whole_intervals(self) -> TrainingOptions:
        """The options, with how often to evaluate and to save as whole numbers of updates."""
        options, total = self._options, self.schedule(Progress()).total_steps

        def interval(steps: float | None, per_epoch: int | None) -> int | None:
            if steps is not None:
                return _count_or_share(total, steps)
            return math.ceil(self._updates_for(self.rows) / per_epoch) if per_epoch else None

        return replace(
            options,
            eval_steps=interval(options.eval_steps, options.evals_per_epoch),
            save_steps=interval(options.save_steps, options.saves_per_epoch),
        )

    def after_update(self, progress: Progress) -> Progress:
        row = self._end_of_update(progress.row)
        if row >= self.rows:
            return replace(progress, step=progress.step + 1, epoch=progress.epoch + 1, row=0)
        return replace(progress, step=progress.step + 1, row=row)

    def batch(self, progress: Progress, rank_index: int) -> Batch:
        """Deals an update's rows round the ranks. A micro-step whose rows would all be empty is left out."""
        epoch = self.epoch(progress.epoch)
        start, stop = progress.row, self._end_of_update(progress.row)
        own = rank_index // self._context_ranks
        mine = (first + own for first in range(start, stop, self._rows_at_once))
        positions = (position if position < stop else self.rows for position in mine)
        return Batch(
            positions=range(start, stop),
            # The images of a later row are decoded while the device works on the one before it.
            rows=[epoch.row(position, decode_now=not turn) for turn, position in enumerate(positions)],
            num_tokens=int(epoch.num_tokens[start:stop].sum()),
            num_targets=int(epoch.num_targets[start:stop].sum()),
            distinct_tokens=int(epoch.distinct_tokens[start:stop].sum()),
            squared_lengths=int(epoch.squared_lengths[start:stop].sum()),
            num_documents=int(epoch.num_documents[start:stop].sum()),
        )

    def epoch(self, number: int) -> Epoch:
        if self._current is None or self._current[0] != number:
            self._current = number, self._packing.epoch(self._options.order_seed, number)
        return self._current[1]

    def _end_of_update(self, start: int) -> int:
        """The row after an update's last. An epoch's last two share their rows if one would have few."""
        left, full = self.rows - start, self.rows_per_update
        if self._packing.even_ends and full < left < 1.5 * full:
            return start + (left + 1) // 2
        return start + min(left, full)

    def _updates_for(self, rows: int) -> int:
        return -(-rows // self.rows_per_update)


def _count_or_share(total: int, steps: float) -> int:
    """A whole number of steps. As in transformers, one below 1 is a share of the run's."""
    return _share_of(total, steps) if steps < 1 else int(steps)


def _share_of(count: int, share: float) -> int:
    """A share of `count`, rounded up, but not for binary noise: 0.07 * 100 is 7.000000000000001."""
    return math.ceil(round(count * share, 9))
