"""`--add-tokens` and `--eos-token`, as edits to a model's side files.

Data is tokenized with the same edited files that the export gets, so training and serving agree.
"""

from __future__ import annotations

import hashlib
import json
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_runtime.data.tokenizer import (
    ADDED_TOKEN_FIELDS,
    TOKENIZER_FILES,
    CheckpointTokenizer,
    load_tokenizer,
)
from trainer_runtime.errors import UserError
from trainer_runtime.system.cache import cache_folder
from trainer_runtime.system.durable_files import staged
from trainer_runtime.system.json_files import json_file
from trainer_runtime.system.terminal_text import printable

Files = dict[str, bytes]


@dataclass(frozen=True)
class NewTokens:
    """The tokens that a tokenizer lacks, out of some that were asked for."""

    ids: dict[str, int]
    pieces: dict[int, list[int]]  # for each new id, the ids that spelt its text before
    table: dict[int, dict[str, Any]]  # every added token, old and new, as the tokenizer's files describe them
    size: int  # of the tokenizer, with them

    def applied_to(self, files: Files) -> Files:
        if not self.ids:
            return files
        files = dict(files)
        with _editing(files, "tokenizer.json") as tokenizer:
            tokenizer["added_tokens"] = [{"id": it, **self.table[it]} for it in sorted(self.table)]
        with _editing(files, "tokenizer_config.json") as settings:
            if "added_tokens_decoder" in settings:
                settings["added_tokens_decoder"] = {str(it): self.table[it] for it in sorted(self.table)}
        with _editing(files, "added_tokens.json") as older_list:
            older_list |= self.ids
        return files


def find_new_tokens(folder: Path | None, texts: Sequence[str]) -> NewTokens:
    tokenizer = _require_tokenizer(folder, "--add-tokens")
    table = {
        number: {name: getattr(token, name) for name in ADDED_TOKEN_FIELDS}
        for number, token in tokenizer.added_tokens.items()
    }
    known = {token["content"] for token in table.values()}
    ids, pieces, size = {}, {}, tokenizer.size
    for text in dict.fromkeys(text for text in texts if text not in known):
        number = tokenizer.find(text)  # a word of the vocabulary keeps its id, as in transformers
        if number is None:
            number, size = size, size + 1
            pieces[number] = tokenizer.encode([text])[0].tolist()
        ids[text] = number
        table[number] = dict.fromkeys(ADDED_TOKEN_FIELDS, False) | {"content": text}
    return NewTokens(ids, pieces, table, size)


def refuse_garbled_tokens(folder: Path | None, texts: Sequence[str]) -> None:
    """Refuses to add a token that would not be decoded as it was typed."""
    tokenizer = _require_tokenizer(folder, "--add-tokens")
    for text in texts:
        if (decoded := tokenizer.decoded(text)).strip() != text.strip():
            raise UserError(
                printable(
                    f"--add-tokens {shlex.quote(text)} would be decoded as {decoded!r}, since this tokenizer "
                    "takes some of its letters for codes of bytes or of spaces. Leave it out, and it is read "
                    "and written in pieces; or spell it without those letters."
                )
            )


@dataclass(frozen=True)
class EndToken:
    """A token at which generation is to stop. The model's other eos tokens go on stopping it too."""

    text: str
    id: int
    ends_documents: bool  # it comes first in config.json, whose first eos is what ends a text

    def applied_to(self, files: Files) -> Files:
        """The side files with this token as an eos. A file that already names it keeps its bytes."""
        files = dict(files)
        with _editing(files, "config.json") as config:
            nested = [config["text_config"]] if isinstance(config.get("text_config"), dict) else []
            naming = [part for part in (*nested, config) if part.get("eos_token_id") is not None]
            for part in naming or nested or [config]:
                self._list_in(part, first=self.ends_documents)
        with _editing(files, "generation_config.json") as generation:
            self._list_in(generation, first=False)
        if self.ends_documents:  # the tokenizer has to be told, even if it had no settings
            files.setdefault("tokenizer_config.json", b"{}")
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            with _editing(files, name) as settings:
                eos = settings.get("eos_token")
                if (eos.get("content") if isinstance(eos, dict) else eos) != self.text:
                    settings["eos_token"] = self.text
        return files

    def _list_in(self, settings: dict[str, Any], first: bool) -> None:
        named = settings.get("eos_token_id")
        before = [] if named is None else named if isinstance(named, list) else [named]
        if self.id not in (before[:1] if first else before):
            others = [number for number in before if number != self.id]
            after = [self.id, *others] if first else [*others, self.id]
            settings["eos_token_id"] = after if others else self.id


def find_end_token(folder: Path | None, text: str) -> EndToken:
    number = _require_tokenizer(folder, "--eos-token").find(text)
    if number is None:
        raise UserError(
            printable(
                f"--eos-token {shlex.quote(text)} is not one token of the model's tokenizer. Check its "
                f"spelling, or add it when the trainer is built: --add-tokens {shlex.quote(text)}."
            )
        )
    return EndToken(text, number, ends_documents=True)


def with_tokens(folder: Path | None, texts: Sequence[str]) -> Path | None:
    """A folder whose tokenizer has these tokens: `folder` itself, or an edited copy in the cache."""
    return edited_copy(folder, find_new_tokens(folder, texts).applied_to) if texts else folder


def with_eos(folder: Path | None, text: str | None) -> Path | None:
    """A folder whose tokenizer has this eos: `folder` itself, or an edited copy in the cache."""
    return folder if text is None else edited_copy(folder, find_end_token(folder, text).applied_to)


def read_tokenizer_files(folder: Path) -> Files:
    paths = (path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def edited_copy(folder: Path | None, edit: Callable[[Files], Files]) -> Path:
    """A folder with the edited tokenizer files: `folder` itself if nothing changes, or one in the cache."""
    assert folder is not None  # or no edit could have been made
    before = read_tokenizer_files(folder)
    after = edit(before)
    return folder if after == before else _cached_folder(after)


def _cached_folder(files: Mapping[str, bytes]) -> Path:
    digest = hashlib.sha256(
        repr([(name, hashlib.sha256(it).digest()) for name, it in files.items()]).encode()
    )
    folder = cache_folder("tokenizers") / digest.hexdigest()[:32]
    if folder.exists() and read_tokenizer_files(folder) != files:  # damaged since it was written
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        with staged(folder) as draft:
            for name, contents in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_bytes(contents)
    return folder


def _require_tokenizer(folder: Path | None, flag: str) -> CheckpointTokenizer:
    tokenizer = load_tokenizer(folder)
    if not isinstance(tokenizer, CheckpointTokenizer):
        raise UserError(f"{flag} changes a tokenizer, and there is none. Name a --model that has one.")
    return tokenizer


@contextmanager
def _editing(files: Files, name: str) -> Iterator[dict[str, Any]]:
    """Gives a JSON file's object, and writes it back if it was changed. A file that is absent stays so."""
    settings = json.loads(files.get(name, b"{}"))
    yield settings
    if name in files and settings != json.loads(files[name]):
        files[name] = json_file(settings, ensure_ascii=False)
