"""The documents of some files, tokenized and cut to fit a row."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainer_runtime.data import packing
from trainer_runtime.data.fitting import fit_documents, fit_pairs, tally_of
from trainer_runtime.data.formats.files import DataFile
from trainer_runtime.data.formats.search import FileSearch
from trainer_runtime.data.formats.sources import parse_source
from trainer_runtime.data.images.placing import Found, find_images
from trainer_runtime.data.images.processor import load_processor
from trainer_runtime.data.mixing import first_copies, mix
from trainer_runtime.data.options import DataOptions
from trainer_runtime.data.records.named_formats import RECORD_FORMATS
from trainer_runtime.data.rows import Packing
from trainer_runtime.data.tokens.documents import DocumentReader
from trainer_runtime.data.tokens.images import CorpusImages, with_checked_images
from trainer_runtime.data.tokens.token_cache import Entry, cached_entry, digest
from trainer_runtime.data.tokens.tokenized import Tally
from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import printable

_FIRST_STREAMED = 1000


@dataclass(frozen=True, eq=False)
class Corpus:
    files: Sequence[DataFile]
    entry: Entry
    index: np.ndarray  # of token_cache.INDEX, in file order; no document is longer than `seq_len`
    seq_len: int
    tallies: tuple[Tally, ...]
    file_remarks: Sequence[str]
    documents_per_row: int | None = None  # the most
    streamed: int | None = None  # the records taken of each `stream=true` source, if one of them has more
    paired: bool = False  # documents 2i and 2i + 1 are the chosen and the rejected one of a pair
    images: CorpusImages | None = None

    @property
    def fingerprint(self) -> str:
        """Equal for corpora that give equal rows, whatever their files are called and however saved."""
        spans = (self.index[name].tobytes() for name in ("start", "label_start", "length"))
        contents = [self.entry.checksums["tokens"], self.entry.checksums["labels"]]
        if self.index["width"].any():
            contents += [
                self.entry.checksums["weighted"],
                hashlib.sha256(self.index["width"].tobytes()).hexdigest(),
            ]
        contents += ["pairs"] * self.paired
        contents += [self.images.fingerprint] if self.images else []
        limit = [self.documents_per_row] if self.documents_per_row else []
        return digest([self.seq_len, contents, [hashlib.sha256(span).hexdigest() for span in spans], *limit])

    @property
    def commits(self) -> dict[str, str]:
        """The commits of the data sets from the hub, with which `load_corpus` reads the same again."""
        selections = (file.selection for file in self.files)
        return {it.source.hub_reference: it.commit for it in selections if it.commit}

    def pack(self, shuffle: bool) -> Packing:
        return Packing(self, shuffle)

    def split(self, amount: float) -> tuple[Corpus, Corpus]:
        """The corpus to train on, and a fraction or a count of its documents held out: the same for any seed.

        The documents of one chat stay together, and so do the copies that a weight made.
        """
        candidates = np.unique(self.index["chat"][self.index["targets"] > 0])
        if len(candidates) < 2:
            raise UserError("One document is too few to hold any out. Add data, or give --eval-data.")
        if not 0 < amount < len(candidates):
            raise UserError(
                f"--eval-fraction is {amount:g}, and the data has {len(candidates):,} documents. "
                "Give a smaller count, or a fraction such as 0.05."
            )
        count = int(amount) if amount >= 1 else round(amount * len(candidates))
        order = packing.permutation(len(candidates), "held out")
        is_held = np.isin(self.index["chat"], candidates[order[: min(max(count, 1), len(candidates) - 1)]])
        held_out = self.index[is_held]
        return (
            replace(self, index=self.index[~is_held]),
            replace(self, index=held_out[first_copies(held_out)], tallies=(), file_remarks=()),
        )

    def noting_overlap(self, trained: Corpus) -> Corpus:
        """This held-out corpus, with a remark that counts those of its documents that are trained on too."""
        suspects = trained.index[np.isin(trained.index["length"], self.index["length"])]
        seen = set(map(trained._content_hash, suspects))
        units = self.index.reshape(-1, 1 + self.paired)
        both = [unit[0] for unit in units if seen.issuperset(map(self._content_hash, unit))]
        if not both:
            return self
        remark = (
            f"{len(both):,} also in the training data, so the held-out loss will be too low "
            f"(first at {self.origin(both[0]['file'], both[0]['line'])})"
        )
        return replace(self, file_remarks=[*self.file_remarks, remark])

    def _content_hash(self, document: np.void) -> int:
        tokens, _, images = self.read(document)
        return hash((tokens.tobytes(), *(image.digest for _, image in images)))

    def read(self, document: np.void) -> tuple[np.ndarray, np.ndarray, Found]:
        """The tokens that the model sees of an element of the index, its unshifted labels and its images."""
        tokens, labels = self.entry.read(document)
        if not self.images:
            return tokens, labels, []
        images = find_images(tokens, self.images)
        return np.where(tokens < 0, np.int32(self.images.processor.token_id), tokens), labels, images

    def origin(self, file: int, line: int) -> str:
        return self.files[file].place(line)

    def remarks(self) -> list[str]:
        """A line for each cause of a drop or of a warning."""
        return [*self.file_remarks] + [
            f"{tally.count:,} {'dropped: ' if tally.dropped else ''}{tally.cause} "
            f"({'first ' if tally.count > 1 else ''}at {self.origin(tally.file, tally.line)})"
            for tally in self.tallies
        ]


def load_corpus(
    data: Sequence[str | os.PathLike[str]],
    tokenizer_folder: Path | None,
    *,
    seq_len: int,
    vocab_size: int,
    options: DataOptions | None = None,
    leave_out: Sequence[Path] = (),
    commits: Mapping[str, str] | None = None,
    held_out: bool = False,
    tokens_needed: int | None = None,
    pair_room: int | None = None,
    targets_per_token: int | None = None,
    takes_images: bool = True,
    started_in: Path | None = None,
    closing_stop: Sequence[int] = (),
) -> Corpus:
    """Reads files, folders, globs and hub ids. Without a tokenizer folder, text becomes its UTF-8 bytes.

    No folder or glob leads into the folders of `leave_out`, such as a run's output folder.
    `commits`, from an earlier `Corpus`, holds its data sets on the hub at what they were then.
    For `held_out` data, a data set's usual split is its test or validation split, and not train.
    Of `stream=true` sources, only enough records are read to give `tokens_needed`.
    With `pair_room`, the tokens of whole documents that a row stands for, the data is read as pairs.
    Records with more than `targets_per_token`, if that is given, are refused.
    Unless the trainer `takes_images`, a record with an image is a bad one. The paths of images
    may also be relative to the folder that a resumed run was `started_in`.
    The first token of a `closing_stop` is also trained, after a last answer that ends with one of its others.
    """
    if not data:
        raise UserError("No data was named. Give --data a file, a folder, a glob or a hub id.")
    options, sources = options or DataOptions(), [parse_source(os.fspath(it)) for it in data]
    for source in sources:
        if source.format not in (None, *RECORD_FORMATS):
            raise source.mistake(f"format must be one of {', '.join(RECORD_FORMATS)}.")
    closed, commits = [folder.resolve() for folder in leave_out], dict(commits or {})
    records = None if tokens_needed is None else _FIRST_STREAMED
    while True:
        search = FileSearch(options.data_encoding, closed, commits, held_out, records)
        for source in sources:
            search.add(source)
        corpus = _tokenize(
            search,
            tokenizer_folder,
            seq_len,
            vocab_size,
            options,
            pair_room,
            takes_images,
            started_in,
            closing_stop,
        )
        widest = corpus.index[corpus.index["width"].argmax()] if len(corpus.index) else None
        if widest is not None and targets_per_token and widest["width"] > targets_per_token:
            raise UserError(
                f"{corpus.origin(widest['file'], widest['line'])} has {widest['width']} 'target_ids' for a "
                f"token. Build or train with --targets-per-token {widest['width']}."
            )
        if not corpus.index["targets"].any():
            causes = "; ".join(corpus.remarks()) or "no document has a token to predict"
            raise UserError(
                f"Nothing is left to predict in {printable(', '.join(map(str, data)))}: {causes}. "
                "The `data` command shows how files are read."
            )
        if not (records := _more_records(corpus, tokens_needed or 0)):
            return corpus


def _tokenize(
    search: FileSearch,
    tokenizer_folder: Path | None,
    seq_len: int,
    vocab_size: int,
    options: DataOptions,
    pair_room: int | None,
    takes_images: bool,
    started_in: Path | None,
    closing_stop: Sequence[int],
) -> Corpus:
    files, paired = search.files, pair_room is not None
    reader = DocumentReader(
        files, tokenizer_folder, vocab_size, options, paired, () if paired else closing_stop
    )
    entry = cached_entry(reader.cache_key(), reader.read)
    noticed, images = entry.tallies, None
    if len(entry.image_ends) and tokenizer_folder:
        processor = load_processor(tokenizer_folder, options.max_pixels) if takes_images else None
        working = [Path.cwd(), *filter(None, [started_in])]
        entry, images = with_checked_images(entry, files, working, processor, options.skip_bad_records)
        noticed += entry.tallies
    if pair_room is None:
        index, tallies = fit_documents(entry, files, seq_len, options)
    else:
        index, tallies = fit_pairs(entry, files, seq_len, pair_room, options)
    remarks = [*search.remarks(), *([images.describe()] if images else [])]
    units = entry.index[:: 1 + paired]
    tallies += tally_of(units, "with weights, which multiply their loss", False, units["width"] > 0)
    index, shares = mix(index, files, paired)
    streamed = search.streamed if any(file.selection.has_more for file in files) else None
    remarks += shares
    if streamed:
        remarks.append(f"streamed: only the first {streamed:,} records are read")
    return Corpus(
        files,
        entry,
        index,
        seq_len,
        (*noticed, *tallies),
        remarks,
        options.documents_per_row,
        streamed,
        paired,
        images,
    )


def _more_records(corpus: Corpus, tokens_needed: int) -> int | None:
    """How many records to take of each stream next, or None if they gave enough.

    Stored runs resume by repeating this estimate, so it must not change.
    """
    if corpus.streamed is None:
        return None
    streams = [number for number, file in enumerate(corpus.files) if file.selection.source.stream]
    tokens = int(corpus.index["length"][np.isin(corpus.index["file"], streams)].sum())
    if tokens >= tokens_needed:
        return None
    growth = 1.05 * tokens_needed / tokens if tokens else 2
    # A larger sample comes first, since a guess that falls short is tokenized again.
    return math.ceil(corpus.streamed * (growth if growth < 100 else growth / 20))
