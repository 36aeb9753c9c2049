"""Lays LoRA's B matrices out so that one matmul serves all the adapters of a stacked weight or of experts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require, wide
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
)

_TILE = 32  # as in portable/expert_adapter.cuh


@dataclass(frozen=True)
class AdapterLayout(Operator):
    """Relates B matrices that lie one above the other, [their rows, r], to their spread form.

    The spread form is [`rows`, adapters * r]. Each adapter has r columns of its own, and they are zero
    outside the rows of the tensor that it adapts.
    """

    operands = ("b", "scale")
    tried_whole = True

    rows: int  # of the stacked weight
    blocks: tuple[tuple[int, int], ...]  # for each adapter, its first row there and its number of rows

    @property
    def stacked_rows(self) -> int:
        return sum(count for _, count in self.blocks)

    def windows(self, rank: int) -> Iterator[tuple[slice, tuple[slice, slice]]]:
        """Each adapter's rows of the stacked form, and its place in the spread form."""
        first = 0
        for index, (start, count) in enumerate(self.blocks):
            columns = slice(index * rank, (index + 1) * rank)
            yield slice(first, first + count), (slice(start, start + count), columns)
            first += count


@dataclass(frozen=True)
class SpreadAdapter(AdapterLayout, name="spread_adapter"):
    """(b, scale [1]) -> the spread form of scale * b."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        b, scale = inputs
        require(b.shape[0] == self.stacked_rows and scale == Type(wide(b.dtype), (1,)), "takes B and a scale")
        return (Type(b.dtype, (self.rows, len(self.blocks) * b.shape[1])),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        b, scale = inputs
        spread = np.zeros((self.rows, len(self.blocks) * b.shape[1]), b.dtype)
        for rows, place in self.windows(b.shape[1]):
            spread[place] = scale * b[rows]
        return (spread,)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder(SpreadAdapterGrad(self.rows, self.blocks), dy, node.inputs[1]), None


@dataclass(frozen=True)
class SpreadAdapterGrad(AdapterLayout, name="spread_adapter_grad"):
    """(the spread form's gradient, scale [1]) -> b's gradient."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        spread, scale = inputs
        rank, extra = divmod(spread.shape[1], len(self.blocks))
        require(spread.shape[0] == self.rows and not extra, "takes a gradient of the spread form")
        require(scale == Type(spread.dtype, (1,)), "takes a wide gradient and a scale")
        return (Type(spread.dtype, (self.stacked_rows, rank)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        spread, scale = inputs
        places = (place for _, place in self.windows(spread.shape[1] // len(self.blocks)))
        return (scale * np.vstack([spread[place] for place in places]),)


@implements(SpreadAdapter, SpreadAdapterGrad)
class PortableSpreadAdapter(Implementation[AdapterLayout]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (source, scale), (out,), layout = inputs, outputs, self.operator
        forward = isinstance(layout, SpreadAdapter)
        stacked, spread = (source, out) if forward else (out, source)
        config = {"forward": forward, "rank": stacked.shape[1], "adapters": len(layout.blocks)}
        kernel = Kernel("portable/adapter.cuh", "spread_adapter", config, threads=256)
        edges = {
            f"{name}{index}": value
            for index, block in enumerate(layout.blocks)
            for name, value in zip(("start", "count"), block, strict=True)
        }
        tensors = {"stacked": stacked, "spread": spread, "scale": scale}
        return [kernel.launch_threads(spread.size, **tensors, rows=layout.rows, **edges)]


@dataclass(frozen=True)
class ExpertAdapterLayout(Operator):
    """Relates the experts' B matrices as PEFT interleaves them, [rows, r * experts], to their stacked form.

    That is [experts * rows, r], which a grouped matmul takes.
    """

    operands = ("b", "scale")
    tried_whole = True

    experts: int


@dataclass(frozen=True)
class StackAdapters(ExpertAdapterLayout, name="stack_adapters"):
    """(b, scale [1]) -> the stacked form of scale * b."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        b, scale = inputs
        rank, extra = divmod(b.shape[1], self.experts)
        require(not extra and scale == Type(wide(b.dtype), (1,)), "takes each expert's B and a scale")
        return (Type(b.dtype, (self.experts * b.shape[0], rank)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        b, scale = inputs
        return (scale * np.vstack([b[:, expert :: self.experts] for expert in range(self.experts)]),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder(StackAdaptersGrad(self.experts), dy, node.inputs[1]), None


@dataclass(frozen=True)
class StackAdaptersGrad(ExpertAdapterLayout, name="stack_adapters_grad"):
    """(the stacked form's gradient, scale [1]) -> b's gradient."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        stacked, scale = inputs
        rows, extra = divmod(stacked.shape[0], self.experts)
        require(not extra and scale == Type(stacked.dtype, (1,)), "takes a wide gradient and a scale")
        return (Type(stacked.dtype, (rows, stacked.shape[1] * self.experts)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        stacked, scale = inputs
        interleaved = np.stack(np.split(stacked, self.experts), axis=-1)
        return (scale * interleaved.reshape(len(interleaved), -1),)


@implements(StackAdapters, StackAdaptersGrad)
class PortableStackAdapters(Implementation[ExpertAdapterLayout]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (source, scale), (out,), experts = inputs, outputs, self.operator.experts
        forward = isinstance(self.operator, StackAdapters)
        interleaved, stacked = (source, out) if forward else (out, source)
        rows, rank = interleaved.shape[0], stacked.shape[1]
        config = {"forward": forward, "rank": rank, "experts": experts}
        kernel = Kernel("portable/expert_adapter.cuh", "stack_adapters", config, 128, 4 * _TILE * (_TILE + 1))
        grid = rows, ceil_div(experts, _TILE), ceil_div(rank, _TILE)
        return [kernel.launch(grid, interleaved=interleaved, stacked=stacked, scale=scale, rows=rows)]
