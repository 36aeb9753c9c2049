"""What the candidates of the sm90 tier share."""

from __future__ import annotations

from trainer_compiler.ir import require
from trainer_compiler.ops.launch.implementation import Target
from trainer_runtime.program import TensorMap
from trainer_runtime.tensor import ITEM_BYTES, Tensor

TMA_ALIGNMENT = 16
WARPGROUP_SIZE = 128
STAGING_ROWS, STAGING_BYTES = 16, 128  # as in matmul_loop.cuh


def hopper_obstacle(target: Target) -> str | None:
    return None if target.architecture == "sm_90a" else "needs a Hopper GPU"


def tile_map(matrix: Tensor, rows: int, columns: int) -> TensorMap:
    """A tensor map for copies between `matrix` and `rows` rows of a `SharedTile` that is `columns` wide."""
    item = ITEM_BYTES[matrix.dtype]
    aligned = matrix.offset % TMA_ALIGNMENT == matrix.pitch_bytes % TMA_ALIGNMENT == 0
    require(aligned, f"TMA needs rows that start on {TMA_ALIGNMENT} bytes, not {matrix}")
    swizzle = next(width for width in (128, 64, 32) if columns * item % width == 0)
    return TensorMap(matrix, matrix.shape[::-1], (matrix.pitch_bytes,), (swizzle // item, rows), swizzle)


def staging_map(matrix: Tensor) -> TensorMap:
    """A tensor map for a matmul epilogue's reads or writes of `matrix`."""
    return tile_map(matrix, STAGING_ROWS, STAGING_BYTES // ITEM_BYTES[matrix.dtype])
