"""Takes the tower's results to their places in a row, where they replace the placeholders' embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.launch.implementation import implements
from trainer_compiler.ops.launch.row_kernel import RowKernel
from trainer_compiler.ops.tower.layers import HEADER, check_columns
from trainer_runtime.program import TRIAL_TOKENS


@dataclass(frozen=True)
class BiasScatter(Operator, name="bias_scatter"):
    """(x [N, n], bias [n], places [N], rows [T, n]) -> `rows`, with each row of x + bias put at its place.

    A row whose place is negative goes nowhere. No two rows have one place.
    """

    operands = ("x", "bias", "places")
    must_overwrite = ((0, 3),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, bias, places, rows = inputs
        check_columns(x, bias)
        check_columns(rows, bias)
        require(places == Type("i32", x.shape[:1]), "takes a place for each row")
        return (rows,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, bias, places, rows = inputs
        result = rows.copy()
        result[places[places >= 0]] = x[places >= 0] + bias
        return (result,)

    def traffic(self, inputs: Sequence[Type]) -> int:
        return 2 * inputs[0].nbytes

    def trial_window(self, whole: Whole) -> Window:
        x, _, places, rows = (tensor.leading(TRIAL_TOKENS) for tensor in whole.inputs)
        return Window(self, (x, whole.inputs[1], places, rows))


@dataclass(frozen=True)
class ReplaceRows(Operator, name="replace_rows"):
    """(x [T, n], chosen i32 [T][, others [T, n]]) -> x, with the others' rows, or zeros, where chosen.

    The others are constants, which get no gradient.
    """

    operands = ("x", "chosen", "others")
    may_overwrite = ((0, 0),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, chosen, *others = inputs
        require(len(x.shape) == 2 and chosen == Type("i32", x.shape[:1]), "takes a choice for each row")
        require(others in ([], [x]), "the others must have the type of x")
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, chosen, *others = inputs
        return (np.where(chosen[:, None] != 0, others[0] if others else 0, x),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        _, chosen, *others = node.inputs
        return builder(self, dy, chosen), None, *(None for _ in others)


@implements(BiasScatter, ReplaceRows)
class PortablePlacing(RowKernel[Operator]):
    header = HEADER
