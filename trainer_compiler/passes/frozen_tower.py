"""Refuses flags that ask for the vision tower to be trained, which no pass would otherwise hear of."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from trainer_compiler.models.tower import define_tower
from trainer_compiler.spec.tower import TowerSpec
from trainer_runtime.errors import UserError

# A pattern such as `mlp` finds some of the tower's tensors too, but is meant for the language model.
_OWN_WORDS = re.compile(r"(?<!\w)(visual|merger|patch_embed|pos_embed|linear_fc|qkv(?!\w))")


def refuse_training(tower: TowerSpec, asked: Mapping[str, Sequence[str]]) -> None:
    """`asked` has, by flag, the names or patterns of what is to be trained."""
    tensors = [parameter.value.name for parameter in define_tower(tower, 1, 1, "f32").parameters]
    names = [*tensors, *(name.rpartition(".")[0] for name in tensors)]
    for flag, patterns in asked.items():
        for pattern in filter(_OWN_WORDS.search, patterns):
            if any(_finds(pattern, name) for name in names):
                raise UserError(
                    f"{flag} {pattern!r} names the vision tower, which is never trained. Name only the "
                    "language model's modules: it learns from images through the frozen tower."
                )


def _finds(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error:  # a module's plain name need not be a pattern
        return False
