"""The kernels of one block of Qwen3.6-35B-A3B's routed experts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.cases import Case, Random
from trainer_compiler.ops.matmul.epilogues import StoreWide, Swiglu, SwigluGrad
from trainer_compiler.ops.matmul.grouping import Grouping
from trainer_compiler.ops.matmul.layout import NN, NT, TN
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.routing.dispatch import Combine
from trainer_compiler.ops.routing.route import ROW_MULTIPLE, Route, RouteGrad

HIDDEN, EXPERTS, CHOSEN, WIDTH = 2048, 256, 8, 512


def cases(tokens: int) -> Iterator[Case]:
    logits = np.random.default_rng(0).standard_normal((tokens, EXPERTS), np.float32)
    weights, sources, places, offsets = Route(CHOSEN, True).reference([logits])
    x, hidden = Random((tokens, HIDDEN)), Random((len(sources), WIDTH))
    gate_up, outputs = Random((len(sources), 2 * WIDTH)), Random((len(sources), HIDDEN))
    of_gate_up = Random((EXPERTS * 2 * WIDTH, HIDDEN), scale=0.02)
    of_down = Random((EXPERTS * HIDDEN, WIDTH), scale=0.02)
    plain, routing = Grouping(EXPERTS, ROW_MULTIPLE), [offsets, sources]
    gathering = replace(plain, gathered="a")

    def of_weight(gathered: str) -> Matmul:
        return Matmul(TN, StoreWide(), grouping=replace(plain, along="depth", gathered=gathered))

    forward = Matmul(NT, Swiglu(True, weighted=True), grouping=gathering)
    backward = Matmul(NN, SwigluGrad(True, weighted=True), grouping=gathering)
    yield Case("experts/route", Route(CHOSEN, True), [Random(logits.shape)])
    yield Case("experts/gate_up/forward", forward, [x, of_gate_up, *routing, weights])
    yield Case("experts/down/forward", Matmul(grouping=plain), [hidden, of_down, offsets])
    yield Case("experts/combine", Combine(CHOSEN), [outputs, sources, places])
    yield Case("experts/down/input_grad", backward, [x, of_down, *routing, gate_up, weights])
    yield Case("experts/down/weight_grad", of_weight("a"), [x, hidden, *routing])
    yield Case("experts/gate_up/weight_grad", of_weight("b"), [gate_up, x, *routing])
    yield Case("experts/gate_up/input_grad", Matmul(NN, grouping=plain), [gate_up, of_gate_up, offsets])
    yield Case("experts/route_grad", RouteGrad(CHOSEN, True), [Random(logits.shape), places, weights])
