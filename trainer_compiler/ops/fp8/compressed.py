"""SwiGLU's inputs at one byte a value, as `fp8` keeps them for the backward pass.

The sixteen values of a row that one thread of a kernel holds share a step, and each is rounded to a
multiple of it from -63 to 63. The spare bit of each byte holds one bit of the step, which is a bf16.
"""

from __future__ import annotations

import numpy as np

from trainer_compiler.ops.fp8.scales import rounded

GROUP = 16  # the values that share a step
STRIP = 64  # the columns that four threads share
_LARGEST, _ZERO = 63, 64
# The bit of the step that each byte carries, as in common/compressed.cuh.
_STEP_BITS = np.array([top - word for word in range(4) for top in (7, 15, 3, 11)], np.uint32) + 16
# From (row, gate or up, strip, eighth, thread, value of a pair) to the order of the bytes, and back.
_STORED = 0, 2, 4, 1, 3, 5


def compressed(gate_up: np.ndarray) -> np.ndarray:
    """Compresses gate_up, with its bytes in the order in which a matmul's epilogue holds the values."""
    rows, width = gate_up.shape
    return compressed_in_order(gate_up.reshape(rows, 2, -1, 8, 4, 2).transpose(_STORED).reshape(rows, width))


def decompressed(stored: np.ndarray) -> np.ndarray:
    values = decompressed_in_order(stored).reshape(len(stored), -1, 4, 2, 8, 2)
    return values.transpose(np.argsort(_STORED)).reshape(stored.shape)


def compressed_in_order(values: np.ndarray) -> np.ndarray:
    """Compresses groups of neighbouring values. Each byte lies where its value did."""
    groups = values.reshape(-1, GROUP)
    steps = rounded(np.abs(groups).max(1, keepdims=True) / _LARGEST + 2.0**-126, "bf16").astype(np.float32)
    with np.errstate(invalid="ignore"):  # a value that is not finite lives on in the step
        multiples = np.nan_to_num(np.rint(groups / steps) + _ZERO).astype(np.uint8)
    bits = (steps.view(np.uint32) >> _STEP_BITS & 1).astype(np.uint8)
    return (multiples | bits << 7).reshape(values.shape)


def decompressed_in_order(stored: np.ndarray) -> np.ndarray:
    groups = stored.reshape(-1, GROUP)
    steps = (groups >> 7 << _STEP_BITS).sum(1, np.uint32, keepdims=True).view(np.float32)
    return (((groups & 0x7F).astype(np.float32) - _ZERO) * steps).reshape(stored.shape)
