"""Writes one checkpoint from all ranks, behind the training, and commits it atomically."""

from __future__ import annotations

import hashlib
import json
import math
import socket
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from trainer_runtime.checkpoints.manifest import (
    CARRIED_FILE,
    CARRIED_PREFIX,
    MANIFEST_FILE,
    SHARD_PREFIX,
    SIDE_FOLDER,
    STATE_PARTS,
    Manifest,
    Score,
    StoredPart,
    range_key,
)
from trainer_runtime.devices.peers import RunEnded
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.first_rank import SharedError, on_first_rank
from trainer_runtime.program import Program
from trainer_runtime.rank import Rank
from trainer_runtime.system import durable_files
from trainer_runtime.system.commands import describe_os_error
from trainer_runtime.system.free_memory import free_host_bytes
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.weights.layout import Weights, read_whole_carried
from trainer_runtime.weights.shards import Part, TensorRange, held_spans
from trainer_runtime.weights.tensor_files import TensorFile, TensorHeader, tensor_header, write_tensor_file

# No tensor file is larger, but for its header, or for a single carried tensor that is.
FILE_BYTES = 256 << 20
# While one thread waits for the disk, the others fill the page cache and compute checksums.
_WRITING_THREADS = 4
# The share of a host's free memory that its ranks may fill with state that is waiting for the disk.
_MEMORY_SHARE = 0.5

Chunk = TypeVar("Chunk", bound=Sized)


class Backlog(Generic[Chunk]):
    """Chunks on their way to other threads. It holds at most `capacity` bytes, or else one chunk."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._bytes = capacity, 0
        self._chunks: deque[Chunk] = deque()
        self._closed = False
        self._changed = threading.Condition()

    def put(self, chunk: Chunk) -> bool:
        """Waits for room. False when the other side has given up."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or not self._chunks or self._bytes + len(chunk) <= self._capacity
            )
            if self._closed:
                return False
            self._chunks.append(chunk)
            self._bytes += len(chunk)
            self._changed.notify_all()
            return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Chunk]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._chunks)
                if not self._chunks:
                    return
                chunk = self._chunks.popleft()
                self._bytes -= len(chunk)
                self._changed.notify_all()
            yield chunk


@dataclass(frozen=True)
class _UnwrittenFile:
    name: str
    headers: list[TensorHeader]
    arrays: list[np.ndarray] | None  # None for carried tensors, which the writing thread reads

    def __len__(self) -> int:
        return sum(array.nbytes for array in self.arrays or ())


