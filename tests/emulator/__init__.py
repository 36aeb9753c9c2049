"""Runs generated CUDA sources on the CPU. docs/kernels.md says what it catches."""

import ctypes
import struct

import numpy as np

from tests.emulator.build import kernel_library, machine
from trainer_runtime.program import Scalar, TensorMap
from trainer_runtime.tensor import ITEM_BYTES

ARGUMENT_BYTES = 128  # the largest argument, a tensor map


class KernelFault(AssertionError):
    """A kernel did something that a GPU would not forgive, or not always."""


def aligned_bytes(count, fill=0):
    storage = np.full(count + 1024, fill, np.uint8)
    return storage[-storage.ctypes.data % 1024 :][:count]


def emulate(source, launch, arena, readable, writable):
    """Runs one launch on an arena from `aligned_bytes`. It may touch only the tensors that are listed."""
    library = kernel_library(source.name, source.text)
    base, count = arena.ctypes.data, len(launch.arguments)

    block = aligned_bytes(count * (ARGUMENT_BYTES + 8))
    for i, argument in enumerate(launch.arguments):
        packed = _pack(argument, base)
        block[i * ARGUMENT_BYTES :][: len(packed)] = np.frombuffer(packed, np.uint8)
    pointers = block[count * ARGUMENT_BYTES :].view(np.int64)
    pointers[:] = block.ctypes.data + ARGUMENT_BYTES * np.arange(count)

    tensors = [*readable, *writable]
    regions = np.array(
        [(base + t.offset, t.row_count, t.row_bytes, t.pitch_bytes, t in writable) for t in tensors], np.int64
    )
    description = struct.pack(
        "14q",
        ctypes.cast(library.entry, ctypes.c_void_p).value,
        pointers.ctypes.data,
        block.ctypes.data,
        block.ctypes.data + block.size,
        *(ctypes.c_int64 * 2).in_dll(library, "static_shared"),
        regions.ctypes.data,
        len(regions),
        *launch.grid,
        source.kernel.threads,
        source.kernel.cluster,
        source.kernel.shared_bytes,
    )
    if fault := machine().emulator_run(description):
        raise KernelFault(f"{source.name}: {fault.decode()}")


def _pack(argument, base):
    if isinstance(argument, Scalar):
        return struct.pack("q" if isinstance(argument.value, int) else "f", argument.value)
    if isinstance(argument, TensorMap):
        return _encode(argument, base)
    return struct.pack("2q", base + argument.offset, argument.pitch)


def _encode(tiled, base):
    """The emulator's own CUtensorMap, from a description that cuTensorMapEncodeTiled would accept."""
    tensor, item = tiled.tensor, ITEM_BYTES[tiled.tensor.dtype]
    box_bytes = tiled.box[0] * item
    rules = {
        "two dimensions": len(tiled.stride_bytes) + 1 == len(tiled.box) == len(tiled.extents) == 2,
        "multiples of 16 bytes": not any(n % 16 for n in (tensor.offset, box_bytes, *tiled.stride_bytes)),
        "a box of 1 to 256 each way": all(1 <= n <= 256 for n in tiled.box),
        "box rows as wide as the swizzle": tiled.swizzle_bytes in (0, box_bytes),
    }
    for rule, holds in rules.items():
        if not holds:
            raise KernelFault(f"a tensor map needs {rule}: {tiled}")
    layout = *tiled.stride_bytes, item, *tiled.extents, *tiled.box, tiled.swizzle_bytes
    return struct.pack("9q", base + tensor.offset, *layout, tensor.dtype == "f32")
