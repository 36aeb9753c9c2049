"""Which degrees of context parallelism a model and a number of ranks allow."""

from __future__ import annotations

import math

from trainer_compiler.spec.model import ModelSpec
from trainer_runtime.errors import UserError


def context_degrees(model: ModelSpec, ranks: int) -> list[int]:
    """The numbers of ranks that can share a row, rising from 1."""
    most = math.gcd(ranks, *_head_counts(model).values())
    return [degree for degree in range(1, most + 1) if most % degree == 0]


def check_context_degree(degree: int, model: ModelSpec, ranks: int) -> None:
    allowed = context_degrees(model, ranks)
    if degree in allowed:
        return
    heads = _head_counts(model)
    counts = [f"the number of ranks ({ranks})", *(f"{what} ({count})" for what, count in heads.items())]
    remedy = f"Choose from {', '.join(map(str, allowed))}" if allowed[1:] else "Leave it out"
    if degree > 1 and not any(count % degree for count in heads.values()):
        remedy += f", or give --gpus a multiple of {degree}"
    raise UserError(
        f"--context-parallel must divide {', '.join(counts[:-1])} and {counts[-1]}, "
        f"and {degree} will not do. {remedy}."
    )


def _head_counts(model: ModelSpec) -> dict[str, int]:
    """Counts the heads that are dealt to the ranks. Attention's key heads are copied if too few."""
    counts = {}
    if "full_attention" in model.layer_types:
        counts["attention's query heads"] = model.num_attention_heads
    if model.delta_net and "linear_attention" in model.layer_types:
        counts["the delta rule's key heads"] = model.delta_net.linear_num_key_heads
    return counts
