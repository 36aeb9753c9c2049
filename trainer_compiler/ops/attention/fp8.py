"""Attention's backward pass with the scores' gradients in fp8, which speeds two of its five matmuls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ml_dtypes import float8_e5m2

from trainer_compiler.ir import Type
from trainer_compiler.ops.attention.chunks import HALF, TILE, Arguments, Chunking, Heads
from trainer_compiler.ops.attention.operators import AttentionGrad, Factors
from trainer_compiler.ops.attention.sm90 import HopperAttentionGrad, hopper_kernel
from trainer_compiler.ops.fp8.scales import rounded, scale_for
from trainer_compiler.ops.launch.hopper import tile_map
from trainer_compiler.ops.launch.implementation import Call, Kernel, KernelCall, implements
from trainer_runtime.program import Zero
from trainer_runtime.tensor import Tensor

# Smaller heads sum dk beside dv, in bf16, so their scores' gradients are read only once.
HEAD_DIM = 256
# Of |dout| |v|, what a score's gradient cannot exceed: a half, and a margin for the rounding of `out`.
_BOUND = 0.5625
_HEADER = "sm90/attention_fp8.cuh"


@dataclass(frozen=True)
class Fp8AttentionGrad(AttentionGrad, name="fp8_attention_grad"):
    """`AttentionGrad`, with dq and dk as sums of E5M2 score gradients times E4M3 keys and queries.

    A softmax weight may be anywhere from 1 to a millionth, which E4M3's range cannot hold. Each query has a
    scale that no gradient of its scores can exceed, and each key head has one for its keys and its queries.
    """

    def factors(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, dout: np.ndarray) -> Factors:
        def in_e4m3(x: np.ndarray) -> np.ndarray:
            scales = scale_for(np.abs(x).max((1, 2, 3), keepdims=True))
            return rounded(x / scales, "e4m3") * scales

        of_dout, of_v = (np.linalg.norm(x, axis=-1, keepdims=True) for x in (dout, v))
        scales = scale_for(of_dout * of_v.max(2, keepdims=True) * (_BOUND / 128))

        def in_e5m2(dscores: np.ndarray, queries: slice) -> np.ndarray:
            own = scales[:, :, queries]
            return np.asarray((dscores / own).astype(np.float32).astype(float8_e5m2).astype(q.dtype) * own)

        return in_e4m3(q * scales) / scales, in_e4m3(k), in_e5m2


class _Fp8Chunking(Chunking):
    @property
    def buffers(self) -> tuple[Type, ...]:
        """Adds, for the heads of a pass, their scales, each query's inverse scale, q.T and k.T."""
        dscores, *others = super().buffers
        tokens, query_heads = len(self.widths) * TILE, self.key_heads * self.sizes.group
        return (
            Type("u8", dscores.shape),
            *others,
            Type("f32", (3 * self.key_heads,)),
            Type("f32", (query_heads, tokens)),
            Type("e4m3", (query_heads * HEAD_DIM, tokens)),
            Type("e4m3", (self.key_heads * HEAD_DIM, tokens)),
        )


@implements(Fp8AttentionGrad)
class HopperFp8AttentionGrad(HopperAttentionGrad):
    chunking_kind = _Fp8Chunking

    def obstacle(self) -> str | None:
        return super().obstacle() if self.sizes.head_dim == HEAD_DIM else f"takes head size {HEAD_DIM}"

    def before_chunks(self, heads: Heads) -> Sequence[Call]:
        head_scales, inverse_scales, q_copy, k_copy = heads.scratch
        sizes, (query_heads, padded) = self.sizes, inverse_scales.shape
        config = {"head_dim": HEAD_DIM, "group": sizes.group, "bound": _BOUND}
        scales: Arguments = {"head_scales": head_scales, "inverse_scales": inverse_scales}

        def transpose(name: str, copy: Tensor, group: int) -> KernelCall:
            of_heads = {"head_dim": HEAD_DIM, "group": group, "of_queries": name == "q"}
            return Kernel(_HEADER, "attention::transpose_heads", of_heads, 128, min_blocks=4).launch(
                (padded // TILE, copy.shape[0] // TILE),
                **heads.select(name),
                **scales,
                transposed=copy,
                tokens=sizes.tokens,
            )

        of_keys, of_queries = (
            Kernel(_HEADER, f"attention::measure_{name}", config, 4 * HALF) for name in ("keys", "queries")
        )
        halves, key_heads = padded // HALF, self.chunking.key_heads
        return [
            Zero(head_scales),
            of_keys.launch(
                (halves, key_heads), **heads.select("k", "v"), head_scales=head_scales, tokens=sizes.tokens
            ),
            of_queries.launch(
                (halves, query_heads), **heads.select("q", "dout"), **scales, tokens=sizes.tokens
            ),
            transpose("q", q_copy, sizes.group),
            transpose("k", k_copy, 1),
        ]

    def scores(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        return super().scores(grid, heads, chunk | {"inverse_scales": heads.scratch[1]})

    def products(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        head_scales, inverse_scales, q_copy, k_copy = heads.scratch
        stage = (HEAD_DIM + TILE) * TILE
        stages = self.stages(stage)
        config = self.config | {"stages": stages}
        kernel = hopper_kernel(
            "attention_fp8_products", "fp8_products_backward", config, self.span, stages * stage
        )
        return kernel.launch(
            grid,
            q=tile_map(q_copy, HEAD_DIM // self.span, TILE),
            k=tile_map(k_copy, HEAD_DIM // self.span, TILE),
            head_scales=head_scales,
            inverse_scales=inverse_scales,
            **heads.select("dq", "dk", "dk_carry"),
            **chunk,
        )
