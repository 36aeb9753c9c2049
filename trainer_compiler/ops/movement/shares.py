"""A rank's share of what every rank holds: its heads' rows of a weight, or its tokens' rows of a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require
from trainer_compiler.ops.launch.implementation import Call, CType, Kernel, Tensors, implements
from trainer_compiler.ops.movement.copy_kernel import CopyKernel, as_matrix
from trainer_compiler.ops.optimizer import RANK_TYPE
from trainer_runtime.tensor import Tensor


@dataclass(frozen=True)
class Share(Operator):
    """The whole's rows, or a vector's elements, are `sections`. `ranks` neighbours share each equally."""

    tried_whole = True

    ranks: int
    sections: tuple[int, ...]

    def _resized(self, inputs: Sequence[Type], before: int, after: int) -> Sequence[Type]:
        x, rank = inputs
        require(all(section % self.ranks == 0 for section in self.sections), "the shares must be equal")
        require(x.shape[0] == before and rank == RANK_TYPE, "takes the sections' rows and the rank")
        return (Type(x.dtype, (after, *x.shape[1:])),)

    def _own_rows(self, rank: np.ndarray) -> np.ndarray:
        spans = pairwise(accumulate(self.sections, initial=0))
        return np.hstack([np.arange(*span).reshape(self.ranks, -1)[rank[0] % self.ranks] for span in spans])


@dataclass(frozen=True)
class OwnShare(Share, name="own_share"):
    """(whole, rank) -> this rank's share."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return self._resized(inputs, sum(self.sections), sum(self.sections) // self.ranks)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        whole, rank = inputs
        return (whole[self._own_rows(rank)],)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder(PlaceShare(self.ranks, self.sections), dy, node.inputs[1]), None

    def traffic(self, inputs: Sequence[Type]) -> int:
        return 2 * self.infer(inputs)[0].nbytes


@dataclass(frozen=True)
class PlaceShare(Share, name="place_share"):
    """(share, rank) -> the whole, with zeros for the other ranks' shares."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return self._resized(inputs, sum(self.sections) // self.ranks, sum(self.sections))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        share, rank = inputs
        whole = np.zeros((sum(self.sections), *share.shape[1:]), share.dtype)
        whole[self._own_rows(rank)] = share
        return (whole,)


@implements(OwnShare, PlaceShare)
class PortableShare(CopyKernel[Share]):
    """A launch for each section."""

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        operator, (x, rank), (out,) = self.operator, inputs, outputs
        config: dict[str, int | CType] = {"ranks": operator.ranks, "width": x.size // x.shape[0]}
        kernel = Kernel(
            "portable/shares.cuh", operator.name, config | {"Element": CType(x.dtype)}, self.threads
        )
        return [
            kernel.launch_threads(to.size, x=part, rank=rank, out=to, rows=rows // operator.ranks)
            for part, to, rows in zip(self._cut(x), self._cut(out), operator.sections, strict=True)
        ]

    def _cut(self, tensor: Tensor) -> Iterator[Tensor]:
        """The sections of a whole or of a share, as matrices."""
        matrix = as_matrix(tensor)
        scale = sum(self.operator.sections) // tensor.shape[0]
        for start, stop in pairwise(accumulate(self.operator.sections, initial=0)):
            yield matrix.rows(start // scale, stop // scale)
