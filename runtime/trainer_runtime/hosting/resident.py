"""Ranks that stay alive and take calls, while a thread of the caller's process watches over them."""

from __future__ import annotations

import hashlib
import pickle
import queue
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Generic, TypeVar

from trainer_runtime.devices.peers import Message, Peers
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.coordinator import TICK_SECONDS, find_dissent, name_ranks
from trainer_runtime.hosting.first_rank import SharedError
from trainer_runtime.hosting.launchers import find_place
from trainer_runtime.hosting.link import Link, read_message, write_message
from trainer_runtime.hosting.options import Hosting
from trainer_runtime.hosting.private_socket import private_address
from trainer_runtime.hosting.signals import StopRequest
from trainer_runtime.hosting.start import run_ranks
from trainer_runtime.program import Program
from trainer_runtime.rank import Rank, References

State = TypeVar("State")
# What a rank does for one call. A SharedError is the call's answer, and any other exception ends the ranks.
Work = Callable[[State], bytes]


class ResidentRanks(Generic[State]):
    """Hosts ranks as `host` does, and keeps what `start` makes on each. Returns once all have started.

    Under a launcher this process has one of the ranks, and every process makes the same calls.
    """

    def __init__(
        self,
        package: Path | None,
        program: Program,
        start: Callable[[Rank], State],
        hosting: Hosting,
        references: References | None = None,
        data_fingerprint: str = "",
    ) -> None:
        place = find_place()
        self._is_launched, self._stop = place is not None, StopRequest()
        self._links: dict[int, Link] = {}
        self._answers: queue.SimpleQueue[tuple[int, Message] | None] = queue.SimpleQueue()
        self._ending: BaseException | None = None  # what every later call raises
        self._calls, self._is_busy, self._has_ended = 0, True, threading.Event()
        count = 1 if place else program.job.ranks
        with private_address() as address, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(count)
            serve = partial(_serve, address, start)
            run = partial(run_ranks, package, program, serve, hosting, references, data_fingerprint)
            self._thread = threading.Thread(target=self._watch, args=[run], name="ranks", daemon=True)
            self._thread.start()
            try:
                self._accept(listener, count)
            except BaseException:
                self.close()
                raise
        self._is_busy = False

    @property
    def are_open(self) -> bool:
        return not self._has_ended.is_set()

    def call(
        self, work_for: Callable[[int], Work[State]], arguments: Iterable[bytes | memoryview]
    ) -> list[bytes]:
        """Gives each rank its work, and returns the answers of all in rank order.

        Under a launcher the processes first compare their `arguments`. A call that is interrupted still
        runs to its end on the ranks.
        """
        if self._ending:
            raise self._ending
        works = {index: pickle.dumps(work_for(index)) for index in self._links}
        digest = _digest(arguments) if self._is_launched else None
        self._calls, self._is_busy = self._calls + 1, True
        for index, work in works.items():
            self._links[index].send(Message("work", [self._calls, digest], (work,)))
        answers: dict[int, Message] = {}
        while len(answers) < len(works):
            if (arrival := self._next_arrival()) is None:
                self.close()
                assert self._ending
                raise self._ending
            if arrival[1].note[0] == self._calls:
                answers[arrival[0]] = arrival[1]
        self._is_busy = False
        if refusals := [answer.note[1] for answer in answers.values() if answer.note[1]]:
            raise UserError(refusals[0])
        return [part for index in sorted(answers) for part in answers[index].parts]

    def close(self, failed: bool = False) -> None:
        """Ends the ranks. Idle ones end in order, but after a failure none waits for other processes."""
        self._ending = self._ending or UserError("This engine has been closed. Open another.")
        if self._is_busy or (failed and self._is_launched):
            self._stop.abandoned = True
        else:
            for link in self._links.values():
                link.send(Message("end"))
        try:
            self._has_ended.wait()
        finally:  # which matters after a Ctrl-C
            self._stop.abandoned = True
            self._thread.join()
            for link in self._links.values():
                link.flush()
            self._links.clear()

    def _watch(self, run: Callable[..., object]) -> None:
        try:
            run(stop=self._stop)
        except BaseException as error:
            self._ending = self._ending or error
        finally:
            self._has_ended.set()
            self._answers.put(None)

    def _accept(self, listener: socket.socket, count: int) -> None:
        listener.settimeout(TICK_SECONDS)
        while len(self._links) < count:
            if self._ending:
                raise self._ending
            with suppress(TimeoutError, EOFError):  # a rank that has died is reported by its supervisor
                accepted, _ = listener.accept()
                accepted.setblocking(True)
                index = (connection := Connection(accepted.detach())).recv()
                self._links[index] = link = Link(connection)
                link.listen(partial(self._receive, index), on_close=lambda: None)

    def _next_arrival(self) -> tuple[int, Message] | None:
        """Waits in ticks, since a Ctrl-C that comes just as a wait begins does not end that wait."""
        while True:
            with suppress(queue.Empty):
                return self._answers.get(timeout=TICK_SECONDS)

    def _receive(self, index: int, answer: Message) -> None:
        self._answers.put((index, answer))


def _serve(address: str, start: Callable[[Rank], State], rank: Rank, peers: Peers) -> None:
    state = start(rank)
    with Client(address) as caller:
        caller.send(rank.index)
        while call := _next_call(caller, peers):
            number, digest = call.note
            try:
                work: Work[State] = pickle.loads(call.parts[0])
                parts = _work_together(peers, digest, partial(work, state)) if digest else (work(state),)
                answer = Message("result", [number, None], parts)
            except SharedError as error:
                answer = Message("result", [number, str(error)])
            with suppress(OSError):  # the caller has gone, which the next read shows
                write_message(caller, answer)


def _next_call(caller: Connection, peers: Peers) -> Message | None:
    """Waits for any time. That is neither progress, which would hide another rank's stall, nor a stall."""
    while not caller.poll(TICK_SECONDS):
        peers.check()
    try:
        call = read_message(caller)
    except (EOFError, OSError):
        peers.fail("The caller has gone.")
    return call if call.kind == "work" else None


def _work_together(peers: Peers, digest: str, work: Callable[[], bytes]) -> tuple[bytes, ...]:
    if dissent := find_dissent(peers.exchange("a call", digest)):
        raise SharedError(
            f"{name_ranks(dissent[0])} made another call than the others. Under a launcher every process "
            "makes the same calls with the same documents, and the engine shares out the work."
        )
    return peers.gather("the end of a call", work())


def _digest(arguments: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for argument in arguments:
        digest.update(argument)
    return digest.hexdigest()
