"""A typed window onto an arena."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import ml_dtypes
import numpy as np

DType = Literal["bf16", "f32", "f64", "i32", "i64", "u8"]
Arena = Literal["device", "host"]

NUMPY_DTYPES: dict[DType, np.dtype] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "u8": np.dtype(np.uint8),
}
ITEM_BYTES: dict[DType, int] = {name: dtype.itemsize for name, dtype in NUMPY_DTYPES.items()}


@dataclass(frozen=True, slots=True)
class Tensor:
    """A vector, or a row-major matrix whose rows lie `pitch` elements apart, at a byte offset."""

    arena: Arena
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    pitch: int
    buffer: int = field(default=-1, compare=False)  # its index in `Program.buffers`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_count(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else 1

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * ITEM_BYTES[self.dtype]

    @property
    def pitch_bytes(self) -> int:
        return self.pitch * ITEM_BYTES[self.dtype]

    @property
    def end(self) -> int:
        """One past the last byte. A matrix with a wide pitch does not own every byte before it."""
        return self.offset + (self.row_count - 1) * self.pitch_bytes + self.row_bytes

    @property
    def contiguous(self) -> bool:
        return self.row_count == 1 or self.pitch == self.shape[-1]

    def rows(self, start: int, stop: int) -> Tensor:
        offset = self.offset + start * self.pitch_bytes
        return replace(self, offset=offset, shape=(stop - start, self.shape[1]))

    def columns(self, start: int, stop: int) -> Tensor:
        """A range of a matrix's columns, or of a vector's elements."""
        offset = self.offset + start * ITEM_BYTES[self.dtype]
        pitch = self.pitch if len(self.shape) == 2 else stop - start
        return replace(self, offset=offset, shape=(*self.shape[:-1], stop - start), pitch=pitch)

    def view(self, arena: np.ndarray) -> np.ndarray:
        """This tensor's elements within an arena held as an array of bytes."""
        strides = (self.pitch_bytes, ITEM_BYTES[self.dtype])[-len(self.shape) :]
        return np.ndarray(self.shape, NUMPY_DTYPES[self.dtype], arena.data, self.offset, strides)
