"""Checks the images of tokenized documents, and gives each as many tokens as its size asks for.

Tokenizing leaves one token for each image, and stores only what the record said of it. The expanded documents
are a second entry of the cache, whose key has the state of every image's file. So a changed image or another
`--max-pixels` tokenizes nothing again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer_runtime.data.formats.files import DataFile
from trainer_runtime.data.images.decoding import THREADS, Image, Source, check_image
from trainer_runtime.data.images.paths import ImageFolders
from trainer_runtime.data.images.placing import FIRST_IMAGE
from trainer_runtime.data.images.processor import ImageProcessor
from trainer_runtime.data.problems import MAY_SKIP, BadRecord
from trainer_runtime.data.records.media import ImageSource
from trainer_runtime.data.tokens.token_cache import Entry, cached_entry, digest
from trainer_runtime.data.tokens.tokenized import Document, Notice
from trainer_runtime.errors import UserError
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.system.progress import ProgressBar, with_progress
from trainer_runtime.system.terminal_text import counted

_EMBEDDED = -1  # in the place of the number of the data file that names an image
_LOOKED_UP_AT_ONCE = 256
_SIZES = ("width", "height", "rows", "columns")
_CHECKED = np.dtype([("reference", "<i8"), ("digest", "V32"), *((name, "<i4") for name in _SIZES)])


class _Finding(NamedTuple):
    checked: bytes = b""  # as _CHECKED
    tokens: int = 0
    remarks: tuple[str, ...] = ()
    fault: str | None = None


def as_reference(file: int, source: ImageSource) -> bytes:
    """What the cache stores of an image before it is checked."""
    if isinstance(source, str):
        return np.int32(file).tobytes() + source.encode(errors="surrogatepass")
    return np.int32(_EMBEDDED).tobytes() + source


def expanded(document: Document, sizes: Sequence[int]) -> Document:
    """The document with so many tokens for each of its images."""
    repeats = np.ones(len(document.tokens), np.int64)
    repeats[document.tokens < 0] = sizes
    return document.taking(np.repeat(np.arange(len(repeats)), repeats))


@dataclass(frozen=True)
class _References:
    """What the records say of their images, numbered in the order in which they first appear."""

    entry: Entry
    files: Sequence[DataFile]
    folders: Sequence[ImageFolders]  # of each file

    def __len__(self) -> int:
        return len(self.entry.image_ends)

    def source(self, number: int) -> Source:
        stored = self.entry.image(number)
        if (file := int(np.frombuffer(stored, np.int32, 1)[0])) == _EMBEDDED:
            return stored[4:]
        return self.folders[file].find(str(stored[4:], "utf-8", "surrogatepass"))

    def state(self, skips: bool) -> str:
        """A digest that differs once any image's file does. It refuses a missing one, unless it `skips`."""

        def versions(numbers: range) -> bytes:
            return ascii([self._version(number, skips) for number in numbers]).encode()

        state, starts = hashlib.sha256(), range(0, len(self), _LOOKED_UP_AT_ONCE)
        batches = (range(len(self))[start : start + _LOOKED_UP_AT_ONCE] for start in starts)
        with ProgressBar("Finding the images", len(self), unit="images") as progress:
            for numbers, found in map_ahead(versions, batches, THREADS):  # a network's disk is slow to answer
                state.update(found)
                progress.reach(numbers.stop)
        return state.hexdigest()

    def _version(self, number: int, skips: bool) -> tuple[int, ...]:
        try:
            source = self.source(number)
        except BadRecord as problem:
            if skips:
                return ()
            raise self.refusal(number, problem) from problem
        if not isinstance(source, Path):
            return ()
        status = source.stat()  # copying can keep a file's mtime, but not its ctime
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def refusal(self, number: int, problem: BadRecord) -> UserError:
        """Names the first record that has this image."""
        first = next(it for it in self.entry.index if FIRST_IMAGE + number in self.entry.read(it)[0])
        place = self.files[first["file"]].place(first["line"])
        if first["record"] > first["line"]:  # of an array on one line
            place += f" (record {first['record']})"
        return UserError(f"{place}: {problem.cause}. {problem.advice}{MAY_SKIP}")


