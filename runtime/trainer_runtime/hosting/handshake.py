"""How rank 0 and another launched rank prove to each other that they are of one job."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer_runtime.hosting.launchers import Place

HANDSHAKE_SECONDS = 5.0
_TOKEN_BYTES = 32  # of the secret, a challenge and a proof
_RANK_BYTES = 4


class Handshake:
    """Proves to two ranks that they belong to one job.

    Each side answers the other's random challenge with an HMAC, so the secret never crosses the network.
    `source` is the run's folder, in which rank 0 writes a new secret, or for a command that has no folder,
    the fingerprint of its work.
    """

    def __init__(self, place: Place, source: Path | bytes) -> None:
        self._place = place
        self._file = source / f".rendezvous-{place.address[1]}" if isinstance(source, Path) else None
        self._secret = source if isinstance(source, bytes) else secrets.token_bytes(_TOKEN_BYTES)

    @contextmanager
    def published(self) -> Iterator[None]:
        """On rank 0: keeps the secret in a file that only its owner can read."""
        if self._file is None:
            yield
            return
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.unlink(missing_ok=True)  # a killed run's
        try:
            with open(os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(self._secret)
            yield
        finally:
            with suppress(OSError):
                self._file.unlink()

    def challenge(self, caller: socket.socket) -> tuple[int, bytes] | None:
        """On rank 0: the caller's rank and the answer that admits it, or None if it is not of this job."""
        caller.sendall(ours := secrets.token_bytes(_TOKEN_BYTES))
        rank = int.from_bytes(_receive(caller, _RANK_BYTES))
        proof, theirs = _receive(caller, _TOKEN_BYTES), _receive(caller, _TOKEN_BYTES)
        if 0 < rank < self._place.size and hmac.compare_digest(proof, self._proof(rank, ours)):
            return rank, self._proof(0, theirs)
        return None

    def join(self, leader: socket.socket) -> bool:
        """On another rank: whether the other end is this job's rank 0, and has admitted it."""
        self._read_secret()
        rank, ours = self._place.rank, secrets.token_bytes(_TOKEN_BYTES)
        leader.sendall(rank.to_bytes(_RANK_BYTES) + self._proof(rank, _receive(leader, _TOKEN_BYTES)) + ours)
        return hmac.compare_digest(_receive(leader, _TOKEN_BYTES), self._proof(0, ours))

    def remedy(self) -> str:
        """What to do about a refusal, if it was this job's rank 0 that refused."""
        if self._file is None:
            return "give every node the same package, data and flags"
        return f"put the --output-dir, {self._file.parent}, on a file system that all nodes share"

    def _read_secret(self) -> None:
        """Keeps the last secret, or a random one, while the file is missing or half written."""
        if self._file is None:
            return
        # An NFS client remembers that a name was missing until it reads the folder again.
        for folder in self._file.parent.parent, self._file.parent:
            with suppress(OSError):
                os.listdir(folder)
        with suppress(OSError):
            if len(secret := self._file.read_bytes()) == _TOKEN_BYTES:
                self._secret = secret

    def _proof(self, rank: int, challenge: bytes) -> bytes:
        prover = ascii((self._place.job, self._place.size, rank)).encode()
        return hmac.digest(self._secret, prover + challenge, "sha256")


def _receive(other: socket.socket, count: int) -> bytes:
    """`count` bytes, or fewer if the other end hangs up."""
    other.settimeout(HANDSHAKE_SECONDS)
    received = b""
    while len(received) < count and (part := other.recv(count - len(received))):
        received += part
    return received
