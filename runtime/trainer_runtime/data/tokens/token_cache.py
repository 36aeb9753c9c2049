"""Tokenized documents on disk: written once as a stream, checked, and then memory-mapped.

An entry is a folder of four flat arrays, two more if it has images, and a manifest of their checksums. It
gets its name only when it is whole, and one that was damaged later is simply made again.
"""

import errno
import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainer_runtime import __version__
from trainer_runtime.data.images.placing import FIRST_IMAGE
from trainer_runtime.data.tokens.eviction import Lease, evict, size_limit
from trainer_runtime.data.tokens.tokenized import Document, Notice, Tally, count_targets
from trainer_runtime.errors import UserError
from trainer_runtime.system import durable_files
from trainer_runtime.system.cache import CACHE_VARIABLE, cache_folder
from trainer_runtime.system.locks import locked_if_possible

# Part of every key. Raise it when the layout changes, or when the same files would give other tokens.
FORMAT_VERSION = 5

TOKEN = np.dtype("<i4")
WEIGHTED = np.dtype([("id", "<i4"), ("weight", "<f4")])
NO_LABELS = -1
INDEX = np.dtype(
    [
        ("start", "<i8"),  # in `tokens`
        ("label_start", "<i8"),  # in `labels`; NO_LABELS where every token is its own label
        ("weight_start", "<i8"),  # in `weighted`
        ("width", "<i8"),  # its elements of `weighted` for each token; 0 where every target has the weight 1
        ("chat", "<i8"),  # the `start` of the first of the documents that one chat gave
        ("line", "<i8"),
        ("record", "<i8"),  # its number in its file, from 1
        ("length", "<i8"),
        ("targets", "<i8"),
        ("file", "<i4"),
    ]
)
_ARRAYS = {"tokens": TOKEN, "labels": TOKEN, "weighted": WEIGHTED, "index": INDEX}
_IMAGE_ARRAYS: dict[str, np.dtype] = {"image_bytes": np.dtype("u1"), "image_ends": np.dtype("<i8")}


@dataclass(frozen=True)
class Entry:
    folder: Path
    tokens: np.ndarray
    labels: np.ndarray
    index: np.ndarray
    tallies: tuple[Tally, ...]
    checksums: dict[str, str]
    lease: Lease | None = None
    weighted: np.ndarray = field(default_factory=lambda: np.zeros(0, WEIGHTED))
    image_bytes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # of the distinct ones
    image_ends: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the same files, and is not sent a copy of every token."""
        return _map, (self.folder, self.tallies, self.checksums)

    def read(self, document: np.void) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and unshifted labels of an element of an index."""
        start, label_start, length = (int(document[name]) for name in ("start", "label_start", "length"))
        tokens = self.tokens[start : start + length]
        return tokens, tokens if label_start == NO_LABELS else self.labels[label_start : label_start + length]

    def weights_of(self, document: np.void) -> np.ndarray | None:
        """Its unshifted targets' `id` and `weight`, as [length, width]. None if all the weights are 1."""
        start, length, width = (int(document[name]) for name in ("weight_start", "length", "width"))
        return self.weighted[start : start + length * width].reshape(length, width) if width else None

    def document(self, place: np.void) -> Document:
        """An element of the index as it was written, but for its images."""
        tokens, labels = self.read(place)
        document = Document(int(place["file"]), int(place["line"]), tokens, record=int(place["record"]))
        document.labels = None if place["label_start"] == NO_LABELS else labels
        document.same_chat = bool(place["chat"] != place["start"])
        if (weighted := self.weights_of(place)) is not None:
            document.weights, document.target_ids = weighted["weight"], weighted["id"]
        return document

    def image(self, number: int) -> memoryview:
        return self.image_bytes[self.image_ends[number - 1] if number else 0 : self.image_ends[number]].data


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_entry(key: Any, produce: Callable[[], Iterable[Document | Notice]]) -> Entry:
    """The entry for `key`. Of all the threads and processes that miss it at once, one calls `produce`.

    On a file system without locks they all do, and the first to finish supplies the entry.
    """
    folder = cache_folder("tokens") / digest([FORMAT_VERSION, __version__, key])[:32]
    limit = size_limit()
    if entry := _open(folder):
        return entry
    try:
        with locked_if_possible(folder.with_suffix(".lock")):
            entry = _open(folder) or _create(folder, produce())
        evict(folder.parent, limit)
        return entry
    except OSError as error:
        remedy = "Make room there, or set" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Set"
        raise UserError(
            f"Cannot write the token cache {folder}: {error.strerror}. "
            f"{remedy} {CACHE_VARIABLE} to another folder."
        ) from error


