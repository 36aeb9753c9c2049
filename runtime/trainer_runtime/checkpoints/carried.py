"""Keeps a run's own copy of the tensors that it does not train, and that its checkpoints and export need."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer_runtime.hosting.first_rank import SharedError, first_failure
from trainer_runtime.rank import Rank
from trainer_runtime.system import durable_files
from trainer_runtime.system.commands import describe_os_error
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.weights.layout import Weights, WrappedWeights
from trainer_runtime.weights.tensor_files import CHUNK_BYTES


class WithCopiedTensors(WrappedWeights):
    """A source whose carried tensors are read from a copy in `folder`, which all ranks write together."""

    def __init__(self, rank: Rank, source: Weights, folder: Path) -> None:
        super().__init__(source)
        self._paths = {it.name: folder / str(number) for number, it in enumerate(source.layout.carried)}

        def write(name: str) -> None:
            durable_files.write_file(self._paths[name], source.read_carried(name), rank.heartbeat)

        _copy_share(rank, source, write)

    def read_carried(self, name: str) -> Iterator[bytes]:
        with self._paths[name].open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk


class WithPrivateShare(WrappedWeights):
    """A source of which this rank can read its own share of the carried tensors, from a temporary file.

    It needs no folder that all ranks see, and the file has no name, so it goes however the process ends.
    """

    def __init__(self, rank: Rank, source: Weights) -> None:
        super().__init__(source)
        self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._chunks: dict[str, range] = {}

        def write(name: str) -> None:
            start = file.tell()
            for chunk in source.read_carried(name):
                file.write(chunk)
                rank.heartbeat()
            file.flush()
            self._chunks[name] = range(start, file.tell(), CHUNK_BYTES)

        try:
            _copy_share(rank, source, write)
        except SharedError as error:
            raise SharedError(
                f"Could not copy the model's untrained tensors into {tempfile.gettempdir()}. {error} "
                "TMPDIR may name another folder."
            ) from error

    def read_carried(self, name: str) -> Iterator[bytes]:
        for start in (chunks := self._chunks[name]):
            yield os.pread(self._file.fileno(), min(chunks.step, chunks.stop - start), start)


def _copy_share(rank: Rank, source: Weights, write: Callable[[str], None]) -> None:
    """Calls `write` for this rank's share of the carried tensors. Every rank calls it, and all fail alike."""
    ranks, failure = rank.program.job.ranks, None
    share = source.layout.carried[rank.index :: ranks]
    total = sum(tensor.nbytes for tensor in share)
    with ProgressBar("Copying the untrained tensors", total, rank.index == 0, ranks) as progress:
        try:
            for tensor in share:
                write(tensor.name)
                progress.advance(tensor.nbytes)
        except OSError as error:
            failure = describe_os_error(error)
    if failure := first_failure(rank, failure):
        raise SharedError(failure)
