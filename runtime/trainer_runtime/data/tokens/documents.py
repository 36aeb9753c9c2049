"""Reads files from start to end as documents of tokens, and names the place of whatever is wrong."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, tee
from pathlib import Path
from typing import IO, Any

import tokenizers

from trainer_runtime.data.chat.templates import find_templates
from trainer_runtime.data.formats import streams
from trainer_runtime.data.formats.files import DataFile, Selection
from trainer_runtime.data.formats.json_records import DataRecord, wrapped_records
from trainer_runtime.data.formats.reading import SliceCursor, read_records
from trainer_runtime.data.options import DataOptions
from trainer_runtime.data.problems import MAY_SKIP, BadRecord
from trainer_runtime.data.records.examples import NO_KNOWN_FORM, read_example
from trainer_runtime.data.records.kinds import Example
from trainer_runtime.data.records.padding import without_padding
from trainer_runtime.data.tokenizer import PROCESSOR_FILES, TOKENIZER_FILES
from trainer_runtime.data.tokens.images import as_reference
from trainer_runtime.data.tokens.jobs import JobMaker
from trainer_runtime.data.tokens.long_text import tidy_ends
from trainer_runtime.data.tokens.token_cache import file_digest
from trainer_runtime.data.tokens.tokenized import Document, Notice
from trainer_runtime.data.tokens.tokenizing import Item, encode_stream
from trainer_runtime.errors import UserError
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.system.terminal_text import printable

_MOST_CAUSES = 20
_RESPELT = (
    "with a date or a whole number whose spelling is a guess, as Arrow stored it as a timestamp or a float; "
    "JSON strings would keep it"
)


class DocumentReader:
    def __init__(
        self,
        files: Sequence[DataFile],
        tokenizer_folder: Path | None,
        vocab_size: int,
        options: DataOptions,
        paired: bool = False,
        closing_stop: Sequence[int] = (),
    ) -> None:
        self._files, self._folder, self._closing_stop = files, tokenizer_folder, closing_stop
        self._vocab_size, self._options, self._paired = vocab_size, options, paired
        self._templates = find_templates(tokenizer_folder, options.chat_template)
        self._versions = [_version(file.path) for file in files]
        self._causes: set[str] = set()
        self._jobs = JobMaker(tokenizer_folder, self._templates, vocab_size, options)

    def cache_key(self) -> Any:
        """Everything that the documents depend on. The row length and the files' names are not among it."""
        folder, options = self._folder, self._options
        names = [name for name in TOKENIZER_FILES if name not in PROCESSOR_FILES]
        side_files = folder and [path for name in names for path in sorted(folder.glob(name))]
        return {
            "files": [(file.kind, file.encoding, _digest(file.path)) for file in self._files],
            "selections": [
                (len(numbers), it.slice.bounds, it.source.renamed, it.source.columns, it.source.format)
                for it, numbers in self._selections()
            ],
            "tokenizer": side_files and [(path.name, _digest(path)) for path in side_files],
            "library": tokenizers.__version__,
            "templates": self._templates,
            "day": any("strftime_now" in it for it in self._templates.values()) and options.template_day,
            "vocabulary": self._vocab_size,
            "options": [options.chat_template_kwargs, options.train_on, options.skip_bad_records],
            "paired": self._paired,
            **({"closing_stop": list(self._closing_stop)} if self._closing_stop else {}),
            "fields": options.data_fields,
            "split_special_tokens": options.split_special_tokens,
        }

    def read(self) -> Iterator[Document | Notice]:
        numbered, again = tee(self._items())
        for item, (record, weight, _) in zip(
            encode_stream(item for _, _, item in numbered), again, strict=True
        ):
            if isinstance(item, Notice):
                yield item
                continue
            if (highest := item.tokens.max(initial=0)) >= self._vocab_size:
                raise UserError(
                    f"{self._files[item.file].place(item.line)}: the tokenizer gives id {highest}, outside "
                    f"the model's vocabulary of {self._vocab_size:,}. Use the model's own tokenizer."
                )
            item.record = record
            if item.images:
                item.images = [as_reference(item.file, source) for source in item.images]
            yield item.closed(self._closing_stop).times(weight)
        for file, version in zip(self._files, self._versions, strict=True):
            if _version(file.path) != version:  # the tokens would be cached under another content's key
                raise UserError(
                    printable(f"{file.path} changed while it was read. Start again once it is whole.")
                )

    def _selections(self) -> list[tuple[Selection, list[int]]]:
        """The selections in order, each with the numbers of its files."""
        groups = groupby(range(len(self._files)), lambda number: self._files[number].selection)
        return [(selection, list(numbers)) for selection, numbers in groups]

    def _items(self) -> Iterator[tuple[int, float, Item]]:
        """The tokenizer's jobs and the notices, each with its record's number in its file, and its weight."""
        done = 0
        with ProgressBar("Tokenizing", sum(size for size, _ in self._versions)) as progress:
            for _, numbers in self._selections():
                cursor = SliceCursor([self._files[number] for number in numbers])
                for number in numbers:
                    is_empty = True
                    with streams.open_bytes(self._files[number].path) as (contents, stored):
                        for item in self._file_items(number, contents, contents is not stored, cursor):
                            is_empty = False
                            progress.reach(done + (0 if stored.closed else stored.tell()))
                            yield item
                    if is_empty and cursor.takes_all:
                        yield 1, 1.0, Notice(number, 1, "an empty file")
                    done += self._versions[number][0]

    def _file_items(
        self, number: int, contents: IO[bytes], compressed: bool, cursor: SliceCursor
    ) -> Iterator[tuple[int, float, Item]]:
        file = self._files[number]
        if file.kind != "text":
            for ordinal, record in cursor.take(read_records(file, contents, compressed)):
                yield from self._record_items(number, ordinal, record)
        elif self._paired:
            raise UserError(f"{file.place(1)}: this is plain text, and DPO needs 'chosen' and 'rejected'.")
        elif list(cursor.take([DataRecord(1, None)])):  # the whole file is one record
            yield from ((1, 1.0, item) for item in self._text_items(number, contents))

    def _text_items(self, number: int, contents: IO[bytes]) -> Iterator[Item]:
        file = self._files[number]
        with streams.decode(contents, file.encoding) as text:
            warnings: list[tuple[int, str]] = []
            yield from self._jobs.text_jobs(number, 1, tidy_ends(self._text_blocks(file, text, warnings)))
            for line, warning in warnings:
                yield from self._jobs.warn(number, line, [warning])

    def _text_blocks(self, file: DataFile, text: IO[str], warnings: list[tuple[int, str]]) -> Iterator[str]:
        """Adds the file's first special token to `warnings`, with its line."""
        line, tail = 1, ""  # a token may lie across the end of a block
        while block := text.read(streams.BLOCK):
            good, mark, _ = block.partition(streams.UNDECODABLE)
            try:
                if not warnings and (found := self._jobs.control_tokens.find(tail + good)):
                    warnings.append((line + good.count("\n", 0, max(found[0] - len(tail), 0)), found[1]))
                line, tail = line + good.count("\n"), good[-self._jobs.control_tokens.longest :]
                if mark:
                    raise streams.undecodable(file.encoding)
            except BadRecord as problem:
                raise UserError(f"{file.place(line)}: {problem.cause}. {problem.advice}") from problem
            yield block

    def _record_items(
        self, number: int, ordinal: int, record: DataRecord
    ) -> Iterator[tuple[int, float, Item]]:
        file = self._files[number]
        source = file.selection.source
        try:
            if isinstance(record.value, BadRecord):
                raise record.value
            value = without_padding(record.value) if file.kind == "json" else record.value
            fields = self._options.data_fields or {name.lower(): name for name in source.columns}
            example = read_example(value, fields, source.renamed, source.format, self._paired)
            items = self._jobs.items(number, record.line, example)
            warnings = self._jobs.warn(number, record.line, self._notes(record, example))
            for item in chain(items, warnings):
                yield ordinal, example.weight, item
        except BadRecord as problem:
            yield ordinal, 1.0, self._skip_or_stop(number, record, problem)

    def _notes(self, record: DataRecord, example: Example) -> list[str]:
        used = repr(example) if record.guesses else ""
        return [*example.notes, *[_RESPELT] * any(guess in used for guess in record.guesses)]

    def _skip_or_stop(self, number: int, record: DataRecord, problem: BadRecord) -> Notice:
        if record.holds_all_data:
            record, problem = replace(record, can_skip=False), wrapped_records()
        if record.can_skip and self._options.skip_bad_records:
            if len(self._causes) < _MOST_CAUSES:
                self._causes.add(problem.cause)
            return Notice(
                number, record.line, problem.cause if problem.cause in self._causes else "other faults"
            )
        place = self._files[number].place(record.line) + (
            f" (record {record.ordinal})" if record.ordinal else ""
        )
        way_out = MAY_SKIP if record.can_skip else ""
        if self._files[number].kind in ("csv", "tsv") and problem.cause.startswith(NO_KNOWN_FORM):
            way_out = " A table's first row must name its columns, so remove any title above them."
            way_out += " A .tsv file is split at tabs alone." * (self._files[number].kind == "tsv")
        raise UserError(f"{place}: {problem.cause}. {problem.advice}{way_out}") from problem


def _version(path: Path) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise streams.unreadable(path, error) from error
    return status.st_size, status.st_mtime_ns


def _digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise streams.unreadable(path, error) from error
