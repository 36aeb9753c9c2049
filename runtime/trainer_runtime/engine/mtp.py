"""The ports of a Program that has the multi-token prediction head, and what a row writes to them."""

from __future__ import annotations

import numpy as np

from trainer_runtime.data import Row
from trainer_runtime.program import MTP_PREFIX, NO_TARGET, Program

# Row inputs of i32 [Program.expanded_len]: each place's neighbours in its document, or -1 at its ends.
FOLLOWING, PRECEDING = "following", "preceding"
# A row input of f32 [Job.rank_len]: how many documents score the head's draft of each place's target.
COUNTS = "mtp_counts"
# Metrics of f32 [Job.rank_len]: each draft's cross-entropy, and whether it was right. Their sums over an
# update are weighted by the counts.
LOSSES, HITS = "mtp_losses", "mtp_hits"
# A metric after `update`: the head's own OUTCOME.
MTP_OUTCOME = "mtp_outcome"


def has_mtp(program: Program) -> bool:
    return COUNTS in program.ports.row_inputs


def trains_only_mtp(program: Program) -> bool:
    return all(tensor.name.startswith(MTP_PREFIX) for tensor in program.trained_tensors)


def row_inputs(row: Row) -> dict[str, np.ndarray]:
    """The head's inputs. It is scored at each place that has a target and follows a place with one."""
    (starts, ends), places = row.documents, np.arange(row.documents.shape[1], dtype=np.int32)
    has_target = (row.targets if row.whole_targets is None else row.whole_targets) != NO_TARGET
    drafted = np.flatnonzero(has_target[1:] & has_target[:-1]) + 1
    counts = np.bincount(row.inputs.get("sources", places)[drafted], minlength=len(row.tokens))
    return {
        COUNTS: counts.astype(np.float32),
        FOLLOWING: np.where(places + 1 < ends, places + 1, -1),
        PRECEDING: np.where(places > starts, places - 1, -1),
    }
