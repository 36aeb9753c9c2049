"""An adapter's thin matmuls with dropout at Qwen3.8-27B's shapes, and the plain ones that they replace."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from benchmarks.cases import Case, Random
from trainer_compiler.ops.dropout import DroppedInputGrad, DroppedLinear, DroppedWeightGrad
from trainer_compiler.ops.matmul.epilogues import StoreWide
from trainer_compiler.ops.matmul.layout import TN
from trainer_compiler.ops.matmul.operator import Matmul

_RATE = 0.05
# Each input's width, and the rank of the adapters that are stacked on it.
_SHAPES = {"qkv": (5120, 96), "gate_up": (5120, 64), "down": (17408, 32)}


def cases(tokens: int) -> Iterator[Case]:
    keys = np.random.default_rng(0).integers(1, 2**31, tokens, np.int32)
    for name, (width, rank) in _SHAPES.items():
        x, a, dy = Random((tokens, width)), Random((rank, width)), Random((tokens, rank))
        yield Case(f"dropout/{name}/forward", DroppedLinear(_RATE, 0), [x, a, keys])
        yield Case(f"dropout/{name}/forward_without", Matmul(), [x, a])
        yield Case(f"dropout/{name}/weight_gradient", DroppedWeightGrad(_RATE, 0), [x, dy, keys])
        yield Case(f"dropout/{name}/weight_gradient_without", Matmul(TN, StoreWide()), [dy, x])
        yield Case(f"dropout/{name}/input_gradient", DroppedInputGrad(_RATE, 0), [dy, a, keys])
