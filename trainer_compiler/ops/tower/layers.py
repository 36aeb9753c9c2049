"""What lies between a vision transformer's matmuls. The tower is frozen, so none has a gradient rule.

A matmul's bias joins the step after it, so that a value is rounded no more often than in transformers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.launch.column_groups import GroupTuning
from trainer_compiler.ops.launch.implementation import implements
from trainer_compiler.ops.launch.row_kernel import RowKernel
from trainer_runtime.program import TRIAL_TOKENS

HEADER = "portable/tower.cuh"


def check_columns(x: Type, *vectors: Type) -> None:
    fit = len(x.shape) == 2 and all(vector == Type(x.dtype, x.shape[1:]) for vector in vectors)
    require(fit, "takes a matrix, and weights for each of its columns")


@dataclass(frozen=True)
class LayerNorm(Operator, name="layer_norm"):
    """(x [T, n], weight [n], bias [n]) -> each row standardised, times the weight, plus the bias.

    Each run of `joined` rows of the result lies side by side, as one row.
    """

    operands = ("x", "weight", "bias")

    eps: float
    joined: int = 1

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, weight, bias = inputs
        check_columns(x, weight, bias)
        require(x.shape[0] % self.joined == 0, f"takes whole runs of {self.joined} rows")
        return (Type(x.dtype, (x.shape[0] // self.joined, x.shape[1] * self.joined)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, weight, bias = inputs
        centred = x - x.mean(1, keepdims=True)
        deviation = np.sqrt(np.square(centred).mean(1, keepdims=True) + self.eps)
        return ((centred / deviation * weight + bias).reshape(len(x) // self.joined, -1),)

    def trial_window(self, whole: Whole) -> Window:
        x, *weights = whole.inputs
        return Window(self, (x.leading(TRIAL_TOKENS - TRIAL_TOKENS % self.joined), *weights))


@dataclass(frozen=True)
class BiasGelu(Operator, name="bias_gelu"):
    """(x [T, n], bias [n]) -> GELU(x + bias), by erf or by the approximation with tanh."""

    operands = ("x", "bias")
    may_overwrite = ((0, 0),)

    by_tanh: bool

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        check_columns(*inputs)
        return inputs[:1]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x = inputs[0] + inputs[1]
        if self.by_tanh:
            sign = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
        else:
            sign = np.vectorize(math.erf, [x.dtype])(x / math.sqrt(2))
        return (0.5 * x * (1 + sign),)


@dataclass(frozen=True)
class BiasResidual(Operator, name="bias_residual"):
    """(x [T, n], bias [n], residual [T, n]) -> x + bias + residual."""

    operands = ("x", "bias", "residual")
    may_overwrite = ((0, 2), (0, 0))

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, bias, residual = inputs
        check_columns(x, bias)
        require(residual == x, "the residual must have the type of x")
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, bias, residual = inputs
        return (x + bias + residual,)


@implements(LayerNorm, BiasGelu, BiasResidual)
class PortableLayer(RowKernel[Operator]):
    header = HEADER
    tuning = GroupTuning(vectors=2, depth=2, resident_threads=768, steps=1)
