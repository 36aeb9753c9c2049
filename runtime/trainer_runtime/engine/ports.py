"""Writes rows and settings to a rank's ports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trainer_runtime.data import Row
from trainer_runtime.engine import mtp
from trainer_runtime.engine.tower import mark_images, own_places
from trainer_runtime.program import DROPOUT_KEYS, IS_IMAGE, POSITIONS, SETTINGS, TOKEN_COUNTS
from trainer_runtime.rank import Rank


def for_mean_loss(row: Row, num_targets: int, targets_per_token: int = 1) -> Row:
    """The row with the token weights that make an update's loss the mean over its `num_targets`."""
    weights = row.weight_inputs(1 / num_targets if num_targets else 0, targets_per_token)
    return replace(row, inputs=row.inputs | weights)


def write_row(rank: Rank, row: Row) -> None:
    """Writes a row to the ports, or this rank's part of it. Targets are shifted already, so none is lost."""
    job, ports, part = rank.program.job, rank.program.ports, own_places(rank)
    named = [(ports.row_inputs[name], values) for name, values in row.inputs.items()]
    if TOKEN_COUNTS in ports.row_inputs:
        named.append((ports.row_inputs[TOKEN_COUNTS], _token_counts(row)))
    if IS_IMAGE in ports.row_inputs:
        named.append((ports.row_inputs[IS_IMAGE], mark_images(row.images, job.seq_len)))
    if mtp.has_mtp(rank.program):
        named += [(ports.row_inputs[name], values) for name, values in mtp.row_inputs(row).items()]
    if DROPOUT_KEYS in ports.row_inputs and DROPOUT_KEYS not in row.inputs:  # only `train` draws any
        named.append((ports.row_inputs[DROPOUT_KEYS], np.zeros(job.seq_len, np.int32)))
    for port, values in [(ports.tokens, row.tokens), (ports.targets, row.targets), *named]:
        is_part = port.shape[0] * job.context_ranks == len(values) == job.seq_len
        rank.write(port, values[part.start : part.stop] if is_part else values)
    rank.write(ports.documents, row.documents)
    rank.write(
        ports.row_inputs[POSITIONS], np.broadcast_to(_positions(row), ports.row_inputs[POSITIONS].shape)
    )


def write_settings(rank: Rank, settings: Mapping[str, float]) -> None:
    """Writes SETTINGS by name, and zero for any that is left out."""
    values = [settings.get(name, 0) for name in SETTINGS]
    rank.write(rank.program.ports.settings, np.array(values, np.float64))


def _positions(row: Row) -> np.ndarray:
    """Each token's position in its document. Without images it is the same along every axis."""
    starts = row.documents[0]
    return np.arange(len(starts), dtype=np.int32) - starts if row.positions is None else row.positions


def _token_counts(row: Row) -> np.ndarray:
    """How many of the documents' tokens each place stands for: none for padding, and several if shared."""
    bounds = row.inputs.get("copy_bounds")
    counts = np.arange(len(row.tokens)) < row.num_tokens if bounds is None else np.diff(bounds)
    return counts.astype(np.float32)
