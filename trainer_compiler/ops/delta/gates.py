"""Gated DeltaNet's write strength and log-decay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, require, wide
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Op,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.small_weights import SumsWeightGradients, no_sums
from trainer_runtime.tensor import Tensor

HEADER = "portable/delta_gates.cuh"
THREADS = 256


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-_softplus(-x))


@dataclass(frozen=True)
class DeltaGates(Operator, name="delta_gates"):
    """([b | a][T, 2 * heads], a_log, dt_bias) -> (sigmoid(b), -exp(a_log) * softplus(a + dt_bias))."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        ba, a_log, dt_bias = inputs
        require(len(ba.shape) == 2 and ba.shape[1] % 2 == 0, "takes b and a side by side")
        tokens, heads = ba.shape[0], ba.shape[1] // 2
        require(a_log == dt_bias == Type(ba.dtype, (heads,)), "needs an a_log and a dt_bias per head")
        gate = Type(wide(ba.dtype), (tokens, heads))
        return gate, gate

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        ba, a_log, dt_bias = inputs
        b, a = np.split(ba, 2, axis=1)
        return _sigmoid(b), -np.exp(a_log) * _softplus(a + dt_bias)

    def backward(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        dbeta, dg = gradients
        assert dbeta is not None
        assert dg is not None
        return builder.apply(DeltaGatesGrad(), *node.inputs, dbeta, dg)


@dataclass(frozen=True)
class DeltaGatesGrad(SumsWeightGradients, name="delta_gates_backward"):
    """(ba, a_log, dt_bias, dbeta, dg) -> (dba, da_log, ddt_bias)."""

    weight_gradients = (1, 2)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        ba, a_log, dt_bias, dbeta, dg = inputs
        require((dbeta, dg) == DeltaGates().infer(inputs[:3]), "the gradients must have the gates' types")
        return self.kept(ba, a_log.widened(), dt_bias.widened())

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        ba, a_log, dt_bias, dbeta, dg = inputs
        b, a = np.split(ba, 2, axis=1)
        dsoftplus = -np.exp(a_log) * dg
        db, da = dbeta * _sigmoid(b) * _sigmoid(-b), dsoftplus * _sigmoid(a + dt_bias)
        da_log = (dsoftplus * _softplus(a + dt_bias)).sum(axis=0, dtype=np.float64)
        ddt_bias = da.sum(axis=0, dtype=np.float64)
        return self.kept(np.hstack([db, da]), da_log.astype(ba.dtype), ddt_bias.astype(ba.dtype))


def sum_strips(partial_sums: Tensor, da_log: Tensor, ddt_bias: Tensor) -> Call:
    """Adds up the rows of [da_log | ddt_bias]'s partial sums."""
    strips, columns = partial_sums.shape
    return Kernel(HEADER, "delta_gates::sum_strips", {"heads": da_log.size}, THREADS).launch(
        columns, partial_sums=partial_sums, da_log=da_log, ddt_bias=ddt_bias, strips=strips
    )


class _PortableGates(Implementation[Op]):
    strip: int  # tokens per thread

    def obstacle(self) -> str | None:
        return None if self.inputs[0].dtype == "bf16" else "the gates take bf16"

    def config(self) -> dict[str, int]:
        return {"heads": self.inputs[1].size, "strip": self.strip}

    @property
    def strips(self) -> int:
        return ceil_div(self.inputs[0].shape[0], self.strip)

    def walk(self, function: str, **arguments: Tensor) -> Call:
        kernel = Kernel(HEADER, f"delta_gates::{function}", self.config(), THREADS)
        tokens, heads = self.inputs[0].shape[0], self.inputs[1].size
        return kernel.launch_threads(self.strips * heads, **arguments, tokens=tokens)


@implements(DeltaGates)
class PortableDeltaGates(_PortableGates[DeltaGates]):
    strip = 8

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (ba, a_log, dt_bias), (beta, g) = inputs, outputs
        return [self.walk("forward", ba=ba, a_log=a_log, dt_bias=dt_bias, beta=beta, g=g)]


@implements(DeltaGatesGrad)
class PortableDeltaGatesGrad(_PortableGates[DeltaGatesGrad]):
    strip = 16

    def config(self) -> dict[str, int]:
        return super().config() | {"frozen": self.operator.frozen}

    def workspace(self) -> Sequence[Type]:
        return () if self.operator.frozen else (Type("f32", (self.strips, self.inputs[0].shape[1])),)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        ba, a_log, dt_bias, dbeta, dg = inputs
        operands = {"ba": ba, "a_log": a_log, "dt_bias": dt_bias, "dbeta": dbeta, "dg": dg, "dba": outputs[0]}
        if self.operator.frozen:
            return [self.walk("backward", **operands, partial_sums=no_sums(ba))]
        (_, da_log, ddt_bias), (partial_sums,) = outputs, workspace
        return [
            self.walk("backward", **operands, partial_sums=partial_sums),
            sum_strips(partial_sums, da_log, ddt_bias),
        ]
