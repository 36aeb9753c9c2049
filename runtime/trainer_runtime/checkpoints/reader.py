"""Verifies a checkpoint and reads it, whatever number of ranks wrote it."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer_runtime.checkpoints.manifest import (
    CARRIED_PREFIX,
    SHARD_PREFIX,
    SIDE_FOLDER,
    DamagedCheckpoint,
    Manifest,
    StoredPart,
    parse_range_key,
    read_manifest,
)
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.first_rank import first_failure
from trainer_runtime.program import MTP_PREFIX, Model, Program
from trainer_runtime.rank import Rank
from trainer_runtime.system.durable_files import Heartbeat, no_heartbeat
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.weights.experts import place_in_stack
from trainer_runtime.weights.export import round_for_export
from trainer_runtime.weights.layout import INDEX_FILE, Layout
from trainer_runtime.weights.matching import check_config, check_shapes, match_names
from trainer_runtime.weights.peft_format import ADAPTER_CONFIG_FILE, ADAPTER_SIDE_FILES
from trainer_runtime.weights.shards import SPAN_ELEMENTS
from trainer_runtime.weights.side_files import is_side_file
from trainer_runtime.weights.tensor_files import CHUNK_BYTES, TensorFile, joined

# Enough to keep the disk busy while most of them are computing checksums.
_VERIFYING_THREADS = 8
_OTHER_SIDE_FILES = (INDEX_FILE, *ADAPTER_SIDE_FILES)
_OPEN_SHARDS = 4


def verify(
    folder: Path,
    reader: int = 0,
    readers: int = 1,
    heartbeat: Heartbeat = no_heartbeat,
    names: Sequence[str] | None = None,
) -> None:
    """Checks lengths and checksums, by default of every file. Several readers, from 0, share the files out.

    A file that merely cannot be read just now is an OSError, and no verdict on the checkpoint.
    """
    manifest = read_manifest(folder)
    share = sorted(manifest.files if names is None else names)[reader::readers]
    total = sum(manifest.files[name]["bytes"] for name in share)
    with ProgressBar(f"Verifying {folder.name}", total, reader == 0, readers) as progress:
        for name in verified_files(folder, manifest, share, heartbeat):
            progress.advance(manifest.files[name]["bytes"])


def verify_together(rank: Rank, folder: Path, names: Sequence[str] | None = None) -> None:
    """Verifies a checkpoint with its files shared among the ranks, which all raise the same error."""
    cause = None
    try:
        verify(folder, rank.index, rank.program.job.ranks, rank.heartbeat, names)
    except DamagedCheckpoint as damage:
        cause = damage.cause
    if cause := first_failure(rank, cause):
        raise DamagedCheckpoint(folder, cause)


def verified_files(
    folder: Path, manifest: Manifest, names: Iterable[str], heartbeat: Heartbeat
) -> Iterator[str]:
    """Gives each name once its file has proved whole, while the next few are being checked."""

    def check(name: str) -> None:
        path, expected = folder / name, manifest.files[name]
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise DamagedCheckpoint(folder, f"{name} is missing") from None
        if size != expected["bytes"]:
            raise DamagedCheckpoint(folder, f"{name} has {size:,} bytes, not {expected['bytes']:,}")
        checksum, buffer = 0, np.empty(min(CHUNK_BYTES, size), np.uint8).data
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                checksum = zlib.crc32(buffer[:count], checksum)
                heartbeat()
        if checksum != expected["crc32"]:
            raise DamagedCheckpoint(folder, f"{name} does not match its checksum")

    return (name for name, _ in map_ahead(check, names, _VERIFYING_THREADS))


class _StoredRange(NamedTuple):
    start: int
    stop: int
    file: str
    key: str


class Checkpoint:
    """Reads a checkpoint as `Weights`, without its source model or a Program. Opening does not verify it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest = read_manifest(folder)
        self.layout = manifest.layout
        self.fingerprint = manifest.fingerprint
        self.side_files = {
            name: (folder / SIDE_FOLDER / name).read_bytes()
            for name in manifest.side_file_names
            if is_side_file(name) or name in _OTHER_SIDE_FILES  # people publish exports
        }
        # These stay open, since a run may prune the checkpoint that it takes its carried tensors from.
        carried = [TensorFile(folder / name) for name in manifest.files if name.startswith(CARRIED_PREFIX)]
        self._carried = {name: file for file in carried for name in file.tensors}
        self._frozen = Layout((), {})  # the carried tensors that a Program has
        # Of the shards there may be more than a process can have open.
        self._open_shard = lru_cache(_OPEN_SHARDS)(lambda name: TensorFile(folder / name))

    @cached_property
    def _ranges(self) -> dict[tuple[str, str], list[_StoredRange]]:
        """The stored ranges of each part of each tensor, in the tensor's order."""
        ranges = defaultdict(list)
        for file in (name for name in self.manifest.files if name.startswith(SHARD_PREFIX)):
            for key, header in TensorFile(self.folder / file).tensors.items():
                try:
                    part, name, start = parse_range_key(key)
                except ValueError:
                    raise DamagedCheckpoint(self.folder, f"{file} holds a misnamed range") from None
                if header.dtype != "F32":
                    raise DamagedCheckpoint(self.folder, f"{file} holds a range that is not F32")
                ranges[part, name].append(_StoredRange(start, start + header.size, file, key))
        return {key: sorted(stored) for key, stored in ranges.items()}

    def check_fits(self, model: Model) -> None:
        """Checks the checkpoint against `model`, and makes the tensors that it left frozen readable.

        A multi-token prediction head that it trained, and that `model` lacks, is carried from then on.
        """
        check_config(model, self.folder / SIDE_FOLDER)
        layout, ours = self.manifest.layout, {tensor.name for tensor in model.tensors}
        trained = {at: it for at, it in layout.trained.items() if it in ours or not it.startswith(MTP_PREFIX)}
        frozen = match_names(model, layout.carried, self.folder) if ours - {*trained.values()} else {}
        self._frozen, self.layout = replace(layout, trained=frozen), replace(layout, trained=trained | frozen)
        check_shapes(model, self.layout, self.folder)

    def check_trains_the_same(self, program: Program) -> None:
        """Checks that the Program trains just the tensors that the checkpoint holds the state of."""
        if ADAPTER_CONFIG_FILE not in self.side_files:
            self.check_fits(program.model)
        if self.manifest.layout.shapes != {
            tensor.name: tuple(tensor.shape) for tensor in program.trained_tensors
        }:
            raise UserError(
                f"{self.folder} trains other tensors than this trainer does. Build it with that run's "
                "--lora-r, --lora-target-modules, --freeze or --train-mtp, or choose another --output-dir."
            )

    def files_holding(self, name: str, start: int, stop: int, part: StoredPart) -> list[str]:
        return [stored.file for stored, _, _ in self._find(name, start, stop, part)]

    def read(self, name: str, start: int, stop: int, part: StoredPart = "master") -> np.ndarray:
        if name in self._frozen.parts:
            places = ((it.copies[0].name, it.start, it.stop) for it in self._frozen.locate(name, start, stop))
            return joined([self._carried[stored].read_floats(stored, *span) for stored, *span in places])
        values = [
            self._open_shard(stored.file).read_floats(stored.key, first - stored.start, end - stored.start)
            for stored, first, end in self._find(name, start, stop, part)
        ]
        return joined(values)

    def read_carried(self, name: str) -> Iterator[bytes]:
        if name not in (layout := self.manifest.layout).trained:
            return self._carried[name].read_bytes(name)
        tensor = next(it for it in layout.tensors if it.name == name)
        origin = place_in_stack(name)[1] * tensor.size
        edges = pairwise([*range(origin, origin + tensor.size, SPAN_ELEMENTS), origin + tensor.size])
        return (round_for_export(tensor, self.read(layout.trained[name], *it)).tobytes() for it in edges)

    def _find(
        self, name: str, start: int, stop: int, part: StoredPart
    ) -> Iterator[tuple[_StoredRange, int, int]]:
        """The stored ranges that cover [start, stop), each with the elements to take from it."""
        position = start
        for stored in self._ranges.get((part, name), []):
            if stored.start <= position < (end := min(stored.stop, stop)):
                yield stored, position, end
                position = end
        if position != stop:
            raise DamagedCheckpoint(self.folder, f"it lacks the {part} of {name} from element {position:,}")
