"""Checks records that are already token ids, and reads the masks, weights and targets beside them."""

from typing import Any, NamedTuple

import numpy as np

from trainer_runtime.data.formats.json_records import parse_embedded
from trainer_runtime.data.problems import BadRecord, wrong_type
from trainer_runtime.data.records.fields import take
from trainer_runtime.data.records.marks import LARGEST_WEIGHT
from trainer_runtime.program import NO_TARGET
from trainer_runtime.system.terminal_text import quoted

_TARGET_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_WEIGHTS = ("weights", "loss_weights")
_MOST_TARGETS = 256  # for which a build has room
TOKENIZED_FIELDS = (
    "input_ids",
    "labels",
    "attention_mask",
    "position_ids",
    "seq_lengths",
    "target_ids",
    *_TARGET_MASKS,
    *_WEIGHTS,
)


class Ids(NamedTuple):
    """The arrays of a `tokenized.Document`."""

    tokens: np.ndarray
    labels: np.ndarray | None
    weights: np.ndarray | None
    target_ids: np.ndarray | None


def read_tokenized(fields: dict[str, Any], vocab_size: int) -> list[Ids]:
    """One document, or several where the record was already packed."""
    tokens = _integers(fields, "input_ids")
    labels = _integers(fields, "labels", len(tokens)) if "labels" in fields else tokens
    for name in _TARGET_MASKS:
        if name in fields:
            labels = np.where(_mask(fields, name, len(tokens)), labels, NO_TARGET)
    weights, target_ids = _weighted_targets(fields, len(tokens), vocab_size)
    if weights is not None:
        labels = np.where(weights.any(axis=1), labels, NO_TARGET)
        if weights.shape[1] == 1:
            labels = labels if target_ids is None else np.where(labels == NO_TARGET, labels, target_ids[:, 0])
            weights, target_ids = None if (weights[labels != NO_TARGET] == 1).all() else weights[:, 0], None
    # 0 is padding. Axolotl numbers the documents of a packed record here, from 1.
    attended = np.ones_like(tokens)
    if "attention_mask" in fields:
        attended = _integers(fields, "attention_mask", len(tokens))
    kept = attended != 0
    steps = np.diff(attended[kept], prepend=1)
    if steps[:1].any() or ((steps < 0) | (steps > 1)).any():
        raise BadRecord(
            "'attention_mask' has a number that is neither 0 nor 1",
            "Use 0 for padding and 1 for a token, or number the record's documents 1, 2, 3 in their order.",
        )
    tokens, labels = tokens[kept], labels[kept]
    _check_range("input_ids", tokens, vocab_size)
    _check_range("labels", labels[labels != NO_TARGET], vocab_size)
    weights, target_ids = (None if it is None else it[kept] for it in (weights, target_ids))
    cuts = np.flatnonzero(np.diff(_document_numbers(fields, kept)) | steps[1:]) + 1
    return [
        Ids(
            tokens[at],
            None if np.array_equal(tokens[at][1:], labels[at][1:]) else labels[at],
            None if weights is None else weights[at],
            None if target_ids is None else target_ids[at],
        )
        for at in map(slice, [0, *cuts], [*cuts, None])
    ]


