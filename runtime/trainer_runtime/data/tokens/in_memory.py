"""Tokenizes records that are given as Python objects, exactly as those of a data file."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.data.chat.templates import find_templates
from trainer_runtime.data.images.decoding import THREADS, Image, check_image
from trainer_runtime.data.images.paths import ImageFolders
from trainer_runtime.data.images.processor import load_processor
from trainer_runtime.data.options import DataOptions
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.examples import read_example
from trainer_runtime.data.records.media import ImageSource
from trainer_runtime.data.records.padding import without_padding
from trainer_runtime.data.tokens.images import expanded
from trainer_runtime.data.tokens.jobs import JobMaker
from trainer_runtime.data.tokens.tokenized import Document, Notice
from trainer_runtime.data.tokens.tokenizing import Item, encode_stream
from trainer_runtime.errors import UserError
from trainer_runtime.system.parallel import map_ahead


class RecordTokenizer:
    """Turns records into documents, in their order."""

    def __init__(
        self,
        tokenizer_folder: Path | None,
        vocab_size: int,
        options: DataOptions,
        closing_stop: Sequence[int] = (),
    ) -> None:
        templates = find_templates(tokenizer_folder, options.chat_template)
        self._jobs = JobMaker(tokenizer_folder, templates, vocab_size, options)
        self._folder, self._options, self._closing_stop = tokenizer_folder, options, closing_stop

    def __call__(self, records: Iterable[Any]) -> list[dict[str, Any]]:
        """Refuses a record that a file would drop, since the caller counts on a document for it."""
        documents: list[Document] = []
        weights: list[float] = []
        remarks: dict[str, int] = {}
        for item in encode_stream(self._items(records, weights)):
            if isinstance(item, Notice):
                if item.dropped:
                    raise UserError(f"records[{item.line}] gives no document: {item.cause}. Leave it out.")
                remarks.setdefault(item.cause, item.line)
            elif item.continues:
                documents[-1].tokens = np.append(documents[-1].tokens, item.tokens)
            else:
                documents.append(item.closed(self._closing_stop))
        if any(document.images for document in documents):
            documents = list(self._with_checked_images(documents, remarks))
        for cause, number in remarks.items():
            warnings.warn(f"Records {cause} (first at records[{number}])", stacklevel=3)
        return [document.times(weights[document.line]).as_arrays() for document in documents]

    def _items(self, records: Iterable[Any], weights: list[float]) -> Iterator[Item]:
        """The tokenizer's jobs. Each record's weight is added to `weights`."""
        for number, record in enumerate(records):
            try:
                example = read_example(without_padding(record), self._options.data_fields)
                weights.append(example.weight)
                yield from self._jobs.items(0, number, example)
                yield from self._jobs.warn(0, number, example.notes)
            except BadRecord as problem:
                raise _refusal(number, problem) from problem

    def _with_checked_images(self, documents: list[Document], remarks: dict[str, int]) -> Iterator[Document]:
        """The documents with their images' tokens. Adds to `remarks`."""
        assert self._folder
        processor = load_processor(self._folder, self._options.max_pixels)
        folders, images = ImageFolders((Path.cwd(),)), dict[ImageSource, Image]()
        first_records = {source: it.line for it in reversed(documents) for source in it.images}

        def check(source: ImageSource) -> tuple[Image, list[str]]:
            try:
                return check_image(folders.find(source) if isinstance(source, str) else source, processor)
            except BadRecord as problem:
                raise _refusal(first_records[source], problem) from problem

        sources = sorted(first_records, key=first_records.__getitem__)
        for source, (image, causes) in map_ahead(check, sources, THREADS):
            images[source] = image
            remarks |= {cause: first_records[source] for cause in causes if cause not in remarks}
        for document in documents:
            own = [images[source] for source in document.images]
            document = expanded(document, [image.tokens for image in own])
            tokens = np.where(document.tokens < 0, np.int32(processor.token_id), document.tokens)
            yield replace(document, tokens=tokens, images=own)


def _refusal(number: int, problem: BadRecord) -> UserError:
    return UserError(f"records[{number}]: {problem.cause}. {problem.advice}")