class PendingCheckpoint:
    """A checkpoint that is being written. Every rank creates one and calls its methods at the same points.

    Creating it copies the state off the device, so training may go on. That waits for the disk only
    where the state is larger than the host memory that it may use.
    """

    def __init__(
        self,
        rank: Rank,
        folder: Path,
        source: Weights,
        progress: dict[str, Any],
        recipe: dict[str, Any],
        parts: Sequence[Part] = STATE_PARTS,
        remembered: dict[str, Any] | None = None,
        score: Score | None = None,
        reference: Sequence[np.ndarray] | None = None,
    ) -> None:
        """`reference` holds the values that a run began with, for each of the rank's `held_spans`."""
        self.folder = folder
        self._rank, self._source, self._progress, self._recipe = rank, source, progress, recipe
        self._remembered, self._score = remembered or {}, score
        self._files: dict[str, dict[str, int]] = {}
        self._failure: str | None = None
        self._staging = durable_files.unfinished(folder)
        spans, ranks = held_spans(rank.program, rank.index), rank.program.job.ranks
        ranges: dict[TensorHeader, Callable[[], np.ndarray]] = {
            _range_header(part, span): partial(span.read, rank, part) for part in parts for span in spans
        }
        for span, values in zip(spans, reference or (), strict=False):
            ranges[_range_header("reference", span)] = values.view
        # A checkpoint takes along all that an export needs, since the source may be gone by then.
        carried = list(enumerate(_cut_into_files(source.layout.carried)))[rank.index :: ranks]
        total = sum(it.nbytes for it in ranges) + sum(it.nbytes for _, headers in carried for it in headers)
        self._shown = ProgressBar(f"Saving {folder.name}", total, rank.index == 0, ranks)

        spare = spare_host_bytes(rank)
        count = min(max(spare // (2 * FILE_BYTES), 1), _WRITING_THREADS)
        self._backlog = Backlog[_UnwrittenFile](spare - (count + 1) * FILE_BYTES)
        self._threads = [
            threading.Thread(target=self._work, args=[number], name="checkpoint writer", daemon=True)
            for number in range(count)
        ]
        self._writers = threading.Barrier(count, action=self._shown.close)
        for thread in self._threads:
            thread.start()
        try:
            for number, headers in enumerate(_cut_into_files(ranges)):
                arrays = [ranges[header]() for header in headers]
                name = f"{SHARD_PREFIX}{number * ranks + rank.index:05}.safetensors"
                if not self._backlog.put(_UnwrittenFile(name, headers, arrays)):
                    break
                rank.heartbeat()
            for number, headers in carried:
                name = f"{CARRIED_PREFIX}-{number:05}.safetensors" if number else CARRIED_FILE
                self._backlog.put(_UnwrittenFile(name, headers, None))
        finally:
            self._backlog.close()

    def written(self) -> bool:
        """Whether `commit` would not have to wait."""
        return not any(self._rank.exchange(any(thread.is_alive() for thread in self._threads)))

    def commit(self, publish: Callable[[Path], None] = durable_files.publish) -> None:
        """Waits for every rank's files, and then has `publish` give the checkpoint its real name.

        A failure is a SharedError, and harms neither earlier checkpoints nor the devices' state.
        """
        for thread in self._threads:
            thread.join()
        reports = self._rank.exchange({"failure": self._failure, "files": self._files})
        try:
            on_first_rank(self._rank, lambda: self._publish(reports, publish))
        except SharedError as error:
            on_first_rank(self._rank, lambda: durable_files.remove(durable_files.unfinished(self.folder)))
            raise SharedError(f"Could not save {self.folder}. {error}") from error

    def _publish(self, reports: list[dict[str, Any]], publish: Callable[[Path], None]) -> None:
        files: dict[str, dict[str, int]] = {}
        for report in reports:
            if report["failure"]:
                raise UserError(report["failure"])
            files |= report["files"]
        files = dict(sorted(files.items()))
        fingerprint = hashlib.sha256(json.dumps(files).encode()).hexdigest()
        manifest = Manifest(
            self._progress,
            self._recipe,
            self._source.layout,
            files,
            self._remembered,
            self._score,
            fingerprint,
        )
        durable_files.write_file(durable_files.unfinished(self.folder) / MANIFEST_FILE, [manifest.encode()])
        publish(self.folder)

    def _work(self, thread_number: int) -> None:
        failure: str | None = "The writer stopped unexpectedly."
        try:
            for file in self._backlog:
                if self._failure is None:
                    self._write_tensors(file)
            if self._rank.index == thread_number == 0:
                self._write_side_files()
            failure = None
        except OSError as error:
            failure = describe_os_error(error)
        except (UserError, RunEnded) as error:  # a heartbeat hears of another rank's fault
            failure = str(error)
        finally:
            if failure:
                self._failure = self._failure or failure
                self._backlog.close()
            self._writers.wait()  # the last to come ends the bar, whether or not a commit follows

    def _write_tensors(self, file: _UnwrittenFile) -> None:
        path = self._staging / file.name
        arrays = file.arrays or [read_whole_carried(self._source, header) for header in file.headers]
        write_tensor_file(path, zip(file.headers, arrays, strict=True))
        checksum = _checksum(path, {it.name: array for it, array in zip(file.headers, arrays, strict=True)})
        durable_files.sync(path, keep_cached=False)  # it would crowd out the data, and may never be read
        self._files[file.name] = {"bytes": path.stat().st_size, "crc32": checksum}
        self._shown.advance(sum(header.nbytes for header in file.headers))
        self._rank.heartbeat()

    def _write_side_files(self) -> None:
        for name, contents in self._source.side_files.items():
            durable_files.write_file(self._staging / SIDE_FOLDER / name, [contents], self._rank.heartbeat)
            self._files[f"{SIDE_FOLDER}/{name}"] = {"bytes": len(contents), "crc32": zlib.crc32(contents)}


def checkpoint_bytes(program: Program, source: Weights | None) -> int:
    """The size of a checkpoint. Without the `source`, it leaves out the carried tensors and side files."""
    state = 4 * len(STATE_PARTS) * sum(math.prod(tensor.shape) for tensor in program.trained_tensors)
    if source is None:
        return state
    return state + sum(it.nbytes for it in source.layout.carried) + sum(map(len, source.side_files.values()))


def spare_host_bytes(rank: Rank) -> int:
    """The host memory that this rank may fill with what it is about to write. Every rank calls it."""
    available, host = free_host_bytes() or 0, socket.gethostname()
    return int(available * _MEMORY_SHARE) // rank.exchange(host).count(host)


def _range_header(part: StoredPart, span: TensorRange) -> TensorHeader:
    return tensor_header(range_key(part, span.name, span.start), "F32", (span.stop - span.start,))


def _cut_into_files(headers: Iterable[TensorHeader]) -> list[list[TensorHeader]]:
    files: list[list[TensorHeader]] = []
    room = -1
    for header in headers:
        if header.nbytes > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(header)
        room -= header.nbytes
    return files


def _checksum(path: Path, arrays: dict[str, np.ndarray]) -> int:
    """The CRC-32 of a file that was just written from `arrays`, of which only the header is read back."""
    written = TensorFile(path)
    with path.open("rb") as file:
        checksum = zlib.crc32(file.read(written.header_bytes))
    for name in written.tensors:
        checksum = zlib.crc32(arrays[name].data, checksum)
    return checksum
