"""SwiGLU and its derivative between fp8 matmuls, on GPUs where they are not those matmuls' epilogues.

Each writes its results in just the forms that are read, so a result that only fp8 matmuls take never exists
in bf16.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeVar

import numpy as np

from trainer_compiler.ir import Node, Operator, Type, Whole, Window, require
from trainer_compiler.ops.fp8.compressed import GROUP, compressed_in_order, decompressed_in_order
from trainer_compiler.ops.fp8.quantise import Quantise, size_obstacle
from trainer_compiler.ops.fp8.scales import Along, Scales, ScalesKernel, rounded, scales_type
from trainer_compiler.ops.fp8.sums import ReadsSums
from trainer_compiler.ops.launch.column_groups import BLOCK_THREADS, WARP_SIZE, require_aligned
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
    round_up,
)
from trainer_compiler.ops.pointwise import FUNCTIONS
from trainer_runtime.program import TRIAL_TOKENS, Zero
from trainer_runtime.tensor import DType, Tensor

Form = Literal["bf16", "compressed", "scales", "e4m3"]
# A matrix's name, the form in which it is written, and for scales or E4M3 what each scale covers.
Result = tuple[str, Form, Along | None]
# As in portable/fp8_swiglu.cuh.
_HEADER, _TILE, _BAND = "portable/fp8_swiglu.cuh", 64, 32


def _forms(name: str, *ways: Along) -> tuple[Result, ...]:
    forms: tuple[Form, ...] = "scales", "e4m3"
    return (name, "bf16", None), *((name, form, along) for form in forms for along in ways)


@dataclass(frozen=True)
class Casting(Operator):
    """Computes matrices, and writes them in the forms that `results` lists. A copy comes with its scales."""

    offered: ClassVar[tuple[Result, ...]]

    results: tuple[Result, ...]

    def matrix_types(self, inputs: Sequence[Type]) -> dict[str, Type]:
        raise NotImplementedError

    def matrices(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require({*self.results} <= {*self.offered}, "cannot write those results")
        matrices = self.matrix_types(inputs)
        return [_type_of(matrices[name], form, along) for name, form, along in self.results]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        matrices = {name: rounded(matrix, "bf16") for name, matrix in self.matrices(inputs).items()}
        return [_cast(matrices[name], form, along) for name, form, along in self.results]

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        read = [result for index, result in enumerate(self.results) if index not in unread]
        needed = {*read, *((name, "scales", along) for name, form, along in read if form == "e4m3")}
        kept = {it: value for it, value in zip(self.results, node.outputs, strict=True) if it in needed}
        return replace(node, operator=replace(self, results=tuple(kept)), outputs=tuple(kept.values()))

    def trial_window(self, whole: Whole) -> Window:
        """Compares the first rows of the results that do not depend on every row, if there are any."""
        local = {it: out for it, out in zip(self.results, whole.outputs, strict=True) if it[2] != "columns"}
        if not local:
            return Window(self, whole.inputs, whole.outputs)
        ins = [tensor.leading(TRIAL_TOKENS) for tensor in whole.inputs]
        outs = [tensor.leading(TRIAL_TOKENS) for tensor in local.values()]
        return Window(replace(self, results=tuple(local)), ins, outs)


def _type_of(matrix: Type, form: Form, along: Along | None) -> Type:
    if along is None:
        return replace(matrix, dtype="u8") if form == "compressed" else matrix
    scales = scales_type(matrix, along)
    return scales if form == "scales" else Quantise((along,)).infer([matrix, scales])[0]


def _cast(matrix: np.ndarray, form: Form, along: Along | None) -> np.ndarray:
    if along is None:
        return compressed_in_order(matrix) if form == "compressed" else matrix
    (scales,) = Scales((along,)).reference([matrix])
    return scales if form == "scales" else Quantise((along,)).reference([matrix, scales])[0]


@dataclass(frozen=True)
class CastingSwiglu(ReadsSums, Casting, name="casting_swiglu"):
    """(gate_up [T, 2F]) -> forms of hidden = silu(gate) * up [T, F], and of gate_up for the backward pass."""

    offered = (*_forms("hidden", "rows"), ("gate_up", "compressed", None))

    def matrix_types(self, inputs: Sequence[Type]) -> dict[str, Type]:
        (gate_up,) = inputs
        rows, width = gate_up.shape
        require(width % 2 == 0, "takes the gate beside up")
        return {"hidden": replace(gate_up, shape=(rows, width // 2)), "gate_up": gate_up}

    def matrices(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        gate, up = np.hsplit(inputs[0], 2)
        return {"hidden": FUNCTIONS["silu"](gate) * up, "gate_up": inputs[0]}


@dataclass(frozen=True)
class CastingSwigluGrad(ReadsSums, Casting, name="casting_swiglu_grad"):
    """(dhidden [T, F], gate_up [T, 2F], compressed or not) -> forms of dgate_up, and of hidden again."""

    offered = (*_forms("dgate_up", "rows", "columns"), *_forms("hidden", "columns"))

    @property
    def writes_copies(self) -> bool:
        return any(form == "e4m3" for _, form, _ in self.results)

    def matrix_types(self, inputs: Sequence[Type]) -> dict[str, Type]:
        dhidden, gate_up = inputs
        both = replace(dhidden, shape=(dhidden.shape[0], 2 * dhidden.shape[1]))
        require(gate_up in (both, replace(both, dtype="u8")), "takes a gate and an up for each column")
        return {"dgate_up": both, "hidden": dhidden}

    def matrices(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        dhidden, gate_up = inputs
        gate, up = np.hsplit(decompressed_in_order(gate_up) if gate_up.dtype == np.uint8 else gate_up, 2)
        silu, dgate = FUNCTIONS["silu"](gate), FUNCTIONS["silu_grad"](dhidden * up, gate)
        return {"dgate_up": np.hstack([dgate, dhidden * silu]), "hidden": silu * up}

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        """A matrix may take the place of the input of its type, unless copies need the inputs again."""
        outputs = () if self.writes_copies else self.infer(inputs)
        return [(i, j) for i, output in enumerate(outputs) for j in (0, 1) if output == inputs[j]]


_Operator = TypeVar("_Operator", CastingSwiglu, CastingSwigluGrad)


class _CastingKernels(Implementation[_Operator]):
    @property
    def hidden(self) -> Type:
        return self.operator.matrix_types(self.operator.parted(self.inputs)[0])["hidden"]

    def obstacle(self) -> str | None:
        return size_obstacle(*self.hidden.shape) if self.hidden.dtype == "bf16" else "takes bf16"

    def config(self, *forms: Form) -> dict[str, int]:
        """Says which of the results in these forms are written."""
        offered = (it for it in self.operator.offered if it[1] in forms)
        return {"pending": self.operator.pending} | {_name(it): it in self.operator.results for it in offered}

    def results(self, outputs: Tensors, *forms: Form) -> dict[str, Tensor]:
        """An argument for each result in these forms. Any bytes will do for one that is not written."""
        written = dict(zip(self.operator.results, outputs, strict=True))
        dtypes: dict[Form, DType] = {"bf16": "bf16", "compressed": "u8", "scales": "f32", "e4m3": "e4m3"}
        return {
            _name(it): written.get(it)
            or replace(outputs[0], dtype=dtypes[it[1]], shape=(1,) if it[1] == "scales" else (1, 1), pitch=1)
            for it in self.operator.offered
            if it[1] in forms
        }


def _name(result: Result) -> str:
    return "_".join(filter(None, result))


@implements(CastingSwiglu)
class _PortableSwiglu(_CastingKernels[CastingSwiglu]):
    """A block takes a row, and holds it in shared memory until it knows the row's scale."""

    @property
    def shared_bytes(self) -> int:
        return 2 * self.hidden.shape[1] if ("hidden", "e4m3", "rows") in self.operator.results else 0

    def obstacle(self) -> str | None:
        fits = self.shared_bytes < self.target.shared_bytes // 2
        return super().obstacle() if fits else f"needs {self.shared_bytes} bytes of shared memory for a row"

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        require_aligned(*(tensor for tensor in (*inputs, *outputs) if len(tensor.shape) == 2))
        rows, width = self.hidden.shape
        groups = width // GROUP
        threads = round_up(ceil_div(groups, ceil_div(groups, BLOCK_THREADS)), WARP_SIZE)
        forms: tuple[Form, ...] = "bf16", "scales", "e4m3", "compressed"
        config = {"width": width, **self.config(*forms)}
        kernel = Kernel(_HEADER, "swiglu::forward", config, threads, self.shared_bytes, min_blocks=4)
        pending = self.operator.pending_arguments(inputs)
        return [kernel.launch(rows, gate_up=inputs[0], **pending, **self.results(outputs, *forms))]


