"""Operators that only move bytes: within the GPU, to and from the host, and between ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require
from trainer_compiler.ops.launch.implementation import Call, Implementation, Tensors, implements
from trainer_runtime.program import AXES, ONE_ROW, Axis, Copy, Stream, Zero


@dataclass(frozen=True)
class Duplicate(Operator, name="duplicate"):
    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (source,) = inputs
        return (source,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (inputs[0].copy(),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return (dy,)


@implements(Duplicate)
class DriverCopy(Implementation[Duplicate]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        return [Copy(inputs[0], outputs[0])]


@dataclass(frozen=True)
class Zeros(Operator, name="zeros"):
    """An f32 vector of zeros: the padding of a flat gradient."""

    size: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(not inputs, "takes no inputs")
        return (Type("f32", (self.size,)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (np.zeros(self.size, np.float32),)


@dataclass(frozen=True)
class Clear(Operator, name="clear"):
    """(x) -> zeros, in x's place."""

    must_overwrite = ((0, 0),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return (np.zeros(inputs[0].shape, inputs[0].dtype),)


@implements(Zeros, Clear)
class DriverZeros(Implementation[Zeros | Clear]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        return [Zero(outputs[0])]


@dataclass(frozen=True)
class HostTransfer(Operator):
    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (source,) = inputs
        return (source,)


@dataclass(frozen=True)
class Offload(HostTransfer, name="offload"):
    """A copy of a value in pinned host memory."""

    stream = "to_host"


@dataclass(frozen=True)
class Fetch(HostTransfer, name="fetch"):
    """An offloaded value, back on the GPU."""

    stream = "to_device"
    prefetched = True


@dataclass(frozen=True)
class WriteBack(HostTransfer, name="write_back"):
    """(value, home) -> the state in host memory at `home`, which now holds the value."""

    stream = "to_host"
    must_overwrite = ((0, 1),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        value, home = inputs
        require(value == home, "the value must have its home's type")
        return (home,)


@dataclass(frozen=True)
class Exchange(Operator):
    """A collective. Its name is the `kind` of the Program's instruction."""

    # One stream carries every collective along the same axes, so all ranks issue those in one order.
    stream: ClassVar[Stream] = "collective"
    axes: ClassVar[tuple[Axis, ...]] = AXES

    ranks: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (vector,) = inputs
        require(len(vector.shape) == 1, "takes a vector")
        return (vector,)


@dataclass(frozen=True)
class AllGather(Exchange, name="all_gather"):
    prefetched = True
    must_overwrite = ((0, 0),)


@dataclass(frozen=True)
class AllReduce(Exchange, name="all_reduce"):
    must_overwrite = ((0, 0),)


@dataclass(frozen=True)
class ReduceScatter(Exchange, name="reduce_scatter"):
    trails = True

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (whole,) = super().infer(inputs)
        require(whole.size % self.ranks == 0, "the ranks must divide the vector")
        return (Type(whole.dtype, (whole.size // self.ranks,)),)


@dataclass(frozen=True)
class AllToAll(Exchange, name="all_to_all"):
    """Among the ranks that share a row: block r of a matrix's rows goes to rank r, and comes from it."""

    stream = "exchange"
    axes = ONE_ROW

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (matrix,) = inputs
        require(len(matrix.shape) == 2 and matrix.shape[0] % self.ranks == 0, "takes a block for each rank")
        return (matrix,)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return (builder(self, dy, name=f"{node.outputs[0].label}_grad"),)
