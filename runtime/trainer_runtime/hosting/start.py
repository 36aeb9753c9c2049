"""Chooses the arrangement, and opens each rank's device."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainer_runtime.collectives.on_cpu import AmongPeers
from trainer_runtime.collectives.peers import Peers
from trainer_runtime.devices.cpu import CpuRank
from trainer_runtime.hosting.faults import Result
from trainer_runtime.hosting.options import Hosting
from trainer_runtime.hosting.signals import catching_stop_signals
from trainer_runtime.hosting.threads import run_threads
from trainer_runtime.program import Program
from trainer_runtime.rank import Rank, References


def host(
    package: Path | None,
    program: Program,
    worker: Callable[[Rank], Result],
    *,
    hosting: Hosting = Hosting(),  # noqa: B008
    references: References | None = None,
    data_fingerprint: str = "",
    graceful_stop: bool = False,
) -> list[Result]:
    """Runs `worker` on every rank, and returns the results of those that this process started."""
    assert references is not None

    def body(peers: Peers) -> Result:
        rank = CpuRank(program, peers, AmongPeers(peers), references, hosting.debug_seed)
        rank.write(program.ports.rank, np.array([peers.index], np.int32))
        return worker(rank)

    with catching_stop_signals(graceful_stop) as stop:
        return run_threads(body, program.job.ranks, hosting.timeout, stop)
