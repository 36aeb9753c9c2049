"""Trained rows that take the place of a few tokens' rows in a frozen embedding or head.

The head takes them as a low-rank term, logits + (x changes') one_hot', so that its matmul stays one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements
from trainer_compiler.ops.matmul.epilogues import StoreWide
from trainer_compiler.ops.matmul.layout import TN
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_runtime.program import TRIAL_TOKENS, TRIAL_VOCABULARY
from trainer_runtime.tensor import DType


def _check_rows(rows: Type, ids: Type, beside: Type) -> None:
    require(ids == Type("i32", (ids.size,)), "takes token ids")
    require(rows == Type(beside.dtype, (ids.size, beside.shape[1])), "takes a row for each id")


@dataclass(frozen=True)
class OneHot(Operator, name="one_hot"):
    """(ids [k][, tokens [N]]) -> [N, k], 1 where a token is the id. Without tokens, it takes the first N."""

    dtype: DType
    count: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        ids, *tokens = inputs
        require(ids.dtype == "i32" and tokens in ([], [Type("i32", (self.count,))]), "takes token ids")
        return (Type(self.dtype, (self.count, ids.size)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        ids, tokens, *_ = *inputs, np.arange(self.count)
        return ((tokens[:, None] == ids).astype(np.float64 if self.dtype == "f64" else np.float32),)

    def trial_window(self, whole: Whole) -> Window:
        ids, *tokens = whole.inputs
        count = min(self.count, TRIAL_TOKENS)
        return Window(replace(self, count=count), [ids, *(it.leading(count) for it in tokens)])


@dataclass(frozen=True)
class RowChanges(Operator, name="row_changes"):
    """(rows [k, H], ids [k], table [V, H]) -> rows - table[ids]. The table is frozen."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        _check_rows(*inputs)
        return inputs[:1]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        rows, ids, table = inputs
        return (rows - table[ids],)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return dy, None, None

    def traffic(self, inputs: Sequence[Type]) -> int:
        return 3 * inputs[0].nbytes

    def trial_window(self, whole: Whole) -> Window:
        rows, ids, table = whole.inputs
        return Window(self, (rows, ids, table.leading(TRIAL_VOCABULARY)))


@dataclass(frozen=True)
class WithTrainedRows(Operator, name="with_trained_rows"):
    """(rows [k, H], ids [k], x [T, H], tokens [T]) -> x, with those rows at the ids' tokens. x is frozen."""

    may_overwrite = ((0, 2),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        rows, ids, x, tokens = inputs
        _check_rows(rows, ids, x)
        require(tokens == Type("i32", x.shape[:1]), "takes a token for each row of x")
        return (x,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        rows, ids, x, tokens = inputs
        matches = tokens[:, None] == ids
        return (np.where(matches.any(axis=1, keepdims=True), rows[matches.argmax(axis=1)], x),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        _, ids, _, tokens = node.inputs
        matches = builder(OneHot(dy.dtype, dy.shape[0]), ids, tokens)
        return builder(Matmul(TN, StoreWide()), matches, dy, name="rows_gradient"), None, None, None

    def trial_window(self, whole: Whole) -> Window:
        return Window(self, [*whole.inputs[:2], *map(whole.first_tokens, whole.inputs[2:])])


@implements(OneHot, RowChanges, WithTrainedRows)
class PortableTokenRows(Implementation[Operator]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (out,), names = outputs, ("rows", "ids", "x", "tokens")
        config = {"width": out.shape[1]}
        if isinstance(self.operator, OneHot):
            tensors, config["of_tokens"] = {"ids": inputs[0], "tokens": inputs[-1]}, len(inputs) > 1
        else:
            tensors, config["ids"] = dict(zip(names, inputs, strict=False)), inputs[1].size
        kernel = Kernel("portable/token_rows.cuh", self.operator.name, config, threads=256)
        if isinstance(self.operator, WithTrainedRows):  # a block for each row
            return [kernel.launch(out.shape[0], **tensors, out=out, size=out.size)]
        return [kernel.launch_threads(out.size, **tensors, out=out, size=out.size)]
