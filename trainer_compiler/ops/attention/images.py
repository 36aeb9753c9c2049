"""A vision tower's attention, in which each patch sees the whole of its image. It has no gradient rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require, wide
from trainer_compiler.ops.attention.operators import REFERENCE_BLOCK, Attention, Sizes
from trainer_compiler.ops.attention.portable import PortableAttention
from trainer_compiler.ops.attention.sm90 import HopperAttention
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, require_aligned, vector_obstacle
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    KernelCall,
    Tensors,
    implements,
    round_up,
)
from trainer_compiler.ops.rope import Rope
from trainer_runtime.program import TRIAL_TOKENS


@dataclass(frozen=True)
class ImageAttention(Operator, name="image_attention"):
    """(qkv [P, 3 * H * d], bias [3 * H * d], table [P, d], bounds [2, P]) -> [P, H * d].

    It adds the bias, and rotates q and k by RoPE's table. The bounds are where each patch's image starts and
    where it ends.
    """

    head_dim: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        qkv, bias, table, bounds = inputs
        patches, width = qkv.shape
        require(width % (3 * self.head_dim) == 0, "takes as many heads of q, of k and of v")
        require(bias == Type(qkv.dtype, (width,)), "takes a bias for each column")
        require(table == Type(wide(table.dtype), (patches, self.head_dim)), "takes a table for whole heads")
        require(bounds == Type("i32", (2, patches)), "takes the bounds of each patch's image")
        return (Type(qkv.dtype, (patches, width // 3)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        qkv, bias, table, (starts, ends) = inputs
        *unrotated, values = np.split(qkv + bias, 3, axis=1)
        rotated = [Rope(self.head_dim).reference((x, table))[0] for x in unrotated]
        result = values.copy()  # which is right for a patch that is alone, as padding is
        sizes = Sizes.of(rotated, self.head_dim)
        q, k, v, out = map(sizes.by_head, (*rotated, values, result))
        for start in np.unique(starts[ends - starts > 1]):
            keys = slice(start, ends[start])
            for first in range(start, keys.stop, REFERENCE_BLOCK):
                queries = slice(first, min(first + REFERENCE_BLOCK, keys.stop))
                scores = (q[:, :, queries] * sizes.scale) @ k[:, :, keys].swapaxes(2, 3)
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                out[:, :, queries] = weights @ v[:, :, keys] / weights.sum(-1, keepdims=True)
        return (result,)

    def rate_key(self, tier: str) -> str:
        return Attention(self.head_dim).rate_key(tier)

    def flops(self, inputs: Sequence[Type]) -> int:
        (out,) = self.infer(inputs)
        return 4 * out.size * out.shape[0]

    def padding_flops(self, inputs: Sequence[Type]) -> int:
        return self.flops(inputs) * (-self.head_dim % HopperImageAttention.head_multiple) // self.head_dim

    def trial_window(self, whole: Whole) -> Window:
        qkv, bias, table, bounds = whole.inputs
        patches = min(TRIAL_TOKENS, qkv.shape[0])
        return Window(self, (qkv.leading(patches), bias, table.leading(patches), bounds.columns(0, patches)))


class PaddedAttention(Implementation[ImageAttention]):
    """Pads the heads with zeros, and launches a causal kernel as it is launched, but with another mask."""

    causal: ClassVar[type[Implementation[Attention]]]
    head_multiple: ClassVar[int]

    @property
    def _heads(self) -> int:
        return self.inputs[0].shape[1] // (3 * self.operator.head_dim)

    @property
    def _padded(self) -> Implementation[Attention]:
        qkv, *_, bounds = self.inputs
        head_dim = round_up(self.operator.head_dim, self.head_multiple)
        heads = Type(qkv.dtype, (qkv.shape[0], self._heads * head_dim))
        return self.causal(Attention(head_dim), (heads, heads, heads, bounds), self.target)

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.operator.head_dim) or self._padded.obstacle()

    def workspace(self) -> Sequence[Type]:
        """The padded q, k and v, and a logsumexp that nothing reads."""
        heads, logsumexp = self._padded.operator.infer(self._padded.inputs)
        return replace(heads, shape=(heads.shape[0], 3 * heads.shape[1])), logsumexp

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (qkv, bias, table, bounds), (padded, logsumexp) = inputs, workspace
        require_aligned(qkv, bias, table, *outputs)
        (patches, width), own = self._padded.inputs[0].shape, {"image_head_dim": self.operator.head_dim}

        config = own | {"head_dim": self._padded.operator.head_dim, "heads": self._heads}
        pad = Kernel("common/image_attention.cuh", "attention::pad_heads", config, threads=256)

        tensors = {"qkv": qkv, "bias": bias, "table": table, "padded": padded}
        parts = [padded.columns(left, left + width) for left in range(0, 3 * width, width)]
        (launch,) = self._padded.calls((*parts, bounds), (*outputs, logsumexp), ())
        assert isinstance(launch, KernelCall)
        kernel = replace(
            launch.kernel,
            header=f"{self.tier}/image_attention.cuh",
            function=launch.kernel.function.replace("::forward", "::image_forward"),
            config={**launch.kernel.config, **own, "scale": float(self.operator.head_dim**-0.5)},
        )
        return [
            pad.launch_threads(padded.size // VECTOR_SIZE, **tensors, tokens=patches),
            replace(launch, kernel=kernel),
        ]


@implements(ImageAttention)
class HopperImageAttention(PaddedAttention):
    tier, causal, head_multiple = "sm90", HopperAttention, 64


@implements(ImageAttention)
class PortableImageAttention(PaddedAttention):
    tier, causal, head_multiple = "portable", PortableAttention, 16
