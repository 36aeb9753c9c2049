"""Attention by mma.sync, for sm_80 and later."""

from __future__ import annotations

from collections.abc import Sequence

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
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    KernelCall,
    Target,
    Tensors,
    ceil_div,
    implements,
    round_up,
)
from trainer_runtime.tensor import ITEM_BYTES

LARGEST_HEAD = 256  # 16 rows of its sums take half of a warp's registers
FORWARD_WARPS = 4
STEP_KEYS = 64
BACKWARD_THREADS = 256
PRODUCT_STAGES = 3
TILE_ALIGNMENT = 1024
# (keys, queries) in the backward pass's shared memory, from the fastest to the smallest.
_SCORE_PARTS = (TILE, HALF), (TILE, HALF // 2), (HALF, HALF // 2)


def _obstacle(q: Type, head_dim: int, shared_bytes: int, target: Target) -> str | None:
    if q.dtype != "bf16":
        return "takes bf16"
    if head_dim % 16 or head_dim > LARGEST_HEAD:
        return f"takes head sizes that are multiples of 16, up to {LARGEST_HEAD}"
    if shared_bytes > target.shared_bytes:
        return f"needs {shared_bytes} bytes of shared memory at head size {head_dim}"
    return None


@implements(Attention)
class PortableAttention(Implementation[Attention]):
    @property
    def tile_queries(self) -> int:
        """The queries of a tile. Where registers allow, 32 to a warp halve its reads of keys and values."""
        return FORWARD_WARPS * (32 if self.operator.head_dim <= 128 else 16)

    @property
    def shared_bytes(self) -> int:
        return (self.tile_queries + 2 * STEP_KEYS) * self.operator.head_dim * ITEM_BYTES["bf16"]

    def obstacle(self) -> str | None:
        return _obstacle(self.inputs[0], self.operator.head_dim, self.shared_bytes, self.target)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        sizes = Sizes.of(self.inputs, self.operator.head_dim)
        config = sizes.head_config | {"tile_queries": self.tile_queries, "step_keys": STEP_KEYS}
        header = "portable/attention_forward.cuh"
        kernel = Kernel(header, "attention::portable::forward", config, 32 * FORWARD_WARPS, self.shared_bytes)
        grid = sizes.group, ceil_div(sizes.tokens, self.tile_queries), sizes.key_heads
        tensors = dict(
            zip(("q", "k", "v", "documents", "out", "logsumexp"), (*inputs, *outputs), strict=True)
        )
        return [kernel.launch(grid, **tensors, tokens=sizes.tokens)]


@implements(AttentionGrad)
class PortableAttentionGrad(ChunkedAttentionGrad):
    @property
    def part(self) -> tuple[int, int]:
        """The keys that a block keeps and the queries that it streams at a time: the most that fit."""
        fitting = (part for part in _SCORE_PARTS if self._scores_bytes(*part) <= self.target.shared_bytes)
        return next(fitting, _SCORE_PARTS[-1])

    def _scores_bytes(self, keys: int, queries: int) -> int:
        kept, streamed = keys * self.sizes.head_dim, queries * (self.sizes.head_dim + OFFSET_TERMS)
        return 2 * sum(round_up(size * ITEM_BYTES["bf16"], TILE_ALIGNMENT) for size in (kept, streamed))

    @property
    def _stage_bytes(self) -> int:
        return HALF * self.sizes.head_dim * ITEM_BYTES["bf16"] + 2 * SCORE_TILE_BYTES

    def obstacle(self) -> str | None:
        shared_bytes = max(self._scores_bytes(*self.part), 2 * self._stage_bytes)
        return _obstacle(self.inputs[0], self.sizes.head_dim, shared_bytes, self.target)

    def scores(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        keys, queries = self.part
        kernel = Kernel(
            "portable/attention_scores.cuh",
            "attention::portable::scores_backward",
            self.config | {"part_keys": keys, "part_queries": queries},
            BACKWARD_THREADS * keys // TILE,
            self._scores_bytes(keys, queries),
            min_blocks=2 if self.sizes.head_dim <= 64 else 1,
        )
        tensors = heads.select("q", "k", "v", "dout", "offsets", "dv", "dv_carry")
        return kernel.launch((grid, TILE // keys), **tensors, **chunk)

    def products(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        head_dim = self.sizes.head_dim
        # The squarer a warp's part of the result, the less it reads from shared memory.
        column_warps = 4 if head_dim == LARGEST_HEAD else 2 if head_dim % 32 == 0 else 1
        stages = min(PRODUCT_STAGES, self.target.shared_bytes // self._stage_bytes)
        kernel = Kernel(
            "portable/attention_products.cuh",
            "attention::portable::products_backward",
            self.config | {"stages": stages, "column_warps": column_warps},
            BACKWARD_THREADS,
            stages * self._stage_bytes,
            min_blocks=2 if head_dim <= 128 else 1,
        )
        return kernel.launch(grid, **heads.select("q", "k", "dq", "dk", "dk_carry"), **chunk)
