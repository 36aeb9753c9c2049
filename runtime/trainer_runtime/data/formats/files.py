"""One data file: the format that its suffix names, its encoding, and the source that it belongs to."""

import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainer_runtime.data.formats import streams
from trainer_runtime.data.formats.sources import DataSource, SplitSlice
from trainer_runtime.errors import UserError
from trainer_runtime.system.hub_errors import LFS_POINTER
from trainer_runtime.system.terminal_text import printable

Kind = Literal["text", "lines", "json", "csv", "tsv", "parquet", "arrow"]

RECORD_KINDS: dict[str, Kind] = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
DATA_SUFFIXES = (*RECORD_KINDS, ".txt")
_HEAD_BYTES = 2**16
# Many of these may hold HTML, XML or RTF, which looks like text and is mostly markup.
_DOCUMENT_SUFFIX = re.compile(
    r"\.(pdf|rtf|(doc|xls|ppt)[xmb]?|f?od[tsp]|slk|dif|mht(ml)?|pages|numbers|epub)"
)
_DOCUMENT = re.compile(r"(?s)\s*(\{\\rtf\d|%PDF-\d|<\?xml.{,200}<\?mso-application)")
_WEB_PAGE = re.compile(r"(?is)\s*(?><\?xml[^>]*>\s*|<!--.*?-->\s*)*<(!doctype html|html[\s>])")


@dataclass(frozen=True, eq=False)
class Selection:
    """What the files of one split of one source share. Their records are numbered on from file to file."""

    source: DataSource = field(default_factory=DataSource)
    slice: SplitSlice = field(default_factory=SplitSlice)
    commit: str | None = None  # of a data set on the hub
    has_more: bool = False  # whether a stream was stopped before its end


@dataclass(frozen=True)
class DataFile:
    path: Path
    kind: Kind
    encoding: str
    selection: Selection = field(default_factory=Selection, compare=False)
    hub_name: str | None = None  # which means more to the user than a path in the hub's cache
    starts_as_json: bool = False  # though it is named as plain text

    @property
    def part(self) -> Path:
        """What the file counts as in a list of losses: the shards of one data set are one part."""
        source = self.selection.source
        if self.hub_name or self.kind == "arrow" or source.subset or source.slices:
            return Path(source.name, source.subset or "")
        return self.path

    def place(self, line: int) -> str:
        name = self.hub_name or self.path
        return printable(f"{name}, row {line}" if self.kind in ("parquet", "arrow") else f"{name}:{line}")


class ForeignFile(UserError):
    """A file that holds no text. It is passed over in a folder, and refused where it is named."""


def format_suffix(name: str) -> str:
    """The suffix in lower case, without that of any compression: ".jsonl" for "Chats.JSONL.gz"."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in streams.DECOMPRESSORS else suffix


def identify(
    path: Path, selection: Selection, legacy_encoding: str | None, hub_name: str | None = None
) -> DataFile:
    """Gives a file its format and encoding, and refuses one that cannot be what its suffix says."""
    name, suffix = printable(str(hub_name or path)), format_suffix(path.name)
    kind = RECORD_KINDS.get(suffix, "lines" if selection.source.lines else "text")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ForeignFile(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
    with streams.open_bytes(path) as (contents, _):
        head = contents.read(_HEAD_BYTES)
    if head.startswith(LFS_POINTER):
        raise UserError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if kind in ("parquet", "arrow"):
        return DataFile(path, kind, "", selection, hub_name)
    encoding = streams.choose_encoding(path, head, legacy_encoding)
    try:
        text = streams.decode(io.BytesIO(head), encoding).read()
    except UnicodeError as error:  # utf-16 and utf-32 insist on a byte-order mark
        raise UserError(
            f"{name} cannot be read as {encoding} ({error}). "
            "Give another --data-encoding, such as utf-16-le or cp1252."
        ) from error
    if cause := _why_not_text(text.lstrip("\ufeff"), suffix):
        raise (UserError if suffix in DATA_SUFFIXES else ForeignFile)(f"{name} {cause}")
    starts_as_json = suffix not in RECORD_KINDS and bool(re.match(r'[\s\[]*\{\s*"', text))
    if starts_as_json and (suffix != ".txt" or ".json" in path.name.lower()):
        raise UserError(
            f"{name} starts as JSON does, but a file's suffix decides its format. End its name in "
            ".jsonl to read its records, or in .txt alone to train on it as plain text."
        )
    return DataFile(path, kind, encoding, selection, hub_name, starts_as_json)


def _why_not_text(head: str, suffix: str) -> str | None:
    """What a file that starts with `head` is instead of text, with the remedy."""
    if _DOCUMENT.match(head):
        return "is RTF, PDF or Office XML. Open it, and save it as plain text or CSV."
    if _DOCUMENT_SUFFIX.fullmatch(suffix):
        return (
            "is named as a formatted document. Save a document or a spreadsheet as text or CSV. If it is "
            "plain text already, end its name in .txt, .csv or .tsv."
        )
    if len(re.findall("[\0-\x08]", head)) > 1 + len(head) // 100:
        return (
            "is binary, not text. Unpack an archive; save a document or a spreadsheet as text or CSV; end "
            "the name of Parquet or compressed data in its suffix, as in .parquet or .jsonl.gz; for UTF-16, "
            "add --data-encoding utf-16-le."
        )
    if suffix in DATA_SUFFIXES and _WEB_PAGE.match(head):
        return (
            "is a web page. Download the raw file, or save the page as text or CSV. To train on its markup, "
            "end its name in .html."
        )
    return None
