"""Chooses each token's experts, and sorts the choices into one run of rows for each expert."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require, wide
from trainer_compiler.ops.launch.column_groups import WARP_SIZE
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Op,
    Tensors,
    ceil_div,
    implements,
    round_up,
)

HEADER = "portable/routing.cuh"
ROW_MULTIPLE = 128  # of each expert's run of rows: the rows that one block of a matmul takes
MOST_EXPERTS, MOST_CHOSEN = 1024, WARP_SIZE  # a thread for each of the first, and a lane for the second


def choose(logits: np.ndarray, chosen: int) -> np.ndarray:
    """Each token's experts, likeliest first. Among equal logits the first expert wins."""
    return np.argsort(-logits, axis=1, kind="stable")[:, :chosen]


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Routing(Operator):
    """What the router and its gradient share.

    A token's weights are the softmax of its chosen logits if `normalise`, and otherwise of them all.
    """

    tried_whole = True  # a choice's row depends on every other choice

    chosen: int
    normalise: bool

    def probabilities(self, logits: np.ndarray, choices: np.ndarray) -> np.ndarray:
        if not self.normalise:
            return softmax(logits)
        of_chosen = np.zeros_like(logits)
        np.put_along_axis(of_chosen, choices, softmax(np.take_along_axis(logits, choices, 1)), 1)
        return of_chosen


@dataclass(frozen=True)
class Route(Routing, name="route"):
    """(logits [T, E]) -> (row_weights [R], sources [R], places [T * chosen], offsets [E + 1]).

    Expert e has the rows from `offsets[e]` to `offsets[e + 1]`, with its tokens in order. Padding makes that
    a positive multiple of ROW_MULTIPLE, and R holds any routing. `sources` has each row's token, or -1 with a
    weight of 0. `places` has the row of each choice of each token.
    """

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (logits,) = inputs
        tokens, experts = logits.shape
        require(self.chosen <= experts, "chooses more experts than there are")
        rows = round_up(tokens * self.chosen, ROW_MULTIPLE) + experts * ROW_MULTIPLE
        indices = (Type("i32", (length,)) for length in (rows, tokens * self.chosen, experts + 1))
        return (Type(wide(logits.dtype), (rows,)), *indices)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (logits,) = inputs
        choices, (rows,) = choose(logits, self.chosen), self.infer([Type("f32", logits.shape)])[0].shape
        experts = choices.ravel()
        counts = np.bincount(experts, minlength=logits.shape[1])
        offsets = np.cumsum([0, *np.maximum(-(-counts // ROW_MULTIPLE), 1) * ROW_MULTIPLE])
        padding_before = offsets[:-1] - (np.cumsum(counts) - counts)
        places = np.argsort(np.argsort(experts, kind="stable")) + padding_before[experts]
        row_weights, sources = np.zeros(rows, logits.dtype), np.full(rows, -1)
        row_weights[places] = np.take_along_axis(self.probabilities(logits, choices), choices, 1).ravel()
        sources[places] = np.arange(len(places)) // self.chosen
        return (row_weights, *(it.astype(np.int32) for it in (sources, places, offsets)))

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return (builder(RouteGrad(**self.attributes), *node.inputs, node.outputs[2], dy),)


@dataclass(frozen=True)
class RouteGrad(Routing, name="route_grad"):
    """(logits, places, drow_weights) -> dlogits."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        logits, places, drow_weights = inputs
        row_weights, _, expected, _ = Route(**self.attributes).infer([logits])
        require((places, drow_weights) == (expected, row_weights), "takes what Route gives")
        return (logits,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        logits, places, drow_weights = inputs
        choices, dprobabilities = choose(logits, self.chosen), np.zeros_like(logits)
        np.put_along_axis(dprobabilities, choices, drow_weights[places].reshape(choices.shape), 1)
        return (softmax_gradient(self.probabilities(logits, choices), dprobabilities),)


def softmax_gradient(probabilities: np.ndarray, dprobabilities: np.ndarray) -> np.ndarray:
    return probabilities * (dprobabilities - (probabilities * dprobabilities).sum(axis=1, keepdims=True))


class RouterKernel(Implementation[Op]):
    """What the kernels share that give a warp one token's logits at a time."""

    threads = 256
    block_tokens = 64

    @property
    def experts(self) -> int:
        return self.inputs[0].shape[1]

    @property
    def blocks(self) -> int:
        return ceil_div(self.inputs[0].shape[0], self.block_tokens)

    def obstacle(self) -> str | None:
        if self.inputs[0].dtype != "bf16":
            return f"takes bf16, not {self.inputs[0].dtype}"
        if self.experts > MOST_EXPERTS or self.operator.attributes["chosen"] > MOST_CHOSEN:
            return f"chooses at most {MOST_CHOSEN} of {MOST_EXPERTS:,} experts"
        return None

    def kernel(self, header: str, function: str, threads: int | None = None) -> Kernel:
        config = {**self.operator.attributes, "experts": self.experts, "block_tokens": self.block_tokens}
        return Kernel(header, function, config, threads or self.threads)


@implements(Route)
class PortableRoute(RouterKernel[Route]):
    def workspace(self) -> Sequence[Type]:
        """The choices' weights, and each block's count for each expert."""
        return Type("f32", (self.inputs[0].shape[0] * self.operator.chosen,)), Type(
            "i32", (self.blocks * self.experts,)
        )

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (logits,), (row_weights, sources, places, offsets), (weights, counts) = inputs, outputs, workspace
        shared = {"choices": places, "weights": weights, "counts": counts, "row_weights": row_weights}
        shared |= {"sources": sources}
        tokens, one_each = logits.shape[0], round_up(self.experts, WARP_SIZE)
        return [
            self.kernel(HEADER, "choose_experts").launch(
                self.blocks, logits=logits, **shared, tokens=tokens, rows=sources.size
            ),
            self.kernel(HEADER, "lay_out_experts", one_each).launch(
                1, counts=counts, offsets=offsets, blocks=self.blocks, multiple=ROW_MULTIPLE
            ),
            self.kernel(HEADER, "place_choices").launch(
                self.blocks, **shared, offsets=offsets, tokens=tokens
            ),
        ]


@implements(RouteGrad)
class PortableRouteGrad(RouterKernel[RouteGrad]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        tensors = dict(zip(("logits", "places", "drow_weights", "dlogits"), (*inputs, *outputs), strict=True))
        return [self.kernel(HEADER, "route_grad").launch(self.blocks, **tensors, tokens=inputs[0].shape[0])]
