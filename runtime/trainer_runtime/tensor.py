"""A typed window onto an arena."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

DType = Literal["e4m3", "bf16", "f32", "f64", "i32", "i64", "u8"]
Arena = Literal["device", "host"]
LARGEST_E4M3 = 448.0


class Spellings(NamedTuple):
    """What each language and library calls a dtype. None where we never pass it to that library."""

    numpy: type
    cuda: str
    tensor_map: str  # a CUtensorMapDataType, without its prefix
    nccl: str  # an nccl DataType
    cublas: str | None  # a CudaDataType
    cudnn: str | None  # a cudnn.data_type


# E4M3 is only ever copied by TMA and NCCL, never added up, so to them it is bytes.
DTYPES: dict[DType, Spellings] = {
    "e4m3": Spellings(ml_dtypes.float8_e4m3fn, "tc::e4m3", "UINT8", "Uint8", "CUDA_R_8F_E4M3", None),
    "bf16": Spellings(ml_dtypes.bfloat16, "tc::bf16", "BFLOAT16", "Bfloat16", "CUDA_R_16BF", "BFLOAT16"),
    "f32": Spellings(np.float32, "float", "FLOAT32", "Float32", "CUDA_R_32F", "FLOAT"),
    "f64": Spellings(np.float64, "double", "FLOAT64", "Float64", None, None),
    "i32": Spellings(np.int32, "int32_t", "INT32", "Int32", None, "INT32"),
    "i64": Spellings(np.int64, "int64_t", "INT64", "Int64", None, "INT64"),
    "u8": Spellings(np.uint8, "uint8_t", "UINT8", "Uint8", None, None),
}
NUMPY_DTYPES: dict[DType, np.dtype] = {name: np.dtype(row.numpy) for name, row in DTYPES.items()}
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

    def leading(self, count: int) -> Tensor:
        """At most `count` of a matrix's first rows, or of a vector's first elements."""
        return (self.rows if len(self.shape) == 2 else self.columns)(0, min(count, self.shape[0]))

    def flattened(self) -> Tensor:
        """A contiguous tensor as a vector."""
        assert self.contiguous
        return replace(self, shape=(self.size,), pitch=self.size)

    def view(self, arena: np.ndarray) -> np.ndarray:
        """This tensor's elements within an arena held as an array of bytes."""
        strides = (self.pitch_bytes, ITEM_BYTES[self.dtype])[-len(self.shape) :]
        return np.ndarray(self.shape, NUMPY_DTYPES[self.dtype], arena.data, self.offset, strides)
