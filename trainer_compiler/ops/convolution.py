"""Gated DeltaNet's causal depthwise convolution, with its SiLU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, require


def _windows(u: np.ndarray, taps: int, documents: np.ndarray) -> list[np.ndarray]:
    """For each tap, the rows that it multiplies: zero where they would lie before the document."""
    position = np.arange(len(u)) - documents[0]
    windows = []
    for lag in reversed(range(taps)):
        window = np.roll(u, lag, axis=0)
        window[position < lag] = 0
        windows.append(window)
    return windows


def _convolve(windows: Sequence[np.ndarray], weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The convolution, and its sigmoid."""
    x = np.zeros_like(windows[0])
    for window, tap in zip(windows, np.ascontiguousarray(weight.T), strict=True):
        x += window * tap
    with np.errstate(over="ignore"):
        return x, 1 / (1 + np.exp(-x))


@dataclass(frozen=True)
class ConvSilu(Operator):
    """(u[T, C], weight[C, taps], documents) -> silu(u * weight). The last tap is the current token's."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        u, weight, documents = inputs
        require(len(u.shape) == len(weight.shape) == 2, "takes matrices")
        require(weight.dtype == u.dtype and weight.shape[0] == u.shape[1], "needs a row of taps per channel")
        require(documents == Type("i32", (2, u.shape[0])), "needs each token's document")
        return (u,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        u, weight, documents = inputs
        x, sigmoid = _convolve(_windows(u, weight.shape[1], documents), weight)
        return (x * sigmoid,)

    def gradient(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        (dy,) = gradients
        assert dy is not None
        return *builder.apply(ConvSiluBackward(), *node.inputs, dy), None


@dataclass(frozen=True)
class ConvSiluBackward(Operator):
    """(u, weight, documents, dy) -> (du, dweight)."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        u, weight, documents, dy = inputs
        require((dy,) == ConvSilu().infer((u, weight, documents)), "dy must have the output's type")
        return u, weight.widened()

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        u, weight, documents, dy = inputs
        taps = weight.shape[1]
        windows = _windows(u, taps, documents)
        x, sigmoid = _convolve(windows, weight)
        dx = dy * sigmoid * (1 + x * (1 - sigmoid))
        remaining = documents[1] - np.arange(len(u))
        du = np.zeros_like(u)
        for lag, tap in enumerate(np.ascontiguousarray(weight.T[::-1])):
            later = np.roll(dx, -lag, axis=0)
            later[remaining <= lag] = 0
            du += later * tap
        dweight = np.stack([(dx * window).sum(axis=0, dtype=np.float64) for window in windows], axis=1)
        return du, dweight.astype(u.dtype)
