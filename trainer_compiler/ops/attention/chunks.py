"""What both tiers of attention's backward pass share: the workspace and the sequence of launches.

common/attention_chunks.cuh is the device's side of this, and docs/attention.md describes the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trainer_compiler.ir import Type
from trainer_compiler.ops.attention.operators import AttentionGrad, Sizes
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    KernelCall,
    Target,
    Tensors,
    ceil_div,
    round_up,
)
from trainer_runtime.tensor import ITEM_BYTES, Tensor

TILE = 128
HALF = TILE // 2
SCORE_TILE_BYTES = HALF * HALF * ITEM_BYTES["bf16"]
OFFSET_TERMS = 8  # the bf16 terms of a query's two offsets
# A chunk of fewer tiles spends too much of its time on the sums that it carries to the next.
EFFICIENT_TILES = 8
# The `products` kernel's blocks loop over its items, whose number only the device knows.
PRODUCT_WAVES = 8


@dataclass(frozen=True)
class Chunking:
    """How the backward pass is cut up to fit its workspace.

    `key_heads` heads at a time pass through a workspace of `capacity` blocks for each of their queries.
    """

    sizes: Sizes
    span: int
    longest_document: int
    key_heads: int
    capacity: int

    @classmethod
    def within(cls, budget: int, sizes: Sizes, span: int, longest_document: int) -> Chunking:
        """The most heads at a time that leave efficient chunks. At the least, one head and one tile."""
        for key_heads in range(sizes.key_heads, 0, -1):
            if sizes.key_heads % key_heads == 0:
                chunking = cls(sizes, span, longest_document, key_heads, capacity=1)._grown_to(budget)
                if chunking.capacity >= sum(chunking.widths[:EFFICIENT_TILES]):
                    break
        return chunking

    def _grown_to(self, budget: int) -> Chunking:
        whole = replace(self, capacity=sum(self.widths))
        if sum(buffer.nbytes for buffer in whole.buffers) <= budget:
            return whole
        slot, *others = (buffer.nbytes for buffer in self.buffers)
        return replace(self, capacity=max((budget - sum(others)) // slot, self.widths[0]))

    @property
    def key_blocks(self) -> int:
        return round_up(ceil_div(self.sizes.tokens, TILE), self.span)

    @property
    def widths(self) -> list[int]:
        """The most blocks that each tile may need, from the last tile to the first."""
        tiles = ceil_div(self.sizes.tokens, TILE)
        reach = ceil_div(self.longest_document, TILE) + 2 * self.span - 1
        return [round_up(min(tile, reach), self.span) for tile in range(tiles, 0, -1)]

    @property
    def chunks(self) -> int:
        count, used = 1, 0
        for width in self.widths:
            if used + width > self.capacity:
                count, used = count + 1, 0
            used += width
        return count

    @property
    def buffers(self) -> tuple[Type, ...]:
        """dscores, the plan, the queries' offsets, and the sums of dk and of dv between chunks."""
        sizes, tiles = self.sizes, len(self.widths)
        carried_keys = self.key_blocks * TILE if self.capacity < sum(self.widths) else 1
        carry = Type("f32", (carried_keys, self.key_heads * sizes.head_dim))
        return (
            Type("bf16", (self.capacity * self.key_heads * sizes.group * TILE * TILE,)),
            Type("i32", (2, tiles + 1)),
            Type("bf16", (sizes.query_heads, tiles * TILE * OFFSET_TERMS)),
            carry,
            carry,
        )


