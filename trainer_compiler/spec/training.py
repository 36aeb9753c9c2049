"""Checks the flags that say which tensors a build trains, by their names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainer_runtime.errors import UserError


def is_pattern(target: str) -> bool:
    """Whether a LoRA target is a regular expression. A module's name has none of these characters."""
    return not set(target).isdisjoint("*+?()[]{}|^$\\")


def check_patterns(flag: str, patterns: str | Sequence[str], rank: int | None) -> tuple[str, ...]:
    if patterns and rank:
        raise UserError(
            f"--lora-r already freezes the whole model. Drop {flag}; --lora-target-modules chooses what "
            "gets adapters, and --lora-modules-to-save what is trained whole."
        )
    return tuple(valid_pattern(flag, it) for it in ([patterns] if isinstance(patterns, str) else patterns))


def valid_pattern(flag: str, pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"{flag} {pattern!r} is not a regular expression: {error}. Correct it.") from None
    return pattern
