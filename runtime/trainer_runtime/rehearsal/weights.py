"""Fills a rank's shards with weights of the right scales, far faster than drawing every one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from trainer_runtime.program import CheckpointTensor, Initialiser
from trainer_runtime.rehearsal.lone_rank import LoneRank
from trainer_runtime.tensor import NUMPY_DTYPES, Tensor
from trainer_runtime.weights.frozen import e4m3_scale
from trainer_runtime.weights.scratch import RandomWeights

# Drawn on the host and then repeated on the device. A prime, so that a matrix's rows do not repeat.
DRAWN_ELEMENTS = 250_007
_TRAINED_ADAPTER = Initialiser("normal", 0.0, 0.02)
_WIDEST_DRAW = 8  # in standard deviations


@dataclass
class _Run:
    """Neighbouring elements of a shard that share an initialiser, which is `tensor`'s."""

    start: int
    stop: int
    tensor: CheckpointTensor


def fill_weights(rank: LoneRank, seed: int) -> None:
    program, by_group = rank.program, defaultdict(list)
    # An adapter's B starts as zeros, which would hide its term from `check`.
    adapters = (replace(tensor, initialiser=_TRAINED_ADAPTER) for tensor in program.model.adapters)
    tower, tower_groups = (program.tower.tensors, program.tower.groups) if program.tower else ((), ())
    model = replace(program.model, tensors=(*program.model.tensors, *adapters, *tower))
    weights = RandomWeights(model, seed)
    for tensor in model.tensors:
        by_group[tensor.group].append(tensor)
    flats: list[tuple[str, Tensor, Tensor | None]] = [(g.name, g.master, None) for g in program.groups]
    for name, flat, scale_port in flats + [
        (g.name, g.weights, g.scale) for g in (*program.frozen, *tower_groups)
    ]:
        for run in _runs(by_group[name], flat.size):
            shard = flat.columns(run.start, run.stop)
            filled = min(DRAWN_ELEMENTS, shard.size)
            values = weights.read(run.tensor.name, 0, filled)
            if scale_port:  # such a group holds only matrices, which share their initialiser
                scale = e4m3_scale(_WIDEST_DRAW * run.tensor.initialiser.b)
                rank.write(scale_port, np.full(scale_port.size, scale, np.float32))
                values /= scale if flat.dtype == "e4m3" else 1
            rank.write(shard.columns(0, filled), values.astype(NUMPY_DTYPES[flat.dtype], copy=False))
            while count := min(filled, shard.size - filled):
                rank.copy(shard.columns(0, count), shard.columns(filled, filled + count))
                filled += count
    if program.ports.adapter_scale:
        rank.write(program.ports.adapter_scale, np.ones(1, np.float32))


def _runs(tensors: Iterable[CheckpointTensor], shard_size: int) -> list[_Run]:
    pieces = [
        (piece, tensor) for tensor in tensors for piece in tensor.pieces if piece.group_start < shard_size
    ]
    runs: list[_Run] = []
    for piece, tensor in sorted(pieces, key=lambda pair: pair[0].group_start):
        stop = min(piece.group_start + piece.length, shard_size)
        if runs and (runs[-1].stop, runs[-1].tensor.initialiser) == (piece.group_start, tensor.initialiser):
            runs[-1].stop = stop
        else:
            runs.append(_Run(piece.group_start, stop, tensor))
    return runs
