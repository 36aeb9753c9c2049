"""One rank of a job that a launcher started. Rank 0 listens, and holds the coordinator.

On GPUs the connections carry what precedes NCCL's start, and then only signs of life, the closing barriers
and the cause of a fault. On the CPU they carry the collectives too.
"""

from __future__ import annotations

import math
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from trainer_runtime.devices.peers import Message, Peers
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.coordinator import TICK_SECONDS, Coordinator
from trainer_runtime.hosting.faults import Body, RankFault, Result
from trainer_runtime.hosting.handshake import HANDSHAKE_SECONDS, Handshake
from trainer_runtime.hosting.launchers import Place
from trainer_runtime.hosting.link import Link
from trainer_runtime.hosting.member import Member
from trainer_runtime.hosting.signals import StopRequest
from trainer_runtime.hosting.threads import watch_over

# An NFS client may take a minute to see the file of rank 0's secret.
REFUSAL_SECONDS = 65.0


def run_launched(
    body: Body[Result], place: Place, secret: Path | bytes, timeout: float, stop: StopRequest
) -> Result:
    """Meets the job's other ranks, and runs this one. `secret` is the source of their `Handshake`."""
    handshake = Handshake(place, secret)
    if place.rank == 0:
        return _Leader(place, handshake, timeout).run(body, stop)[0]
    link = _connect(place, handshake, timeout, stop)
    try:
        return Member(place.rank, place.size, link, "Rank 0", timeout).run(body, stop)
    finally:
        link.flush()


class _Leader:
    def __init__(self, place: Place, handshake: Handshake, timeout: float) -> None:
        self._place, self._handshake = place, handshake
        self._coordinator = Coordinator(place.size, timeout, self._deliver)
        self._peers = Peers(0, place.size, partial(self._coordinator.receive, 0))
        self._links: dict[int, Link] = {}
        self._admitting = threading.Lock()
        try:
            family, *_, address = socket.getaddrinfo(*place.address, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address[:2], family=family, backlog=place.size)
        except OSError as error:
            raise UserError(
                f"Rank 0 cannot listen at {place.address[0]}, port {place.address[1]} ({error.strerror}). "
                "Set MASTER_ADDR to an address of its node, and MASTER_PORT to one less than a free port."
            ) from error
        self._listener.setblocking(False)

    def run(self, body: Body[Result], stop: StopRequest) -> list[Result]:
        try:
            # Only now, or a job whose port is taken would replace another's secret.
            with self._handshake.published():
                return watch_over(body, [self._peers], stop, self._tick)
        finally:
            self._listener.close()
            for link in list(self._links.values()):
                link.flush()

    def _tick(self) -> None:
        if len(self._links) == self._place.size - 1:
            self._listener.close()
        with suppress(OSError):  # nobody is calling, or all have joined
            while True:
                threading.Thread(target=self._admit, args=[self._listener.accept()[0]], daemon=True).start()
        self._peers.send(self._peers.pulse())
        self._coordinator.watch()

    def _admit(self, caller: socket.socket) -> None:
        with caller, suppress(OSError):
            if (proven := self._handshake.challenge(caller)) is None:
                return
            index, answer = proven
            with self._admitting:
                if index not in self._links:
                    caller.sendall(answer)
                    self._links[index] = link = _link(caller)
                    died = partial(self._coordinator.end, f"Rank {index} died.")
                    link.listen(partial(self._coordinator.receive, index), on_close=died)

    def _deliver(self, index: int, message: Message) -> None:
        if index == 0:
            self._peers.deliver(message)
        elif index in self._links:
            self._links[index].send(message)


def _connect(place: Place, handshake: Handshake, timeout: float, stop: StopRequest) -> Link:
    where = f"at {place.address[0]}, port {place.address[1]}"
    deadline, refused_at = time.monotonic() + timeout, math.inf
    while True:
        try:
            with socket.create_connection(place.address, HANDSHAKE_SECONDS) as leader:
                if handshake.join(leader):
                    return _link(leader)
            refused_at = min(refused_at, time.monotonic())
        except OSError as error:
            problem = error.strerror or str(error)
        if time.monotonic() > min(deadline, refused_at + REFUSAL_SECONDS):
            break
        time.sleep(TICK_SECONDS)
        stop.check()
    if refused_at < math.inf:
        raise RankFault(
            f"Rank {place.rank} was not admitted {where}. If another job listens there, choose another "
            f"MASTER_PORT. Otherwise start each rank once, and {handshake.remedy()}."
        )
    raise RankFault(
        f"Rank 0 did not answer rank {place.rank} {where}, for {timeout:g} s ({problem}). "
        "Check its output, MASTER_ADDR and MASTER_PORT."
    )


def _link(other: socket.socket) -> Link:
    other.settimeout(None)
    other.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Link(Connection(other.detach()))
