"""Attention by wgmma and TMA, for Hopper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainer_compiler.ir import Type
from trainer_compiler.ops.attention.chunks import (
    HALF,
    OFFSET_TERMS,
    SCORE_TILE_BYTES,
    TILE,
    Arguments,
    ChunkedAttentionGrad,
    Heads,
)
from trainer_compiler.ops.attention.operators import Attention, AttentionGrad, Sizes
from trainer_compiler.ops.launch.hopper import WARPGROUP_SIZE, hopper_obstacle, tile_map
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    KernelCall,
    Target,
    Tensors,
    ceil_div,
    implements,
)
from trainer_runtime.tensor import ITEM_BYTES

# By head size, the keys of a forward step. At 256, registers and shared memory allow no more.
STEP_KEYS = {64: 128, 128: 128, 256: 80}
# By head size, measured on an H200. A score's softmax costs the same however few its matmuls' terms.
_EFFICIENCY = {64: 0.6, 128: 0.89, 256: 1.0}
FORWARD_STAGES = 2
MOST_STAGES = 8
BOOKKEEPING_BYTES = 1024  # barriers and constants, padded to the tiles' alignment


def _obstacle(q: Type, head_dim: int, target: Target) -> str | None:
    if q.dtype != "bf16":
        return "takes bf16"
    if head_dim not in STEP_KEYS:
        return f"takes head sizes {', '.join(map(str, STEP_KEYS))}"
    return hopper_obstacle(target)


def _cluster(sizes: Sizes) -> int:
    """The blocks in a cluster. Heads of one group pair up to share their loads of keys and values."""
    return 2 if sizes.group % 2 == 0 else 1


def _tile_bytes(rows: int, sizes: Sizes) -> int:
    return rows * sizes.head_dim * ITEM_BYTES["bf16"]


def hopper_kernel(
    header: str, function: str, config: Mapping[str, int | float], cluster: int, data: int
) -> Kernel:
    """A kernel of two consumer warpgroups and a producer, with `data` bytes of tiles in shared memory."""
    return Kernel(
        f"sm90/{header}.cuh",
        f"attention::hopper::{function}",
        {**config, "cluster": cluster},
        threads=3 * WARPGROUP_SIZE,
        shared_bytes=data + BOOKKEEPING_BYTES,
        cluster=cluster,
    )


@implements(Attention)
class HopperAttention(Implementation[Attention]):
    tier = "sm90"

    def obstacle(self) -> str | None:
        return _obstacle(self.inputs[0], self.operator.head_dim, self.target)

    def efficiency(self) -> float:
        return _EFFICIENCY[self.operator.head_dim]

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        sizes = Sizes.of(self.inputs, self.operator.head_dim)
        head_dim, step_keys, cluster = sizes.head_dim, STEP_KEYS[sizes.head_dim], _cluster(sizes)
        config = sizes.head_config | {"tile_queries": TILE, "step_keys": step_keys, "stages": FORWARD_STAGES}
        data = _tile_bytes(TILE + 2 * FORWARD_STAGES * step_keys, sizes)
        (q, k, v, documents), (out, logsumexp) = inputs, outputs
        call = hopper_kernel("attention_forward", "forward", config, cluster, data).launch(
            (sizes.group, ceil_div(sizes.tokens, TILE), sizes.key_heads),
            q=tile_map(q, TILE, head_dim),
            k=tile_map(k, step_keys // cluster, head_dim),
            v=tile_map(v, step_keys // cluster, head_dim),
            documents=documents,
            out=out,
            logsumexp=logsumexp,
            tokens=sizes.tokens,
        )
        return [call]


@implements(AttentionGrad)
class HopperAttentionGrad(ChunkedAttentionGrad):
    tier = "sm90"

    @property
    def span(self) -> int:
        return _cluster(self.sizes)

    @property
    def scores_sum_dk(self) -> bool:
        return self.sizes.head_dim <= 128

    def obstacle(self) -> str | None:
        return _obstacle(self.inputs[0], self.sizes.head_dim, self.target)

    def efficiency(self) -> float:
        return _EFFICIENCY[self.sizes.head_dim]

    def stages(self, stage_bytes: int, fixed_bytes: int = 0) -> int:
        return min(MOST_STAGES, (self.target.shared_bytes - BOOKKEEPING_BYTES - fixed_bytes) // stage_bytes)

    def scores(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        head_dim, cluster = self.sizes.head_dim, self.span
        kept, stage = _tile_bytes(2 * TILE, self.sizes), _tile_bytes(HALF, self.sizes)
        offsets = HALF * OFFSET_TERMS * ITEM_BYTES["bf16"]  # for every other stage
        stages = self.stages(stage + offsets // 2, kept + offsets // 2)
        data = kept + stages * stage + ceil_div(stages, 2) * offsets
        config = self.config | {"stages": stages, "in_fp8": "inverse_scales" in chunk}
        return hopper_kernel("attention_scores", "scores_backward", config, cluster, data).launch(
            grid,
            q=tile_map(heads.q, HALF // cluster, head_dim),
            k=tile_map(heads.k, TILE, head_dim),
            v=tile_map(heads.v, TILE, head_dim),
            dout=tile_map(heads.dout, HALF // cluster, head_dim),
            **heads.select("offsets", "dk", "dv", "dk_carry", "dv_carry"),
            **chunk,
        )

    def products(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        head_dim, cluster = self.sizes.head_dim, self.span
        stage = _tile_bytes(HALF, self.sizes) + 2 * SCORE_TILE_BYTES
        stages = self.stages(stage)
        config = self.config | {"stages": stages}
        return hopper_kernel(
            "attention_products", "products_backward", config, cluster, stages * stage
        ).launch(
            grid,
            q=tile_map(heads.q, HALF // cluster, head_dim),
            k=tile_map(heads.k, HALF // cluster, head_dim),
            **heads.select("dq", "dk", "dk_carry"),
            **chunk,
        )
