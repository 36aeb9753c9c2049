"""Names the rows of an update that was not finite."""

from __future__ import annotations

import math

from trainer_runtime.data import Epoch
from trainer_runtime.rank import Rank
from trainer_runtime.system.terminal_text import listed
from trainer_runtime.training.batches import Batch
from trainer_runtime.training.update import queue_row, read_row_loss

_ROWS_SHOWN = 16
_ORIGINS_SHOWN = 4


def describe_rows(rank: Rank, epoch: Epoch, batch: Batch) -> str:
    """Lists an update's rows, first those whose loss is not finite. Every rank calls it.

    A skipped update leaves the weights as they were, so evaluating its rows again finds them.
    """
    job = rank.program.job
    finite: list[bool] = []
    for row in batch.rows:
        queue_row(rank, row, "evaluate")
        parts = rank.exchange(math.isfinite(read_row_loss(rank)))
        finite += (all(parts[i : i + job.context_ranks]) for i in range(0, job.ranks, job.context_ranks))
    culprits_first = sorted(zip(finite, batch.positions, strict=False))
    lines = []
    for is_finite, position in culprits_first[:_ROWS_SHOWN]:
        origins = listed(list(dict.fromkeys(epoch.row(position).origins)), _ORIGINS_SHOWN)
        first = (position - batch.positions.start) % job.data_ranks * job.context_ranks
        holders = (
            f"ranks {first} to {first + job.context_ranks - 1}" if job.context_ranks > 1 else f"rank {first}"
        )
        verdict = "" if is_finite else ", loss not finite"
        lines.append(f"  row {position + 1} ({holders}{verdict}): {origins}")
    if len(culprits_first) > _ROWS_SHOWN:
        lines.append(f"  and the rest of rows {batch.positions.start + 1} to {batch.positions.stop}")
    return "\n".join(lines)
