"""Reads JSON a record at a time: JSONL, arrays of any size, and objects that follow one another."""

import json
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any

from trainer_runtime.data.formats.streams import BLOCK, UNDECODABLE, undecodable
from trainer_runtime.data.problems import MAX_NESTING, MAX_RECORD_CHARACTERS, BadRecord, too_deep, too_large
from trainer_runtime.system.terminal_text import quoted

# Between records. Files that were joined together have a byte-order mark at each seam.
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_RECORD_ON_A_NEW_LINE = re.compile(r"\n(?=[{\[])")
# The keys under which people keep the records of a file, and pandas its rows.
_WRAPPER = r"(?i:(train|test|val|dev|eval)\w*|data(set)?|records|rows|examples|samples|items|\d+)"
_WRAPPER_START = re.compile(rf'"{_WRAPPER}"\s*:\s*[\[{{]|\{{\s*"0"\s*:')
_LONGEST_LITERAL = len(r"\ud83d\ude00")


@dataclass(frozen=True, slots=True)
class DataRecord:
    line: int
    value: Any  # a BadRecord where it could not be read
    ordinal: int | None = None  # in an array, which may be all on one line
    can_skip: bool = True  # False where the rest of the file cannot be read either
    guesses: tuple[str, ...] = ()  # how the values print whose spelling Arrow did not store
    holds_all_data: bool = False  # so that if it is no record, that is the cause to name


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRecord(f"the key {quoted(repeated)} appears twice in one object", "Keep one of them.")
    return result


# Data frames write NaN for a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRecord("a number has too many digits", "Write it as a string.") from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            groups = (
                it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list)
            )
            level = [child for group in groups for child in group if isinstance(child, dict | list)]
        if level:
            raise too_deep()
    return value, end


def parse_embedded(value: Any, what: str) -> Any:
    """Parses a list or an object that is stored as a JSON string. Other values are returned as they are."""
    if not isinstance(value, str):
        return value
    if not (text := value.strip()):
        return None
    try:
        parsed, end = _decode(text, 0)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        advice = f"{error}, in {quoted(text)}."
        if re.match(r"\[?\{?'|\[\d+ +\d", text):
            advice += (
                " That is how to_csv() prints a list or an object. Use to_json() or to_parquet() instead."
            )
        raise BadRecord(f"{what} is a string but not valid JSON", advice) from None
    return parsed


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _wraps_records(value: Any) -> bool:
    """Whether an object looks like a whole data set: splits or a list under a key, or columns."""
    if not isinstance(value, dict):
        return False
    parts = {key: it for key, it in value.items() if it and isinstance(it, dict | list)}
    firsts = [next(iter(it)) for it in parts.values()]
    if any(map(is_message, firsts)):
        return False
    are_columns = len(parts) == len(value) > 0 and all(
        "0" in it if isinstance(it, dict) else len(it) > 1 and isinstance(it[0], str) for it in parts.values()
    )
    return are_columns or any(re.fullmatch(_WRAPPER, key) for key in parts)


def wrapped_records() -> BadRecord:
    return BadRecord(
        "the file is one JSON object around all its data",
        'Save the records as an array or one on each line, in pandas with to_json(orient="records"). Give '
        "each split a file of its own, such as train.json and test.json in one folder.",
    )


class JsonReader:
    def __init__(self, file: IO[str], encoding: str) -> None:
        self._file, self._encoding = file, encoding
        self._buffer, self._position, self._line = "", 0, 1

    def __iter__(self) -> Iterator[DataRecord]:
        in_arrays = True  # once a record stands alone, a bracket starts a record too
        is_first = True
        while character := self._next_character():
            in_arrays = in_arrays and character == "[" and not self._holds_one_chat()
            if in_arrays:
                if not (yield from self._array()):
                    return
                continue
            line = self._line
            try:
                value = self._value()
            except BadRecord as problem:
                is_huge_wrapper = is_first and problem.cause == too_large().cause and self._starts_a_wrapper()
                yield DataRecord(line, problem, holds_all_data=is_huge_wrapper)
                self._skip_record()
            else:
                is_wrapper = is_first and _wraps_records(value) and not self._next_character()
                yield DataRecord(line, value, holds_all_data=is_wrapper)
            is_first = False

    def _starts_a_wrapper(self) -> bool:
        return bool(_WRAPPER_START.search(self._buffer, self._position, self._position + BLOCK))

    def _array(self) -> Generator[DataRecord, None, bool]:
        """Yields the records of a JSON array, and returns whether the array was whole."""
        self._advance(self._position + 1)
        ordinal = 0
        while (character := self._next_character()) != "]":
            line, ordinal = self._line, ordinal + 1
            try:
                if not character:
                    raise BadRecord("the file ends before its array is closed", "It may have been cut short.")
                value = self._value()
                yield DataRecord(line, {"text": value} if isinstance(value, str) else value, ordinal)
            except BadRecord as problem:
                yield DataRecord(line, problem, ordinal, can_skip=False)
                return False
        self._advance(self._position + 1)
        return True

    def _holds_one_chat(self) -> bool:
        """Whether the array at hand is a list of messages, and not of records."""
        try:
            return is_message(self._peek(inside_array=True)[0])
        except BadRecord:
            return False

    def _value(self) -> Any:
        value, end = self._peek()
        if self._buffer.find(UNDECODABLE, self._position, end) >= 0:
            raise undecodable(self._encoding)
        self._advance(end)
        return value

    def _peek(self, inside_array: bool = False) -> tuple[Any, int]:
        while True:
            start = _after_separators(self._buffer, self._position + 1) if inside_array else self._position
            try:
                value, end = _decode(self._buffer, start)
            except json.JSONDecodeError as error:
                near_the_end = len(self._buffer) - error.pos <= _LONGEST_LITERAL
                if near_the_end or error.msg.startswith("Unterminated string"):
                    if len(self._buffer) - self._position > MAX_RECORD_CHARACTERS:
                        raise too_large() from None
                    if self._read_more():
                        continue
                raise self._syntax_error(error) from None
            if end - start > MAX_RECORD_CHARACTERS:
                raise too_large()
            return value, end

    def _syntax_error(self, error: json.JSONDecodeError) -> BadRecord:
        if self._buffer.startswith(UNDECODABLE, error.pos):
            return undecodable(self._encoding)
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        before = self._buffer[max(error.pos - 24, self._position) : error.pos]
        where = f"after {quoted(before)}" if before else f"at {quoted(self._buffer[error.pos :][:24])}"
        complaint = re.sub("( starting)? at$", "", error.msg)
        return BadRecord(
            "this is not valid JSON", f"{complaint} on line {line}, {where}. Correct the record."
        )

    def _skip_record(self) -> None:
        """Moves to the next line that starts a record. The inner lines of an indented record never do."""
        while not (match := _RECORD_ON_A_NEW_LINE.search(self._buffer, self._position)):
            self._advance(max(len(self._buffer) - 1, self._position))
            if not self._read_more():
                self._advance(len(self._buffer))
                return
        self._advance(match.end())

    def _next_character(self) -> str:
        """Moves past separators; empty at the end of the file."""
        while True:
            self._advance(_after_separators(self._buffer, self._position))
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is at hand, so that a long record is parsed only a few times."""
        if more := self._file.read(max(BLOCK, len(self._buffer) - self._position)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _after_separators(text: str, start: int) -> int:
    match = _SEPARATORS.match(text, start)
    return match.end() if match else start
