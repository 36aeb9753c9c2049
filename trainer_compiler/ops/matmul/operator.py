"""The matmul. Each of its parts brings its operands, its type rule and its step of the reference."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.fp8.scales import Found, found_types, found_values, rounded, without_unread_scales
from trainer_compiler.ops.matmul.epilogues import Epilogue, Store, StoreWide, Swiglu, SwigluGrad, unrounded
from trainer_compiler.ops.matmul.grouping import Grouping
from trainer_compiler.ops.matmul.layout import NN, NT, TN, Axes, Axis, Layout
from trainer_compiler.ops.matmul.low_rank import LowRank
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_runtime.program import TRIAL_TOKENS
from trainer_runtime.tensor import Tensor

_TRIAL_CORNER = 320  # rows and columns: more than a tile of either
_CACHED_BYTES = 40 << 20  # about what L2 keeps
STORE = Store()


@dataclass(frozen=True)
class Matmul(Operator, name="matmul"):
    """Multiplies `a` by `b`, summing in fp32. By default it is a linear layer's `x @ weight.T`."""

    layout: Layout = NT
    epilogue: Epilogue = STORE
    scaling: Scaling | None = None
    low_rank: LowRank | None = None
    grouping: Grouping | None = None

    @cached_property
    def axes(self) -> Axes:
        parts = self.layout, self.scaling, self.low_rank, self.grouping, self.epilogue
        return {name: axes for part in parts if part for name, axes in part.axes.items()}

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(self.axes)

    @property
    def variant(self) -> str:
        return (
            f"{'grouped_' * bool(self.grouping)}{'scaled_' * bool(self.scaling)}{self.epilogue.prefix}matmul"
        )

    @classmethod
    def variants(cls) -> Sequence[str]:
        return [
            cls(NT, epilogue, scaling).variant
            for epilogue in (Store(), Swiglu(False), SwigluGrad(False))
            for scaling in (None, Scaling())
        ]

    def rate_key(self, tier: str) -> str:
        """Groups take the dense matmul's rate. The portable kernels are no faster in E4M3 than in bf16."""
        dense = Matmul() if tier == "portable" else replace(self, grouping=None)
        return f"{dense.variant}.{tier}"

    @property
    def peak_multiple(self) -> int:
        return 2 if self.scaling else 1

    @property
    def scales(self) -> Found:
        """The scales of its results that it finds while it writes them."""
        return self.scaling.finds if self.scaling else ()

    @property
    def offered(self) -> Found:
        return self.epilogue.offered if self.scaling else ()

    def finding(self, scales: Found) -> Matmul:
        return replace(self, scaling=replace(self.scaling, finds=scales)) if self.scaling else self

    def sizes(self, inputs: Sequence[Type]) -> tuple[int, int, int]:
        """The sums' rows and columns, and their depth. With groups, as if one had all the tokens."""
        operands = self._of_one_group(inputs)
        return self.layout.sizes(operands["a"], operands["b"])

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        least = len(self.operands) - ("addend" in self.operands)
        require(least <= len(inputs) <= len(self.operands), f"takes {', '.join(self.operands)}")
        require({*self.scales} <= {*self.offered}, "cannot find those scales")
        operands = self._of_one_group(inputs)
        sums = Type("bf16" if self.scaling else operands["a"].dtype, self.sizes(inputs)[:2])
        if self.scaling:
            require(self.layout == NT, "E4M3 factors both have their depth along their rows")
            self.scaling.check(operands)
        if self.low_rank:
            self.low_rank.check(operands, sums)
        results = self.epilogue.infer(sums, operands)
        if self.grouping:
            results = [self.grouping.of_all_groups(result) for result in results]
        return (*results, *found_types(self.scales, results))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        operands = self.named(inputs)
        if self.grouping:
            groups = zip(*map(self._results, self.grouping.split(self.axes, operands)), strict=True)
            rows = len(operands.get("sources", operands["a"]))
            results = [self.grouping.joined(parts, rows) for parts in groups]
        else:
            results = [*self._results(operands)]
        return (*results, *found_values(self.scales, results))

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        is_plain = self == Matmul(grouping=self.grouping) and "sources" not in self.operands
        require(is_plain, "only x @ weight.T has a gradient rule")
        operands = node.operands
        offsets = [operands["offsets"]] if self.grouping else []
        over_tokens = replace(self.grouping, along="depth") if self.grouping else None
        of_weight, of_input = Matmul(TN, StoreWide(), grouping=over_tokens), replace(self, layout=NN)
        # The weight's first: x can then die before its own gradient is born.
        found = {"b": builder(of_weight, dy, operands["a"], *offsets, name="weight_gradient"), "addend": dy}
        found["a"] = builder(of_input, dy, operands["b"], *offsets, name="input_gradient")
        return [found.get(name) for name in operands]

    def flops(self, inputs: Sequence[Type]) -> int:
        sizes = dict(zip(("rows", "columns", "depth"), self.sizes(inputs), strict=True))
        sizes["depth"] += self.low_rank.sizes(self._of_one_group(inputs))[2] if self.low_rank else 0
        if self.grouping:
            sizes[self.grouping.along] -= self.grouping.groups * self.grouping.multiple
        return 2 * math.prod(sizes.values())

    def padding_flops(self, inputs: Sequence[Type]) -> int:
        if not self.grouping:
            return 0
        with_room = 2 * math.prod(self.sizes(inputs))
        return max(0, with_room - self.flops(inputs)) // 2

    def typical_indices(self, inputs: Sequence[Type]) -> Mapping[int, np.ndarray]:
        if not self.grouping:
            return {}
        rows = self.sizes(inputs)[0 if self.grouping.along == "rows" else 2]
        indices = self.grouping.typical_indices(
            rows, self.named(inputs)[self.grouping.gathered or "a"].shape[0]
        )
        return {self.operands.index(name): values for name, values in indices.items()}

    def traffic(self, inputs: Sequence[Type]) -> int:
        """The bytes that it moves. Gathered tokens count for each group, unless the cache holds them all."""
        name = self.grouping.gathered if self.grouping else None
        tokens = self.named(inputs)[name].nbytes if name else 0
        again = self._of_one_group(inputs)[name].nbytes - tokens if name and tokens > _CACHED_BYTES else 0
        return super().traffic(inputs) + again

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(0, i) for i, name in enumerate(self.named(inputs)) if name == self.epilogue.overwrites]

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        results, scales, found = without_unread_scales(self.scales, node.outputs, unread)
        operator = self.finding(scales)
        if 1 in unread and (epilogue := self.epilogue.without_second_result()) != self.epilogue:
            operator, results = replace(operator, epilogue=epilogue), (results[0], *results[2:])
        return replace(node, operator=operator, outputs=(*results, *found))

    def trial_window(self, whole: Whole) -> Window:
        """The first rows, where gradients are not zero, and the last columns, where a tile may be ragged."""
        inputs, outputs = whole.inputs, whole.outputs
        if self.grouping:
            return self._window_of_first_group(self.grouping, inputs, outputs)
        rows, columns = outputs[0].shape
        if not isinstance(self.epilogue, Store):
            operator = replace(self.finding(()), epilogue=self.epilogue.comparable)
            return Window(operator, self.cut(inputs, {"rows": (0, min(TRIAL_TOKENS, rows))}))
        down, across = (0, min(_TRIAL_CORNER, rows)), (max(0, columns - _TRIAL_CORNER), columns)
        corner = outputs[0].rows(*down).columns(*across)
        return Window(self, self.cut(inputs, {"rows": down, "columns": across}), (corner,))

    def cut(self, inputs: Sequence[Tensor], ranges: Mapping[Axis, tuple[int, int]]) -> list[Tensor]:
        """The operands, each within the ranges of the axes that it has."""

        def within(tensor: Tensor, axes: tuple[Axis, ...]) -> Tensor:
            if len(axes) == 2 and axes[0] in ranges:
                tensor = tensor.rows(*ranges[axes[0]])
            return tensor.columns(*ranges[axes[-1]]) if axes[-1] in ranges else tensor

        return [within(tensor, self.axes[name]) for name, tensor in self.named(inputs).items()]

    def _window_of_first_group(
        self, grouping: Grouping, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Window:
        """A trial within the first group, as only the device knows where the other groups start."""
        operands = self.named(inputs)
        for name, tensor in operands.items():
            if name == "offsets":
                operands[name] = tensor.leading(2)
            elif grouping.is_stacked(self.axes[name]):
                operands[name] = tensor.leading(tensor.shape[0] // grouping.groups)
        first = replace(self.finding(()), grouping=replace(grouping, groups=1))
        if grouping.along == "depth":
            rows, columns = outputs[0].shape
            corner: dict[Axis, tuple[int, int]] = {
                "rows": (0, min(grouping.multiple, rows // grouping.groups)),
                "columns": (0, min(grouping.multiple, columns)),
            }
            return Window(first, first.cut([*operands.values()], corner))
        a, *others = first.cut([*operands.values()], {"rows": (0, grouping.multiple)})
        return Window(first, [operands["a"] if grouping.gathered else a, *others])

    def _of_one_group(self, inputs: Sequence[Type]) -> Mapping[str, Type]:
        operands = self.named(inputs)
        return self.grouping.of_one_group(self.axes, operands) if self.grouping else operands

    def _results(self, operands: Mapping[str, np.ndarray]) -> Sequence[np.ndarray]:
        factors = operands["a"], operands["b"]
        if self.low_rank:
            undone = {"thin_a": self.scaling.undone(operands["thin_a"], operands)} if self.scaling else {}
            factors = self.low_rank.deepened(self.layout, {**operands, **undone})
        sums = self.layout.multiply(*factors)
        if not self.scaling:
            return self.epilogue.reference(sums, operands, unrounded)
        return self.epilogue.reference(self.scaling.applied(sums, operands), operands, _to_bf16)


def _to_bf16(values: np.ndarray) -> np.ndarray:
    return rounded(values, "bf16")
