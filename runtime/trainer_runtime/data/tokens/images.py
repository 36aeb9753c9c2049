"""Checks the images of tokenized documents, and gives each as many tokens as its size asks for.

Tokenizing leaves one token for each image, and stores only what the record said of it. The expanded documents
are a second entry of the cache, whose key has the state of every image's file. So a changed image or another
`--max-pixels` tokenizes nothing again.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import numpy as np

from trainer_runtime.data.formats.files import DataFile
from trainer_runtime.data.images.decoding import THREADS, Image, Source, check_image
from trainer_runtime.data.images.paths import ImageFolders
from trainer_runtime.data.images.placing import FIRST_IMAGE
from trainer_runtime.data.images.processor import ImageProcessor
from trainer_runtime.data.problems import MAY_SKIP, BadRecord
from trainer_runtime.data.records.media import ImageSource
from trainer_runtime.data.tokens.token_cache import Document, Entry, Notice, cached_entry, digest
from trainer_runtime.errors import UserError
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.system.progress import with_progress
from trainer_runtime.system.terminal_text import counted

_EMBEDDED = -1  # in the place of the number of the data file that names an image
_SIZES = ("width", "height", "rows", "columns")
_CHECKED = np.dtype([("reference", "<i8"), ("digest", "V32"), *((name, "<i4") for name in _SIZES)])
_Finding = tuple[bytes, int, list[str]] | BadRecord  # an image as _CHECKED, its tokens and warnings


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
    entry: Entry
    folders: Sequence[ImageFolders]  # of each data file

    def __len__(self) -> int:
        return len(self.entry.image_ends)

    def source(self, number: int) -> Source:
        stored = self.entry.image(number)
        if (file := int(np.frombuffer(stored, np.int32, 1)[0])) == _EMBEDDED:
            return stored[4:]
        return self.folders[file].find(str(stored[4:], "utf-8", "surrogatepass"))

    def state(self) -> str:
        """Differs once any image's file does. No program can set back the time of a file's last change."""
        state = hashlib.sha256()
        for number in with_progress("Finding the images", range(len(self)), len(self), "images"):
            try:
                if isinstance(source := self.source(number), Path):
                    it = os.stat(source)
                    state.update(ascii((it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns)).encode())
            except (BadRecord, OSError):
                state.update(f"no {number}".encode())
        return state.hexdigest()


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
    entry: Entry, files: Sequence[DataFile], processor: ImageProcessor | None, skip_bad_records: bool
) -> tuple[Entry, CorpusImages | None]:
    """An entry with the images' tokens, and the images. With no `processor`, each is a bad record."""
    references = _References(entry, [ImageFolders.of(file) for file in files])
    key = [entry.checksums, skip_bad_records, processor and [astuple(processor), references.state()]]
    checked = cached_entry(key, partial(_documents, references, files, processor, skip_bad_records))
    has_images = processor and len(checked.image_ends)
    return checked, CorpusImages(references, checked, processor) if processor and has_images else None


def _documents(
    references: _References, files: Sequence[DataFile], processor: ImageProcessor | None, skips: bool
) -> Iterator[Document | Notice]:
    entry, findings = references.entry, list[_Finding]()
    coming = _findings(references, processor)  # references are numbered as they first appear
    for _, places in groupby(entry.index, lambda place: place[["file", "record"]].item()):
        documents = list(map(entry.document, places))
        file, line = documents[0].file, documents[0].line
        numbers = [(it.tokens[it.tokens < 0] - FIRST_IMAGE).tolist() for it in documents]
        while len(findings) <= max(map(partial(max, default=-1), numbers)):
            findings.append(next(coming))
        found = [findings[number] for its in numbers for number in its]
        if problem := next((it for it in found if isinstance(it, BadRecord)), None):
            if not skips:
                place = files[file].place(line)
                if files[file].kind == "json" and documents[0].record > line:  # an array on one line
                    place += f" (record {documents[0].record})"
                raise UserError(f"{place}: {problem.cause}. {problem.advice}{MAY_SKIP}")
            yield Notice(file, line, problem.cause)
            continue
        whole = [it for it in found if not isinstance(it, BadRecord)]
        for remark in dict.fromkeys(remark for *_, remarks in whole for remark in remarks):
            yield Notice(file, line, remark, dropped=False)
        for document, its in zip(documents, numbers, strict=True):
            own, whole = whole[: len(its)], whole[len(its) :]
            if own:
                document = document.with_images(document.tokens < 0, [checked for checked, *_ in own])
                document = expanded(document, [tokens for _, tokens, _ in own])
            yield document


def _findings(references: _References, processor: ImageProcessor | None) -> Iterator[_Finding]:
    """Checks each image on several threads. Files with the same contents become one image."""

    def check(number: int) -> tuple[Image, list[str]] | BadRecord:
        if processor is None:
            return BadRecord("it has an image, and this trainer takes none", "Build it again with --images.")
        try:
            return check_image(references.source(number), processor)
        except BadRecord as problem:
            return BadRecord(problem.cause, problem.advice)  # without the traceback, which holds the image

    first: dict[bytes, int] = {}
    results = map_ahead(check, range(len(references)), THREADS)
    for number, result in with_progress("Checking the images", results, len(references), "images"):
        if isinstance(result, BadRecord):
            yield result
            continue
        image, remarks = result
        facts = first.setdefault(image.digest, number), image.digest, *(getattr(image, it) for it in _SIZES)
        yield np.array(facts, _CHECKED).tobytes(), image.tokens, remarks