@dataclass(frozen=True)
class CorpusImages:
    """The distinct images of a corpus, by their numbers."""

    _references: _References
    _entry: Entry
    processor: ImageProcessor

    @property
    def _checked(self) -> np.ndarray:
        return self._entry.image_bytes.view(_CHECKED)

    @property
    def tokens(self) -> np.ndarray:
        """How many each image takes."""
        tokens: np.ndarray = self._checked["rows"] * self._checked["columns"]
        return tokens

    @cached_property
    def fingerprint(self) -> str:
        """Equal for images with equal pixels, wherever their files are."""
        pictures = (self._checked[name].tobytes() for name in ("digest", "rows", "columns"))
        settings = replace(self.processor, min_pixels=0, max_pixels=0)
        return digest([astuple(settings), [hashlib.sha256(it).hexdigest() for it in pictures]])

    def describe(self) -> str:
        tokens = self.tokens
        sizes = dict.fromkeys(f"{it:,}" for it in (tokens.min(), tokens.max()))
        return f"{counted(len(tokens), 'distinct image')} of {' to '.join(sizes)} tokens"

    def __call__(self, number: int) -> Image:
        reference, *facts = self._checked[number].item()
        try:
            source = self._references.source(reference)
        except BadRecord as problem:
            raise UserError(f"An image has gone since the data was checked. {problem.advice}") from problem
        return Image(source, *facts, processor=self.processor)  # type: ignore[misc]


def with_checked_images(
    entry: Entry,
    files: Sequence[DataFile],
    working: Sequence[Path],
    processor: ImageProcessor | None,
    skips: bool,
) -> tuple[Entry, CorpusImages | None]:
    """An entry with the images' tokens, and the images. With no `processor`, each is a bad record.

    A path is looked for beside its data file, and then in the `working` folders.
    """
    references = _References(entry, files, [ImageFolders.of(file, working) for file in files])
    key = [entry.checksums, skips, processor and [astuple(processor), references.state(skips)]]
    checked = cached_entry(key, partial(_documents, references, processor, skips))
    has_images = len(checked.image_ends) > 0
    return checked, CorpusImages(references, checked, processor) if processor and has_images else None


def _documents(
    references: _References, processor: ImageProcessor | None, skips: bool
) -> Iterator[Document | Notice]:
    """The expanded documents. A record with a bad image gives none."""
    entry, coming, findings = references.entry, _findings(references, processor, skips), list[_Finding]()

    def findings_of(document: Document) -> list[_Finding]:
        numbers = (document.tokens[document.tokens < 0] - FIRST_IMAGE).tolist()
        findings.extend(islice(coming, max(max(numbers, default=-1) + 1 - len(findings), 0)))
        return [findings[number] for number in numbers]

    with closing(coming):
        for _, places in groupby(entry.index, itemgetter("file", "record")):
            record = [(document, findings_of(document)) for document in map(entry.document, places)]
            file, line, found = record[0][0].file, record[0][0].line, [it for _, its in record for it in its]
            if fault := next((it.fault for it in found if it.fault), None):
                yield Notice(file, line, fault)
                continue
            for remark in dict.fromkeys(remark for it in found for remark in it.remarks):
                yield Notice(file, line, remark, dropped=False)
            for document, its in record:
                if its:
                    document = document.with_images(document.tokens < 0, [it.checked for it in its])
                    document = expanded(document, [it.tokens for it in its])
                yield document


def _findings(
    references: _References, processor: ImageProcessor | None, skips: bool
) -> Generator[_Finding, None, None]:
    """Checks the images on several threads. Files with the same contents become one image."""

    def check(number: int) -> tuple[Image, list[str]] | BadRecord:
        if processor is None:
            return BadRecord("it has an image, and this trainer takes none", "Build it again with --images.")
        try:
            return check_image(references.source(number), processor)
        except BadRecord as problem:
            return problem

    first: dict[bytes, int] = {}
    results = map_ahead(check, range(len(references)), THREADS)
    for number, result in with_progress("Checking the images", results, len(references), "images"):
        if isinstance(result, BadRecord):
            if not skips:
                raise references.refusal(number, result) from result
            yield _Finding(fault=result.cause)
            continue
        image, remarks = result
        facts = first.setdefault(image.digest, number), image.digest, *(getattr(image, it) for it in _SIZES)
        yield _Finding(np.array(facts, _CHECKED).tobytes(), image.tokens, tuple(remarks))
