"""The delta rule's launches. Both tiers run the same kernels, over their own matmuls and copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

from trainer_compiler.ir import Type
from trainer_compiler.ops.delta.chunked_reference import CHUNK
from trainer_compiler.ops.delta.gates import sum_strips
from trainer_compiler.ops.delta.rule import DeltaRule, DeltaRuleGrad
from trainer_compiler.ops.launch.hopper import WARPGROUP_SIZE, hopper_obstacle, tile_map
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.small_weights import no_sums
from trainer_runtime.program import TensorMap
from trainer_runtime.tensor import Tensor

Rule = TypeVar("Rule", DeltaRule, DeltaRuleGrad)
_Scratch = Mapping[str, Tensor]  # the workspace, by the names that `_workspace_of` gives

SLICE = 64  # the value features that a block of a scan takes
GATE_VECTORS = 8  # in a chunk's record
GATE_BATCH = 4  # value heads whose dbeta and dg wait in shared memory together
KIB = 1024
STRIPS = 2  # of a chunk, each with its own share of a_log's and dt_bias's gradients
SQUARE_BYTES = CHUNK * CHUNK * 2
MOST_STAGES = 3
# The backward pass finds dbeta as (dv . errors) / beta, so it takes a lower beta, even 0, for this.
LOWEST_BETA = 2.0**-64
# Scanning in segments is about three times the work, so it must let at least this many times as many
# multiprocessors take part.
_LEAST_SPREAD = 4
_MOST_SEGMENTS = 32
_SHORTEST_SEGMENT = 16  # chunks
_CHAINED_ROWS = 4  # of a state, for a block of `chain_segments`
# For each scan, the kernel that summarises its segments, and which of its operands that reads.
_SUMMARISERS = {
    "outputs": ("summarise_forwards", ("k", "v", "inverses", "gates")),
    "both_ways": ("summarise_both_ways", ("q", "k", "v", "dout", "inverses", "scores", "gates")),
}


@dataclass(frozen=True)
class _SharedMemory:
    """A kernel's ring of stages, and what it holds besides. The headers assert that both suffice."""

    stage: int
    rest: int
    for_overlap: int = 0  # the part of `rest` that a kernel with one stage does without

    def total(self, stages: int) -> int:
        return self.rest + stages * self.stage - (self.for_overlap if stages == 1 else 0)

    def stages(self, limit: int) -> int:
        return next((count for count in range(MOST_STAGES, 0, -1) if self.total(count) <= limit), 0)


