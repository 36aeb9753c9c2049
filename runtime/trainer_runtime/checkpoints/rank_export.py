"""Exports the weights that the ranks hold on their devices, with the files shared out among the ranks.

Every rank holds a slice of every layer, and a file has one writer. So the files are written in rounds. Each
rank converts its slices of the round's files to their dtype, and hands them to the writers in files that are
never synced. Those are deleted as soon as they are read, so on one node they seldom leave the page cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from trainer_runtime.checkpoints.manifest import parse_range_key, range_key
from trainer_runtime.checkpoints.writer import spare_host_bytes
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.first_rank import SharedError, first_failure
from trainer_runtime.rank import Rank
from trainer_runtime.system.commands import describe_os_error
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.weights.export import ExportRange, round_for_export, write_side_files, write_weight_file
from trainer_runtime.weights.layout import WeightFile, Weights
from trainer_runtime.weights.shards import TensorRange, held_spans
from trainer_runtime.weights.tensor_files import TensorFile, tensor_header, write_tensor_file


def export_from_ranks(rank: Rank, source: Weights, folder: Path) -> None:
    """Writes the ranks' weights in `source`'s layout. Every rank calls it, and a failure is a SharedError."""
    _RankExport(rank, source, folder).write()


class _RankExport:
    def __init__(self, rank: Rank, source: Weights, folder: Path) -> None:
        self._rank, self._source, self._folder = rank, source, folder
        self._files = source.layout.files
        self._failure: str | None = None
        self._spans: dict[str, list[TensorRange]] = defaultdict(list)
        for span in held_spans(rank.program, rank.index):
            self._spans[span.name].append(span)

    def write(self) -> None:
        rank, writers = self._rank, self._choose_writers()
        numbers = range(len(self._files))
        writer_of = [writers[number % len(writers)] for number in numbers]
        own_bytes = sum(self._files[number].nbytes for number in numbers if writer_of[number] == rank.index)
        with ProgressBar(
            "Exporting", own_bytes, rank.index == 0, min(len(writers), len(numbers))
        ) as progress:
            for first in numbers[:: len(writers)]:
                this_round = numbers[first : first + len(writers)]
                with self._noting_failure():
                    for number in this_round:
                        if writer_of[number] != rank.index:
                            self._hand_over(number)
                self._agree()
                with self._noting_failure():
                    for number in this_round:
                        if writer_of[number] == rank.index:
                            self._write_file(number, progress)
        if rank.index == 0:
            with self._noting_failure():
                write_side_files(self._source, self._folder)
        self._agree()

    def _choose_writers(self) -> list[int]:
        """All ranks, or as many as have the host memory for a file each, spread over the nodes."""
        spare = self._rank.exchange(spare_host_bytes(self._rank))
        largest = max(1, *(file.nbytes for file in self._files))
        count = min(max(min(spare) * len(spare) // largest, 1), len(spare))
        return [number * len(spare) // count for number in range(count)]

    def _hand_over(self, number: int) -> None:
        ranges = [
            (tensor_header(range_key("master", tensor.name, start), tensor.dtype, values.shape), values)
            for tensor, start, values in self._own_ranges(number)
        ]
        write_tensor_file(self._hand_over_path(number, self._rank.index), ranges)

    def _write_file(self, number: int, progress: ProgressBar) -> None:
        rank = self._rank
        others = [index for index in range(rank.program.job.ranks) if index != rank.index]
        ranges = chain(self._own_ranges(number), *(self._take_over(number, index) for index in others))
        write_weight_file(self._source, self._files[number], ranges, self._folder, rank.heartbeat, progress)

    def _own_ranges(self, number: int) -> Iterator[ExportRange]:
        unrounded = self._own_masters(self._files[number])
        for (tensor, start, _), values in map_ahead(lambda it: round_for_export(it[0], it[2]), unrounded):
            self._rank.heartbeat()
            yield tensor, start, values

    def _own_masters(self, file: WeightFile) -> Iterator[ExportRange]:
        """What this rank holds of a file's tensors. Each span is read once, however many experts it has."""
        layout, in_file = self._source.layout, {tensor.name for tensor in file.tensors}
        names = dict.fromkeys(layout.trained[it.name] for it in file.tensors if it.name in layout.trained)
        for span in chain.from_iterable(self._spans[name] for name in names):
            places = layout.locate(span.name, span.start, span.stop)
            if wanted := [(it, place) for place in places for it in place.copies if it.name in in_file]:
                values = span.read(self._rank, "master")
                for tensor, (_, start, stop, origin) in wanted:
                    yield tensor, start, values[origin + start - span.start : origin + stop - span.start]

    def _take_over(self, number: int, giver: int) -> Iterator[ExportRange]:
        tensors = {tensor.name: tensor for tensor in self._files[number].tensors}
        handed = TensorFile(path := self._hand_over_path(number, giver))
        for key, header in handed.tensors.items():
            _, name, start = parse_range_key(key)
            yield tensors[name], start, handed.read_stored(key, 0, header.size)
        del handed  # on NFS, deleting an open file leaves a stub in the folder
        path.unlink()

    def _hand_over_path(self, number: int, giver: int) -> Path:
        return self._folder / f".file-{number}-from-rank-{giver}.safetensors"

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Keeps a failure for `_agree`, where even a rank that has failed must meet the others."""
        try:
            yield
        except UserError as error:
            self._failure = self._failure or str(error)
        except OSError as error:
            self._failure = self._failure or describe_os_error(error)
        except MemoryError:
            self._failure = self._failure or "The host has too little memory for one of the model's files."

    def _agree(self) -> None:
        if failure := first_failure(self._rank, self._failure):
            raise SharedError(failure)
