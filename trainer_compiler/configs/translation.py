"""The record of what becomes of each key of another trainer's config, and the message that tells it."""

from __future__ import annotations

import difflib
import json
import textwrap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

from trainer_runtime.system.flags import flag_for
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.training.config_file import replacement

_OFF = ("", "false", "no", "off", "none", "[]", "{}")
_LONGEST_VALUE = 80
_WIDTH = 110


class Verdict(Enum):
    """What becomes of a key that is not turned into a flag. The value is its heading in the message."""

    REPLACED = "Replaced by the command line"
    IDLE = "Changes nothing"
    NEEDLESS = "Needless here"
    DIFFERENT = "Different here"
    # Only a key that tunes the training is UNSUPPORTED. One that decides the data, the targets, the model,
    # the weights that are trained or the kind of job is REFUSED, and no flag gets past it.
    UNSUPPORTED = "Refused, unless --ignore-unsupported is given"
    REFUSED = "Refused"
    INVALID = "Invalid"


IDLE, NEEDLESS, DIFFERENT = Verdict.IDLE, Verdict.NEEDLESS, Verdict.DIFFERENT
UNSUPPORTED, REFUSED, INVALID = Verdict.UNSUPPORTED, Verdict.REFUSED, Verdict.INVALID


class Rule(NamedTuple):
    """A row of a trainer's table."""

    verdict: Verdict
    keys: str  # whole names, between white space
    text: str = ""  # why they are needless, how the run differs, or the remedy
    unless: str | None = None  # the values that change nothing, if not `false`, 0 and the like
    flag: str | None = None  # which replaces these keys if it is typed

    def applies_to(self, value: Any) -> bool:
        if self.unless is None:
            return self.verdict is NEEDLESS or is_on(value)
        return any(str(it).lower() not in self.unless.lower().split() for it in as_list(value) or ["[]"])


class Flag(NamedTuple):
    value: Any
    key: str | None  # the setting that gave it, or None for the other trainer's default


class Remark(NamedTuple):
    verdict: Verdict
    key: str
    text: str


def as_number(value: Any) -> float | None:
    try:
        return float(str(value))
    except ValueError:
        return None


def is_on(value: Any) -> bool:
    """Whether a setting asks for anything. YAML's scalars arrive as text."""
    return str(value).strip().lower() not in _OFF and as_number(value) != 0


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    text = text.replace("\n", "\\n")
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


