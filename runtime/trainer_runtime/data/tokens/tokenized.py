"""What tokenizing gives: documents, and notices of what happened to records on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer_runtime.data.images.placing import FIRST_IMAGE
from trainer_runtime.program import NO_TARGET


@dataclass(slots=True)
class Document:
    file: int
    line: int
    tokens: np.ndarray
    labels: np.ndarray | None = None  # unshifted; None where every token is its own label
    continues: bool = False  # more of the previous document: a long text arrives in parts
    same_chat: bool = False  # another turn of the previous document's chat
    record: int = 1
    weights: np.ndarray | None = None  # unshifted: [length], or [length, K] beside `target_ids`
    target_ids: np.ndarray | None = None  # [length, K], which are predicted in the place of the labels
    images: Sequence[Any] = ()  # the tokens of the nth are FIRST_IMAGE + n. The cache takes them as bytes.

    def with_images(self, places: np.ndarray, images: Sequence[Any]) -> "Document":
        """The document with one of these images at each of the places. None is a target."""
        tokens, labels = self.tokens.copy(), (self.tokens if self.labels is None else self.labels).copy()
        tokens[places], labels[places] = FIRST_IMAGE + np.arange(len(images)), NO_TARGET
        return replace(self, tokens=tokens, labels=labels, images=images)

    def taking(self, places: np.ndarray) -> "Document":
        """The document with only these of its places."""
        arrays = {name: getattr(self, name) for name in ("tokens", "labels", "weights", "target_ids")}
        return replace(self, **{name: it[places] for name, it in arrays.items() if it is not None})

    def closed(self, closing_stop: Sequence[int]) -> "Document":
        """The document with `closing_stop[0]` as one more target, if its last is one of the other tokens."""
        if not closing_stop or self.labels is None or self.target_ids is not None:
            return self
        last = int(np.flatnonzero(self.labels != NO_TARGET).max(initial=0))
        if not last or self.labels[last] not in closing_stop[1:] or (self.tokens[last:] < 0).any():
            return self
        longer = self.taking(np.append(np.arange(last + 1), last))
        assert longer.labels is not None
        longer.tokens[-1] = longer.labels[-1] = closing_stop[0]
        return longer

    def times(self, weight: float) -> "Document":
        if weight == 1:
            return self
        return replace(
            self, weights=weight * (np.ones(len(self.tokens)) if self.weights is None else self.weights)
        )

    def as_arrays(self) -> dict[str, Any]:
        """The document as a record of token ids."""
        labels = self.tokens.copy() if self.labels is None else self.labels
        arrays: dict[str, Any] = {"labels": labels, "weights": self.weights, "target_ids": self.target_ids}
        arrays["images"] = list(self.images) or None
        return {"input_ids": self.tokens} | {name: it for name, it in arrays.items() if it is not None}


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that happened to a record and that the user must hear of."""

    file: int
    line: int
    cause: str
    dropped: bool = True


@dataclass(frozen=True, slots=True)
class Tally:
    """How many records had one cause, and where the first of them is."""

    cause: str
    dropped: bool
    count: int
    file: int
    line: int


def count_targets(labels: np.ndarray) -> int:
    """The targets among a document's unshifted labels. The first is none, as nothing predicts it."""
    return int(np.count_nonzero(labels[1:] != NO_TARGET))
