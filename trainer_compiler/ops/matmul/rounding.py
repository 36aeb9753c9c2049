"""The head's weight gradient in fp8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainer_compiler.ir import Type
from trainer_compiler.ops.fp8.quantise import PortableQuantise, Quantise, size_obstacle
from trainer_compiler.ops.fp8.scales import PortableScales, Scales, scales_type
from trainer_compiler.ops.launch.implementation import Call, Implementation, Tensors, implements
from trainer_compiler.ops.matmul.epilogues import StoreWide
from trainer_compiler.ops.matmul.layout import NT
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.ops.matmul.sm90 import HopperMatmul

_SCALES, _QUANTISE = Scales(("columns",)), Quantise(("columns",))
_OF_COPIES = Matmul(NT, StoreWide(), Scaling(per_column=True))


@dataclass(frozen=True)
class RoundingMatmul(Matmul, name="rounding_matmul"):
    """A weight gradient that takes bf16 factors, and rounds them to E4M3 as a layer's are.

    The copies are scratch and not values of the graph, so that a shortcut stops the rounding at the last
    target too.
    """

    @property
    def variant(self) -> str:
        return _OF_COPIES.variant

    @property
    def peak_multiple(self) -> int:
        return _OF_COPIES.peak_multiple

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        factors = inputs[:2]
        scales = [_SCALES.reference([x])[0] for x in factors]
        copies = [_QUANTISE.reference(pair)[0] for pair in zip(factors, scales, strict=True)]
        return _OF_COPIES.reference([*copies, *scales, *inputs[2:]])


@implements(RoundingMatmul)
class HopperRoundingMatmul(Implementation[RoundingMatmul]):
    tier = "sm90"

    @cached_property
    def _matmul(self) -> HopperMatmul:
        factors = self.inputs[:2]
        copies = [Type("e4m3", x.shape[::-1]) for x in factors]
        scales = [scales_type(x, "columns") for x in factors]
        return HopperMatmul(_OF_COPIES, [*copies, *scales, *self.inputs[2:]], self.target)

    def obstacle(self) -> str | None:
        return size_obstacle(*self.inputs[0].shape, *self.inputs[1].shape) or self._matmul.obstacle()

    def workspace(self) -> Sequence[Type]:
        """The copies and their scales, as vectors that a shorter form can cut; and then the matmul's."""
        return [*(Type(it.dtype, (it.size,)) for it in self._matmul.inputs[:4]), *self._matmul.workspace()]

    def extra_traffic(self) -> int:
        """The bytes of rounding: each factor is read for its scales, read again, and written at half size."""
        return sum(5 * x.size for x in self.inputs[:2])

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        types = self._matmul.inputs[:4]
        made = [
            replace(t, shape=it.shape, pitch=it.shape[-1]) for t, it in zip(workspace, types, strict=False)
        ]
        calls: list[Call] = []
        for index, x in enumerate(inputs[:2]):
            copy, scales, given = made[index], made[2 + index], [self.inputs[index], types[2 + index]]
            calls += PortableScales(_SCALES, given[:1], self.target).calls([x], [scales], ())
            calls += PortableQuantise(_QUANTISE, given, self.target).calls([x, scales], [copy], ())
        return [*calls, *self._matmul.calls([*made, *inputs[2:]], outputs, workspace[4:])]
