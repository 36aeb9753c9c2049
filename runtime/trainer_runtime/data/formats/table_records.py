"""Reads CSV and TSV as records, whose field names are in the first row. Every cell is text, as written."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, tee
from typing import Any

from trainer_runtime.data.formats.json_records import DataRecord
from trainer_runtime.data.formats.streams import UNDECODABLE, undecodable
from trainer_runtime.data.problems import MAX_RECORD_CHARACTERS, BadRecord, too_large
from trainer_runtime.system.terminal_text import counted, quoted

# Excel's note of the delimiter. A program that saves the table again may quote it, and pad it to a row.
_DELIMITER_NOTE = re.compile(r'(?i)"?sep=([^"\w\n])"?[,;|\s"]*')
# That note, blank lines, empty rows, and the line in which PowerShell's Export-Csv names a type.
_BEFORE_HEADER = re.compile(rf'{_DELIMITER_NOTE.pattern}|[,;|\s]*|"?#TYPE \w+\.\S.*\n')
_QUOTING = (
    'Put quotes around a cell that holds a delimiter, a line end or a quote, and write " inside it as "".'
)

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


def csv_dialect(lines: Iterator[str]) -> dict[str, Any]:
    """The header's delimiter: where the decimal mark is a comma, spreadsheets save .csv with semicolons."""
    note = _DELIMITER_NOTE.fullmatch(first := next(lines, ""))
    header = re.sub('"[^"]*"', "", next(dropwhile(_BEFORE_HEADER.fullmatch, chain([first], lines)), ""))
    delimiter = max(f"{note[1] if note else ''},\t;|", key=header.count)
    is_spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
    return {"delimiter": delimiter, "skipinitialspace": is_spaced}


def tsv_dialect(lines: Iterator[str]) -> dict[str, Any]:
    """Tabs, with quotes as spreadsheets write them or, as `cut` and its like leave them, as plain text."""
    return {"delimiter": "\t", "quoting": csv.QUOTE_MINIMAL if _quotes_cells(lines) else csv.QUOTE_NONE}


def _quotes_cells(lines: Iterator[str]) -> bool:
    """Whether a TSV's quotes enclose cells. The first row that only one kind of writer makes decides."""
    header = next(dropwhile(_BEFORE_HEADER.fullmatch, lines), "")
    if re.search('(^|\t)"', header):
        return True
    written, parsed = tee(lines)
    reader, done = csv.reader(parsed, delimiter="\t", strict=True), 0
    try:
        for cells in reader:
            row, done = list(islice(written, reader.line_num - done)), reader.line_num
            if len(row) > 1:  # two stray quotes join lines that are each a whole row
                widths = {line.count("\t") for line in row if line != "\n"}
                return "\t" not in header or widths != {header.count("\t")}
            for cell, text in zip(cells, row[0].removesuffix("\n").split("\t"), strict=False):
                # Excel also quotes a cell for a comma or a semicolon, which tells nothing.
                if '"' in text and not (text == f'"{cell}"' and re.search("[,;]|^ | $|^$", cell)):
                    return text.startswith('"') and ('"' in cell or "\t" in cell)
    except csv.Error:
        return False
    return True


def read_table(lines: Iterator[str], dialect: dict[str, Any], encoding: str) -> Iterator[DataRecord]:
    """A record for each row. An empty cell is an absent field."""
    rows = _rows(lines, dialect, encoding)
    if not (header := next(rows, None)):
        return
    if isinstance(names := _field_names(header.value), BadRecord):
        yield DataRecord(header.line, names, can_skip=False)
        return
    for row in rows:
        if isinstance(row.value, BadRecord):
            yield row
        elif len(row.value) != len(names):
            yield DataRecord(row.line, _wrong_width(len(row.value), names))
        elif row.value != header.value:  # files that were joined together repeat it
            yield DataRecord(row.line, {name: it for name, it in zip(names, row.value, strict=True) if it})


def _rows(lines: Iterator[str], dialect: dict[str, Any], encoding: str) -> Iterator[DataRecord]:
    """The cells of each row that is not blank, from the header on."""
    first = next((it for it in enumerate(lines, 1) if not _BEFORE_HEADER.fullmatch(it[1])), None)
    if not first:
        return
    line = first[0]
    reader = csv.reader(chain([first[1]], lines), strict=True, **dialect)
    try:
        for cells in reader:
            if len(text := "".join(cells)) + len(cells) > MAX_RECORD_CHARACTERS:
                yield DataRecord(line, too_large(), can_skip=False)
                return
            if text.strip():
                yield DataRecord(line, undecodable(encoding) if UNDECODABLE in text else cells)
            line = first[0] + reader.line_num
    except csv.Error as error:
        stray = BadRecord("a cell starts with a quote and does not end with one", _QUOTING)
        yield DataRecord(line, too_large() if "limit" in str(error) else stray, can_skip=False)


def _field_names(header: list[str] | BadRecord) -> list[str] | BadRecord:
    if isinstance(header, BadRecord):
        return header
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        return BadRecord(f"two columns are headed {quoted(commonest)}", "Give each a name of its own.")
    return names


def _wrong_width(width: int, names: list[str]) -> BadRecord:
    return BadRecord(
        "the row does not have one cell for each column",
        f"It has {counted(width, 'cell')}. The first row, which must be the header and not a title, has "
        f"{len(names):,}: {', '.join(map(quoted, names[:12]))}. {_QUOTING}",
    )
