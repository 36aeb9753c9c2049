"""The norms beside fp8 matmuls, which find their results' scales, or scale the sums that they read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer_compiler.ir import Operator
from trainer_compiler.ops.fp8.scales import FindsScales, scale_arguments
from trainer_compiler.ops.fp8.sums import ReadsSums
from trainer_compiler.ops.launch.column_groups import ColumnGroups
from trainer_compiler.ops.launch.implementation import Call, KernelCall, Tensors, implements, round_up
from trainer_compiler.ops.norm import (
    GatedRmsNorm,
    GatedRmsNormGrad,
    NormKernel,
    PortableGatedRmsNorm,
    PortableGatedRmsNormGrad,
    PortableRmsNorm,
    PortableRmsNormGrad,
    RmsNorm,
    RmsNormGrad,
)
from trainer_runtime.program import Zero
from trainer_runtime.tensor import Tensor


@dataclass(frozen=True)
class _RmsNormWithScales(FindsScales, RmsNorm, name="rms_norm_with_scales"):
    pass


@dataclass(frozen=True)
class _GatedRmsNormWithScales(FindsScales, GatedRmsNorm, name="gated_rms_norm_with_scales"):
    pass


@dataclass(frozen=True)
class _RmsNormGradWithScales(FindsScales, ReadsSums, RmsNormGrad, name="rms_norm_grad_with_scales"):
    pass


@dataclass(frozen=True)
class _GatedRmsNormGradOfSums(ReadsSums, GatedRmsNormGrad, name="gated_rms_norm_grad_of_sums"):
    pass


WITH_SCALES: dict[type[Operator], type[FindsScales]] = {
    RmsNorm: _RmsNormWithScales,
    GatedRmsNorm: _GatedRmsNormWithScales,
    RmsNormGrad: _RmsNormGradWithScales,
}
OF_SUMS: dict[type[Operator], type[ReadsSums]] = {GatedRmsNormGrad: _GatedRmsNormGradOfSums}


class _WholeRowStrides(ColumnGroups):
    """A grid that strides by whole rows, so that a thread keeps to the columns whose maxima it holds."""

    @property
    def blocks(self) -> int:
        per_row, per_step = self.x.shape[1] // self.width, self.threads // self.lanes * self.depth
        return round_up(super().blocks, per_row // math.gcd(per_row, per_step))


class _WithScales(NormKernel):
    """A norm's kernel that finds scales too. It divides its work as the plain one does, for the same bits."""

    header = "portable/fp8_norm.cuh"
    steps = 64  # a block ends with an atomic for each of its columns, so it takes many rows
    resident_threads = 1024  # the maxima need registers

    @property
    def finder(self) -> FindsScales:
        assert isinstance(self.operator, FindsScales)
        return self.operator

    @property
    def groups(self) -> ColumnGroups:
        plain = super().groups
        if not self.finder.scales:
            return plain
        resident = min(self.resident_threads, plain.tuning.resident_threads)
        tuning = replace(plain.tuning, steps=self.steps, resident_threads=resident)
        return _WholeRowStrides(plain.x, plain.width, tuning, plain.target)

    def config(self) -> dict[str, int | float]:
        return super().config() | {f"of_{way}": (0, way) in self.finder.scales for way in ("rows", "columns")}

    def obstacle(self) -> str | None:
        return "takes an addend" if len(self.inputs) < len(self.input_names) else super().obstacle()

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        found = self.finder.found(outputs)
        launch, *afterwards = super().calls(inputs, outputs[: len(outputs) - len(found)], workspace)
        assert isinstance(launch, KernelCall)
        *tensors, tokens = launch.arguments.items()
        scales = scale_arguments({along: vector for (_, along), vector in found.items()}, inputs[0])
        arguments = dict([*tensors, *scales.items(), tokens])
        return [*map(Zero, found.values()), replace(launch, arguments=arguments), *afterwards]


class _OfSums(NormKernel):
    """A norm's gradient whose kernel takes any pending operands after its own."""

    header = "portable/fp8_norm.cuh"

    @property
    def reader(self) -> ReadsSums:
        assert isinstance(self.operator, ReadsSums)
        return self.operator

    def config(self) -> dict[str, int | float]:
        return super().config() | ({"pending": self.reader.pending} if self.reader.pending else {})

    def input_arguments(self, inputs: Tensors) -> dict[str, Tensor]:
        pending = self.reader.pending_arguments(inputs) if self.reader.pending else {}
        return super().input_arguments(inputs) | pending


@implements(_GatedRmsNormGradOfSums)
class _PortableGatedRmsNormGradOfSums(_OfSums, PortableGatedRmsNormGrad):
    pass


@implements(_RmsNormWithScales)
class _PortableRmsNormWithScales(_WithScales, PortableRmsNorm):
    pass


@implements(_GatedRmsNormWithScales)
class _PortableGatedRmsNormWithScales(_WithScales, PortableGatedRmsNorm):
    pass


@implements(_RmsNormGradWithScales)
class _PortableRmsNormGradWithScales(_WithScales, _OfSums, PortableRmsNormGrad):
    pass
