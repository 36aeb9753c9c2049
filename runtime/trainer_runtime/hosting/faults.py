"""What becomes of an exception in a rank."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import TypeVar

from trainer_runtime.collectives.peers import Message, Peers, RunEnded
from trainer_runtime.errors import UserError

Result = TypeVar("Result")
# A rank's whole life, from opening its device to closing it.
Body = Callable[[Peers], Result]

# How long healthy ranks get to unwind after a fault, before they are left behind or killed.
GRACE_SECONDS = 3.0


class RankFault(UserError):
    """A rank raised, died or stalled, and so the run ended. The message names the rank and the cause."""


def run_to_the_end(body: Body[Result], peers: Peers) -> Result:
    """Runs a rank, and tells the others if it fails. No rank succeeds unless all of them do."""
    try:
        result = body(peers)
        peers.gather("the end of its work")
    except RunEnded:
        raise
    except BaseException as error:
        report(peers, error)
        raise
    return result


def report(peers: Peers, error: BaseException) -> None:
    if peers.end_cause is not None:
        return
    if isinstance(error, UserError | OSError):
        cause = f"Rank {peers.index}: {error}"
    else:
        cause = f"Rank {peers.index} failed with {type(error).__name__}: {error}"
        if peers.size > 1:  # a lone rank's exception is raised as it is
            traceback.print_exception(error, file=sys.stderr)
    peers.send(Message("fault", cause))
    peers.deliver(Message("end", cause))
