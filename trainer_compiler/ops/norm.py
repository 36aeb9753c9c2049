"""Root-mean-square norms over groups of columns: a whole hidden state, or each head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require
from trainer_compiler.ops.launch.column_groups import ColumnGroups, GroupTuning, sum_columns, vector_obstacle
from trainer_compiler.ops.launch.implementation import Call, Implementation, Tensors, implements
from trainer_compiler.ops.pointwise import sigmoid
from trainer_compiler.ops.small_weights import SumsWeightGradients, no_sums
from trainer_runtime.tensor import Tensor

# Up to this width a warp covers a group with one vector a lane.
WIDEST_HEAD = 256


@dataclass(frozen=True)
class Norm(Operator):
    """What the norms share. Each group of `width` columns becomes x * rsqrt(mean(x^2) + eps) * (offset + w).

    Gradients work the statistic out again from x, which they read anyway, so nothing else is saved.
    """

    width: int
    eps: float
    offset: float

    def check(self, x: Type, w: Type, *alike: Type) -> None:
        require(len(x.shape) == 2 and x.shape[1] % self.width == 0, f"takes rows of groups of {self.width}")
        require(w == Type(x.dtype, (self.width,)), f"takes {self.width} weights of the activations' dtype")
        require(all(other == x for other in alike), "takes activations of one type")

    def normalise(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        unit, _ = self._unit_groups(x)
        unit *= w + self.offset
        return unit.reshape(x.shape)

    def differentiate(self, dy: np.ndarray, x: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of x and w, from that of `normalise(x, w)`."""
        unit, scale = self._unit_groups(x)
        dy = dy.reshape(unit.shape)
        dw = (dy * unit).sum(axis=0, dtype=np.float64).astype(x.dtype)
        dx = dy * (w + self.offset)
        unit *= self._mean_product(dx, unit)
        dx -= unit
        dx *= scale
        return dx.reshape(x.shape), dw

    def _unit_groups(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x as [groups, width] with unit mean square, and the factors that made it so."""
        groups = x.reshape(-1, self.width)
        scale = 1 / np.sqrt(self._mean_product(groups, groups) + self.eps)
        return groups * scale, scale

    def _mean_product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", a, b)[:, None] / self.width


@dataclass(frozen=True)
class RmsNorm(Norm, name="rms_norm"):
    """(x [T, n * width], w [width]) -> y."""

    may_overwrite = ((0, 0),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, w = inputs
        self.check(x, w)
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (self.normalise(*inputs),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder.apply(RmsNormGrad(**self.attributes), dy, *node.inputs)


@dataclass(frozen=True)
class RmsNormGrad(SumsWeightGradients, Norm, name="rms_norm_grad"):
    """(dy, x, w[, addend]) -> (dx + addend, dw). The addend is the gradient of the residual stream."""

    operands = ("dy", "x", "w", "addend")
    may_overwrite = ((0, 3), (0, 0), (0, 1))

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        dy, x, w, *addend = inputs
        require(len(addend) <= 1, "takes at most one addend")
        self.check(x, w, dy, *addend)
        return self.kept(x, w.widened())

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dy, x, w, *addend = inputs
        dx, dw = self.differentiate(dy, x, w)
        if addend:
            dx += addend[0]
        return self.kept(dx, dw)


@dataclass(frozen=True)
class GatedRmsNorm(Norm, name="gated_rms_norm"):
    """(x, w, z) -> RmsNorm(x, w) * silu(z)."""

    may_overwrite = ((0, 0), (0, 2))

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, w, z = inputs
        self.check(x, w, z)
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, w, z = inputs
        y = self.normalise(x, w)
        y *= z * sigmoid(z)
        return (y,)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder.apply(GatedRmsNormGrad(**self.attributes), dy, *node.inputs)


@dataclass(frozen=True)
class GatedRmsNormGrad(SumsWeightGradients, Norm, name="gated_rms_norm_grad"):
    """(dy, x, w, z) -> (dx, dw, dz)."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        dy, x, w, z = inputs
        self.check(x, w, dy, z)
        return self.kept(x, w.widened(), z)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dy, x, w, z = inputs
        s = sigmoid(z)
        silu = z * s
        dz = dy * self.normalise(x, w) * (s + silu * (1 - s))
        return self.kept(*self.differentiate(dy * silu, x, w), dz)

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(0, 0), (0, 1), (1 if self.frozen else 2, 3)]


