"""SwiGLU times a weight for each row: the router's, or the gate of a shared expert.

The weight is applied before an expert's last matmul, so that no expert's output is kept for its gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require, wide
from trainer_compiler.ops.launch.column_groups import WARP_SIZE, require_aligned, vector_obstacle
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements
from trainer_compiler.ops.matmul.epilogues import Swiglu, SwigluGrad, unrounded
from trainer_compiler.ops.pointwise import sigmoid

HEADER = "portable/weighted_swiglu.cuh"
_FORWARD, _BACKWARD = Swiglu(False, weighted=True), SwigluGrad(False, weighted=True)


@dataclass(frozen=True)
class WeightedSwiglu(Operator, name="weighted_swiglu"):
    """(gate_up [R, 2F], row_weights [R]) -> hidden [R, F]."""

    operands = ("gate_up", "row_weights")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return _FORWARD.infer(inputs[0], self.named(inputs))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return _FORWARD.reference(inputs[0], self.named(inputs), unrounded)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder.apply(WeightedSwigluGrad(), dy, *node.inputs)


@dataclass(frozen=True)
class WeightedSwigluGrad(Operator, name="weighted_swiglu_grad"):
    """(dhidden, gate_up, row_weights) -> (dgate_up, drow_weights)."""

    operands = ("dhidden", "gate_up", "row_weights")
    may_overwrite = ((0, 1),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return _BACKWARD.infer(inputs[0], self.named(inputs))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return _BACKWARD.reference(inputs[0], self.named(inputs), unrounded)


@dataclass(frozen=True)
class SharedGate(Operator, name="shared_gate"):
    """(logits [T, C]) -> row_weights [T]: the sigmoid of the first column. The others are padding."""

    operands = ("logits",)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (logits,) = inputs
        require(len(logits.shape) == 2, "takes a logit for each token")
        return (Type(wide(logits.dtype), logits.shape[:1]),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (sigmoid(inputs[0][:, 0]),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return (builder(SharedGateGrad(), *node.inputs, dy),)


@dataclass(frozen=True)
class SharedGateGrad(Operator, name="shared_gate_grad"):
    """(logits, drow_weights) -> dlogits."""

    operands = ("logits", "drow_weights")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require([*inputs[1:]] == [*SharedGate().infer(inputs[:1])], "takes a gradient for each token")
        return inputs[:1]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        gate = sigmoid(inputs[0])
        return (inputs[1][:, None] * gate * (1 - gate) * (np.arange(gate.shape[1]) == 0),)


@implements(WeightedSwiglu, WeightedSwigluGrad)
class PortableWeightedSwiglu(Implementation[Operator]):
    """The kernels of the weighted SwiGLU and its gradient. A warp takes a row."""

    @property
    def width(self) -> int:
        return self.operator.named(self.inputs)["gate_up"].shape[1] // 2

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.width)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        require_aligned(*(tensor for tensor in (*inputs, *outputs) if len(tensor.shape) == 2))
        kernel, rows = Kernel(HEADER, self.operator.name, {"width": self.width}, 256), inputs[0].shape[0]
        tensors = self.operator.named(inputs) | dict(zip(("out", "drow_weights"), outputs, strict=False))
        return [kernel.launch_threads(rows * WARP_SIZE, **tensors, rows=rows)]


@implements(SharedGate, SharedGateGrad)
class PortableSharedGate(Implementation[Operator]):
    def obstacle(self) -> str | None:
        return None if self.inputs[0].dtype == "bf16" else f"takes bf16, not {self.inputs[0].dtype}"

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        kernel = Kernel(HEADER, self.operator.name, {"columns": inputs[0].shape[1]}, 256)
        tokens = inputs[0].shape[0]
        tensors = self.operator.named(inputs) | {"out": outputs[0]}
        return [kernel.launch_threads(tokens, **tensors, tokens=tokens)]
