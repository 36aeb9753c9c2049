"""Forces a mixture's routing, which with random weights is neither even nor like a trained model's."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.program import Compute, Instruction, Launch, Program
from trainer_runtime.rank import Rank
from trainer_runtime.tensor import ITEM_BYTES, NUMPY_DTYPES, Tensor

BUSY_EXPERTS = 0.1  # of them all
_READ_LOGITS = ("route", "route_grad", "routing_statistics", "routing_statistics_grad")
_ALIGNMENT = 256


def skewed_logits(tokens: int, experts: int, chosen: int, busy_share: float) -> np.ndarray:
    """Draws logits with which a random tenth of the experts get that share of all the choices."""
    random, busy = np.random.default_rng(0), max(1, round(BUSY_EXPERTS * experts))
    least, most = max(0, chosen - (experts - busy)), min(chosen, busy)
    of_busy = np.clip(np.floor(busy_share * chosen + random.random((tokens, 1))), least, most)
    is_chosen = [
        random.permuted(np.arange(size) < count, axis=1)
        for size, count in ((busy, of_busy), (experts - busy, chosen - of_busy))
    ]
    return np.hstack(is_chosen)[:, random.permutation(experts)].astype(np.float32)


@dataclass(frozen=True)
class ForcedRouting:
    """A Program whose layers all route by `logits`, at the end of its arena. Their routers still run."""

    program: Program
    logits: Tensor
    values: np.ndarray

    @classmethod
    def of(cls, program: Program, busy_share: float) -> ForcedRouting:
        steps = program.entries["micro_step"]
        route = next((it for it in steps if isinstance(it, Compute) and it.operator == "route"), None)
        if route is None:
            raise UserError(
                "--busy-share is for a mixture of experts, and this model has none. Leave it out."
            )
        (tokens, experts), dtype = route.inputs[0].shape, route.inputs[0].dtype
        start = -(-program.arena_bytes["device"] // _ALIGNMENT) * _ALIGNMENT
        logits = replace(route.inputs[0], offset=start, pitch=experts, buffer=-1)
        forced = replace(
            program,
            arena_bytes=program.arena_bytes | {"device": start + logits.size * ITEM_BYTES[dtype]},
            entries=program.entries | {"micro_step": tuple(_reading(logits, it) for it in steps)},
        )
        values = skewed_logits(tokens, experts, route.attributes["chosen"], busy_share)
        return cls(forced, logits, values.astype(NUMPY_DTYPES[dtype]))

    def write(self, rank: Rank) -> None:
        rank.write(self.logits, self.values)


def _reading(logits: Tensor, work: Instruction) -> Instruction:
    if not isinstance(work, Compute) or work.operator not in _READ_LOGITS:
        return work
    own, *others = work.inputs
    calls = (
        replace(call, arguments=tuple(logits if it == own else it for it in call.arguments))
        if isinstance(call, Launch)
        else call
        for call in work.calls
    )
    return replace(work, inputs=(logits, *others), calls=tuple(calls))