class _DeltaKernels(Implementation[Rule]):
    header: ClassVar[str]
    key_dims: ClassVar[tuple[int, ...]]
    copier_threads: ClassVar[int]
    fewest_stages: ClassVar[int]
    directions: ClassVar[int]  # in which it scans

    def tiles(self, matrix: Tensor) -> Tensor | TensorMap:
        """The kernel argument through which this tier copies tiles of `matrix`."""
        return matrix

    def workspace_for(self, records: int) -> dict[str, Type]:
        """The buffers that have a record for each chunk of each value head."""
        square = Type("bf16", (records * CHUNK, CHUNK))
        return {"gates": Type("f32", (records, GATE_VECTORS * CHUNK)), "inverses": square, "scores": square}

    def run_pass(self, inputs: Tensors, outputs: Tensors, workspace: _Scratch) -> list[Call]:
        raise NotImplementedError

    @property
    def takes_logits(self) -> bool:
        return len(self.inputs[-1].shape) == 1

    @property
    def tokens(self) -> int:
        return self.inputs[0].shape[0]

    @property
    def chunks(self) -> int:
        return ceil_div(self.tokens, CHUNK)

    @property
    def all_key_heads(self) -> int:
        return self.inputs[0].shape[1] // self.operator.key_dim

    @property
    def group(self) -> int:
        return self.inputs[3].shape[1] // self.all_key_heads

    @property
    def key_heads(self) -> int:
        """How many one pass takes. The heads go through in as few equal passes as fit the workspace."""
        each = sum(buffer.nbytes for buffer in self._workspace_of(self.group).values())
        most = min(self.all_key_heads, max(1, self.operator.workspace_bytes // each))
        return next(heads for heads in range(most, 0, -1) if self.all_key_heads % heads == 0)

    @property
    def slices(self) -> int:
        """The slices of value features that one pass scans."""
        return self.key_heads * self.group * self.operator.value_dim // SLICE

    @property
    def segment_length(self) -> int:
        """The chunks in a segment. It goes by all heads, so that the workspace's size changes no bit."""
        spread = self.target.multiprocessors * SLICE // self.inputs[2].shape[1]
        if not self.operator.in_segments or min(spread, self.chunks // _SHORTEST_SEGMENT) < _LEAST_SPREAD:
            return self.chunks
        return max(ceil_div(self.chunks, min(2 * spread, _MOST_SEGMENTS)), _SHORTEST_SEGMENT)

    @property
    def segments(self) -> int:
        return ceil_div(self.chunks, self.segment_length)

    def segment_workspace(self, heads: int) -> dict[str, Type]:
        """For each segment and value head: the transition, and what it leaves in each direction."""
        if self.segments == 1:
            return {}
        key_dim = self.operator.key_dim
        rows = {"transitions": key_dim} | dict.fromkeys(self.segment_ends, self.operator.value_dim)
        return {name: Type("f32", (self.segments * heads * count, key_dim)) for name, count in rows.items()}

    @property
    def segment_ends(self) -> tuple[str, ...]:
        """The buffers for what the segments leave, one for each direction."""
        return ("ends", "dends")[: self.directions]

    @property
    def key_tile_bytes(self) -> int:
        return CHUNK * self.operator.key_dim * 2

    @property
    def scan_memory(self) -> _SharedMemory:
        stage = 2 * self.key_tile_bytes + 3 * SQUARE_BYTES + KIB
        results = self.key_tile_bytes + SQUARE_BYTES
        return _SharedMemory(stage, 2 * results + KIB, for_overlap=results)

    @property
    def gradients_memory(self) -> _SharedMemory:
        stage = 2 * self.key_tile_bytes + 3 * SQUARE_BYTES + 2 * KIB
        dgates = ceil_div(min(self.group, GATE_BATCH), 2) * KIB
        return _SharedMemory(stage, 2 * self.key_tile_bytes + dgates + 5 * KIB)

    def obstacle(self) -> str | None:
        if self.inputs[0].dtype != "bf16":
            return "the delta rule's kernels take bf16"
        if self.operator.key_dim not in self.key_dims or self.operator.value_dim % SLICE:
            sizes = " or ".join(map(str, self.key_dims))
            return f"key heads must have {sizes} features, and value heads a multiple of {SLICE}"
        needed = max(memory.total(self.fewest_stages) for memory in (self.scan_memory, self.gradients_memory))
        if needed > self.target.shared_bytes:
            return f"needs {needed} bytes of shared memory"
        return None

    def workspace(self) -> Sequence[Type]:
        return list(self._workspace_of(self.key_heads * self.group).values())

    def _workspace_of(self, heads: int) -> dict[str, Type]:
        return self.workspace_for(self.chunks * heads) | self.segment_workspace(heads)

    def extra_traffic(self) -> int:
        """The segments' summaries read about a key and a value for each token, in each direction."""
        return self.directions * (self.inputs[1].nbytes + self.inputs[2].nbytes) if self.segments > 1 else 0

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        passes = self.all_key_heads // self.key_heads
        scratch = dict(zip(self._workspace_of(self.key_heads * self.group), workspace, strict=True))

        def share(matrix: Tensor, index: int) -> Tensor:
            width = matrix.shape[-1] // passes
            return matrix if matrix.dtype == "i32" else matrix.columns(index * width, (index + 1) * width)

        return [
            call
            for i in range(passes)
            for call in self.run_pass([share(x, i) for x in inputs], [share(x, i) for x in outputs], scratch)
        ]

    @property
    def shapes(self) -> dict[str, int]:
        return {"key_dim": self.operator.key_dim, "key_heads": self.key_heads, "group": self.group}

    def pipelined(self, function: str, threads: int, memory: _SharedMemory) -> Kernel:
        stages = memory.stages(self.target.shared_bytes)
        config = {**self.shapes, "value_dim": self.operator.value_dim, "stages": stages}
        return Kernel(self.header, f"delta::{function}", config, threads, memory.total(stages))

    def scan(self, function: str) -> Kernel:
        return self.pipelined(function, WARPGROUP_SIZE + self.copier_threads, self.scan_memory)

    def scan_calls(self, function: str, workspace: _Scratch, **operands: Tensor | TensorMap) -> list[Call]:
        """The launches of a scan. `function` follows "scan_" in the name of the kernel for a whole row."""
        if self.segments == 1:
            scan = self.scan(f"scan_{function}")
            return [scan.launch((self.slices, self.directions), **operands, tokens=self.tokens)]
        transitions, length = workspace["transitions"], self.segment_length
        ends = {name: workspace[name] for name in self.segment_ends}
        key_dim, heads = self.operator.key_dim, self.key_heads * self.group
        summariser, reads = _SUMMARISERS[function]
        summarise = self.scan(summariser).launch(
            (self.directions * self.slices + heads * key_dim // SLICE, self.segments),
            **{name: operands[name] for name in reads},
            transitions=transitions,
            **ends,
            tokens=self.tokens,
            length=length,
        )
        config = {**self.shapes, "value_dim": self.operator.value_dim, "rows": _CHAINED_ROWS}
        header, shared_bytes = "common/delta_segments.cuh", _CHAINED_ROWS * key_dim * 4
        chain = Kernel(header, "delta::chain_segments", config, key_dim, shared_bytes).launch(
            (self.slices * SLICE // _CHAINED_ROWS, self.directions),
            transitions=transitions,
            ends=ends["ends"],
            dends=ends.get("dends", ends["ends"]),  # a grid of one direction leaves it alone
            segments=self.segments,
        )
        resume = self.scan(f"resume_{function}").launch(
            (self.slices, self.segments, self.directions),
            **operands,
            tokens=self.tokens,
            **ends,
            length=length,
        )
        return [summarise, chain, resume]

    def gate_arguments(self, inputs: Tensors) -> dict[str, Tensor]:
        if not self.takes_logits:
            return {"beta": inputs[3], "g": inputs[4]}
        return {"b": inputs[3], "a": inputs[4], "a_log": inputs[-2], "dt_bias": inputs[-1]}

    def prepare(self, inputs: Tensors, workspace: _Scratch, lowest_beta: float) -> Call:
        operands = self.operator.named(inputs)
        shared_bytes = (51 + 2 * ceil_div(self.group, 4)) * KIB
        kernel = Kernel(
            "common/delta_prepare.cuh",
            "delta::prepare",
            self.shapes,
            WARPGROUP_SIZE,
            shared_bytes,
            min_blocks=4,
        )
        return kernel.launch(
            self.chunks * self.key_heads,
            **{name: operands[name] for name in ("q", "k", "documents")},
            **{name: workspace[name] for name in ("gates", "inverses", "scores")},
            tokens=self.tokens,
            lowest_beta=lowest_beta,
            **self.gate_arguments(inputs),
        )


class _Forward(_DeltaKernels[DeltaRule]):
    directions = 1

    def run_pass(self, inputs: Tensors, outputs: Tensors, workspace: _Scratch) -> list[Call]:
        q, k, v, out = map(self.tiles, (*inputs[:3], *outputs))
        inverses, scores = self.tiles(workspace["inverses"]), self.tiles(workspace["scores"])
        gates = workspace["gates"]
        scan = self.scan_calls(
            "outputs", workspace, q=q, k=k, v=v, inverses=inverses, scores=scores, gates=gates, out=out
        )
        return [self.prepare(inputs, workspace, 0.0), *scan]


class _Grad(_DeltaKernels[DeltaRuleGrad]):
    directions = 2

    @property
    def sums_weight_gradients(self) -> bool:
        return self.takes_logits and not self.operator.frozen

    def workspace_for(self, records: int) -> dict[str, Type]:
        rows = records * self.operator.value_dim
        states = Type("bf16", (rows, self.operator.key_dim))
        own = {"errors": Type("bf16", (rows, SLICE)), "states": states, "dstates": states}
        if self.sums_weight_gradients:
            own["partial_sums"] = Type("f32", (STRIPS * self.chunks, 2 * records // self.chunks))
        return super().workspace_for(records) | own

    def gate_gradient_arguments(
        self, inputs: Tensors, outputs: Tensors, workspace: _Scratch
    ) -> dict[str, Tensor]:
        if not self.takes_logits:
            return {"dbeta": outputs[3], "dg": outputs[4]}
        heads, parts = inputs[3].shape[1], [no_sums(inputs[0])] * 2
        if self.sums_weight_gradients:
            parts = [workspace["partial_sums"].columns(first, first + heads) for first in (0, heads)]
        return {
            "db": outputs[3],
            "da": outputs[4],
            **self.gate_arguments(inputs),
            "da_log_parts": parts[0],
            "ddt_bias_parts": parts[1],
        }

    def run_pass(self, inputs: Tensors, outputs: Tensors, workspace: _Scratch) -> list[Call]:
        q, k, v, dout, dq, dk, dv = map(self.tiles, (*inputs[:3], inputs[6], *outputs[:3]))
        inverses, scores, errors, states, dstates = (
            self.tiles(workspace[name]) for name in ("inverses", "scores", "errors", "states", "dstates")
        )
        scans = self.scan_calls(
            "both_ways",
            workspace,
            q=q,
            k=k,
            v=v,
            dout=dout,
            inverses=inverses,
            scores=scores,
            gates=workspace["gates"],
            errors=errors,
            states=states,
            dv=dv,
            dstates=dstates,
        )
        kernel = self.pipelined("gradients", 2 * WARPGROUP_SIZE, self.gradients_memory)
        gradients = replace(kernel, config={**kernel.config, "frozen": self.operator.frozen}).launch(
            self.chunks * self.key_heads,
            q=q,
            k=k,
            dout=dout,
            dv=dv,
            errors=errors,
            states=states,
            dstates=dstates,
            gates=workspace["gates"],
            documents=inputs[5],
            dq=dq,
            dk=dk,
            tokens=self.tokens,
            **self.gate_gradient_arguments(inputs, outputs, workspace),
        )
        sums = [sum_strips(workspace["partial_sums"], *outputs[5:])] if self.sums_weight_gradients else []
        return [self.prepare(inputs, workspace, LOWEST_BETA), *scans, gradients, *sums]


class _Portable(_DeltaKernels[Rule]):
    header = "portable/delta_rule.cuh"
    key_dims = (64, 128)
    copier_threads = WARPGROUP_SIZE
    fewest_stages = 1


@implements(DeltaRule)
class PortableDeltaRule(_Portable[DeltaRule], _Forward):
    pass


@implements(DeltaRuleGrad)
class PortableDeltaRuleGrad(_Portable[DeltaRuleGrad], _Grad):
    pass


class _Hopper(_DeltaKernels[Rule]):
    tier = "sm90"
    header = "sm90/delta_rule.cuh"
    key_dims = (128,)
    copier_threads = 64
    fewest_stages = 2

    def obstacle(self) -> str | None:
        return hopper_obstacle(self.target) or super().obstacle()

    def tiles(self, matrix: Tensor) -> TensorMap:
        return tile_map(matrix, CHUNK, SLICE)


@implements(DeltaRule)
class HopperDeltaRule(_Hopper[DeltaRule], _Forward):
    pass


@implements(DeltaRuleGrad)
class HopperDeltaRuleGrad(_Hopper[DeltaRuleGrad], _Grad):
    pass
