"""Checks and loads a model's vision tower, whose tensors are among those that a run carries along."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.program import CheckpointTensor, Tower
from trainer_runtime.rank import Rank
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.tensor import ITEM_BYTES, NUMPY_DTYPES, Tensor
from trainer_runtime.weights.layout import CONFIG_FILE, Weights, read_whole_carried
from trainer_runtime.weights.matching import REMEDY
from trainer_runtime.weights.model_config import flatten_config
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorHeader


def check_tower(tower: Tower, source: Weights) -> dict[str, TensorHeader]:
    """Refuses a model that lacks the tower that the build has. Gives its tensors, by name."""
    stored = {tensor.name: tensor for tensor in source.layout.carried}
    if not any(tensor.name in stored for tensor in tower.tensors):
        raise UserError(
            "This trainer was built with --images, and the model has no weights for a vision tower, which is "
            "never trained here. Start from a whole Qwen3.5 checkpoint and not from scratch, or train on "
            "text alone, without --images."
        )
    config = flatten_config(json.loads(source.side_files[CONFIG_FILE]))
    vision = config.get("vision_config", {})
    given = {key: config.get(key) for key in ("mrope_section", "image_token_id")}
    given |= vision | (vision.get("rope_parameters") or {})
    for key, value in tower.must_match.items():
        if given.get(key) not in (None, value):
            raise UserError(f"The {key} of the model's vision tower is {given[key]}, not {value}. {REMEDY}")
    for tensor in tower.tensors:
        if not (header := stored.get(tensor.name)):
            raise UserError(f"The model's vision tower lacks {tensor.name}. {REMEDY}")
        if header.dtype not in FLOAT_DTYPES or header.shape != tuple(tensor.shape):
            raise UserError(
                f"The model holds {tensor.name} as {header.dtype} {list(header.shape)}, and this trainer "
                f"needs {list(tensor.shape)} in one of {', '.join(FLOAT_DTYPES)}. {REMEDY}"
            )
    return stored


def fill_tower(
    rank: Rank,
    tower: Tower,
    source: Weights,
    changed: Callable[[str, np.ndarray], np.ndarray] = lambda _, values: values,
) -> None:
    """Loads all of the tower into this rank. `changed` gives a flat tensor as an adapter leaves it."""
    stored, groups = check_tower(tower, source), {group.name: group.weights for group in tower.groups}

    def place_of(tensor: CheckpointTensor) -> Tensor:
        (piece,) = tensor.pieces
        return groups[tensor.group].columns(piece.group_start, piece.group_start + piece.length)

    def read(tensor: CheckpointTensor) -> np.ndarray:
        header = stored[tensor.name]
        values = read_whole_carried(source, header).view(FLOAT_DTYPES[header.dtype])
        if not np.isfinite(values).all():
            raise UserError(f"The model holds NaN or infinity in {tensor.name}. Download it again.")
        return changed(tensor.name, values).astype(NUMPY_DTYPES[groups[tensor.group].dtype], copy=False)

    total = sum(place.size * ITEM_BYTES[place.dtype] for place in map(place_of, tower.tensors))
    with ProgressBar("Loading the vision tower", total, rank.index == 0) as progress:
        for tensor, values in map_ahead(read, tower.tensors):
            rank.write(place_of(tensor), values)
            progress.advance(values.nbytes)
            rank.heartbeat()
