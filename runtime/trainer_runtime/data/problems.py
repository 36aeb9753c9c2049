"""What can be wrong with one record, and how users' text is shown without harm."""

import re
import reprlib
from typing import Any

MAX_RECORD_CHARACTERS = 16 * 2**20
MAX_NESTING = 64

# Controls but tab and line feed, line separators, marks that reorder text, and halves of UTF-16 pairs.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class BadRecord(Exception):
    """The reader adds the file and line. Skipped records are counted by `cause`."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.advice = advice


def too_large() -> BadRecord:
    return BadRecord(
        f"the record is larger than the limit of {MAX_RECORD_CHARACTERS:,} characters",
        "Split it, or save a long text as a plain text file, which has no limit.",
    )


def too_deep() -> BadRecord:
    return BadRecord(f"the record is nested deeper than the limit of {MAX_NESTING} levels", "Flatten it.")


def wrong_type(what: str, value: Any, expected: str) -> BadRecord:
    return BadRecord(f"{what} must be {expected}", f"It is {quoted(value)}.")


def printable(text: str) -> str:
    """`text` with everything that a terminal would act on written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(value: Any) -> str:
    return printable(reprlib.repr(value))
