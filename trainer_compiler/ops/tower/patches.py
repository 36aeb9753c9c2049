"""From an image's bytes to the tower's first hidden states."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, GroupTuning, require_aligned
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements
from trainer_compiler.ops.launch.row_kernel import RowKernel
from trainer_compiler.ops.tower.layers import HEADER, check_columns
from trainer_runtime.program import TRIAL_TOKENS
from trainer_runtime.tensor import DType

CHANNELS = 3
LEVELS = Type("f32", (CHANNELS, 256))


@dataclass(frozen=True)
class NormalisePixels(Operator, name="normalise_pixels"):
    """(pixels u8 [P, n * 3], levels [3, 256]) -> [P, 3 * frames * n]: the level of each channel's bytes.

    A patch arrives by pixel and channel, and leaves by channel, frame and pixel. Its frames are all alike.
    """

    frames: int
    dtype: DType

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        pixels, levels = inputs
        require(pixels.dtype == "u8" and pixels.shape[1] % CHANNELS == 0, "takes whole pixels, in bytes")
        require(levels == LEVELS, "takes a level for each channel and byte")
        return (Type(self.dtype, (pixels.shape[0], self.frames * pixels.shape[1])),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        pixels, levels = inputs
        planes = [levels[channel][pixels[:, channel::CHANNELS]] for channel in range(CHANNELS)]
        return (np.hstack([plane for plane in planes for _ in range(self.frames)]),)


@dataclass(frozen=True)
class AddPositions(Operator, name="add_positions"):
    """(x [P, n], bias [n], table [s * s, n], coordinates [2, P], extents [2, P]) -> x + bias + a sample.

    The table is a square that is stretched over each image, corner to corner, and sampled bilinearly.
    """

    operands = ("x", "bias", "table", "coordinates", "extents")
    may_overwrite = ((0, 0),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, bias, table, coordinates, extents = inputs
        check_columns(x, bias)
        side = math.isqrt(table.shape[0])
        require(table == Type(x.dtype, (side * side, x.shape[1])), "takes a square table of rows like x's")
        require(coordinates == extents == Type("i32", (2, x.shape[0])), "takes each patch's place in a grid")
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, bias, table, coordinates, extents = inputs
        side = math.isqrt(len(table))
        source = (coordinates * (side - 1)).astype(x.dtype) / np.maximum(extents - 1, 1).astype(x.dtype)
        before = source.astype(np.int32)
        past = source - before.astype(x.dtype)
        taps = (before, 1 - past), (np.minimum(before + 1, side - 1), past)
        result = x + bias
        for (row, _), (row_weight, _) in taps:
            for (_, column), (_, column_weight) in taps:
                result += table[row * side + column] * (row_weight * column_weight)[:, None]
        return (result,)

    def trial_window(self, whole: Whole) -> Window:
        x, bias, table, *grids = whole.inputs
        patches = min(TRIAL_TOKENS, x.shape[0])
        return Window(self, (x.leading(patches), bias, table, *(it.columns(0, patches) for it in grids)))


@implements(NormalisePixels)
class PortableNormalisePixels(Implementation[NormalisePixels]):
    def obstacle(self) -> str | None:
        if self.operator.dtype != "bf16":
            return f"gives bf16, not {self.operator.dtype}"
        is_ragged = self.inputs[0].shape[1] % (CHANNELS * VECTOR_SIZE)
        return f"takes patches of a multiple of {VECTOR_SIZE} pixels" if is_ragged else None

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (pixels, levels), (out,) = inputs, outputs
        require_aligned(out)
        config = {"channels": CHANNELS, "area": pixels.shape[1] // CHANNELS, "frames": self.operator.frames}
        kernel = Kernel(HEADER, "normalise_pixels", config, threads=256)
        vectors = pixels.size // VECTOR_SIZE
        return [kernel.launch_threads(vectors, pixels=pixels, levels=levels, out=out, patches=out.shape[0])]


@implements(AddPositions)
class PortableAddPositions(RowKernel[AddPositions]):
    header = HEADER
    tuning = GroupTuning(vectors=1, depth=1, resident_threads=1024, steps=1)

    def config(self) -> Mapping[str, int]:
        return {"side": math.isqrt(self.inputs[2].shape[0])}
