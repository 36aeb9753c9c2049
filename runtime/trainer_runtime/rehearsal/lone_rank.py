"""Rank 0 of a Program by itself, on its real device, with only the transport replaced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

from trainer_runtime.devices.cpu import collectives
from trainer_runtime.devices.cpu.executor import CpuRank
from trainer_runtime.devices.host_memory import require_host_memory
from trainer_runtime.devices.peers import Peers
from trainer_runtime.hosting.faults import Result, reporting_faults
from trainer_runtime.hosting.options import DEFAULT_TIMEOUT_SECONDS
from trainer_runtime.hosting.signals import StopRequest
from trainer_runtime.hosting.threads import run_threads
from trainer_runtime.package import Package
from trainer_runtime.program import Entry, Program
from trainer_runtime.rank import Rank
from trainer_runtime.tensor import Tensor

# The start and the seconds of each piece of work in an entry point, by the index of its instruction.
Spans = dict[int, tuple[float, float]]


class LoneRank(Rank, Protocol):
    """What both devices offer beyond what training needs."""

    device_name: str
    waited_seconds: float  # that the host has spent waiting for the device

    @property
    def allocated_bytes(self) -> int: ...

    def copy(self, source: Tensor, destination: Tensor) -> None: ...

    def run_one(self, entry: Entry, index: int) -> None:
        """Queues one instruction that is neither a record nor a wait."""

    def profile(self, entry: Entry) -> Spans: ...

    def algorithms(self) -> dict[str, str]:
        """The library's algorithm for each kind of matmul."""


def run_alone(
    package: Package,
    worker: Callable[[LoneRank], Result],
    cuda_graphs: bool,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    changed: Program | None = None,
) -> Result:
    """Runs `worker` with rank 0 of the package's Program, or of a `changed` one that has the same kernels."""
    program = changed or package.program

    def on_the_cpu(peers: Peers) -> Result:
        require_host_memory(sum(program.arena_bytes.values()), "The CPU device")
        return worker(CpuRank(program, peers, collectives.CpuLoopback(program.job.ranks), package.references))

    def on_a_gpu(peers: Peers) -> Result:
        from trainer_runtime.devices.cuda.collectives.within_gpu import GpuLoopback
        from trainer_runtime.devices.cuda.executor import GpuRank
        from trainer_runtime.devices.cuda.gpu import Gpu

        connect = partial(GpuLoopback, ranks=program.job.ranks)
        with Gpu() as gpu, reporting_faults(peers):
            return worker(GpuRank(gpu, package.folder, program, peers, connect, cuda_graphs))

    body = on_the_cpu if program.job.architecture == "cpu" else on_a_gpu
    return run_threads(body, 1, timeout, StopRequest())[0]
