"""Gated DeltaNet's causal depthwise convolution, with its SiLU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Op,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.pointwise import FUNCTIONS
from trainer_compiler.ops.small_weights import SumsWeightGradients, no_sums
from trainer_runtime.tensor import Tensor


def _windows(u: np.ndarray, taps: int, documents: np.ndarray) -> list[np.ndarray]:
    """For each tap, the rows that it multiplies: zero where they would lie before the document."""
    position = np.arange(len(u)) - documents[0]
    windows = []
    for lag in reversed(range(taps)):
        window = np.roll(u, lag, axis=0)
        window[position < lag] = 0
        windows.append(window)
    return windows


def _convolve(windows: Sequence[np.ndarray], weight: np.ndarray) -> np.ndarray:
    x = np.zeros_like(windows[0])
    for window, tap in zip(windows, np.ascontiguousarray(weight.T), strict=True):
        x += window * tap
    return x


@dataclass(frozen=True)
class ConvSilu(Operator, name="conv_silu"):
    """(u[T, C], weight[C, taps], documents) -> silu(u * weight). The last tap is the current token's."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        u, weight, documents = inputs
        require(len(u.shape) == len(weight.shape) == 2, "takes matrices")
        require(weight.dtype == u.dtype and weight.shape[0] == u.shape[1], "needs a row of taps per channel")
        require(documents == Type("i32", (2, u.shape[0])), "needs each token's document")
        return (u,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        u, weight, documents = inputs
        return (FUNCTIONS["silu"](_convolve(_windows(u, weight.shape[1], documents), weight)),)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return *builder.apply(ConvSiluGrad(), *node.inputs, dy), None


@dataclass(frozen=True)
class ConvSiluGrad(SumsWeightGradients, name="conv_silu_backward"):
    """(u, weight, documents, dy) -> (du, dweight)."""

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        u, weight, documents, dy = inputs
        require((dy,) == ConvSilu().infer((u, weight, documents)), "dy must have the output's type")
        return self.kept(u, weight.widened())

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        u, weight, documents, dy = inputs
        taps = weight.shape[1]
        windows = _windows(u, taps, documents)
        dx = FUNCTIONS["silu_grad"](dy, _convolve(windows, weight))
        remaining = documents[1] - np.arange(len(u))
        du = np.zeros_like(u)
        for lag, tap in enumerate(np.ascontiguousarray(weight.T[::-1])):
            later = np.roll(dx, -lag, axis=0)
            later[remaining <= lag] = 0
            du += later * tap
        dweight = np.stack([(dx * window).sum(axis=0, dtype=np.float64) for window in windows], axis=1)
        return self.kept(du, dweight.astype(u.dtype))


class _PortableConvolution(Implementation[Op]):
    header = "portable/convolution.cuh"
    threads = 128
    width: int  # channels per thread
    batch: int  # rows that a thread loads at once
    strip: int  # tokens per block
    min_blocks: int

    def obstacle(self) -> str | None:
        u = self.inputs[0]
        if u.dtype != "bf16" or u.shape[1] % 8:
            return "the convolution takes bf16, and a multiple of 8 channels"
        return None

    @property
    def strips(self) -> int:
        return ceil_div(self.inputs[0].shape[0], self.strip)

    def config(self) -> dict[str, int]:
        channels, taps = self.inputs[1].shape
        return {
            "channels": channels,
            "taps": taps,
            "width": self.width,
            "strip": self.strip,
            "batch": self.batch,
        }

    def walk(self, function: str, **arguments: Tensor) -> Call:
        tokens, channels = self.inputs[0].shape
        kernel = Kernel(self.header, function, self.config(), self.threads, min_blocks=self.min_blocks)
        blocks = self.strips * ceil_div(channels, self.threads * self.width)
        return kernel.launch(blocks, **arguments, tokens=tokens)


@implements(ConvSilu)
class PortableConvSilu(_PortableConvolution[ConvSilu]):
    width, batch, strip, min_blocks = 4, 8, 64, 6

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        u, weight, documents = inputs
        return [self.walk("convolution::forward", u=u, weight=weight, documents=documents, y=outputs[0])]


@implements(ConvSiluGrad)
class PortableConvSiluGrad(_PortableConvolution[ConvSiluGrad]):
    # With the three tokens that four taps add, a strip is a whole number of batches.
    width, batch, strip, min_blocks = 4, 8, 253, 4

    def config(self) -> dict[str, int]:
        return super().config() | {"frozen": self.operator.frozen}

    def workspace(self) -> Sequence[Type]:
        return () if self.operator.frozen else (Type("f32", (self.strips, self.inputs[1].size)),)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        u, weight, documents, dy = inputs
        operands = {"u": u, "weight": weight, "documents": documents, "dy": dy, "du": outputs[0]}
        if self.operator.frozen:
            return [self.walk("convolution::backward", **operands, partial_sums=no_sums(u))]
        (_, dweight), (partial_sums,) = outputs, workspace
        config = {"channels": weight.shape[0], "taps": weight.shape[1]}
        total = Kernel(self.header, "convolution::sum_strips", config, self.threads)
        return [
            self.walk("convolution::backward", **operands, partial_sums=partial_sums),
            total.launch_threads(weight.size, partial_sums=partial_sums, dweight=dweight, strips=self.strips),
        ]
