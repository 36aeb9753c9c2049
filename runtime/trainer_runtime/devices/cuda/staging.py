"""Moves values between NumPy and the GPU through a ring of pinned blocks, in one stream's order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from trainer_runtime.devices.cuda.binding import Binder
from trainer_runtime.devices.cuda.driver import Event, Stream, call, cu
from trainer_runtime.program import Copy
from trainer_runtime.rank import FILL_BYTES, Filling
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.tensor import NUMPY_DTYPES, Tensor

BLOCK_BYTES = FILL_BYTES
FEWEST_BLOCKS = 4
ALIGNMENT = 256


class Staging:
    """Reads and writes tensors. A write or a fetch returns once queued, so that the host can work ahead."""

    def __init__(
        self,
        binder: Binder,
        stream: Stream,
        wait: Callable[[Event], None],
        host_arena: np.ndarray,
        threads: int,
        device_bytes: int,
    ) -> None:
        self._binder, self._stream, self._wait, self._host_arena = binder, stream, wait, host_arena
        # Two blocks for each thread of `fill`, unless the whole arena takes fewer.
        count = max(FEWEST_BLOCKS, min(2 * threads, device_bytes // BLOCK_BYTES))
        self._threads = threads
        self._blocks = binder.gpu.allocate_pinned(count * BLOCK_BYTES).reshape(count, BLOCK_BYTES)
        self._last_use = [binder.gpu.new_event() for _ in range(count)]
        self._block = self._used = 0
        self._fetched: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(count)]

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        for part, held in _parts(tensor, values):
            staged = self._reserve(part)
            staged[...] = held
            self._copy(self._as_tensor(staged, part), part, self._block)

    def fill(self, fillings: Iterable[Filling], heartbeat: Callable[[], None]) -> None:
        """Has threads put each vector's values in the host arena itself, or in a block to be sent."""
        call(cu.cuEventRecord, self._last_use[self._block], self._stream)
        self._wait(self._last_use[self._block])  # queued work may still use the host arena

        def with_room() -> Iterator[tuple[Filling, np.ndarray, int]]:
            for tensor, put in fillings:
                room = tensor.view(self._host_arena) if tensor.arena == "host" else self._reserve(tensor)
                yield (tensor, put), room, self._block

        # A vector moves the ring on by at most a block, so it cannot come round to one that is unsent.
        ahead = len(self._blocks) - 2
        filled = map_ahead(lambda it: it[0][1](it[1]), with_room(), min(self._threads, ahead), ahead)
        for ((tensor, _), room, block), _ in filled:
            if tensor.arena != "host":
                self._copy(self._as_tensor(room, tensor), tensor, block)
            heartbeat()

    def fetch(self, tensor: Tensor) -> np.ndarray:
        values = np.empty(tensor.shape, NUMPY_DTYPES[tensor.dtype])
        for part, held in _parts(tensor, values):
            staged = self._reserve(part)
            self._copy(part, self._as_tensor(staged, part), self._block)
            self._fetched[self._block].append((staged, held))
        return values

    def read(self, tensor: Tensor) -> np.ndarray:
        values = self.fetch(tensor)
        self._wait(self._last_use[self._block])
        for block in range(len(self._blocks)):
            self._deliver(block)
        return values

    def _deliver(self, block: int) -> None:
        """Copies out what has been fetched into a block, which the GPU has finished with."""
        for staged, held in self._fetched[block]:
            held[...] = staged
        self._fetched[block].clear()

    def _reserve(self, part: Tensor) -> np.ndarray:
        size, start = part.row_count * part.row_bytes, self._used + -self._used % ALIGNMENT
        if start + size > BLOCK_BYTES:
            self._block, start = (self._block + 1) % len(self._blocks), 0
            self._wait(self._last_use[self._block])
            self._deliver(self._block)
        self._used = start + size
        return np.ndarray(part.shape, NUMPY_DTYPES[part.dtype], self._blocks[self._block].data, start)

    def _as_tensor(self, staged: np.ndarray, part: Tensor) -> Tensor:
        return self._binder.tensor_at(staged.ctypes.data, replace(part, pitch=part.shape[-1]))

    def _copy(self, source: Tensor, destination: Tensor, block: int) -> None:
        self._binder.bind(Copy(source, destination))(self._stream)
        call(cu.cuEventRecord, self._last_use[block], self._stream)


def _parts(tensor: Tensor, values: np.ndarray) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Pieces that each fit in a block, with their places in `values`."""
    columns = min(tensor.shape[-1], BLOCK_BYTES // values.itemsize)
    rows = BLOCK_BYTES // (columns * values.itemsize)
    for left in range(0, tensor.shape[-1], columns):
        strip = tensor.columns(left, min(left + columns, tensor.shape[-1]))
        if values.ndim == 1:
            yield strip, values[left : left + columns]
            continue
        for top in range(0, tensor.row_count, rows):
            yield (
                strip.rows(top, min(top + rows, tensor.row_count)),
                values[top : top + rows, left : left + columns],
            )