@dataclass(frozen=True)
class Heads:
    """The columns of each tensor that belong to the key heads of one pass through the workspace."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    offsets: Tensor
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dk_carry: Tensor
    dv_carry: Tensor
    scratch: Tensors  # a tier's own buffers, which each pass uses afresh

    def select(self, *names: str) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in names}


Arguments = dict[str, Tensor | int]


class ChunkedAttentionGrad(Implementation[AttentionGrad]):
    """The backward pass by chunks. A tier supplies two kernels, whose last arguments are in `chunk`."""

    chunking_kind = Chunking

    def __init__(
        self, operator: AttentionGrad, inputs: Sequence[Type], target: Target, longest_document: int = 0
    ) -> None:
        """A caller that knows its documents to be shorter than the row saves launches by saying so."""
        super().__init__(operator, inputs, target)
        self.longest_document = longest_document or operator.longest_document or self.sizes.tokens

    @property
    def span(self) -> int:
        """The blocks of keys that work as one cluster."""
        return 1

    @property
    def scores_sum_dk(self) -> bool:
        """Whether the first kernel has the registers for dk, which leaves only dq to the second."""
        return False

    def before_chunks(self, heads: Heads) -> Sequence[Call]:
        return ()

    def scores(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        raise NotImplementedError

    def products(self, grid: int, heads: Heads, chunk: Arguments) -> KernelCall:
        raise NotImplementedError

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.inputs, self.operator.head_dim)

    @cached_property
    def chunking(self) -> Chunking:
        budget = self.operator.workspace_bytes
        return self.chunking_kind.within(budget, self.sizes, self.span, self.longest_document)

    @property
    def config(self) -> dict[str, int | float]:
        return self.sizes.head_config | {
            "group": self.sizes.group,
            "key_heads": self.chunking.key_heads,
            "span": self.span,
            "scores_sum_dk": self.scores_sum_dk,
        }

    @property
    def launches(self) -> int:
        return 2 + 2 * self.chunking.chunks * (self.sizes.key_heads // self.chunking.key_heads)

    def workspace(self) -> Sequence[Type]:
        return self.chunking.buffers

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        sizes, chunking = self.sizes, self.chunking
        key_items = chunking.key_blocks * chunking.key_heads
        items = key_items * (1 + sizes.group)
        product_grid = min(items, round_up(PRODUCT_WAVES * self.target.multiprocessors, self.span))
        dscores, plan = workspace[:2]
        common: Arguments = {"documents": inputs[3], "plan": plan, "dscores": dscores, "tokens": sizes.tokens}

        calls: list[Call] = [*self._preparations(inputs, workspace)]
        for first in range(0, sizes.key_heads, chunking.key_heads):
            heads = self._heads(first, first + chunking.key_heads, inputs, outputs, workspace)
            calls += self.before_chunks(heads)
            for index in range(chunking.chunks):
                chunk = common | {"chunk": index}
                calls += [self.scores(key_items, heads, chunk), self.products(product_grid, heads, chunk)]
        return calls

    def _preparations(self, inputs: Tensors, workspace: Tensors) -> list[KernelCall]:
        sizes, chunking = self.sizes, self.chunking
        documents, out, logsumexp, dout = inputs[3:]
        plan, offsets = workspace[1:3]
        header, tokens = "common/attention_prepare.cuh", sizes.tokens
        planner = Kernel(header, "attention::plan_chunks", {"span": self.span}, threads=32)
        summer = Kernel(header, "attention::query_offsets", sizes.head_config, threads=4 * HALF)
        limits = {"tokens": tokens, "capacity": chunking.capacity, "chunks": chunking.chunks}
        grid = 2 * len(chunking.widths), sizes.query_heads
        return [
            planner.launch(1, documents=documents, plan=plan, **limits),
            summer.launch(grid, out=out, dout=dout, logsumexp=logsumexp, offsets=offsets, tokens=tokens),
        ]

    def _heads(self, first: int, stop: int, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Heads:
        head_dim, group = self.sizes.head_dim, self.sizes.group
        q, dout, dq = (
            tensor.columns(first * group * head_dim, stop * group * head_dim)
            for tensor in (inputs[0], inputs[6], outputs[0])
        )
        k, v, dk, dv = (x.columns(first * head_dim, stop * head_dim) for x in (*inputs[1:3], *outputs[1:]))
        offsets, dk_carry, dv_carry, *scratch = workspace[2:]
        offsets = offsets.rows(first * group, stop * group)
        return Heads(q, k, v, dout, offsets, dq, dk, dv, dk_carry, dv_carry, scratch)
