"""Attention by cuDNN for a row's longest documents, and by the portable kernels for the rest.

cuDNN's grids grow with the declared batch times the declared length, and a row may be one document or
thousands. So it gets a fixed number of slots. docs/attention.md describes the whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from trainer_compiler.ir import Type
from trainer_compiler.ops.attention.operators import Attention, AttentionGrad, Sizes
from trainer_compiler.ops.attention.portable import PortableAttention, PortableAttentionGrad
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    KernelCall,
    Tensors,
    implements,
    round_up,
)
from trainer_runtime.program import RaggedAttention
from trainer_runtime.tensor import ITEM_BYTES, Tensor

ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a")
SLOTS = 32
SHORT_TOKENS = 64  # a document of no more stays with the portable kernels
ROW_MULTIPLE, ALIGNMENT = 128, 256
# For the counters and tensor maps of cuDNN's kernels, which took under 0.1 MB wherever we asked.
SPARE_BYTES = 4 << 20
HEADER, THREADS = "common/attention_handover.cuh", 256

Pass = TypeVar("Pass", Attention, AttentionGrad)


class CudnnPass(Implementation[Pass]):
    """One direction of attention through cuDNN.

    cuDNN sees only packed copies in the workspace, in the one layout that its main users exercise.
    """

    tier = "library"
    needs_cudnn = True
    # The operator's inputs and outputs, by RaggedAttention's names.
    reads: ClassVar[tuple[str, ...]]
    writes: ClassVar[tuple[str, ...]]

    @property
    def portable(self) -> Implementation[Any]:
        """The portable implementation, for the documents that cuDNN does not get."""
        raise NotImplementedError

    @property
    def budget(self) -> int:
        return AttentionGrad.workspace_bytes

    def library_bytes(self, part: Sizes) -> int:
        """A bound on the workspace that cuDNN asks for."""
        return SPARE_BYTES

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.inputs, self.operator.head_dim)

    @cached_property
    def part(self) -> Sizes:
        """What cuDNN gets at a time: the most key heads that the budget allows, and at least one."""
        whole, rows = self.sizes, round_up(self.sizes.tokens, ROW_MULTIPLE)
        counts = (count for count in range(whole.key_heads, 0, -1) if whole.key_heads % count == 0)
        parts = [Sizes(rows, count * whole.group, count, whole.head_dim) for count in counts]
        return next((part for part in parts if _span(self._packed(part).values()) <= self.budget), parts[-1])

    @property
    def launches(self) -> int:
        return self.portable.launches

    def obstacle(self) -> str | None:
        if self.target.architecture not in ARCHITECTURES:
            return "cuDNN's packed layout is for data-centre Hopper and Blackwell GPUs"
        if self.sizes.tokens <= SHORT_TOKENS:
            return f"takes rows of more than {SHORT_TOKENS} tokens"
        return self.portable.obstacle()

    def workspace(self) -> Sequence[Type]:
        """The portable kernels finish before cuDNN's begin, so they share the last buffer."""
        scratch = max(_span(self.portable.workspace()), _span(self._packed(self.part).values()))
        return (
            self.inputs[3],
            Type("i32", (self.part.tokens,)),
            Type("i32", (SLOTS,)),
            *[Type("i64", (SLOTS + 1,))] * 3,
            Type("u8", (scratch,)),
        )

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        rest, row_tokens, *tables, scratch = workspace
        names = "lengths", "query_offsets", "key_offsets", "logsumexp_offsets"
        batch, types = dict(zip(names, tables, strict=True)), self._packed(self.part)
        packed = dict(zip(types, _lay_out(list(types.values()), scratch), strict=True))
        attend = RaggedAttention(self.sizes.head_dim, self.deterministic, **batch, **packed)
        operands = dict(zip(self.reads + self.writes, (*inputs[:3], *inputs[4:], *outputs), strict=True))

        portable_workspace = _lay_out(self.portable.workspace(), scratch)
        calls: list[Call] = [self._choose(inputs[3], rest, row_tokens, batch)]
        calls += self.portable.calls((*inputs[:3], rest, *inputs[4:]), outputs, portable_workspace)
        for turn in range(self.sizes.key_heads // self.part.key_heads):
            calls += [_move(operands[n], packed[n], row_tokens, turn, packs=True) for n in self.reads]
            calls.append(attend)
            calls += [_move(operands[n], packed[n], row_tokens, turn, packs=False) for n in self.writes]
        return calls

    def _packed(self, part: Sizes) -> dict[str, Type]:
        def type_of(name: str) -> Type:
            if name == "logsumexp":
                return Type("f32", (part.tokens, part.query_heads))
            heads = part.key_heads if name in ("k", "v", "dk", "dv") else part.query_heads
            return Type("bf16", (part.tokens, heads * part.head_dim))

        types = {name: type_of(name) for name in self.reads + self.writes}
        return types | {"workspace": Type("u8", (self.library_bytes(part),))}

    def _choose(
        self, documents: Tensor, rest: Tensor, row_tokens: Tensor, batch: Mapping[str, Tensor]
    ) -> KernelCall:
        part = self.part
        config = {"slots": SLOTS, "short_tokens": SHORT_TOKENS, "head_dim": part.head_dim}
        return Kernel(HEADER, "attention::choose_documents", config, THREADS).launch_threads(
            part.tokens,
            documents=documents,
            rest=rest,
            row_tokens=row_tokens,
            **batch,
            tokens=self.sizes.tokens,
            rows=part.tokens,
            query_heads=part.query_heads,
            key_heads=part.key_heads,
        )


@implements(Attention)
class CudnnAttention(CudnnPass[Attention]):
    reads, writes = ("q", "k", "v"), ("out", "logsumexp")

    @property
    def portable(self) -> PortableAttention:
        return PortableAttention(self.operator, self.inputs, self.target)


@implements(AttentionGrad)
class CudnnAttentionGrad(CudnnPass[AttentionGrad]):
    reads, writes = ("q", "k", "v", "out", "logsumexp", "dout"), ("dq", "dk", "dv")

    @property
    def deterministic(self) -> bool:
        """True but on Hopper, whose deterministic kernels need a workspace of batch times length squared."""
        return self.target.architecture != "sm_90a"

    @property
    def budget(self) -> int:
        return self.operator.workspace_bytes

    @cached_property
    def portable(self) -> PortableAttentionGrad:
        """The portable implementation. No more than SLOTS documents can be longer than its longest."""
        operator = replace(self.operator, workspace_bytes=_span(self._packed(self.part).values()))
        longest = max(SHORT_TOKENS, self.sizes.tokens // (SLOTS + 1))
        return PortableAttentionGrad(operator, self.inputs, self.target, longest_document=longest)

    def library_bytes(self, part: Sizes) -> int:
        """Adds room for each query head's dq, dk and dv before they are summed, and out . dout, in fp32."""
        return part.tokens * part.query_heads * (3 * part.head_dim + 1) * ITEM_BYTES["f32"] + SPARE_BYTES

    def obstacle(self) -> str | None:
        if 128 < self.sizes.head_dim < 256:
            return "cuDNN's backward pass for Blackwell takes head sizes up to 128, and 256"
        return super().obstacle()


def _move(whole: Tensor, packed: Tensor, row_tokens: Tensor, turn: int, packs: bool) -> KernelCall:
    """Between `packed` and the heads of `whole` that have this turn."""
    rows, columns = packed.shape
    cut, function = (whole.columns, "move_rows") if whole.dtype == "bf16" else (whole.rows, "move_logsumexp")
    kernel = Kernel(HEADER, f"attention::{function}", {"packs": packs}, THREADS)
    by_token = cut(turn * columns, (turn + 1) * columns)
    return kernel.launch(
        rows * 32 // THREADS, by_token=by_token, packed=packed, row_tokens=row_tokens, columns=columns
    )


def _span(types: Iterable[Type]) -> int:
    return sum(round_up(type.nbytes, ALIGNMENT) for type in types)


def _lay_out(types: Sequence[Type], scratch: Tensor) -> list[Tensor]:
    """One after another within a vector of bytes."""
    offsets = (scratch.offset + _span(types[:index]) for index in range(len(types)))
    return [
        replace(scratch, offset=offset, dtype=type.dtype, shape=type.shape, pitch=type.shape[-1])
        for offset, type in zip(offsets, types, strict=True)
    ]
