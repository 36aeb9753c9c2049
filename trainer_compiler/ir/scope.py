"""Where in the model a node belongs."""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal["embedding", "layer", "head", "update"]
Part = Literal[
    "mixer",  # attention or the delta rule, with their projections
    "mlp",
    "experts",  # a mixture of them, with its router
    "loss",  # the logits and what is computed from them
    "weights",  # what is computed from the block's weights alone: gathers, casts, an adapter's spread form
    "gradients",  # the reduction of its weights' gradients
]


class Scope(NamedTuple):
    """A block of the model, and a part of it. Passes decide by `kind`, `layer` and `part`, never by name."""

    block: str
    kind: Kind
    layer: int | None = None
    part: Part | None = None

    @classmethod
    def of_layer(cls, index: int) -> Scope:
        return cls(f"layers.{index}", "layer", index)

    def at(self, part: Part | None) -> Scope:
        """Another part of the same block."""
        return self._replace(part=part)

    def __str__(self) -> str:
        return f"{self.block}/{self.part}" if self.part else self.block


EMBEDDING, HEAD = Scope("embedding", "embedding"), Scope("head", "head")
MTP = Scope("mtp", "head")  # the multi-token prediction head, with its layer
