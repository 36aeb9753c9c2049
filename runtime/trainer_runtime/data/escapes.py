"""Keeps tokens' spellings in users' text as text, while a template or a prompt format writes real ones.

Users' spellings become aliases before the text is put together, and then the two forms trade places, for a
tokenizer that reads only an alias as the token. Both forms have one length, which keeps every position.
"""

import re
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from typing import Any

from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.tokenizer import ALIAS_MARK, Tokenizer, alias_of


class Escapes:
    """Finds special tokens and `markers` in users' text, and trades their spellings for their aliases."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str] = ()) -> None:
        self._plain, self._spellings = tokenizer, tokenizer.special_spellings.union(markers)
        tokens = self._spellings.intersection(it.content for it in tokenizer.added_tokens.values())
        self._other_form = {it: alias_of(it) for it in tokens} | {alias_of(it): it for it in self._spellings}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that reads what `traded` gives. Few files need it."""
        return self._plain.reading_as_text(self._spellings)

    def first_in(self, value: Any) -> str | None:
        """The first of the spellings that any string of a JSON value holds."""
        return first_spelling(value, self._spellings)

    def traded(self, text: str) -> str:
        if ascii(ALIAS_MARK)[1:-1] in text:  # a template that writes JSON in ASCII has rewritten an alias
            raise reserved_character()
        return any_of(frozenset(self._other_form)).sub(lambda match: self._other_form[match[0]], text)


def escaped(value: Any, spellings: frozenset[str]) -> Any:
    """A copy of a JSON value, with an alias for each of these spellings."""
    if isinstance(value, dict):
        return {escaped(key, spellings): escaped(it, spellings) for key, it in value.items()}
    if isinstance(value, list):
        return [escaped(item, spellings) for item in value]
    if not isinstance(value, str):
        return value
    if ALIAS_MARK in value:
        raise reserved_character()
    return any_of(spellings).sub(lambda match: alias_of(match[0]), value)


def first_spelling(value: Any, spellings: frozenset[str]) -> str | None:
    match = any_of(spellings).search("\0".join(strings_in(value)))
    return match[0] if match else None


def strings_in(value: Any) -> Iterator[str]:
    """Every string of a JSON value, keys too."""
    pending = [value]
    for item in pending:
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item


@lru_cache(64)
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def reserved_character() -> BadRecord:
    return BadRecord(
        "the special tokens in it cannot be kept as text",
        f"It holds {ALIAS_MARK!a}, or the template escapes a special token in it. Remove that.",
    )
