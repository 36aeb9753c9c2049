"""A thread for each rank, in this process."""

from __future__ import annotations

import threading
import time
from functools import partial

from trainer_runtime.collectives.peers import Peers, RunEnded
from trainer_runtime.hosting.coordinator import TICK_SECONDS, Coordinator
from trainer_runtime.hosting.faults import GRACE_SECONDS, Body, RankFault, Result, run_to_the_end
from trainer_runtime.hosting.signals import StopRequest


def run_threads(body: Body[Result], size: int, timeout: float, stop: StopRequest) -> list[Result]:
    coordinator = Coordinator(size, timeout, lambda index, message: everyone[index].deliver(message))
    everyone = [Peers(index, size, partial(coordinator.receive, index)) for index in range(size)]
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def live(peers: Peers) -> None:
        try:
            results[peers.index] = run_to_the_end(body, peers)
        except RunEnded:
            pass
        except BaseException as error:
            errors.append(error)

    # Daemons, because a stalled thread cannot be killed and must not keep the process alive.
    threads = [threading.Thread(target=live, args=[p], name=f"rank {p.index}", daemon=True) for p in everyone]
    for thread in threads:
        thread.start()
    try:
        while coordinator.cause is None and (running := [thread for thread in threads if thread.is_alive()]):
            running[0].join(TICK_SECONDS)
            for peers in everyone:
                peers.stop_signal = stop.signal
                coordinator.receive(peers.index, peers.pulse())
            coordinator.watch()
    except BaseException:
        coordinator.end("The run was interrupted.")
        raise
    finally:
        deadline = time.monotonic() + GRACE_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
    if size == 1 and errors:
        raise errors[0]
    if coordinator.cause is not None:
        raise RankFault(coordinator.cause) from (errors[0] if errors else None)
    return [results[index] for index in range(size)]
