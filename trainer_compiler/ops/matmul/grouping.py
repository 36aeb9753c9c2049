"""Several matmuls in one, over runs of tokens whose bounds are read on the device: one for each expert."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from trainer_compiler.ir import Component, Type, require
from trainer_compiler.ops.matmul.layout import Axes, Axis
from trainer_compiler.ops.movement.row_copies import take_rows


@dataclass(frozen=True)
class Grouping(Component, kind="grouping"):
    """Group g has the tokens from `offsets[g]` to `offsets[g + 1]`. Each has some, if only as padding.

    With the tokens along the rows, every other operand is a stack of one for each group, as the experts'
    weights and their scales are. For a weight gradient they are along the depth, and the result is such a
    stack. The groups then share the scales of the factors' channels.

    The operands have room for `multiple` tokens of padding in each group. Padding, and the room after the
    last group, must be zeros, and gives zeros.

    A factor that is `gathered` holds each token once, and `sources` has the token for each of the groups'
    rows, or -1 for padding. A group's padding comes after its tokens.
    """

    groups: int
    multiple: int  # of every offset, so that no block of a kernel has tokens of two groups
    along: Literal["rows", "depth"] = "rows"
    gathered: Literal["a", "b"] | None = None

    @property
    def axes(self) -> Axes:
        return {"offsets": (None,), **({"sources": (self.along,)} if self.gathered else {})}

    def is_stacked(self, axes: tuple[Axis, ...]) -> bool:
        return "rows" not in axes if self.along == "rows" else axes == ("rows", "columns")

    def of_one_group(self, axes: Axes, operands: Mapping[str, Type]) -> dict[str, Type]:
        """The operands' types if one group had all the tokens."""
        require(operands["offsets"] == Type("i32", (self.groups + 1,)), "takes the bounds of each group")
        types = {name: type for name, type in operands.items() if name != "offsets"}
        if self.gathered:
            x, sources = types[self.gathered], types["sources"]
            require(axes[self.gathered][0] == self.along, "gathers only a factor with a row for each token")
            require(sources == Type("i32", (sources.size,)), "takes each row's token")
            types[self.gathered] = replace(x, shape=(sources.size, x.shape[1]))
        for name in types:
            if self.is_stacked(axes[name]):
                height, *width = types[name].shape
                require(height % self.groups == 0, f"{name} is not a stack of one for each group")
                types[name] = replace(types[name], shape=(height // self.groups, *width))
        return types

    def of_all_groups(self, result: Type) -> Type:
        rows, *columns = result.shape
        return result if self.along == "rows" else replace(result, shape=(self.groups * rows, *columns))

    def split(self, axes: Axes, operands: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """Each group's operands."""

        def part(name: str, group: int, tokens: slice) -> np.ndarray:
            values = operands[name]
            if self.is_stacked(axes[name]):
                return values.reshape(self.groups, -1, *values.shape[1:])[group]
            return values[tuple(tokens if axis == self.along else slice(None) for axis in axes[name])]

        if self.gathered:
            operands = {**operands, self.gathered: take_rows(operands[self.gathered], operands["sources"])}
        for group, bounds in enumerate(pairwise(operands["offsets"])):
            yield {name: part(name, group, slice(*bounds)) for name in operands if name != "offsets"}

    def joined(self, parts: Sequence[np.ndarray], rows: int) -> np.ndarray:
        """A result, from each group's."""
        spare = rows - sum(map(len, parts)) if self.along == "rows" else 0
        return np.concatenate([*parts, np.zeros((spare, *parts[0].shape[1:]), parts[0].dtype)])

    def typical_indices(self, rows: int, tokens: int) -> dict[str, np.ndarray]:
        """Equal groups in operands of so many rows. Each takes its own few of the tokens, in order."""
        offsets, random = self.even_offsets(rows), np.random.default_rng(0)
        if not self.gathered:
            return {"offsets": offsets}
        sources = np.full(rows, -1)
        for start, end in pairwise(offsets):
            count = end - start - self.multiple // 2
            sources[start : start + count] = np.sort(random.integers(tokens, size=count))
        return {"offsets": offsets, "sources": sources}

    def even_offsets(self, tokens: int) -> np.ndarray:
        """Typical bounds in operands of so many tokens: equal groups, which use half the room for padding."""
        runs = tokens // self.multiple - self.groups // 2
        return np.arange(self.groups + 1) * max(runs, self.groups) // self.groups * self.multiple
