"""Reads ranges of a safetensors file, and makes the header of one that is written as a stream.

The safetensors library writes only from tensors that are all in memory at once.
"""

from __future__ import annotations

import json
import math
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from trainer_runtime.errors import UserError

# The dtypes that float32 holds exactly, which are those that can be trained.
FLOAT_DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}
# The most that one reader or writer moves at a time.
CHUNK_BYTES = 32 << 20

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorHeader:
    name: str
    dtype: str  # in safetensors' spelling
    shape: tuple[int, ...]
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def float_header(name: str, dtype: str, shape: tuple[int, ...]) -> TensorHeader:
    return TensorHeader(name, dtype, shape, math.prod(shape) * FLOAT_DTYPES[dtype].itemsize)


def encode_header(tensors: Iterable[TensorHeader], metadata: dict[str, str] | None = None) -> bytes:
    """What comes before the bytes of `tensors`, in their order."""
    entries: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def as_bytes(values: np.ndarray) -> memoryview:
    return values.view(np.uint8).data


class SafetensorsFile:
    """It stays open, so it can still be read after its folder has been moved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Download or copy it again.") from error
        weakref.finalize(self, os.close, self._descriptor)
        self.tensors: dict[str, TensorHeader] = {}  # in the order of their bytes
        self.metadata: dict[str, str] | None = None
        self._offsets: dict[str, int] = {}
        try:
            self._read_header()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged("is not a safetensors file: its header cannot be read") from error

    def read_floats(self, name: str, start: int, stop: int) -> np.ndarray:
        """A range of the flattened tensor, as float32."""
        dtype = FLOAT_DTYPES[self.tensors[name].dtype]
        stored = self._read(self._offsets[name] + start * dtype.itemsize, (stop - start) * dtype.itemsize)
        return np.frombuffer(stored, dtype).astype(np.float32, copy=False)

    def read_bytes(self, name: str, limit: int | None = None) -> Iterator[bytes]:
        """The tensor's bytes, or the first `limit` of them, in chunks."""
        nbytes = self.tensors[name].nbytes if limit is None else min(limit, self.tensors[name].nbytes)
        for start in range(0, nbytes, CHUNK_BYTES):
            yield self._read(self._offsets[name] + start, min(CHUNK_BYTES, nbytes - start))

    def _read(self, offset: int, count: int) -> bytes:
        data = os.pread(self._descriptor, count, offset)
        while len(data) < count:
            more = os.pread(self._descriptor, count - len(data), offset + len(data))
            if not more:
                raise self._damaged("is truncated")
            data += more
        return data

    def _read_header(self) -> None:
        if os.pread(self._descriptor, 64, 0).startswith(b"version https://git-lfs"):
            raise UserError(f"{self.path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        length = int.from_bytes(self._read(0, _LENGTH_BYTES), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError("no header is that long")
        entries = json.loads(self._read(_LENGTH_BYTES, length))
        self.metadata = entries.pop("__metadata__", None)
        data_start = end = _LENGTH_BYTES + length
        file_size = os.fstat(self._descriptor).st_size
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = (data_start + offset for offset in entry["data_offsets"])
            tensor = TensorHeader(name, entry["dtype"], tuple(entry["shape"]), stop - start)
            misfit = tensor.dtype in FLOAT_DTYPES and tensor != float_header(name, tensor.dtype, tensor.shape)
            if start != end or stop < start or misfit:
                raise self._damaged(f"is damaged: the bytes of {name} do not fit its shape or its neighbours")
            if stop > file_size:
                raise self._damaged(f"is truncated: it ends after {file_size:,} bytes, within {name}")
            self.tensors[name], self._offsets[name], end = tensor, start, stop
        if end < file_size:  # the format forbids it, and a download that was resumed wrongly leaves it
            raise self._damaged("is damaged: it goes on after its last tensor")

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"{self.path} {cause}. Download or copy it again.")
