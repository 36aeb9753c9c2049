"""Rotary position embeddings, alone and fused with the norm of queries and keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require, wide
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, ColumnGroups, GroupTuning, vector_obstacle
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements
from trainer_compiler.ops.norm import WIDEST_HEAD, Norm, NormKernel
from trainer_compiler.ops.small_weights import SumsWeightGradients
from trainer_runtime.program import TRIAL_TOKENS

HEADER = "portable/rope.cuh"


@dataclass(frozen=True)
class RopeTable(Operator, name="rope_table"):
    """(positions [T]) -> f32 [T, 2 * len(frequencies)]: cosines, then sines, of each token's angles.

    An angle is the position times the frequency, rounded to f32 as transformers rounds it.
    Cosines and sines are multiplied by `scale`, which is how YaRN sharpens attention.
    With `axes`, the positions are a matrix [A, T], and each frequency turns by the row that its axis names.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        *rows, tokens = inputs[0].shape
        require(inputs[0].dtype == "i32" and bool(rows) == bool(self.axes), "takes each token's position")
        has_axes = len(self.axes) == len(self.frequencies) and all(axis < rows[0] for axis in self.axes)
        require(has_axes or not self.axes, "each frequency must have an axis of the positions")
        return (Type("f32", (tokens, 2 * len(self.frequencies))),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        positions = np.atleast_2d(inputs[0])[list(self.axes or (0,))].T.astype(np.float32)
        angles = (positions * np.array(self.frequencies, np.float32)).astype(np.float64)
        table = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(self.scale)
        return (table.astype(np.float32),)

    def trial_window(self, whole: Whole) -> Window:
        return Window(self, (whole.inputs[0].columns(0, min(TRIAL_TOKENS, whole.inputs[0].shape[-1])),))


@dataclass(frozen=True)
class Rope(Operator, name="rope"):
    """(x [T, heads * head_dim], table [T, 2 * n]) -> x, with dimensions i and i + n of each head rotated."""

    may_overwrite = ((0, 0),)

    head_dim: int
    inverse: bool = False

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, table = inputs
        _check_table(x, table, self.head_dim)
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, table = inputs
        return (_rotate(x, table, self.head_dim, inverse=self.inverse),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder(Rope(self.head_dim, not self.inverse), dy, node.inputs[1]), None


@dataclass(frozen=True)
class NormRope(Norm, name="norm_rope"):
    """(x, w, table) -> Rope(RmsNorm(x, w), table), for heads of `width`."""

    may_overwrite = ((0, 0),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, w, table = inputs
        self.check(x, w)
        _check_table(x, table, self.width)
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, w, table = inputs
        return (_rotate(self.normalise(x, w), table, self.width, inverse=False),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return *builder.apply(NormRopeGrad(**self.attributes), dy, *node.inputs), None


@dataclass(frozen=True)
class NormRopeGrad(SumsWeightGradients, Norm, name="norm_rope_grad"):
    """(dy, x, w, table) -> (dx, dw)."""

    may_overwrite = ((0, 0), (0, 1))

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        dy, x, w, table = inputs
        self.check(x, w, dy)
        _check_table(x, table, self.width)
        return self.kept(x, w.widened())

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dy, x, w, table = inputs
        return self.kept(*self.differentiate(_rotate(dy, table, self.width, inverse=True), x, w))


def _check_table(x: Type, table: Type, head_dim: int) -> None:
    require(len(x.shape) == 2 and x.shape[1] % head_dim == 0, f"takes rows of heads of {head_dim}")
    rotated = table.shape[-1]
    require(
        table == Type(wide(table.dtype), (x.shape[0], rotated)), "takes a wide table, a row for each token"
    )
    require(rotated % 2 == 0 and rotated <= head_dim, "the table must hold pairs that fit in a head")


def _rotate(x: np.ndarray, table: np.ndarray, head_dim: int, *, inverse: bool) -> np.ndarray:
    pairs = table.shape[1] // 2
    cos, sin = table[:, None, :pairs], table[:, None, pairs:]
    if inverse:
        sin = -sin
    heads = x.reshape(len(x), -1, head_dim)
    low, high, rest = np.split(heads, [pairs, 2 * pairs], axis=2)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=2).reshape(x.shape)


def _rotation_obstacle(x: Type, table: Type, head_dim: int) -> str | None:
    if head_dim > WIDEST_HEAD:
        return f"heads of {head_dim} are wider than {WIDEST_HEAD}"
    if table.shape[1] % (2 * VECTOR_SIZE):
        return f"{table.shape[1]} rotated dimensions are not a multiple of {2 * VECTOR_SIZE}"
    return vector_obstacle(x, head_dim)


@implements(RopeTable)
class PortableRopeTable(Implementation[RopeTable]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        frequencies = np.array(self.operator.frequencies, np.float32).tolist()
        axes = self.operator.axes
        kernel = Kernel(
            HEADER,
            "rope_table",
            {"pairs": len(frequencies), "scale": float(self.operator.scale)},
            threads=256,
            template="rope_table.cu.j2",
            context={"frequencies": frequencies} | ({"axes": axes} if axes else {}),
        )
        tokens, pairs = outputs[0].shape[0], len(frequencies)
        return [kernel.launch_threads(tokens * pairs, positions=inputs[0], table=outputs[0], tokens=tokens)]


@implements(Rope)
class PortableRope(Implementation[Rope]):
    tuning = GroupTuning(vectors=1, depth=4, resident_threads=1024, steps=8)

    def obstacle(self) -> str | None:
        x, table = self.inputs
        return _rotation_obstacle(x, table, self.operator.head_dim)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        x, table = inputs
        groups = ColumnGroups(
            self.inputs[0], self.operator.head_dim, self.tuning, self.target, spread=table.shape[1]
        )
        config = {"pairs": table.shape[1] // 2, "inverse": self.operator.inverse}
        return [groups.launch(HEADER, "rope", config, x=x, table=table, y=outputs[0])]


class NormRopeKernel(NormKernel):
    header = HEADER

    @property
    def groups(self) -> ColumnGroups:
        return replace(super().groups, spread=self.inputs[-1].shape[1])

    def config(self) -> dict[str, int | float]:
        return {**super().config(), "pairs": self.inputs[-1].shape[1] // 2}

    def obstacle(self) -> str | None:
        return _rotation_obstacle(self.inputs[0], self.inputs[-1], self.operator.width)


@implements(NormRope)
class PortableNormRope(NormRopeKernel):
    input_names, output_names = ("x", "w", "table"), ("y",)
    head_tuning = GroupTuning(vectors=1, depth=4, resident_threads=1024, steps=8)


@implements(NormRopeGrad)
class PortableNormRopeGrad(NormRopeKernel):
    input_names, output_names = ("dy", "x", "w", "table"), ("dx", "partial_dw")
    head_tuning = GroupTuning(vectors=2, depth=1, resident_threads=768, steps=64)
