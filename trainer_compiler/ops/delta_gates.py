"""Gated DeltaNet's write strength and log-decay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, require, wide


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-_softplus(-x))


@dataclass(frozen=True)
class DeltaGates(Operator):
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

    def gradient(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        dbeta, dg = gradients
        assert dbeta is not None
        assert dg is not None
        return builder.apply(DeltaGatesBackward(), *node.inputs, dbeta, dg)


@dataclass(frozen=True)
class DeltaGatesBackward(Operator):
    """(ba, a_log, dt_bias, dbeta, dg) -> (dba, da_log, ddt_bias)."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        ba, a_log, dt_bias, dbeta, dg = inputs
        require((dbeta, dg) == DeltaGates().infer(inputs[:3]), "the gradients must have the gates' types")
        return ba, a_log.widened(), dt_bias.widened()

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        ba, a_log, dt_bias, dbeta, dg = inputs
        b, a = np.split(ba, 2, axis=1)
        dsoftplus = -np.exp(a_log) * dg
        db, da = dbeta * _sigmoid(b) * _sigmoid(-b), dsoftplus * _sigmoid(a + dt_bias)
        da_log = (dsoftplus * _softplus(a + dt_bias)).sum(axis=0, dtype=np.float64)
        ddt_bias = da.sum(axis=0, dtype=np.float64)
        return np.hstack([db, da]), da_log.astype(ba.dtype), ddt_bias.astype(ba.dtype)