class NormKernel(Implementation[Norm]):
    """One pass over the activations, by the function that has the operator's name."""

    header: ClassVar[str] = "portable/norm.cuh"
    # The function's parameters. A gradient writes its blocks' parts of dw to `partial_dw`.
    input_names: ClassVar[tuple[str, ...]]
    output_names: ClassVar[tuple[str, ...]]
    head_tuning: ClassVar[GroupTuning]
    row_tuning: ClassVar[GroupTuning]

    @property
    def groups(self) -> ColumnGroups:
        width = self.operator.width
        tuning = self.head_tuning if width <= WIDEST_HEAD else self.row_tuning
        return ColumnGroups(self.inputs[0], width, tuning, self.target)

    @property
    def frozen(self) -> bool:
        return isinstance(self.operator, SumsWeightGradients) and self.operator.frozen

    def config(self) -> dict[str, int | float]:
        config = {"eps": float(self.operator.eps), "offset": float(self.operator.offset)}
        return config | {"frozen": self.frozen} if "partial_dw" in self.output_names else config

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.operator.width)

    def workspace(self) -> Sequence[Type]:
        if "partial_dw" not in self.output_names or self.frozen:
            return ()
        return (Type("f32", (self.groups.blocks, self.operator.width)),)

    def input_arguments(self, inputs: Tensors) -> dict[str, Tensor]:
        return dict(zip(self.input_names, inputs, strict=False))

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        tensors = self.input_arguments(inputs)
        if self.frozen:
            outputs = (outputs[0], no_sums(inputs[0]), *outputs[1:])
        tensors.update(zip(self.output_names, outputs, strict=True))
        afterwards = []
        if workspace:
            afterwards.append(sum_columns(workspace[0], tensors["partial_dw"]))
            tensors["partial_dw"] = workspace[0]
        return [self.groups.launch(self.header, self.operator.name, self.config(), **tensors), *afterwards]


@implements(RmsNorm)
class PortableRmsNorm(NormKernel):
    input_names, output_names = ("x", "w"), ("y",)
    head_tuning = GroupTuning(vectors=1, depth=4, resident_threads=1024, steps=1)
    row_tuning = GroupTuning(vectors=2, depth=2, resident_threads=1280, steps=1)


@implements(RmsNormGrad)
class PortableRmsNormGrad(NormKernel):
    input_names, output_names = ("dy", "x", "w", "addend"), ("dx", "partial_dw")
    head_tuning = GroupTuning(vectors=2, depth=1, resident_threads=768, steps=64)
    row_tuning = GroupTuning(vectors=2, depth=1, resident_threads=640, steps=64)


@implements(GatedRmsNorm)
class PortableGatedRmsNorm(NormKernel):
    input_names, output_names = ("x", "w", "z"), ("y",)
    head_tuning = GroupTuning(vectors=1, depth=2, resident_threads=1280, steps=1)
    row_tuning = GroupTuning(vectors=2, depth=1, resident_threads=1024, steps=1)


@implements(GatedRmsNormGrad)
class PortableGatedRmsNormGrad(NormKernel):
    input_names, output_names = ("dy", "x", "w", "z"), ("dx", "partial_dw", "dz")
    head_tuning = GroupTuning(vectors=1, depth=2, resident_threads=768, steps=64)
    row_tuning = GroupTuning(vectors=1, depth=1, resident_threads=640, steps=64)
