"""Calls a caller's functions in the caller's own process, wherever the first rank runs."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener
from typing import Any, Literal, get_args

from trainer_runtime.rank import Rank

# "finish" evaluates, saves and exports now. "pause" saves a checkpoint, from which the run can be resumed.
Verdict = Literal["finish", "pause"]
Callback = Callable[[dict[str, Any]], Verdict | None]
Occasion = Literal["update", "evaluation"]

_HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Callbacks:
    """How the ranks reach the functions that `serving` holds. It pickles, which a closure would not."""

    address: str
    key: bytes

    def call(self, rank: Rank, occasion: Occasion, record: dict[str, Any]) -> Verdict | None:
        """Every rank calls it, and gets the same answer."""
        verdict: Verdict | None = None
        if rank.index == 0:
            with Client(self.address, "AF_UNIX", self.key) as caller:
                caller.send((occasion, record))
                while not caller.poll(_HEARTBEAT_SECONDS):
                    rank.heartbeat()
                verdict = caller.recv()
        verdict, *_ = rank.exchange(verdict)
        return verdict


@contextmanager
def serving(on_update: Callback | None, on_evaluation: Callback | None) -> Iterator[Callbacks | None]:
    """A function that raises pauses the run, so that nothing is lost. Its exception is raised at the end."""
    if on_update is None and on_evaluation is None:
        yield None
        return
    functions, key = {"update": on_update, "evaluation": on_evaluation}, secrets.token_bytes(32)
    errors: list[BaseException] = []

    def answer(occasion: Occasion, record: dict[str, Any]) -> Verdict | None:
        try:
            function = functions[occasion]
            verdict = function(record) if function else None
            if verdict is not None and verdict not in get_args(Verdict):
                raise TypeError(f"on_{occasion} must return None, 'finish' or 'pause', not {verdict!r}")
        except BaseException as error:
            errors.append(error)
            return "pause"
        return verdict

    def serve() -> None:
        while True:
            with suppress(EOFError, ConnectionError), listener.accept() as rank:  # a rank may die mid-call
                if (request := rank.recv()) is None:
                    return
                rank.send(answer(*request))

    with Listener(family="AF_UNIX", authkey=key) as listener:
        thread = threading.Thread(target=serve, name="callbacks", daemon=True)
        thread.start()
        try:
            yield Callbacks(str(listener.address), key)
        finally:
            with Client(listener.address, "AF_UNIX", key) as server:
                server.send(None)
            thread.join()
    if errors:
        raise errors[0]
