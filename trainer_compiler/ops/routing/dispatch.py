"""Copies tokens to their experts' rows, and adds those rows up again. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.launch.implementation import Call, Tensors, implements
from trainer_compiler.ops.movement.row_copies import PortableRowCopies, TakeRows

_TRIAL_COLUMNS = 64
_SCATTERING = 1031  # a prime


@dataclass(frozen=True)
class _Rerouting(Operator):
    def trial_window(self, whole: Whole) -> Window:
        """Takes a few columns of all rows, since any row may come from any other."""
        count = min(_TRIAL_COLUMNS, whole.inputs[0].shape[1])
        return Window(self, [it.columns(0, count) if len(it.shape) == 2 else it for it in whole.inputs])


@dataclass(frozen=True)
class Dispatch(_Rerouting, TakeRows, name="dispatch"):
    """(x [T, C], sources [R], places) -> [R, C], with zeros in the rows of padding."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, sources, places = inputs
        require(sources.dtype == places.dtype == "i32" and places.size % x.shape[0] == 0, "takes a routing")
        return (Type(x.dtype, (sources.size, x.shape[1])),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        x, sources, places = node.inputs
        return builder(Combine(places.type.size // x.shape[0]), dy, sources, places), None, None

    def typical_indices(self, inputs: Sequence[Type]) -> Mapping[int, np.ndarray]:
        return {2: np.arange(inputs[2].size) * _SCATTERING % inputs[1].size}


@dataclass(frozen=True)
class Combine(_Rerouting, name="combine"):
    """(rows [R, C], sources, places [T * chosen][, addend]) -> [T, C]: each token's rows, summed in order."""

    operands = ("rows", "sources", "places", "addend")
    may_overwrite = ((0, 3),)

    chosen: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        rows, sources, places, *addend = inputs
        result = Type(rows.dtype, (places.size // self.chosen, rows.shape[1]))
        require(Dispatch().infer([result, sources, places]) == (rows,), "takes dispatched rows")
        require(addend in ([], [result]), "the addend must have the result's type")
        return (result,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        rows, _, places, *addend = inputs
        first, *others = (rows[places[slot :: self.chosen]] for slot in range(self.chosen))
        return (sum([*others, *addend], first),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        _, sources, places, *addend = node.inputs
        return builder(Dispatch(), dy, sources, places), None, None, *(dy for _ in addend)

    def typical_indices(self, inputs: Sequence[Type]) -> Mapping[int, np.ndarray]:
        return {2: np.arange(inputs[2].size) * _SCATTERING % inputs[0].shape[0]}


@implements(Dispatch)
class PortableDispatch(PortableRowCopies[Dispatch]):
    """Reads each token once and scatters it, since it would have left the cache between its copies."""

    def config(self) -> dict[str, int]:
        return {"chosen": self.inputs[2].size // self.inputs[0].shape[0], "routed_rows": self.inputs[1].size}

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (x, sources, places), (out,) = inputs, outputs
        return [self.launch("dispatch_rows", x, out.leading(x.shape[0]), sources=sources, places=places)]


@implements(Combine)
class PortableCombine(PortableRowCopies[Combine]):
    depth = 2  # and as many for each choice

    def config(self) -> dict[str, int]:
        return {"chosen": self.operator.chosen, "add": "addend" in self.operator.named(self.inputs)}

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        operands, (out,) = self.operator.named(inputs), outputs
        addend = operands.get("addend", out)
        return [self.launch("combine_rows", operands["rows"], out, places=operands["places"], addend=addend)]
