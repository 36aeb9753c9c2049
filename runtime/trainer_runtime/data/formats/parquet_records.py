"""Reads Parquet and Arrow a few rows at a time, as the JSON values that were put into them."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, time
from pathlib import Path
from typing import IO, Any

from trainer_runtime.data.formats.binary import Binary
from trainer_runtime.data.formats.json_records import DataRecord, parse_embedded
from trainer_runtime.data.formats.streams import BLOCK
from trainer_runtime.data.problems import MAX_NESTING, MAX_RECORD_CHARACTERS, BadRecord, too_deep, too_large
from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import printable

_MOST_ROWS_AT_ONCE = 128  # repeated values are stored once, so stored sizes can understate
_BATCH_BYTES = 2**21
_JSON = "arrow.json"  # a string that holds JSON, which `datasets` uses where a column's objects differ


def read_parquet(path: Path, contents: IO[bytes], compressed: bool) -> Iterator[DataRecord]:
    with _opened(path, contents, compressed, "Parquet") as file:
        yield from _records(_batches(_parquet_file(file)))


def count_parquet_rows(path: Path, contents: IO[bytes], compressed: bool) -> int:
    with _opened(path, contents, compressed, "Parquet") as file:
        return int(_parquet_file(file).metadata.num_rows)


def read_arrow(path: Path, contents: IO[bytes], compressed: bool) -> Iterator[DataRecord]:
    """Reads Arrow's stream format, which `save_to_disk` writes, or its file format."""
    import pyarrow

    with _opened(path, contents, compressed, "Arrow") as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            yield from _records(pyarrow.ipc.open_stream(file))
        else:
            reader = pyarrow.ipc.open_file(file)
            yield from _records(map(reader.get_batch, range(reader.num_record_batches)))


@contextmanager
def _opened(path: Path, contents: IO[bytes], compressed: bool, format_name: str) -> Iterator[IO[bytes]]:
    import pyarrow  # slow to import

    with ExitStack() as stack:
        if compressed:  # these formats are read from their end
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(contents, unpacked)
            unpacked.seek(0)
            contents = unpacked
        try:
            yield contents
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                printable(f"{path} is not a whole {format_name} file ({cause}). Copy or download it again.")
            ) from error


def _parquet_file(file: IO[bytes]) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)


def _batches(table: Any) -> Iterator[Any]:
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from table.iter_batches(min(max(rows, 1), _MOST_ROWS_AT_ONCE), [number], use_threads=False)


def _records(batches: Iterable[Any]) -> Iterator[DataRecord]:
    number = 0
    for batch in batches:
        shape = {column.name: _json_shape(column) for column in batch.schema}
        for row in _rows(batch):
            number += 1
            guesses: list[str] = []
            try:
                value = row if isinstance(row, BadRecord) else _as_json(row, shape, MAX_NESTING, guesses)
            except BadRecord as problem:
                value = problem
            yield DataRecord(number, value, guesses=tuple(guesses))


def _json_shape(field: Any) -> Any:
    """Marks where a column holds JSON: by `_JSON`, a dict of marks for a struct, or its items' mark."""
    kind = field.type
    # Older releases of pyarrow know the type only as a note on the field.
    note = (field.metadata or {}).get(b"ARROW:extension:name")
    if getattr(kind, "extension_name", None) == _JSON or note == _JSON.encode():
        return _JSON
    if inner := getattr(kind, "item_field", None) or getattr(kind, "value_field", None):
        return _json_shape(inner)
    return {child.name: _json_shape(child) for child in map(kind.field, range(kind.num_fields))}


def _rows(batch: Any) -> Iterator[Any]:
    if batch.nbytes > 2 * _BATCH_BYTES and batch.num_rows > 1:
        half = batch.num_rows // 2
        yield from _rows(batch.slice(0, half))
        yield from _rows(batch.slice(half))
    elif batch.nbytes > MAX_RECORD_CHARACTERS:
        yield too_large()
    else:
        yield from batch.to_pylist()


class Struct(dict[str, Any]):
    """An object that shared its column with objects of other keys, and so may have lost its keys' order."""


def _as_json(value: Any, shape: Any, levels_left: int, guesses: list[str]) -> Any:
    if isinstance(value, str):
        return parse_embedded(value, "a column of type JSON") if shape == _JSON else value
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, bytes):
        return Binary.of(value)
    if isinstance(value, datetime):  # Arrow's JSON reader makes one of any string such as "2024-01-31"
        guesses.append(str(value.date() if value.time() == time() else value))
        return guesses[-1]
    if not isinstance(value, dict | list):
        return str(value)  # a date or a decimal
    if not levels_left:
        raise too_deep()
    if isinstance(value, dict):
        # One fraction makes floats of a column's whole numbers.
        guesses += [
            f"{key!r}: {it}" for key, it in value.items() if isinstance(it, float) and it.is_integer()
        ]
        # A column has every key that any of its rows has, and null where a row has none.
        present = {
            key: _as_json(it, shape.get(key, {}), levels_left - 1, guesses)
            for key, it in value.items()
            if it is not None
        }
        return present if len(present) == len(value) else Struct(present)
    if value and isinstance(value[0], tuple):  # a map
        return {str(key): _as_json(it, shape, levels_left - 1, guesses) for key, it in value}
    if value and isinstance(value[0], int):  # a list has one type, and lists of ids are long
        return value
    return [_as_json(it, shape, levels_left - 1, guesses) for it in value]
