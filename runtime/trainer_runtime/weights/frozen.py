"""Weights that a build does not train: loading them, and passing them to checkpoints as they were."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, pairwise

import numpy as np

from trainer_runtime.program import CheckpointTensor, FrozenGroup, Program
from trainer_runtime.rank import Rank
from trainer_runtime.system.parallel import map_ahead, reading_threads
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.tensor import LARGEST_E4M3, NUMPY_DTYPES, Tensor
from trainer_runtime.weights.layout import Weights, WrappedWeights, read_stored
from trainer_runtime.weights.shards import SPAN_ELEMENTS, RangeFiller, Run, fill_runs, runs_into
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, largest_magnitude

_LOOK_UP_ELEMENTS = 1 << 17  # at a time, so that NumPy's copy of them as indices stays in the cache


def fill_frozen(rank: Rank, read_into: RangeFiller) -> None:
    """Loads what this rank holds of the frozen groups. Every rank calls it."""
    groups = {group.name: group for group in rank.program.frozen}
    # Each group's runs, with the number of the scale that covers them.
    runs: dict[str, dict[Run, int]] = {name: {} for name in groups}
    for tensor in rank.program.model.tensors:
        if group := groups.get(tensor.group):
            runs[group.name] |= _runs_by_scale(group, tensor, rank.index * group.sharded)
    total = sum(run.place.row_bytes for run in chain(*runs.values()))
    rounded = [(group, group.scale) for group in groups.values() if group.scale and group.is_in_e4m3]
    room = np.empty(max((group.weights.size for group, _ in rounded), default=0), NUMPY_DTYPES["bf16"])
    with ProgressBar("Loading the frozen weights", total, rank.index == 0) as progress:
        unrounded = [group for group in groups.values() if not group.is_in_e4m3]
        _fill_as_stored(rank, unrounded, runs, read_into, progress)
        for group, scale_port in rounded:
            _fill_in_e4m3(rank, group.weights, scale_port, runs[group.name], read_into, room, progress)


def e4m3_scale(largest: float) -> float:
    """The least power of two that brings a magnitude within E4M3's range, or NaN if none does."""
    if not math.isfinite(largest):
        return math.nan
    return 2.0 ** math.ceil(math.log2(max(largest / LARGEST_E4M3, 2.0**-126)))


def _runs_by_scale(group: FrozenGroup, tensor: CheckpointTensor, shard: int) -> Iterator[tuple[Run, int]]:
    """A tensor's runs, cut where one expert's scale gives way to the next, with each one's number."""
    per_scale = math.prod(tensor.shape) // (group.scale.size if group.scale else 1)
    for name, first, place in runs_into(group.weights, tensor, shard):
        for begin, end in pairwise(
            [0, *range(per_scale - first % per_scale, place.size, per_scale), place.size]
        ):
            yield Run(name, first + begin, place.columns(begin, end)), (first + begin) // per_scale


def _fill_as_stored(
    rank: Rank,
    groups: Sequence[FrozenGroup],
    runs: Mapping[str, Mapping[Run, int]],
    read_into: RangeFiller,
    progress: ProgressBar,
) -> None:
    """Reads groups straight into their places, and finds the scales of those that steps round to E4M3."""
    scaled = {run for group in groups if group.scale for run in runs[group.name]}
    magnitudes: dict[Run, float] = {}

    def read(run: Run, out: np.ndarray) -> None:
        read_into(run.name, run.first, out)
        if run in scaled:
            magnitudes[run] = largest_magnitude(out)

    fill_runs(rank, (run for group in groups for run in runs[group.name]), read, progress)
    for group in groups:
        if group.scale:
            largest = np.zeros(group.scale.size)
            for run, number in runs[group.name].items():
                largest[number] = np.maximum(largest[number], magnitudes[run])  # which passes a NaN on
            rank.write(group.scale, np.array(list(map(e4m3_scale, largest)), np.float32))


def _fill_in_e4m3(
    rank: Rank,
    weights: Tensor,
    scale_port: Tensor,
    runs: dict[Run, int],
    read_into: RangeFiller,
    room: np.ndarray,
    progress: ProgressBar,
) -> None:
    """Reads a group into `room` as bf16, and rounds it to the nearest under the ranks' common scales."""

    def held(run: Run) -> np.ndarray:
        return room[run.place.offset - weights.offset :][: run.place.size]

    def read(run: Run) -> float:
        read_into(run.name, run.first, held(run))
        return largest_magnitude(held(run))

    def round_into(run: Run, out: np.ndarray) -> None:
        table, bits, rounded = tables[runs[run]], held(run).view(np.uint16), out.view(np.uint8)
        for start in range(0, bits.size, _LOOK_UP_ELEMENTS):
            part = slice(start, start + _LOOK_UP_ELEMENTS)
            table.take(bits[part], out=rounded[part], mode="wrap")  # the default mode copies `out`

    largest = [0.0] * scale_port.size
    for run, magnitude in map_ahead(read, runs, reading_threads(rank.program.job.ranks), ahead=len(runs)):
        largest[runs[run]] = max(largest[runs[run]], magnitude)
        rank.heartbeat()
    scales = [e4m3_scale(magnitude) for magnitude in np.max(rank.exchange(largest), axis=0)]
    tables = list(map(_e4m3_table, scales))
    rank.write(scale_port, np.array(scales, np.float32))
    fill_runs(rank, runs, round_into, progress)


@cache
@np.errstate(all="ignore")
def _e4m3_table(scale: float) -> np.ndarray:
    """The E4M3 bits of every bf16 value over `scale`. A look-up is far faster than a conversion."""
    every_value = np.arange(1 << 16, dtype=np.uint16).view(NUMPY_DTYPES["bf16"]).astype(np.float32)
    return (every_value / np.float32(scale)).astype(NUMPY_DTYPES["e4m3"]).view(np.uint8)


class PartlyFrozenWeights(WrappedWeights):
    """The source of a `--freeze` build. Its frozen tensors count as carried, so exports keep their bits."""

    def __init__(self, base: Weights, program: Program) -> None:
        super().__init__(base)
        ours = {tensor.name for tensor in program.trained_tensors}
        trained = {stored: name for stored, name in base.layout.trained.items() if name in ours}
        self.layout = replace(base.layout, trained=trained)
        self._headers = {tensor.name: tensor for tensor in base.layout.tensors}

    def read_carried(self, name: str) -> Iterator[bytes]:
        if name not in self.base.layout.trained:
            yield from self.base.read_carried(name)
            return
        tensor = self._headers[name]
        for start in range(0, tensor.size, SPAN_ELEMENTS):
            values = read_stored(self.base, tensor, start, min(start + SPAN_ELEMENTS, tensor.size))
            yield values.astype(FLOAT_DTYPES[tensor.dtype], copy=False).tobytes()
