"""Loads a checkpoint into the ranks and verifies it on the way, so that the disk is read only once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trainer_runtime.checkpoints.manifest import STATE_PARTS, read_manifest
from trainer_runtime.checkpoints.reader import Checkpoint, verified_files, verify_together
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.first_rank import SharedError, first_failure
from trainer_runtime.rank import Rank
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.weights.shards import Part, TensorRange, held_spans


def load_checkpoint(rank: Rank, folder: Path, parts: Sequence[Part] = STATE_PARTS) -> None:
    """Loads and verifies a checkpoint. Every rank calls it.

    If it is damaged, every rank raises DamagedCheckpoint, and the devices are left partly loaded.
    """
    verified, failure = set[str](), None
    try:
        _load(rank, Checkpoint(folder), parts, verified)
    except (UserError, FileNotFoundError) as error:
        failure = str(error)
    if failure := first_failure(rank, failure):
        verify_together(rank, folder)  # damage may show as anything, and only the checksums can name it
        raise SharedError(failure)
    names = sorted(read_manifest(folder).files)
    marks = rank.exchange("".join("x" if name in verified else "-" for name in names))
    unread = [name for name, *by_rank in zip(names, *marks, strict=True) if "x" not in by_rank]
    verify_together(rank, folder, unread)


def _load(rank: Rank, checkpoint: Checkpoint, parts: Sequence[Part], verified: set[str]) -> None:
    """Loads this rank's ranges. Each file is verified just before, so its values come from the page cache."""
    checkpoint.check_trains_the_same(rank.program)
    spans = held_spans(rank.program, rank.index)
    ranges = [(part, span) for part in parts for span in spans]
    holders = [checkpoint.files_holding(span.name, span.start, span.stop, part) for part, span in ranges]
    needed = list(dict.fromkeys(name for names in holders for name in names))
    checks = verified_files(checkpoint.folder, checkpoint.manifest, needed, rank.heartbeat)

    def verified_ranges() -> Iterator[tuple[Part, TensorRange]]:
        for wanted, names in zip(ranges, holders, strict=True):
            while not verified.issuperset(names):
                verified.add(next(checks))
            yield wanted

    def read(wanted: tuple[Part, TensorRange]) -> np.ndarray:
        part, span = wanted
        return checkpoint.read(span.name, span.start, span.stop, part)

    task, total = f"Loading {checkpoint.folder.name}", sum(span.nbytes for _, span in ranges)
    with ProgressBar(task, total, rank.index == 0, rank.program.job.ranks) as progress:
        for (part, span), values in map_ahead(read, verified_ranges()):
            span.write(rank, part, values)
            progress.advance(values.nbytes)
            rank.heartbeat()
