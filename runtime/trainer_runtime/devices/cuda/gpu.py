"""One GPU, and everything that is allocated on it."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.devices.cuda.driver import (
    BoundCall,
    CudaError,
    Event,
    Stream,
    call,
    count_gpus,
    cu,
    seconds_between,
)
from trainer_runtime.devices.host_memory import huge_pages, near_device, require_host_memory, touch_pages
from trainer_runtime.errors import UserError
from trainer_runtime.program import Job, Kernel
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.system.terminal_text import format_size

# Driver 580 cannot register 512 GiB or more in one call.
PINNED_PIECE_BYTES = 256 << 30

_LESS_HOST_MEMORY = "build with a smaller --host-memory"
_Attribute = cu.CUdevice_attribute
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")  # where its two tables lie, and their sizes


class Gpu(ExitStack):
    """Makes the GPU's primary context current in this thread. Closing it frees what it gave out."""

    def __init__(self, ordinal: int = 0) -> None:
        super().__init__()
        require_gpus(ordinal + 1)
        self.ordinal = ordinal
        self.allocated_bytes = 0
        self.pinned_seams: list[int] = []  # where a pinned allocation's pieces meet, which no copy may cross
        self._device = call(cu.cuDeviceGet, ordinal)
        self.name = _text(call(cu.cuDeviceGetName, 256, self._device))
        self.pci_address = _text(call(cu.cuDeviceGetPCIBusId, 32, self._device))
        self.uuid = bytes(call(cu.cuDeviceGetUuid, self._device).bytes).hex()
        self.capability = (
            self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        )
        self.multiprocessors = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.shared_bytes = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self.total_bytes: int = call(cu.cuDeviceTotalMem, self._device)
        self._context = call(cu.cuDevicePrimaryCtxRetain, self._device)
        # Releases go unchecked: after a fault they all fail, and the fault is what matters.
        self.callback(cu.cuDevicePrimaryCtxRelease, self._device)
        call(cu.cuCtxSetCurrent, self._context)

    def require_architecture(self, job: Job) -> None:
        """Refuses a GPU that cannot run the job's CUBINs."""
        major, minor, exact = re.findall(r"sm_(\d+)(\d)(a?)", job.architecture)[0]
        built_for = int(major), int(minor)
        newer = not exact and self.capability[0] == built_for[0] and self.capability > built_for
        if self.capability != built_for and not newer:
            raise UserError(
                f"This package was built for {job.card} ({job.architecture}) and GPU {self.ordinal} is an "
                f"{self.name} (sm_{self.capability[0]}{self.capability[1]}). Build it with `--gpus auto`."
            )

    def allocate(self, size: int) -> int:
        """Allocates device memory. Only trying tells if it fits: on Grace, the page cache counts as used."""
        try:
            address = self._own(call(cu.cuMemAlloc, max(size, 1)), cu.cuMemFree)
        except CudaError as error:
            if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            others = "Stop what else is using it (see `nvidia-smi`), or build"
            raise UserError(
                f"{format_size(size)} is needed on GPU {self.ordinal} ({self.name}), and "
                f"{format_size(call(cu.cuMemGetInfo)[0])} of its {format_size(self.total_bytes)} is free. "
                f"{others if size < self.total_bytes else 'Build'} with a smaller --memory-budget."
            ) from error
        self.allocated_bytes += size
        return int(address)

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Page-locked zeros."""
        with self.pinning(size) as memory:
            return memory

    @contextmanager
    def pinning(self, size: int) -> Iterator[np.ndarray]:
        """Gives zeros that another thread page-locks meanwhile. Until the end, only their address is of use.

        Huge pages pin six times as fast as cuMemHostAlloc's, and copy faster.
        """
        require_host_memory(size, f"GPU {self.ordinal}", _LESS_HOST_MEMORY)
        with _explaining_failure_to_pin(size):
            memory = huge_pages(max(size, 1))
        pieces = np.split(memory, range(PINNED_PIECE_BYTES, size, PINNED_PIECE_BYTES))
        self.pinned_seams += [piece.ctypes.data for piece in pieces[1:]]

        def pin() -> None:
            call(cu.cuCtxSetCurrent, self._context)
            with near_device(self.pci_address):
                touch_pages(memory)
            for piece in pieces:
                self._pin(piece)

        with ThreadPoolExecutor(1) as pool:
            pinned = pool.submit(pin)
            yield memory[:size]
            task = f"Pinning {format_size(size)} of host memory"
            with _explaining_failure_to_pin(size), ProgressBar(task, shown=self.ordinal == 0):
                pinned.result()

    def new_stream(self, urgent: bool = False) -> Stream:
        """Makes a stream. An urgent one's blocks take the next free multiprocessor, ahead of others'."""
        least, greatest = call(cu.cuCtxGetStreamPriorityRange)
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = call(cu.cuStreamCreateWithPriority, flags, greatest if urgent else least)
        return self._own(stream, cu.cuStreamDestroy)

    def new_event(self, timed: bool = False) -> Event:
        flags = cu.CUevent_flags.CU_EVENT_DEFAULT if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return self._own(call(cu.cuEventCreate, flags), cu.cuEventDestroy)

    def load_kernel(self, kernel: Kernel, cubin: Path) -> cu.CUfunction:
        if kernel.shared_bytes > self.shared_bytes:
            raise UserError(
                f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory and an {self.name} has "
                f"{self.shared_bytes}. Build the package with `--gpus auto`."
            )
        try:
            image = cubin.read_bytes()
            require_whole_cubin(image)
            module = self._own(call(cu.cuModuleLoadData, image), cu.cuModuleUnload)
            function = call(cu.cuModuleGetFunction, module, kernel.name.encode())
        except (OSError, ValueError, CudaError) as error:
            raise UserError(
                f"Cannot load {cubin} ({error}). Build the package again, without --plan-only."
            ) from error
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cu.cuFuncSetAttribute, function, limit, kernel.shared_bytes)
        return function

    def capture(
        self, issue: Callable[[], None], stream: Stream, attach: Callable[[Any], None] = lambda _: None
    ) -> BoundCall:
        """Records what `issue` queues as a CUDA graph, and gives the step that replays it.

        `attach` is given the executable graph, in which it may later switch the recorded nodes on and off.
        """
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            issue()
        except BaseException:
            cu.cuStreamEndCapture(stream)
            raise
        graph = self._own(call(cu.cuStreamEndCapture, stream), cu.cuGraphDestroy)
        flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
        executable = self._own(call(cu.cuGraphInstantiate, graph, flags), cu.cuGraphExecDestroy)
        attach(executable)
        call(cu.cuGraphUpload, executable, stream)
        return lambda stream: call(cu.cuGraphLaunch, executable, stream)

    def upload(self, address: int, values: np.ndarray) -> None:
        """Copies values to the GPU. Like `download` and `run`, it waits for all work, as checks may."""
        values = np.ascontiguousarray(values)
        self.synchronize()
        call(cu.cuMemcpyHtoD, address, values.ctypes.data, values.nbytes)
        self.synchronize()

    def download(self, address: int, size: int) -> np.ndarray:
        values = np.empty(size, np.uint8)
        self.synchronize()
        call(cu.cuMemcpyDtoH, values.ctypes.data, address, size)
        return values

    def run(self, steps: Sequence[BoundCall], repeats: int = 1) -> list[float]:
        """Runs the steps `repeats` times, back to back, and gives the seconds of each time."""
        with ExitStack() as temporary:
            stream = call(cu.cuStreamCreate, 0)
            temporary.callback(cu.cuStreamDestroy, stream)
            marks = [call(cu.cuEventCreate, 0) for _ in range(repeats + 1)]
            for mark in marks:
                temporary.callback(cu.cuEventDestroy, mark)
            call(cu.cuEventRecord, marks[0], stream)
            for mark in marks[1:]:
                for step in steps:
                    step(stream)
                call(cu.cuEventRecord, mark, stream)
            call(cu.cuStreamSynchronize, stream)
            return list(map(seconds_between, marks, marks[1:]))

    def synchronize(self) -> None:
        call(cu.cuCtxSynchronize)

    def _pin(self, memory: np.ndarray) -> None:
        call(cu.cuMemHostRegister, memory.ctypes.data, memory.size, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        self.callback(lambda: cu.cuMemHostUnregister(memory.ctypes.data))  # which keeps it mapped until then

    def _attribute(self, attribute: cu.CUdevice_attribute) -> int:
        return call(cu.cuDeviceGetAttribute, attribute, self._device)

    def _own(self, handle: Any, release: Callable[[Any], object]) -> Any:
        self.callback(release, handle)
        return handle


@contextmanager
def _explaining_failure_to_pin(size: int) -> Iterator[None]:
    try:
        yield
    except (OSError, CudaError) as error:
        cause = error.status.name if isinstance(error, CudaError) else error.strerror
        raise UserError(
            f"Cannot pin {format_size(size)} of host memory ({cause}). Free some, or {_LESS_HOST_MEMORY}."
        ) from error


def require_gpus(needed: int) -> None:
    found = count_gpus()
    if found == 0:
        raise UserError("No GPU is visible. Check CUDA_VISIBLE_DEVICES, or build with `--gpus cpu`.")
    if found < needed:
        raise UserError(
            f"This job needs {needed} GPUs on this machine and {found} can be seen. Check "
            "CUDA_VISIBLE_DEVICES, build with `--gpus auto`, or start it on more nodes with a launcher."
        )


def require_whole_cubin(image: bytes) -> None:
    """Refuses a truncated image, since the driver is not told its length and would read past its end."""
    if not image.startswith(b"\x7fELF") or len(image) < _ELF_HEADER.size:
        raise ValueError("it is not a CUBIN")
    segments, sections, segment_bytes, segment_count, section_bytes, section_count = _ELF_HEADER.unpack_from(
        image
    )
    if len(image) < max(segments + segment_bytes * segment_count, sections + section_bytes * section_count):
        raise ValueError("it is truncated")


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode()