@dataclass
class Translation:
    """Readers take keys out of `unread`, and account for each with a flag or a remark."""

    trainer: str
    unread: dict[str, Any]  # without the keys that have no value
    valueless: set[str]
    typed: Mapping[str, Any]  # the flags of the command line
    flags: dict[str, Flag] = field(default_factory=dict)  # by name, with underscores
    defaults: dict[str, Any] = field(default_factory=dict)  # the other trainer's, as flags
    environment: dict[str, Flag] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    prefix: str = ""  # where in the file `unread` is, as "datasets[0]."

    def within(self, place: str, value: Any) -> Translation:
        """A view of the mapping `value`, whose keys are accounted for in this same record."""
        if not isinstance(value, dict):
            self.remark(INVALID, place, f"{shown(value)} must be lines of `name: value`.")
            value = {}
        unread = {str(key): item for key, item in value.items() if item is not None}
        return replace(self, unread=unread, prefix=f"{self.prefix}{place}.")

    def take(self, key: str, default: Any = None) -> Any:
        return self.unread.pop(key, default)

    def take_switch(self, key: str) -> bool:
        """Says whether `key` is on, in which case the caller accounts for it."""
        self.drop_if_off(key)
        return is_on(self.take(key))

    def take_count(self, key: str, default: int) -> int:
        value = self.take(key, default)
        number = as_number(value) or 0.0
        if number.is_integer() and 0 < number < 1e12:
            return int(number)
        self.remark(INVALID, key, f"{shown(value)} is not a whole number above 0.")
        return default

    def drop(self, *keys: str) -> None:
        """Accounts for keys that change nothing, given the rest of the file."""
        for key in keys:
            if self.take(key) is not None:
                self.remark(IDLE, key)

    def drop_if_off(self, *keys: str) -> None:
        self.drop(*(key for key in keys if not is_on(self.unread.get(key))))

    def value(self, flag: str) -> Any:
        """What the command line, or else the file, has given a flag so far."""
        return self.typed.get(flag, self.flags[flag].value if flag in self.flags else self.unread.get(flag))

    def give(self, flag: str, value: Any, key: str | None) -> None:
        """Sets a flag from the setting `key`, or without one as the other trainer's default."""
        if key is None:
            self.defaults[flag] = value
        elif not self.is_replaced(key, flag):
            self.flags[flag] = Flag(value, key)

    def append(self, flag: str, values: list[Any], key: str) -> None:
        before = self.flags.get(flag, Flag([], key))
        self.give(flag, before.value + values, before.key if before.key == key else f"{before.key}, {key}")

    def rename(self, **flags: str) -> None:
        """Gives each key that is named, if the file has it, to the flag that is its argument."""
        for key, flag in flags.items():
            if key in self.unread:
                self.give(flag, self.take(key), key)

    def set_variable(self, name: str, value: Any, key: str) -> None:
        self.environment[name] = Flag(str(value), key)

    def assume(self, **defaults: Any) -> None:
        """Notes defaults of the other trainer. The first that is noted for a flag holds."""
        for flag, value in defaults.items():
            self.defaults.setdefault(flag, value)

    def apply_defaults(self, flags: Iterable[str]) -> None:
        given = {*self.flags, *self.typed}
        self.flags |= {it: Flag(self.defaults[it], None) for it in flags if not replacement(it, given)}

    def is_replaced(self, key: str, flag: str | None) -> bool:
        """Whether the command line takes the place of `flag`, in which case `key` is accounted for."""
        if typed := flag and replacement(flag, self.typed):
            self.remarks.append(Remark(Verdict.REPLACED, self.prefix + key, flag_for(typed)))
        return bool(typed)

    def remark(self, verdict: Verdict, key: str, text: str = "", flag: str | None = None) -> None:
        if not self.is_replaced(key, flag):
            self.remarks.append(Remark(verdict, self.prefix + key, text))

    def apply(self, table: Iterable[Rule]) -> None:
        """Gives each unread key that is in `table` its verdict."""
        for rule in table:
            for key in [key for key in self.unread if key in rule.keys.split()]:
                value = self.take(key)
                if rule.applies_to(value):  # only a choice is shown, since other values may be secrets
                    named = f"{key}: {shown(value)}" if rule.unless else key
                    self.remark(rule.verdict, named, rule.text, rule.flag)
                else:
                    self.remark(IDLE, key)

    def refuse_the_rest(self, known: Collection[str] = ()) -> None:
        """Refuses every key that is still unread, since an unknown one could mean anything."""
        for key in list(self.unread):
            self.take(key)
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
            advice = f"The nearest is {close[0]!r}." if close else "Remove it if the run does not need it."
            self.remark(REFUSED, key, f"Not known here. {advice}")

    def has(self, *verdicts: Verdict) -> bool:
        return any(remark.verdict in verdicts for remark in self.remarks)

    def describe(self, is_ignoring: bool = False) -> str:
        flags = self.flags.items()
        mapped = [f"{it.key} -> {_typed(name, it.value)}" for name, it in flags if it.key not in (name, None)]
        mapped += [f"{it.key} -> {name}={shown(it.value)}" for name, it in self.environment.items()]
        sections = {
            "The same here": [", ".join(name for name, it in flags if it.key == name)],
            "Mapped": mapped,
            f"{self.trainer}'s defaults": [
                ", ".join(_typed(name, it.value) for name, it in flags if it.key is None)
            ],
        }
        for verdict in Verdict:
            title = "Ignored, as asked" if is_ignoring and verdict is UNSUPPORTED else verdict.value
            sections[title] = _sentences(remark for remark in self.remarks if remark.verdict is verdict)
        lines = []
        for title, entries in sections.items():
            lines += [f"  {title}:"] * any(entries) + [_wrapped(entry) for entry in entries if entry]
        return "\n".join(lines)


def _typed(flag: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_for(flag) if value else f"no {flag_for(flag)}"
    return " ".join(f"{flag_for(flag)} {shown(item)}" for item in as_list(value)) or f"no {flag_for(flag)}"


def _sentences(remarks: Iterable[Remark]) -> list[str]:
    """One entry for each text, after the keys that share it."""
    keys: dict[str, list[str]] = {}
    for remark in dict.fromkeys(remarks):
        keys.setdefault(remark.text, []).append(remark.key)
    return [", ".join(names) + (f": {text}" if text else "") for text, names in keys.items()]


def _wrapped(entry: str) -> str:
    return textwrap.fill(
        printable(entry),
        _WIDTH,
        initial_indent=" " * 4,
        subsequent_indent=" " * 6,
        break_long_words=False,
        break_on_hyphens=False,
    )
