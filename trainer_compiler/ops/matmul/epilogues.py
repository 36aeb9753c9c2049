"""What becomes of a matmul's sums before they leave the multiprocessor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from trainer_compiler.ir import Component, Type, require, wide
from trainer_compiler.ops.fp8.compressed import STRIP, compressed, decompressed
from trainer_compiler.ops.fp8.scales import Found
from trainer_compiler.ops.launch.hopper import staging_map
from trainer_compiler.ops.launch.implementation import Arguments, Tensors
from trainer_compiler.ops.matmul.layout import Axes
from trainer_compiler.ops.pointwise import sigmoid
from trainer_runtime.program import TensorMap
from trainer_runtime.tensor import Tensor

Rounding = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Epilogue(Component):
    """Turns a matmul's sums into its results. The first is always written, and a second only if kept."""

    prefix: ClassVar[str] = ""  # of the matmul's name
    offered: ClassVar[Found] = ()  # the scales of its results that it can find

    @property
    def axes(self) -> Axes:
        raise NotImplementedError

    @property
    def overwrites(self) -> str | None:
        """The operand whose bytes the first result may take."""
        return None

    @property
    def comparable(self) -> Epilogue:
        """The epilogue without a result that rounding may tip, which a trial cannot compare."""
        return self

    def infer(self, sums: Type, operands: Mapping[str, Type]) -> Sequence[Type]:
        raise NotImplementedError

    def reference(
        self, sums: np.ndarray, operands: Mapping[str, np.ndarray], rounded: Rounding
    ) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def without_second_result(self) -> Epilogue:
        return self

    def config(self, operands: Mapping[str, Tensor]) -> dict[str, bool]:
        """The fields of the kernel's `Config`."""
        raise NotImplementedError

    def arguments(self, operands: Mapping[str, Tensor], results: Tensors) -> Arguments:
        """The Hopper kernel's arguments."""
        raise NotImplementedError


@dataclass(frozen=True)
class Store(Epilogue, kind="store"):
    """-> the sums, plus an optional `addend`, rounded once."""

    # It overwrites nothing: in place, cuBLASLt rounds before it adds, so the bits would depend on the plan.

    @property
    def axes(self) -> Axes:
        return {"addend": ("rows", "columns")}

    def infer(self, sums: Type, operands: Mapping[str, Type]) -> Sequence[Type]:
        require(operands.get("addend", sums) == sums, "the addend must have the result's type")
        return (sums,)

    def reference(
        self, sums: np.ndarray, operands: Mapping[str, np.ndarray], rounded: Rounding
    ) -> Sequence[np.ndarray]:
        return (sums + operands["addend"] if "addend" in operands else sums,)

    def config(self, operands: Mapping[str, Tensor]) -> dict[str, bool]:
        return {"add": "addend" in operands}

    def arguments(self, operands: Mapping[str, Tensor], results: Tensors) -> Arguments:
        return {"addend": staging_map(operands.get("addend", results[0])), "out": staging_map(results[0])}


@dataclass(frozen=True)
class StoreWide(Store, kind="store_wide"):
    """-> the same in fp32, for a weight's gradient."""

    @property
    def overwrites(self) -> str | None:
        return "addend"

    def infer(self, sums: Type, operands: Mapping[str, Type]) -> Sequence[Type]:
        return super().infer(sums.widened(), operands)

    def arguments(self, operands: Mapping[str, Tensor], results: Tensors) -> Arguments:
        return {"out": staging_map(results[0])}  # which holds any addend already


@dataclass(frozen=True)
class _Gated(Epilogue):
    """What the SwiGLU epilogues share. With `weighted`, hidden is multiplied by an operand `row_weights`."""

    weighted: bool = field(default=False, kw_only=True)
    compressed: bool = field(default=False, kw_only=True)  # whether gate_up is kept at a byte a value

    @property
    def axes(self) -> Axes:
        return {"row_weights": ("rows",)} if self.weighted else {}

    def weights_type(self, sums: Type, operands: Mapping[str, Type]) -> list[Type]:
        expected = [Type(wide(sums.dtype), sums.shape[:1])] * self.weighted
        require(all(operands["row_weights"] == it for it in expected), "takes a weight for each row")
        return expected

    def kept_type(self, gate_up: Type) -> Type:
        require(not self.compressed or gate_up.shape[1] % (2 * STRIP) == 0, "compresses whole strips")
        return replace(gate_up, dtype="u8") if self.compressed else gate_up

    def kept_maps(self, gate_up: Tensor) -> tuple[TensorMap, TensorMap]:
        return (staging_map(gate_up), staging_map(gate_up)) if self.compressed else _halves(gate_up)

    def config(self, operands: Mapping[str, Tensor]) -> dict[str, bool]:
        return {"weighted": self.weighted, "compressed": self.compressed}

    def weighed(self, values: np.ndarray, operands: Mapping[str, np.ndarray]) -> np.ndarray:
        return values * operands["row_weights"][:, None] if self.weighted else values


