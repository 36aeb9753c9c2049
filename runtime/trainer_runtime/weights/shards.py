"""Moves ranges of named tensors into and out of one rank's flat shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from trainer_runtime.program import CheckpointTensor, ParameterGroup, Program
from trainer_runtime.rank import FILL_BYTES, Filling, Rank
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.tensor import ITEM_BYTES, Tensor
from trainer_runtime.weights.tensor_files import CHUNK_BYTES, joined

Part = Literal["master", "first_moment", "second_moment", "gradient"]
# (tensor name, start, stop) -> float32 values
RangeReader = Callable[[str, int, int], np.ndarray]
# (tensor name, start, a vector of any float dtype to fill)
RangeFiller = Callable[[str, int, np.ndarray], None]

SPAN_ELEMENTS = CHUNK_BYTES // 4


class Run(NamedTuple):
    """Elements of a tensor, from `first` on, and the part of a flat buffer that takes them."""

    name: str
    first: int
    place: Tensor


@dataclass
class TensorRange:
    """Elements [start, stop) of a flattened tensor, all held by one rank, and few enough to move at once."""

    name: str
    start: int
    stop: int
    group: ParameterGroup
    runs: list[tuple[int, int]]  # where they lie in the shard, in order: (start, stop) there

    @property
    def nbytes(self) -> int:
        return 4 * (self.stop - self.start)

    def read(self, rank: Rank, part: Part) -> np.ndarray:
        shard = getattr(self.group, part)
        return joined([rank.read(shard.columns(start, stop)) for start, stop in self.runs])

    def write(self, rank: Rank, part: Part, values: np.ndarray) -> None:
        shard = getattr(self.group, part)
        for start, stop in self.runs:
            rank.write(shard.columns(start, stop), values[: stop - start])
            values = values[stop - start :]


def held_spans(program: Program, rank_index: int) -> list[TensorRange]:
    groups = {group.name: group for group in program.groups}
    spans: list[TensorRange] = []
    for tensor in program.trained_tensors:
        group, span = groups[tensor.group], None
        for position, start, stop in held_runs(tensor, group.master.size, rank_index, SPAN_ELEMENTS):
            if span is None or span.stop != position or position + stop - start - span.start > SPAN_ELEMENTS:
                spans.append(span := TensorRange(tensor.name, position, position, group, []))
            span.runs.append((start, stop))
            span.stop += stop - start
    return spans


def fill_masters(rank: Rank, read_into: RangeFiller) -> None:
    """Loads what this rank holds of the trained weights. Padding stays zero."""
    program = rank.program
    masters = {group.name: group.master for group in program.groups}
    runs = [run for it in program.trained_tensors for run in runs_into(masters[it.group], it, rank.index)]
    total = sum(run.place.row_bytes for run in runs)
    with ProgressBar("Loading, as fp32", total, rank.index == 0, program.job.ranks) as progress:
        fill_runs(rank, runs, lambda run, out: read_into(run.name, run.first, out), progress)


def fill_runs(
    rank: Rank, runs: Iterable[Run], make: Callable[[Run, np.ndarray], None], progress: ProgressBar
) -> None:
    """Writes each run with the values that `make` puts in place, from several threads."""

    def filling(run: Run) -> Filling:
        def put(out: np.ndarray) -> None:
            make(run, out)
            progress.advance(out.nbytes)

        return run.place, put

    rank.fill(map(filling, runs))


def runs_into(shard: Tensor, tensor: CheckpointTensor, shard_index: int) -> Iterator[Run]:
    """What a shard holds of a tensor, in runs that `Rank.fill` takes."""
    for first, start, stop in held_runs(
        tensor, shard.size, shard_index, FILL_BYTES // ITEM_BYTES[shard.dtype]
    ):
        yield Run(tensor.name, first, shard.columns(start, stop))


def held_runs(
    tensor: CheckpointTensor, shard_size: int, rank_index: int, longest: int
) -> Iterator[tuple[int, int, int]]:
    """A rank's runs of a tensor, in its order: (position in it, start in the shard, stop in the shard)."""
    for piece in sorted(tensor.pieces, key=lambda piece: piece.tensor_start):
        first = piece.group_start - rank_index * shard_size
        end = min(first + piece.length, shard_size)
        for start in range(max(first, 0), end, longest):
            yield piece.tensor_start + start - first, start, min(start + longest, end)