def _open(folder: Path) -> Entry | None:
    try:
        sealed = json.loads((folder / "manifest.json").read_bytes())
        manifest = sealed["manifest"]
        entry = _map(folder, [Tally(*tally) for tally in manifest["tallies"]], manifest["checksums"])
        is_whole = sealed["checksum"] == digest(manifest) and entry.checksums == _checksums(folder)
        return entry if is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _create(folder: Path, stream: Iterable[Document | Notice]) -> Entry:
    with durable_files.staged(folder) as draft:
        lease = Lease(draft)
        tallies, checksums = _write_arrays(draft, stream), _checksums(draft)
        manifest = {"tallies": [astuple(tally) for tally in tallies], "checksums": checksums}
        (draft / "manifest.json").write_text(json.dumps({"manifest": manifest, "checksum": digest(manifest)}))
        if folder.exists() and not _open(folder):
            # Old files are unlinked, never overwritten: another run may have them mapped.
            shutil.rmtree(folder, ignore_errors=True)
    entry = _map(folder, tallies, checksums)  # ours, or an equal one that another machine made first
    del lease
    return entry


def _write_arrays(folder: Path, stream: Iterable[Document | Notice]) -> list[Tally]:
    counts: Counter[tuple[str, bool]] = Counter()
    first_places: dict[tuple[str, bool], tuple[int, int]] = {}
    with ExitStack() as stack:
        tokens, labels, weighted, index = (
            stack.enter_context((folder / name).open("xb")) for name in _ARRAYS
        )
        images = _ImageWriter(folder, stack)
        latest = np.zeros(0, INDEX)  # held back while its document may continue
        for item in stream:
            if isinstance(item, Notice):
                counts[item.cause, item.dropped] += 1
                first_places.setdefault((item.cause, item.dropped), (item.file, item.line))
                continue
            length = len(item.tokens)
            weight_place = (0, 0) if item.weights is None else _write_weighted(weighted, item, item.weights)
            if item.continues:
                latest["length"] += length
                latest["targets"] += length
            else:
                index.write(latest.tobytes())
                start = tokens.tell() // TOKEN.itemsize
                label_start, targets = NO_LABELS, length - 1
                if item.labels is not None:
                    label_start, targets = labels.tell() // TOKEN.itemsize, count_targets(item.labels)
                    labels.write(item.labels.astype(TOKEN).tobytes())
                chat = latest["chat"][0] if item.same_chat else start
                places = start, label_start, *weight_place, chat, item.line, item.record
                latest = np.array([(*places, length, targets, item.file)], INDEX)
            tokens.write((images.add(item) if item.images else item.tokens).astype(TOKEN).tobytes())
        index.write(latest.tobytes())
    return [Tally(*kind, count, *first_places[kind]) for kind, count in counts.items()]


class _ImageWriter:
    """Writes each distinct image once. An entry without any has no files for them."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._numbers: dict[bytes, int] = {}

    @cached_property
    def _files(self) -> list[IO[bytes]]:
        return [self._stack.enter_context((self._folder / name).open("xb")) for name in _IMAGE_ARRAYS]

    def add(self, document: Document) -> np.ndarray:
        """Gives the document's tokens, with its images numbered as the entry has them."""
        numbers, tokens = np.array(list(map(self._number, document.images))), document.tokens.copy()
        tokens[tokens < 0] = FIRST_IMAGE + numbers[tokens[tokens < 0] - FIRST_IMAGE]
        return tokens

    def _number(self, image: bytes) -> int:
        if (key := hashlib.sha256(image).digest()) not in self._numbers:
            self._numbers[key] = len(self._numbers)
            contents, ends = self._files
            contents.write(image)
            ends.write(np.array(contents.tell(), _IMAGE_ARRAYS["image_ends"]).tobytes())
        return self._numbers[key]


def _write_weighted(file: IO[bytes], document: Document, weights: np.ndarray) -> tuple[int, int]:
    """Writes the document's weighted targets, and gives its `weight_start` and `width`."""
    labels = document.tokens if document.labels is None else document.labels
    targets = np.empty(weights.shape, WEIGHTED)
    targets["id"], targets["weight"] = labels if document.target_ids is None else document.target_ids, weights
    start = file.tell() // WEIGHTED.itemsize
    file.write(targets.tobytes())
    return start, targets.size // len(labels)


def _checksums(folder: Path) -> dict[str, str]:
    names = [*_ARRAYS, *(name for name in _IMAGE_ARRAYS if (folder / name).exists())]
    return {name: file_digest(folder / name) for name in names}


def _map(folder: Path, tallies: Iterable[Tally], checksums: dict[str, str]) -> Entry:
    def array(name: str) -> np.ndarray:
        dtype = (_ARRAYS | _IMAGE_ARRAYS)[name]
        if not (folder / name).stat().st_size:  # an empty file cannot be mapped
            return np.zeros(0, dtype)
        return np.asarray(np.memmap(folder / name, dtype, mode="r"))

    lease = Lease(folder)
    arrays = {name: array(name) for name in checksums}
    return Entry(folder, tallies=tuple(tallies), checksums=checksums, lease=lease, **arrays)
