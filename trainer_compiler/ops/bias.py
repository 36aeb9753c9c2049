"""A bias that is added to every token's features, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require
from trainer_compiler.ops.launch.column_groups import GroupTuning, sum_columns
from trainer_compiler.ops.launch.implementation import Call, Tensors, implements
from trainer_compiler.ops.launch.row_kernel import RowKernel

_HEADER = "portable/bias.cuh"


@dataclass(frozen=True)
class AddBias(Operator, name="add_bias"):
    """(x [T, n], bias [n]) -> x + bias."""

    operands = ("x", "bias")
    may_overwrite = ((0, 0),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, bias = inputs
        require(len(x.shape) == 2 and bias == Type(x.dtype, x.shape[1:]), "takes a bias for each column")
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, bias = inputs
        return (x + bias,)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return dy, builder(AddBiasGrad(), dy)


@dataclass(frozen=True)
class AddBiasGrad(Operator, name="add_bias_grad"):
    """(dy [T, n]) -> dbias [n], the sum over the tokens."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (dy,) = inputs
        require(len(dy.shape) == 2, "takes a matrix")
        return (Type(dy.dtype, dy.shape[1:]).widened(),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (dy,) = inputs
        return (dy.sum(axis=0, dtype=np.float64).astype(dy.dtype),)


@implements(AddBias)
class PortableAddBias(RowKernel[AddBias]):
    header, result = _HEADER, "y"


@implements(AddBiasGrad)
class PortableAddBiasGrad(RowKernel[AddBiasGrad]):
    tuning = GroupTuning(vectors=2, depth=2, resident_threads=1024, steps=64)

    def workspace(self) -> Sequence[Type]:
        return (Type("f32", (self.rows.blocks, self.rows.width)),)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        by_block = self.rows.launch(_HEADER, "add_bias_grad", {}, dy=inputs[0], partial_dbias=workspace[0])
        return [by_block, sum_columns(workspace[0], outputs[0])]
