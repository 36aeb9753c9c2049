"""The auxiliary loss that keeps the experts' loads even, pooled over all layers as in transformers.

Each layer adds to one row of statistics: the tokens that chose each expert, each expert's probabilities, the
busiest expert's load over the mean, and 1 to count the layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require, wide
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, WARP_SIZE
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    implements,
    round_up,
)
from trainer_compiler.ops.routing.route import RouterKernel, choose, softmax, softmax_gradient

HEADER = "portable/balance.cuh"


def _width(experts: int) -> int:
    return round_up(2 * experts + 2, VECTOR_SIZE)


@dataclass(frozen=True)
class _Pooling(Operator):
    tried_whole = True  # every token counts

    chosen: int


@dataclass(frozen=True)
class RoutingStatistics(_Pooling, name="routing_statistics"):
    """(logits [T, E], token_counts [T][, earlier layers' statistics]) -> statistics [1, 2E + 2, padded]."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        logits, token_counts, *earlier = inputs
        statistics = Type(wide(logits.dtype), (1, _width(logits.shape[1])))
        require(token_counts.shape == logits.shape[:1], "takes a count for each token")
        require(earlier in ([], [statistics]), "adds to statistics of its own type")
        return (statistics,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        logits, token_counts, *earlier = inputs
        experts, choices = logits.shape[1], choose(logits, self.chosen).ravel()
        loads = np.bincount(choices, np.repeat(token_counts, self.chosen), experts)
        peak = [loads.max() / loads.mean(), 1] if loads.any() else [0, 0]
        own = np.zeros((1, _width(experts)), logits.dtype)
        own[0, : 2 * experts + 2] = *loads, *(token_counts @ softmax(logits)), *peak
        return (sum(earlier, own),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        logits, token_counts, *earlier = node.inputs
        dlogits = builder(RoutingStatisticsGrad(self.chosen), logits, token_counts, dy)
        return dlogits, None, *(dy for _ in earlier)


@dataclass(frozen=True)
class RoutingStatisticsGrad(_Pooling, name="routing_statistics_grad"):
    """(logits, token_counts, dstatistics) -> dlogits. Only the probabilities have a gradient."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(len(inputs) == 3 and bool(RoutingStatistics(self.chosen).infer(inputs)), "takes a gradient")
        return inputs[:1]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        logits, token_counts, dstatistics = inputs
        experts = logits.shape[1]
        return (
            token_counts[:, None] * softmax_gradient(softmax(logits), dstatistics[:, experts : 2 * experts]),
        )


@dataclass(frozen=True)
class _OfStatistics(_Pooling):
    """An operator on routing statistics, which have a row for each part of the row of tokens."""

    experts: int

    def shares(self, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Each expert's choices per token, its mean probability, and the tokens over all layers."""
        loads, probabilities = statistics.sum(axis=0)[: 2 * self.experts].reshape(2, -1)
        tokens = max(loads.sum() / self.chosen, 1)
        return loads / tokens, probabilities / tokens, tokens


@dataclass(frozen=True)
class BalanceLoss(_OfStatistics, name="balance_loss"):
    """(statistics) -> (loss [1], the busiest expert's load over the mean, as a mean over layers [1])."""

    operands = ("statistics",)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (statistics,) = inputs
        require(statistics.shape[1:] == (_width(self.experts),), "takes the routing's statistics")
        return (Type(statistics.dtype, (1,)),) * 2

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (statistics,) = inputs
        loads, probabilities, _ = self.shares(statistics)
        peaks, layers = statistics.sum(axis=0)[2 * self.experts :][:2]
        return np.array([self.experts * loads @ probabilities]), np.array([peaks / max(layers, 1)])

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return (builder(BalanceLossGrad(**self.attributes), *node.inputs, dy),)


@dataclass(frozen=True)
class BalanceLossGrad(_OfStatistics, name="balance_loss_grad"):
    """(statistics, dloss [1]) -> dstatistics. The loads count as constants."""

    operands = ("statistics", "dloss")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(inputs[1].shape == BalanceLoss(**self.attributes).infer(inputs[:1])[0].shape, "takes dloss")
        return inputs[:1]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        statistics, dloss = inputs
        (loads, _, tokens), dstatistics = self.shares(statistics), np.zeros_like(statistics)
        dstatistics[:, self.experts : 2 * self.experts] = dloss * self.experts * loads / tokens
        return (dstatistics,)


@implements(RoutingStatistics)
class PortableRoutingStatistics(RouterKernel[RoutingStatistics]):
    def workspace(self) -> Sequence[Type]:
        return (Type("f32", (self.blocks * 2 * self.experts,)),)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (logits, token_counts, *earlier), (out,), (partials,) = inputs, outputs, workspace
        counting = self.kernel(HEADER, "count_routing")
        pooling = self.kernel(HEADER, "pool_routing", round_up(self.experts, WARP_SIZE))
        totals = {"earlier": earlier[0] if earlier else out, "out": out}
        return [
            counting.launch(
                self.blocks, logits=logits, counts=token_counts, partials=partials, tokens=logits.shape[0]
            ),
            pooling.launch(
                1, partials=partials, blocks=self.blocks, add=len(earlier), **totals, width=out.shape[1]
            ),
        ]


@implements(RoutingStatisticsGrad)
class PortableRoutingStatisticsGrad(RouterKernel[RoutingStatisticsGrad]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        tensors = dict(zip(("logits", "counts", "dstatistics", "dlogits"), (*inputs, *outputs), strict=True))
        return [
            self.kernel(HEADER, self.operator.name).launch(self.blocks, **tensors, tokens=inputs[0].shape[0])
        ]


@implements(BalanceLoss, BalanceLossGrad)
class PortableBalanceLoss(Implementation[_OfStatistics]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        kernel, (parts, width) = (
            Kernel(HEADER, self.operator.name, self.operator.attributes, 256),
            inputs[0].shape,
        )
        tensors = self.operator.named(inputs) | dict(zip(("out", "peak_load"), outputs, strict=False))
        return [kernel.launch(1, **tensors, parts=parts, width=width)]