@dataclass(frozen=True)
class Swiglu(_Gated, kind="swiglu"):
    """The sums are gate_up [T, 2F] -> (hidden = silu(gate) * up [T, F][, gate_up]).

    Kernels round gate and up first, whether or not they are kept, so both variants give the same bits.
    """

    prefix = "swiglu_"
    offered = ((0, "rows"), (0, "columns"))

    keep_gate_up: bool

    @property
    def comparable(self) -> Epilogue:
        return self.without_second_result() if self.compressed else self

    def infer(self, sums: Type, operands: Mapping[str, Type]) -> Sequence[Type]:
        rows, width = sums.shape
        require(width % 2 == 0, "takes the gate's rows above up's")
        self.weights_type(sums, operands)
        return (replace(sums, shape=(rows, width // 2)), self.kept_type(sums))[: 1 + self.keep_gate_up]

    def reference(
        self, sums: np.ndarray, operands: Mapping[str, np.ndarray], rounded: Rounding
    ) -> Sequence[np.ndarray]:
        gate_up = rounded(sums)
        gate, up = np.hsplit(gate_up, 2)
        kept = compressed(gate_up) if self.compressed else gate_up
        return (self.weighed(gate * sigmoid(gate) * up, operands), kept)[: 1 + self.keep_gate_up]

    def without_second_result(self) -> Epilogue:
        return replace(self, keep_gate_up=False, compressed=False)

    def config(self, operands: Mapping[str, Tensor]) -> dict[str, bool]:
        return {"keep_gate_up": self.keep_gate_up, **super().config(operands)}

    def arguments(self, operands: Mapping[str, Tensor], results: Tensors) -> Arguments:
        hidden = staging_map(results[0])
        gate, up = self.kept_maps(results[1]) if self.keep_gate_up else (hidden, hidden)
        return {"width": results[0].shape[1], "hidden": hidden, "gate": gate, "up": up}


@dataclass(frozen=True)
class SwigluGrad(_Gated, kind="swiglu_grad"):
    """The sums are the gradient of hidden [T, F]. With `gate_up` -> (dgate_up[, hidden][, drow_weights]).

    `hidden` is the forward pass's again, for the down projection's weight gradient.
    """

    prefix = "swiglu_grad_"
    offered = ((0, "rows"), (0, "columns"), (1, "columns"))

    keep_hidden: bool

    @property
    def overwrites(self) -> str | None:
        return None if self.compressed else "gate_up"

    @property
    def axes(self) -> Axes:
        return {"gate_up": ("rows", None), **super().axes}

    def infer(self, sums: Type, operands: Mapping[str, Type]) -> Sequence[Type]:
        gate_up = replace(sums, shape=(sums.shape[0], 2 * sums.shape[1]))
        require(operands.get("gate_up") == self.kept_type(gate_up), "takes a gate and an up for each column")
        return (gate_up, *[sums] * self.keep_hidden, *self.weights_type(sums, operands))

    def reference(
        self, sums: np.ndarray, operands: Mapping[str, np.ndarray], rounded: Rounding
    ) -> Sequence[np.ndarray]:
        gate_up = decompressed(operands["gate_up"]) if self.compressed else operands["gate_up"]
        given, (gate, up) = rounded(sums), np.hsplit(gate_up, 2)
        dhidden, s = self.weighed(given, operands), sigmoid(gate)
        silu = gate * s
        results = [np.hstack([dhidden * up * (s + silu * (1 - s)), dhidden * silu])]
        if self.keep_hidden:
            results.append(self.weighed(silu * up, operands))
        return [*results, (given * silu * up).sum(axis=1)] if self.weighted else results

    def without_second_result(self) -> Epilogue:
        return replace(self, keep_hidden=False)

    def config(self, operands: Mapping[str, Tensor]) -> dict[str, bool]:
        return {"keep_hidden": self.keep_hidden, **super().config(operands)}

    def arguments(self, operands: Mapping[str, Tensor], results: Tensors) -> Arguments:
        (gate, up), (dgate, dup) = self.kept_maps(operands["gate_up"]), _halves(results[0])
        hidden = staging_map(results[1 if self.keep_hidden else 0])
        return {"gate": gate, "up": up, "dgate": dgate, "dup": dup, "hidden": hidden}


def unrounded(values: np.ndarray) -> np.ndarray:
    return values


def _halves(gate_up: Tensor) -> tuple[TensorMap, TensorMap]:
    """A map for each half, so that a ragged last tile of the gate stops short of `up`."""
    width = gate_up.shape[1] // 2
    return staging_map(gate_up.columns(0, width)), staging_map(gate_up.columns(width, 2 * width))
