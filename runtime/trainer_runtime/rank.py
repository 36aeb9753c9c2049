"""What the training loop sees of a rank, whatever device, thread or process hosts it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from trainer_runtime.program import Entry, Program
from trainer_runtime.tensor import NUMPY_DTYPES, Tensor

# Runs an operator's NumPy reference: (name, attributes, inputs) -> outputs. Only the CPU device needs it.
References = Callable[[str, dict[str, Any], Sequence[np.ndarray]], Sequence[np.ndarray]]
# A vector of at most FILL_BYTES, and a function that puts its values into the array that it is given.
Filling = tuple[Tensor, Callable[[np.ndarray], None]]
FILL_BYTES = 8 << 20


class Rank(Protocol):
    """One rank's executor. Its writes, runs and reads take effect in the order of the calls."""

    program: Program
    index: int

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """Queues a write of values of the tensor's dtype. The caller may reuse `values` at once."""

    def fill(self, fillings: Iterable[Filling]) -> None:
        """Writes many vectors, whose functions run in several threads, on memory that the device reads."""

    def run(self, entry: Entry) -> None:
        """Queues an entry point. But for a vision tower's, all ranks run the same ones in one order."""

    def fetch(self, tensor: Tensor) -> np.ndarray:
        """Queues a read. The array that it returns holds the values once a later `read` has returned."""

    def read(self, tensor: Tensor) -> np.ndarray:
        """Waits for everything queued, and returns a copy."""

    def exchange(self, message: Any) -> list[Any]:
        """Every rank gives a small JSON value and gets them all, in rank order. It is also a barrier."""

    def heartbeat(self) -> None:
        """Says that long host work, such as loading or saving, is moving and has not stalled."""

    def stop_signal(self) -> int | None:
        """The signal that asked for a graceful stop, if one has. Ranks hear of it at different times."""


def check_values(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """`values` in the tensor's shape. A write copies bytes, so it never converts or broadcasts."""
    if values.dtype != NUMPY_DTYPES[tensor.dtype] or values.size != tensor.size:
        raise ValueError(f"cannot write {values.dtype}{values.shape} to {tensor.dtype}{tensor.shape}")
    return values.reshape(tensor.shape)