@implements(CastingSwigluGrad)
class _PortableSwigluGrad(_CastingKernels[CastingSwigluGrad], ScalesKernel[CastingSwigluGrad]):
    """One kernel finds the scales. Another derives the values again, which costs less than storing them."""

    def extra_traffic(self) -> int:
        return sum(type.nbytes for type in self.inputs) if self.operator.writes_copies else 0

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        require_aligned(*(tensor for tensor in (*inputs, *outputs) if len(tensor.shape) == 2))
        rows, columns = self.hidden.shape
        operands = {"dhidden": inputs[0], "gate_up": inputs[1], **self.operator.pending_arguments(inputs)}
        grid, batches = self.scan_grid()
        scan = Kernel(_HEADER, "swiglu::backward", self.config("bf16", "scales"), self.threads, min_blocks=4)
        scales = (out for it, out in zip(self.operator.results, outputs, strict=True) if it[1] == "scales")
        found = self.results(outputs, "bf16", "scales")
        calls: list[Call] = [
            *map(Zero, scales),
            scan.launch(grid, **operands, **found, rows=rows, columns=columns, batches=batches),
        ]
        if self.operator.writes_copies:
            cast = Kernel(_HEADER, "swiglu::quantise_backward", self.config("e4m3"), 128, min_blocks=4)
            down, copies = ceil_div(rows, _TILE), self.results(outputs, "scales", "e4m3")
            tiles = min(down, _BAND), ceil_div(columns, _TILE), ceil_div(down, _BAND)
            calls.append(cast.launch(tiles, **operands, **copies, rows=rows, columns=columns))
        return calls
