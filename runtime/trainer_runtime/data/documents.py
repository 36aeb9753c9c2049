"""Turns files into documents of tokens."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from trainer_runtime.data.files import DataFile
from trainer_runtime.data.options import DataOptions
from trainer_runtime.data.token_cache import Document, file_digest


@dataclass
class DocumentReader:
    files: tuple[DataFile, ...]
    folder: Path | None
    vocab_size: int
    options: DataOptions

    def cache_key(self) -> Any:
        return [[file_digest(file.path) for file in self.files], str(self.folder)]

    def read(self) -> Iterator[Document]:
        for number, file in enumerate(self.files):
            text = file.path.read_text()
            if not text.startswith("{"):
                yield Document(number, 1, self._encode(text))
                continue
            for line, record in enumerate(map(json.loads, text.splitlines()), 1):
                tokens = self._encode(record["text"]) if "text" in record else np.array(record["input_ids"])
                yield Document(
                    number, line, tokens, np.array(record["labels"]) if "labels" in record else None
                )

    def _encode(self, text: str) -> np.ndarray:
        if self.folder is None:
            return np.frombuffer(text.encode(), np.uint8)
        return np.array(Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode(text).ids)
