"""Moves values between NumPy and the card through a ring of pinned blocks, in one stream's order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from trainer_runtime.devices.cuda.binding import Binder
from trainer_runtime.devices.cuda.driver import Event, Stream, call, cu
from trainer_runtime.tensor import NUMPY_DTYPES, Tensor

BLOCK_BYTES = 8 << 20
BLOCKS = 4
ALIGNMENT = 256


class Staging:
    """A write returns once its bytes are in the ring, so the next batch is staged while this one runs."""

    def __init__(self, binder: Binder, stream: Stream, wait: Callable[[Event], None]) -> None:
        self._binder, self._stream, self._wait = binder, stream, wait
        self._blocks = binder.gpu.allocate_pinned(BLOCKS * BLOCK_BYTES).reshape(BLOCKS, BLOCK_BYTES)
        self._last_use = [binder.gpu.new_event() for _ in range(BLOCKS)]
        self._block = self._used = 0

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        for address, part in self._parts(tensor, np.ascontiguousarray(values)):
            staged = self._reserve(part.size)
            staged[:] = part
            self._copy(address, staged.ctypes.data, part.size)

    def read(self, tensor: Tensor) -> np.ndarray:
        values = np.empty(tensor.shape, NUMPY_DTYPES[tensor.dtype])
        for address, part in self._parts(tensor, values):
            staged = self._reserve(part.size)
            self._copy(staged.ctypes.data, address, part.size)
            self._wait(self._last_use[self._block])
            part[:] = staged
        return values

    def _parts(self, tensor: Tensor, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of bytes that are contiguous on the card and fit in a block, each with its address."""
        runs = values.reshape(1 if tensor.contiguous else tensor.row_count, -1).view(np.uint8)
        for index, run in enumerate(runs):
            address = self._binder.address(tensor) + index * tensor.pitch_bytes
            for start in range(0, run.size, BLOCK_BYTES):
                yield address + start, run[start : start + BLOCK_BYTES]

    def _reserve(self, size: int) -> np.ndarray:
        start = self._used + -self._used % ALIGNMENT
        if start + size > BLOCK_BYTES:
            self._block, start = (self._block + 1) % BLOCKS, 0
            self._wait(self._last_use[self._block])
        self._used = start + size
        return self._blocks[self._block, start : self._used]

    def _copy(self, destination: int, source: int, size: int) -> None:
        call(cu.cuMemcpyAsync, destination, source, size, self._stream)
        call(cu.cuEventRecord, self._last_use[self._block], self._stream)
