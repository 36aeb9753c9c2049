"""Checks a call's documents, and lays them end to end in flat arrays."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from trainer_runtime.data.images.decoding import Image
from trainer_runtime.data.images.placing import FIRST_IMAGE
from trainer_runtime.data.images.processor import check_fits_tower
from trainer_runtime.errors import UserError
from trainer_runtime.program import NO_TARGET, Program
from trainer_runtime.system.terminal_text import counted, quoted

Document = Mapping[str, Any]
_KEYS = ("input_ids", "labels", "weights", "target_ids", "logprobs", "advantages", "images")


class Documents:
    """A call's documents, whose N places each have K targets, where K is the most that any document gives.

    Only `input_ids` and `labels` are read at first. The loss then reads what else it needs.
    """

    def __init__(self, given: Iterable[Document], program: Program) -> None:
        self._given, self._vocab_size = _as_list(given), program.model.vocab_size
        ids = self._arrays("input_ids", whole=True, required=True)
        self._check_lengths(ids, program.job.seq_len)
        self.lengths = np.array([len(it) for it in ids.values()], np.int64)
        self.bounds = np.append(0, np.cumsum(self.lengths))
        self._spans = list(pairwise(self.bounds.tolist()))
        self._token_shapes = [it.shape for it in ids.values()]
        tokens = self._filled(np.empty(self.bounds[-1], np.int64), "input_ids", ids)
        self._check_ids("input_ids", tokens)
        self.tokens = tokens.astype(np.int32)  # those of image n are FIRST_IMAGE + n
        self.images = self._read_images(program)

        target_ids = self._arrays("target_ids", whole=True)
        self._shapes = self._target_shapes(target_ids, program.targets_per_token)  # of the results too
        self._asked, self.targets = self._read_targets(tokens, target_ids)  # bool and i32 [N, K]
        self.weights = np.zeros(self.targets.shape, np.float32)  # or advantages
        self.old_logprobs: np.ndarray | None = None  # f32 [N]
        self._shares_scored = False

    def read_weights(self) -> None:
        """Reads what cross-entropy needs. Its weights add up, so documents may share scored places."""
        self.weights = self._numbers("weights", self._arrays("weights"), default=1)
        self._shares_scored = True

    def read_advantages(self) -> None:
        """Reads what a policy's loss needs."""
        for number in self._having("target_ids"):
            _refuse(number, "has target_ids, which only cross_entropy and a function take.")
        self.weights = self._numbers("advantages", self._arrays("advantages", required=True))
        self.old_logprobs = self._numbers("logprobs", self._arrays("logprobs", required=True))[:, 0]

    def take_derivatives(self, derivatives: Iterable[Any]) -> None:
        """Takes the weights with which cross-entropy has the gradient of the caller's own loss."""
        arrays = {n: _as_array(n, "derivative", it, whole=False) for n, it in enumerate(derivatives)}
        if len(arrays) != len(self._given):
            raise UserError(
                f"The loss function returned {counted(len(arrays), 'derivative')} for "
                f"{counted(len(self._given), 'document')}. Return an array for each document."
            )
        self.weights = -self._numbers("derivative", arrays)

    def shareable(self) -> np.ndarray:
        """How many of each document's first tokens may be computed once for it and others.

        A document with labels gives the same answer for `forward` and for a policy's loss. They are then
        packed alike, and so give the same bits.
        """
        private = np.zeros(len(self.tokens), bool)
        for number, ((start, end), document) in enumerate(zip(self._spans, self._given, strict=True)):
            has_labels = document.get("labels") is not None
            if document.get("target_ids") is not None or (has_labels and not self._shares_scored):
                private[start:end] = self.targets[start:end, 0] != NO_TARGET
            elif document.get("advantages") is not None and not self._shares_scored:
                advantages = _as_array(number, "advantages", document["advantages"], whole=False)
                self._check_shape(number, "advantages", advantages, (end - start,))
                private[start + 1 : end] = advantages[1:] != 0
        places = np.append(np.flatnonzero(private), len(private))
        return np.minimum(places[np.searchsorted(places, self.bounds[:-1])] - self.bounds[:-1], self.lengths)

    def split(self, logprobs: np.ndarray) -> list[np.ndarray]:
        """Cuts the [N, K] log-probabilities into an array for each document, in the shape of its targets."""
        logprobs = np.where(self._asked, logprobs, np.float32(0))
        return [
            logprobs[start:end, : shape[1]] if shape[1:] else logprobs[start:end, 0]
            for (start, end), shape in zip(self._spans, self._shapes, strict=True)
        ]

    def contents(self) -> Iterator[memoryview]:
        """All that decides the ranks' work on these documents."""
        arrays = self.lengths, self.shareable(), self.tokens, self.targets, self.weights, self.old_logprobs
        yield from (array.ravel().data for array in arrays if array is not None)
        yield from (memoryview(image.digest) for image in self.images)

    def _read_images(self, program: Program) -> list[Image]:
        """Gives the distinct images, and marks their tokens."""
        numbers: dict[tuple[bytes, int, int], int] = {}
        distinct: list[Image] = []
        for number, ((start, end), document) in enumerate(zip(self._spans, self._given, strict=True)):
            images = _images_of(number, document, program)
            if program.tower is None:
                continue
            tokens = self.tokens[start:end]
            is_placeholder = tokens == program.tower.token_id
            if is_placeholder.any() and document.get("labels") is not None:
                labels = _as_array(number, "labels", document["labels"], whole=True)
                self._check_shape(number, "labels", labels, tokens.shape)
                if is_placeholder.sum() != sum(image.tokens for image in images):  # a sampler wrote some
                    is_placeholder &= labels == NO_TARGET
            for image, places in zip(images, _runs(number, is_placeholder, images), strict=True):
                key = image.digest, image.rows, image.columns
                if numbers.setdefault(key, len(distinct)) == len(distinct):
                    image.contents()  # a rank that found its file changed would end the engine
                    distinct.append(image)
                tokens[places] = FIRST_IMAGE + numbers[key]
        return distinct

    def _check_lengths(self, ids: dict[int, np.ndarray], seq_len: int) -> None:
        for number, values in ids.items():
            if values.ndim != 1 or not len(values):
                _refuse(number, f"has input_ids of shape {list(values.shape)}. Give one list of token ids.")
            if len(values) > seq_len:
                _refuse(
                    number,
                    f"has {len(values):,} tokens, and a row holds {seq_len:,}. "
                    "Shorten it, or build with a larger --seq-len.",
                )
        for number, mask in self._arrays("attention_mask").items():
            if not mask.all():
                _refuse(number, "has zeros in its attention_mask. Give it without its padding.")

    def _target_shapes(self, target_ids: dict[int, np.ndarray], most: int) -> list[tuple[int, ...]]:
        shapes = list(self._token_shapes)
        for number, values in target_ids.items():
            if values.shape[:1] != shapes[number] or values.ndim > 2 or not values.size:
                length = shapes[number][0]
                _refuse(number, f"has target_ids of shape {list(values.shape)}, and not [{length}, K].")
            if (width := values.size // len(values)) > most:
                _refuse(
                    number,
                    f"has {width} targets at each place, and this trainer has room for {most}. "
                    f"Build it with --targets-per-token {width}.",
                )
            shapes[number] = values.shape
        return shapes

    def _read_targets(
        self, tokens: np.ndarray, target_ids: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which targets the caller asks for, and the targets for the device."""
        labels = self._filled(tokens.copy(), "labels", self._arrays("labels", whole=True))
        scored = (labels != NO_TARGET) & (self.tokens >= 0)
        scored[self.bounds[:-1]] = False
        remedy = f"Give the token of that same place, or {NO_TARGET}; other targets go in target_ids."
        self._refuse_any(scored & (labels != tokens), "labels", labels, remedy)

        width = max((values.size // len(values) for values in target_ids.values()), default=1)
        targets = np.full((len(tokens), width), NO_TARGET)
        targets[:, 0] = tokens
        self._filled(targets, "target_ids", target_ids)
        asked = (targets != NO_TARGET) & scored[:, None]
        self._check_ids("target_ids", targets, asked)
        targets[~asked] = NO_TARGET
        if width > 1:  # the device counts the other targets only beside a first
            np.copyto(targets[:, 0], tokens, where=asked.any(axis=1) & ~asked[:, 0])
        return asked, targets.astype(np.int32)

    def _numbers(self, key: str, arrays: dict[int, np.ndarray], default: float = 0) -> np.ndarray:
        """A number for each target, and zero where there is none."""
        with np.errstate(over="ignore"):
            values = self._filled(np.full(self.targets.shape, default, np.float32), key, arrays)
        self._refuse_any(~np.isfinite(values), key, values, "Give finite numbers.")
        values *= self._asked
        return values

    def _having(self, key: str) -> list[int]:
        return [number for number, document in enumerate(self._given) if document.get(key) is not None]

    def _arrays(self, key: str, whole: bool = False, required: bool = False) -> dict[int, np.ndarray]:
        numbers = self._having(key)
        if required and len(numbers) < len(self._given):
            remedy = "`tokenize` makes them." if key == "input_ids" else "This loss needs one for each token."
            _refuse(min({*range(len(self._given))} - {*numbers}), f"has no {key}. {remedy}")
        return {number: _as_array(number, key, self._given[number][key], whole) for number in numbers}

    def _filled(self, flat: np.ndarray, key: str, arrays: dict[int, np.ndarray]) -> np.ndarray:
        """Writes the arrays into `flat`, which has a value for each token or a row for its targets."""
        shapes = self._token_shapes if flat.ndim == 1 else self._shapes
        for number, values in arrays.items():
            self._check_shape(number, key, values, shapes[number])
            (start, end), columns = self._spans[number], values.reshape(len(values), -1)
            flat.reshape(len(flat), -1)[start:end, : columns.shape[1]] = columns
        return flat

    def _check_shape(self, number: int, key: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
        if values.shape != shape:
            _refuse(
                number,
                f"has {key} of shape {list(values.shape)}, and needs {list(shape)}: place t is about "
                "predicting input_ids[t], so nothing is shifted or left out.",
            )

    def _check_ids(self, key: str, ids: np.ndarray, used: np.ndarray | bool = True) -> None:
        outside = used & ((ids < 0) | (ids >= self._vocab_size))
        self._refuse_any(outside, key, ids, f"The model's vocabulary has {self._vocab_size:,} ids.")

    def _refuse_any(self, wrong: np.ndarray, key: str, values: np.ndarray, remedy: str) -> None:
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0])
            number = int(np.searchsorted(self.bounds, index[0], "right")) - 1
            _refuse(number, f"has {values[index]} at {key}[{index[0] - self.bounds[number]}]. {remedy}")


def _refuse(number: int, complaint: str) -> NoReturn:
    raise UserError(f"documents[{number}] {complaint}")


def _images_of(number: int, document: Document, program: Program) -> Sequence[Image]:
    images = [] if document.get("images") is None else document["images"]
    if not (isinstance(images, list | tuple) and all(isinstance(image, Image) for image in images)):
        _refuse(number, f"must have the images that `tokenize` gives, and has {quoted(images)}.")
    for image in images:
        if program.tower is None:
            _refuse(number, "has an image, and this trainer takes none. Build it again with --images.")
        check_fits_tower(image.tokens, image.processor, program.tower.max_tokens)
    return images


def _runs(number: int, is_placeholder: np.ndarray, images: Sequence[Image]) -> list[np.ndarray]:
    """The places of each image's tokens."""
    places, sizes = np.flatnonzero(is_placeholder), [image.tokens for image in images]
    runs = np.split(places, np.cumsum(sizes, dtype=int))[:-1]
    if len(places) != sum(sizes) or any(run[-1] - run[0] >= len(run) for run in runs):
        _refuse(
            number,
            f"has {counted(len(places), 'image token')}, and its {counted(len(images), 'image')} need "
            f"{sum(sizes):,}, with no gap in any. Keep both as `tokenize` gave them.",
        )
    return runs


def _as_list(given: Iterable[Document]) -> Sequence[Document]:
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise UserError(f"`documents` must be a list of dicts, and is a {type(given).__name__}.")
    documents = list(given)
    for number, document in enumerate(documents):
        if not isinstance(document, Mapping):
            _refuse(number, f"is a {type(document).__name__}. Give a dict that holds input_ids.")
        for key in document:
            if (meant := _misspelt(key)) and meant not in document:
                _refuse(number, f"has the key {quoted(key)}, which is not read. Name it {meant}, or drop it.")
    return documents


@lru_cache
def _misspelt(key: object) -> str | None:
    """The key of ours that another is nearly. Any other key is the caller's own business."""
    return next(iter(difflib.get_close_matches(str(key).lower(), _KEYS, 1, cutoff=0.9)), None)


def _as_array(number: int, key: str, value: Any, whole: bool) -> np.ndarray:
    wanted = f"must have an array of {'whole ' * whole}numbers as its {key}"
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # as a tensor on a GPU gives, with its remedy
        _refuse(number, f"{wanted}: {error}")
    if values.size and values.dtype.kind not in ("iu" if whole else "iufb"):
        _refuse(number, f"{wanted}, and has {quoted(value)}.")
    return values
