"""One rank on one GPU."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.devices.cuda.binding import Binder
from trainer_runtime.devices.cuda.bound_entry import BoundEntry
from trainer_runtime.devices.cuda.collectives.mailbox import Mailbox
from trainer_runtime.devices.cuda.collectives.within_gpu import GpuTransport
from trainer_runtime.devices.cuda.driver import BoundCall, Event, Stream, call, cu, has_happened
from trainer_runtime.devices.cuda.gpu import Gpu
from trainer_runtime.devices.cuda.staging import Staging
from trainer_runtime.devices.peers import Peers
from trainer_runtime.program import ENTRIES, STREAMS, Collective, Copy, Entry, Gemm, Program, RaggedAttention
from trainer_runtime.rank import Filling, check_values
from trainer_runtime.system.parallel import reading_threads
from trainer_runtime.tensor import Tensor

# Enough to keep the GPU fed, and few enough that the host waits here, where it can see faults.
ENTRIES_IN_FLIGHT = 3
LONGEST_NAP_SECONDS = 0.002


class GpuRank:
    """Runs a Program on a GPU. It allocates, loads and binds at once, and then only queues work and polls."""

    def __init__(
        self,
        gpu: Gpu,
        package: Path,
        program: Program,
        peers: Peers,
        connect: Callable[[Binder], GpuTransport],
        graphs: bool = True,
    ) -> None:
        self.program, self.index, self.device_name = program, peers.index, gpu.name
        self._gpu, self._peers = gpu, peers
        gpu.require_architecture(program.job)
        device = gpu.allocate(program.arena_bytes["device"])
        with gpu.pinning(program.arena_bytes.get("host", 0)) as host:
            self.binder = Binder(gpu, {"device": device, "host": host.ctypes.data}, program.algorithms)
            self._load(package, host)
            self._connect(connect)
        self._replays: dict[Entry, BoundCall] = {}
        if graphs and self._transport.replayable:
            self._replays = {
                entry: gpu.capture(s.issue, self._stream, s.attach) for entry, s in self._schedules.items()
            }
        call(cu.cuMemsetD8Async, device, 0, program.arena_bytes["device"], self._stream)

    def _load(self, package: Path, host: np.ndarray) -> None:
        """Loads the kernels, ours and the libraries', and makes the streams and the staging ring."""
        gpu, program, peers = self._gpu, self.program, self._peers
        for kernel in program.kernels:
            self.binder.load(kernel, package / "kernels" / f"{kernel.name}.cubin")
        self._streams = {name: gpu.new_stream(urgent=name in ("collective", "exchange")) for name in STREAMS}
        self._stream = self._streams["compute"]
        self._staging = Staging(
            self.binder,
            self._stream,
            self._wait,
            host,
            reading_threads(peers.size),
            program.arena_bytes["device"],
        )
        self._finished = itertools.cycle([gpu.new_event() for _ in range(ENTRIES_IN_FLIGHT)])
        self._entries_queued = 0  # of those that all ranks run, and so without a vision tower's
        self._targets = program.job.seq_len  # how many the row in the ports has, or more
        self.waited_seconds = 0.0
        # The GPU writes here which collective of which entry point it has reached: one growing number.
        self._position = gpu.allocate_pinned(8).view(np.uint64)
        self._position_address = int(call(cu.cuMemHostGetDevicePointer, self._position.ctypes.data, 0))
        self._matmuls = self._distinct_matmuls()
        gpu.run(self._matmuls)  # cuBLASLt loads a kernel on its first use, which may wait for the whole GPU
        for attention in program.calls(RaggedAttention):
            peers.advance()
            with peers.waiting():  # so that a kernel that hangs meets the timeout
                self.binder.attentions.warm_up(attention)

    def _connect(self, connect: Callable[[Binder], GpuTransport]) -> None:
        """Joins the other ranks, and binds the entry points."""
        program, peers = self.program, self._peers
        self._transport = connect(self.binder)
        self._mailbox = None
        if (mail := self._transport.mail) is not None:
            self._mailbox = Mailbox(mail, self._transport, self._staging, self._stream, peers)
        self._schedules = {
            entry: BoundEntry(
                items, self.binder, self._streams, partial(self._bind_collective, itertools.count(1))
            )
            for entry, items in program.entries.items()
        }

    @property
    def allocated_bytes(self) -> int:
        return self._gpu.allocated_bytes

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        self._staging.write(tensor, check_values(tensor, values))
        if tensor.buffer == (port := self.program.ports.targets).buffer:
            self._targets = int((values >= 0).sum()) if tensor == port else port.size
        self._peers.advance()

    def fill(self, fillings: Iterable[Filling]) -> None:
        self._staging.fill(fillings, self._peers.advance)

    def run(self, entry: Entry) -> None:
        finished = next(self._finished)
        self._wait(finished)
        self._schedules[entry].expect(self._targets)
        if all_ranks_run := entry in ENTRIES:
            self._entries_queued += 1
            self._mark_position(0, 0)
            self._mark_position(1, self._entries_queued)
        with self._peers.waiting():  # the driver blocks when its queues are full
            if entry in self._replays:
                with self._transport.launching() if all_ranks_run else nullcontext():
                    self._replays[entry](self._stream)
            else:
                with self._transport.queueing():
                    self._schedules[entry].issue()
        call(cu.cuEventRecord, finished, self._stream)

    def read(self, tensor: Tensor) -> np.ndarray:
        return self._staging.read(tensor)

    def fetch(self, tensor: Tensor) -> np.ndarray:
        return self._staging.fetch(tensor)

    def exchange(self, message: Any) -> list[Any]:
        if self._mailbox is not None:
            return [json.loads(part) for part in self._mailbox.gather(json.dumps(message).encode())]
        return self._peers.exchange(f"an exchange after {self._entries_queued} entry points", message)

    def heartbeat(self) -> None:
        self._peers.advance()

    def stop_signal(self) -> int | None:
        return self._peers.stop_signal

    def copy(self, source: Tensor, destination: Tensor) -> None:
        self.binder.bind(Copy(source, destination))(self._stream)

    def run_one(self, entry: Entry, index: int) -> None:
        self._schedules[entry].expect(self.program.job.seq_len)  # the caller may read all of the outputs
        self._schedules[entry].issue_one(index)

    def profile(self, entry: Entry) -> dict[int, tuple[float, float]]:
        """Runs an entry point, and gives the start and the seconds of its work, by instruction index."""
        self._schedules[entry].expect(self._targets)
        spans = self._schedules[entry].issue_timed()
        self.read(self.program.ports.rank)
        return spans()

    def algorithms(self) -> dict[str, str]:
        return self.binder.matmuls.chosen if self._matmuls else {}

    def _distinct_matmuls(self) -> list[BoundCall]:
        gemms = {(self.binder.matmuls.key(g), g.addend is None): g for g in self.program.calls(Gemm)}
        return [self.binder.bind(gemm) for gemm in gemms.values()]

    def _bind_collective(self, numbers: itertools.count[int], collective: Collective) -> BoundCall:
        step, number = self._transport.bind(collective), next(numbers)

        def marked(stream: Stream) -> None:
            self._mark_position(0, number, stream)
            step(stream)

        return marked

    def _mark_position(self, word: int, value: int, stream: Stream | None = None) -> None:
        if self._peers.size > 1:
            address = self._position_address + 4 * word
            call(cu.cuStreamWriteValue32, stream or self._stream, address, value, 0)

    def _wait(self, event: Event) -> None:
        """Waits by polling, since a thread blocked in the driver would not hear of another rank's fault."""
        started = time.perf_counter()
        with self._peers.waiting():
            while not has_happened(event):
                self._peers.check()
                self._transport.check()
                if (position := int(self._position[0])) != self._peers.position:
                    self._peers.position = position
                    self._peers.advance()
                # A nap is short beside the wait so far, and so adds little to it.
                time.sleep(min((time.perf_counter() - started) / 1000, LONGEST_NAP_SECONDS))
        self.waited_seconds += time.perf_counter() - started
