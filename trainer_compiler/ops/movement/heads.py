"""Arranges a rank's tokens for an all-to-all over heads, and puts what comes back in order again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.launch.column_groups import vector_lanes
from trainer_compiler.ops.launch.implementation import Call, CType, Kernel, Tensors, ceil_div, implements
from trainer_compiler.ops.movement.copy_kernel import CopyKernel
from trainer_runtime.program import TRIAL_TOKENS
from trainer_runtime.tensor import ITEM_BYTES, Tensor


@dataclass(frozen=True)
class HeadCopies(Operator):
    """Relates x [T, C] to its dealt form [ranks * T, copies * C / ranks], with a block of rows for each rank.

    x's columns are `sections`, such as queries, keys and values, and a rank gets an equal share of each.
    Before that, every head is repeated `copies` times.
    """

    ranks: int
    sections: tuple[int, ...]
    copies: int = 1
    head_dim: int = 0  # only needed with copies

    @property
    def shares(self) -> list[int]:
        """The columns that a rank gets of each section."""
        return [section * self.copies // self.ranks for section in self.sections]

    def _check(self, matrix: Type) -> None:
        require(len(matrix.shape) == 2, "takes a matrix")
        unit = self.ranks * (self.head_dim or 1)
        require(all(width * self.copies % unit == 0 for width in self.sections), "the shares must be equal")
        require(self.copies == 1 or self.head_dim > 0, "only whole heads are copied")

    def _one_token(self, x: Tensor, dealt: Tensor) -> tuple[Tensor, Tensor]:
        """One token's windows of `x` and `dealt`. Several tokens' rows are not evenly spaced in `dealt`."""
        tokens = x.shape[0]
        token = min(tokens, TRIAL_TOKENS) // 2
        first = dealt.rows(token, token + self.ranks)
        return x.rows(token, token + 1), replace(first, pitch=tokens * dealt.pitch)


@dataclass(frozen=True)
class DealHeads(HeadCopies, name="deal_heads"):
    """x -> its dealt form."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        self._check(x)
        require(x.shape[1] == sum(self.sections), "the sections must fill the columns")
        return (Type(x.dtype, (self.ranks * x.shape[0], sum(self.shares))),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (x,) = inputs
        blocks = []
        for section in np.hsplit(x, list(accumulate(self.sections[:-1]))):
            repeated = section.reshape(len(x), -1, self.head_dim or 1).repeat(self.copies, axis=1)
            blocks.append(np.vstack(np.hsplit(repeated.reshape(len(x), -1), self.ranks)))
        return (np.hstack(blocks),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return (builder(JoinHeads(**asdict(self)), dy),)

    def trial_window(self, whole: Whole) -> Window:
        x, dealt = self._one_token(whole.inputs[0], whole.outputs[0])
        return Window(self, [x], [dealt])


@dataclass(frozen=True)
class JoinHeads(HeadCopies, name="join_heads"):
    """A dealt form -> x, in which each head is the sum of its copies."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (dealt,) = inputs
        self._check(dealt)
        require(dealt.shape[0] % self.ranks == 0, "takes a block for each rank")
        require(dealt.shape[1] == sum(self.shares), "the shares must fill the columns")
        return (Type(dealt.dtype, (dealt.shape[0] // self.ranks, sum(self.sections))),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        sections = []
        for share in np.hsplit(inputs[0], list(accumulate(self.shares[:-1]))):
            repeated = np.hstack(np.vsplit(share, self.ranks))
            heads = repeated.reshape(len(repeated), -1, self.copies, self.head_dim or 1).sum(axis=2)
            sections.append(heads.reshape(len(repeated), -1))
        return (np.hstack(sections),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return (builder(DealHeads(**asdict(self)), dy),)

    def trial_window(self, whole: Whole) -> Window:
        x, dealt = self._one_token(whole.outputs[0], whole.inputs[0])
        return Window(self, [dealt], [x])


@implements(DealHeads, JoinHeads)
class PortableHeadCopies(CopyKernel[HeadCopies]):
    """A launch for each section."""

    depth = 4  # vectors that a thread has in flight

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        x, dealt = (*inputs, *outputs) if isinstance(self.operator, DealHeads) else (*outputs, *inputs)
        pairs = zip(_cut(x, self.operator.sections), _cut(dealt, self.operator.shares), strict=True)
        return [self._launch(*pair) for pair in pairs]

    def _launch(self, x: Tensor, dealt: Tensor) -> Call:
        operator, (tokens, width), share = self.operator, x.shape, dealt.shape[1]
        head = operator.head_dim or share
        strides = x.offset, x.pitch_bytes, dealt.offset, dealt.pitch_bytes, head * ITEM_BYTES[x.dtype]
        lanes = vector_lanes(x.dtype, strides)
        sizes = {"width": width, "share": share, "head": head, "copies": operator.copies}
        config: dict[str, int | CType] = {"Element": CType(x.dtype), "lanes": lanes, "depth": self.depth}
        kernel = Kernel("portable/head_copies.cuh", operator.name, config | sizes, self.threads)
        per_block = lanes * self.depth * self.threads
        if isinstance(operator, DealHeads):
            grid = ceil_div(tokens * share, per_block), operator.ranks
            return kernel.launch(grid, x=x, dealt=dealt, tokens=tokens)
        return kernel.launch(ceil_div(x.size, per_block), dealt=dealt, x=x, tokens=tokens)


def _cut(matrix: Tensor, widths: Sequence[int]) -> Iterator[Tensor]:
    return (matrix.columns(*span) for span in pairwise(accumulate(widths, initial=0)))