def _weighted_targets(
    fields: dict[str, Any], length: int, vocab_size: int
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The record's weights and target ids, as [length, K]. An id that has no weight is 0."""
    given = take(dict(fields), *_WEIGHTS)
    weights = None if given is None else _table(given, "weights", length, {int, float, bool}, 0)
    if weights is not None and not (abs(weights) <= LARGEST_WEIGHT).all():
        raise BadRecord(
            f"'weights' has a number that is not within {LARGEST_WEIGHT:,.0f} of 0", "Correct it."
        )
    ids = (
        _table(fields["target_ids"], "target_ids", length, {int}, NO_TARGET)
        if "target_ids" in fields
        else None
    )
    widths = {1 if it is None else it.shape[1] for it in (weights, ids)}
    if len(widths) > 1:
        raise _unlike_shapes()
    if ids is None:
        return weights, None
    if weights is None:
        weights = (ids != NO_TARGET).astype(float)
    elif weights[ids == NO_TARGET].any():
        raise _unlike_shapes()
    _check_range("target_ids", ids[weights != 0], vocab_size)
    return weights, np.where(weights != 0, ids, 0).astype(np.int64)


def _unlike_shapes() -> BadRecord:
    return BadRecord("'target_ids' and 'weights' differ in shape", "Give one weight for each target id.")


def _table(value: Any, name: str, length: int, allowed: set[type], padding: int) -> np.ndarray:
    """Reads a number or a list of numbers for each token, as rows that are padded to one width."""
    items = parse_embedded(value, repr(name))
    if not isinstance(items, list) or len(items) != length:
        raise BadRecord(
            f"{name!r} and 'input_ids' differ in length", "Give an item for each token, unshifted."
        )
    rows = [it if isinstance(it, list) else [] if it is None else [it] for it in items]
    numbers, widths = [number for row in rows for number in row], np.array([*map(len, rows)], int)
    if strays := [it for it in numbers if type(it) not in allowed or abs(it) > 2**63]:
        raise wrong_type(f"an item of {name!r}", strays[0], "a number" if float in allowed else "an id")
    if (width := widths.max(initial=1)) > _MOST_TARGETS:
        raise BadRecord(
            f"{name!r} has more than the limit of {_MOST_TARGETS} items for a token", "Keep the likeliest."
        )
    table = np.full((length, width), padding, np.float64)
    table[np.arange(width) < widths[:, None]] = numbers
    return table


def _document_numbers(fields: dict[str, Any], kept: np.ndarray) -> np.ndarray:
    """For each token that is kept, the number of its document within a packed record."""
    length = len(kept)
    if "position_ids" in fields:
        return np.cumsum(_integers(fields, "position_ids", length)[kept] == 0)
    if "seq_lengths" not in fields:
        return np.zeros(kept.sum(), int)
    lengths = _integers(fields, "seq_lengths")
    if (lengths < 0).any() or lengths.sum() != length:
        raise BadRecord("'seq_lengths' does not add up to the length of 'input_ids'", "Correct or remove it.")
    return np.repeat(np.arange(len(lengths)), lengths)[kept]


def _mask(fields: dict[str, Any], name: str, length: int) -> np.ndarray:
    mask = _integers(fields, name, length)
    if len(strays := mask[(mask != 0) & (mask != 1)]):
        raise BadRecord(
            f"{name!r} has a number that is neither 0 nor 1",
            f"It is {strays[0]}. Use 1 for a target and 0 for any other token, or name the field 'weights'.",
        )
    return mask


def _integers(fields: dict[str, Any], name: str, length: int | None = None) -> np.ndarray:
    values = parse_embedded(fields[name], repr(name))
    allowed = {int, bool} if name in (*_TARGET_MASKS, "attention_mask") else {int}
    if not isinstance(values, list):
        raise wrong_type(repr(name), values, "a list of integers")
    if not set(map(type, values)) <= allowed:
        values = [int(it) if isinstance(it, float) and it.is_integer() else it for it in values]
        if strays := [value for value in values if type(value) not in allowed]:
            raise BadRecord(f"{name!r} must be a flat list of integers", f"It holds {quoted(strays[0])}.")
    if length is not None and len(values) != length:
        raise BadRecord(
            f"{name!r} and 'input_ids' differ in length",
            f"They have {len(values):,} and {length:,} items. Give one for each token, unshifted.",
        )
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise BadRecord(f"{name!r} has a number outside any vocabulary", "Tokenize the data again.") from None


def _check_range(name: str, ids: np.ndarray, vocab_size: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise BadRecord(
            f"{name!r} has an id outside the vocabulary of {vocab_size:,}",
            f"It is {int(outside[0])}. Use this model's tokenizer; only labels may be -100.",
        )
