"""Reads and writes tensor files through the safetensors package, and turns its failures into messages."""

from __future__ import annotations

import math
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from trainer_runtime.errors import UserError
from trainer_runtime.system.hub_errors import LFS_POINTER

# The dtypes that float32 holds exactly, which are those that can be trained.
FLOAT_DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}
E4M3 = "F8_E4M3"
# The most that one reader moves at a time.
CHUNK_BYTES = 16 << 20

# Each dtype as a file spells it, with the name that the package's writer takes, and its bits.
_DTYPES = {
    "BOOL": ("bool", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F4": ("float4_e2m1fn_x2", 4),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class TensorHeader:
    name: str
    dtype: str  # in safetensors' spelling
    shape: tuple[int, ...]
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def tensor_header(name: str, dtype: str, shape: tuple[int, ...]) -> TensorHeader:
    return TensorHeader(name, dtype, shape, math.prod(shape) * _DTYPES[dtype][1] // 8)


def joined(ranges: list[np.ndarray]) -> np.ndarray:
    """The ranges end to end, with no copy of a single one."""
    return ranges[0] if len(ranges) == 1 else np.concatenate(ranges)


def largest_magnitude(values: np.ndarray) -> float:
    """The largest of the floats' absolute values, or NaN. Their bits are compared, which is far faster."""
    signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
    bits = max(signed.max(initial=0), unsigned.max(initial=0) & np.iinfo(signed.dtype).max)
    return float(np.array(bits, unsigned.dtype).view(values.dtype))


def convert_into(out: np.ndarray, values: np.ndarray) -> None:
    """Copies floats into an array of any float dtype. bf16 is widened by a shift, which is far faster."""
    if (values.dtype, out.dtype) == (FLOAT_DTYPES["BF16"], FLOAT_DTYPES["F32"]):
        np.left_shift(values.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = values


def write_tensor_file(
    path: Path, tensors: Iterable[tuple[TensorHeader, np.ndarray]], metadata: dict[str, str] | None = None
) -> None:
    """Writes a safetensors file from contiguous arrays of the tensors' bytes. It does not sync it."""
    held = list(tensors)  # the package takes bare addresses, so the arrays have to be kept alive
    specs = {header.name: _spec(header, array) for header, array in held}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    usual_mode = path.stat().st_mode  # the package makes its files private, whatever the umask
    try:
        safetensors.serialize_file(specs, path, metadata)
    except safetensors.SafetensorError as error:
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
        raise
    if path.stat().st_mode != usual_mode:
        path.chmod(usual_mode)


def _spec(header: TensorHeader, array: np.ndarray) -> safetensors.TensorSpec:
    assert array.flags.c_contiguous and array.nbytes == header.nbytes, header
    shape = header.shape
    if header.dtype == "F4":  # the package counts these in pairs
        shape = (*shape[:-1], shape[-1] // 2)
    return safetensors.TensorSpec(
        dtype=_DTYPES[header.dtype][0], shape=shape, data_ptr=array.ctypes.data, data_len=array.nbytes
    )


class TensorFile:
    """A safetensors file that several threads may read. It can still be read once it is moved or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            is_pointer = os.pread(self._descriptor, 64, 0).startswith(LFS_POINTER)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Download or copy it again.") from error
        if is_pointer:
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        status = os.fstat(self._descriptor)
        self._size, self._modified = status.st_size, status.st_mtime_ns
        try:
            file = safetensors.safe_open(f"/dev/fd/{self._descriptor}", "numpy")
        except safetensors.SafetensorError as error:
            raise self._damaged(f"is truncated, damaged or not a safetensors file ({error})") from error
        metadata = file.metadata()  # whose keys come in another order each time
        self.metadata: dict[str, str] | None = metadata and dict(sorted(metadata.items()))
        self.tensors = {name: self._header(file, name) for name in file.offset_keys()}  # in the file's order
        self.header_bytes = offset = self._size - sum(tensor.nbytes for tensor in self.tensors.values())
        self._offsets: dict[str, int] = {}
        for name, tensor in self.tensors.items():  # the format allows no gaps
            self._offsets[name], offset = offset, offset + tensor.nbytes

    def was_modified(self) -> bool:
        """Whether the file has been written to since it was opened. One that was replaced has not."""
        return os.fstat(self._descriptor).st_mtime_ns != self._modified

    def read_floats(self, name: str, start: int, stop: int) -> np.ndarray:
        """A range of the flattened tensor, as float32."""
        return self.read_stored(name, start, stop).astype(np.float32, copy=False)

    def read_stored(self, name: str, start: int, stop: int) -> np.ndarray:
        """A range of a flattened tensor of floats, in its own dtype."""
        values = np.empty(stop - start, FLOAT_DTYPES[self.tensors[name].dtype])
        self.read_into(name, start * values.itemsize, values)
        return values

    def read_bytes(self, name: str, limit: int | None = None) -> Iterator[bytes]:
        """The tensor's bytes, or the first `limit` of them, in chunks."""
        nbytes = self.tensors[name].nbytes if limit is None else min(limit, self.tensors[name].nbytes)
        for start in range(0, nbytes, CHUNK_BYTES):
            self.read_into(name, start, chunk := np.empty(min(CHUNK_BYTES, nbytes - start), np.uint8))
            yield chunk.tobytes()

    def read_into(self, name: str, start: int, out: np.ndarray) -> None:
        """Fills a vector with the tensor's bytes, from byte `start` on.

        The package would copy them from a mapping, page by page with the GIL held, and die of an I/O error.
        """
        assert 0 <= start <= self.tensors[name].nbytes - out.nbytes, (name, start, out.nbytes)
        rest, offset = out.view(np.uint8).data, self._offsets[name] + start
        while rest:
            count = os.preadv(self._descriptor, [rest], offset)
            if not count or os.fstat(self._descriptor).st_size != self._size:
                raise self._damaged("has changed since it was opened")
            rest, offset = rest[count:], offset + count

    def _header(self, file: safetensors.safe_open, name: str) -> TensorHeader:
        stored = file.get_slice(name)
        if (dtype := stored.get_dtype()) not in _DTYPES:
            raise UserError(f"{self.path} stores {name} as {dtype}, which cannot be exported. Convert it.")
        return tensor_header(name, dtype, tuple(stored.get_shape()))

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"{self.path} {cause}. Download or copy it again.")
