"""What can be wrong with one record."""

from typing import Any

from trainer_runtime.system.terminal_text import quoted

MAX_RECORD_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
MAY_SKIP = " --skip-bad-records would skip and count such records."


class BadRecord(Exception):
    """The reader adds the file and line. Skipped records are counted by `cause`."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.advice = advice


def too_large() -> BadRecord:
    return BadRecord(
        f"the record is larger than the limit of {MAX_RECORD_CHARACTERS:,} characters",
        "Split it, give its images as paths, or save a long text as a plain text file, which has no limit.",
    )


def too_deep() -> BadRecord:
    return BadRecord(f"the record is nested deeper than the limit of {MAX_NESTING} levels", "Flatten it.")


def wrong_type(what: str, value: Any, expected: str) -> BadRecord:
    return BadRecord(f"{what} must be {expected}", f"It is {quoted(value)}.")
