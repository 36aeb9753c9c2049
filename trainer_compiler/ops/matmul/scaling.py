"""A matmul of E4M3 factors, whose scales are applied to the sums."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Component, Type, require
from trainer_compiler.ops.fp8.scales import SCALE_TYPE, Found, scales_type
from trainer_compiler.ops.launch.implementation import Arguments
from trainer_compiler.ops.matmul.layout import Axes
from trainer_runtime.tensor import Tensor


@dataclass(frozen=True)
class Scaling(Component, kind="scaling"):
    """The factors' scales: `a` has one for each row of the result, and `b` one in all or one per column."""

    per_column: bool = False
    finds: Found = ()  # the results' own scales, which are further outputs

    @property
    def axes(self) -> Axes:
        return {"a_scales": ("rows",), "b_scales": ("columns" if self.per_column else None,)}

    def check(self, operands: Mapping[str, Type]) -> None:
        a, b = operands["a"], operands["b"]
        require(a.dtype == "e4m3", "scales only E4M3")
        expected = scales_type(a, "rows"), scales_type(b, "rows") if self.per_column else SCALE_TYPE
        require((operands["a_scales"], operands["b_scales"]) == expected, "takes each factor's scales")

    def applied(self, sums: np.ndarray, operands: Mapping[str, np.ndarray]) -> np.ndarray:
        return sums * operands["a_scales"][:, None] * operands["b_scales"]

    def undone(self, thin_a: np.ndarray, operands: Mapping[str, np.ndarray]) -> np.ndarray:
        """What lets a low-rank term join the sums before they are scaled. Powers of two cost it no bit."""
        return thin_a / operands["a_scales"][:, None] / operands["b_scales"]

    def arguments(self, operands: Mapping[str, Tensor]) -> Arguments:
        return {name: operands[name] for name in self.axes} | {"rows": operands["a_scales"].size}
