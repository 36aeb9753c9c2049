"""Host work that one rank does on behalf of all, and failures that all ranks share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from trainer_runtime.errors import UserError
from trainer_runtime.rank import Rank
from trainer_runtime.system.commands import describe_os_error

Value = TypeVar("Value")


class SharedError(UserError):
    """Raised on every rank at the same point, so they can still act together, and no rank is to blame."""


def on_first_rank(rank: Rank, action: Callable[[], Value]) -> Value:
    """Runs `action` on rank 0. Every rank gets its JSON result, or its failure as a SharedError."""
    value, failure = None, None
    if rank.index == 0:
        try:
            value = action()
        except UserError as error:
            failure = str(error)
        except OSError as error:
            failure = describe_os_error(error)
    shared: Value
    shared, failure = rank.exchange([value, failure])[0]
    if failure is not None:
        raise SharedError(failure)
    return shared


def first_failure(rank: Rank, failure: str | None) -> str | None:
    """The failure of the lowest rank that has one. Every rank calls it, and gets the same."""
    return next(filter(None, rank.exchange(failure)), None)
