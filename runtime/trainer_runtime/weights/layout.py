"""Where a model's values come from, and how its Hugging Face folder arranges them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.system.json_files import json_file
from trainer_runtime.weights.experts import is_separate, place_in_stack, stacked_shape
from trainer_runtime.weights.model_config import read_config
from trainer_runtime.weights.tensor_files import TensorHeader

CONFIG_FILE = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class WeightFile:
    name: str
    metadata: dict[str, str] | None
    tensors: tuple[TensorHeader, ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class StoredRange(NamedTuple):
    """Elements [start, stop) of a stored tensor, which begins at element `origin` of the Program's."""

    copies: list[TensorHeader]  # several, if they are tied
    start: int
    stop: int
    origin: int


@dataclass(frozen=True)
class Layout:
    """The safetensors files of the source model, which an export reproduces."""

    files: tuple[WeightFile, ...]
    trained: dict[str, str]  # a name in those files, to the Program's tensor that it is, or is a part of

    @property
    def tensors(self) -> list[TensorHeader]:
        return [tensor for file in self.files for tensor in file.tensors]

    @property
    def carried(self) -> list[TensorHeader]:
        """The tensors that are not trained, and pass through as bytes."""
        return [tensor for tensor in self.tensors if tensor.name not in self.trained]

    @cached_property
    def parts(self) -> dict[str, dict[int, list[TensorHeader]]]:
        """The stored parts of each of the Program's tensors, by number. Only experts may have several."""
        parts: dict[str, dict[int, list[TensorHeader]]] = {}
        for tensor in self.tensors:
            if name := self.trained.get(tensor.name):
                parts.setdefault(name, {}).setdefault(place_in_stack(tensor.name)[1], []).append(tensor)
        return parts

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the Program's tensors."""
        shapes = {}
        for name, parts in self.parts.items():
            part, *_ = next(iter(parts.values()))
            shapes[name] = (
                stacked_shape(name, part.shape, len(parts)) if is_separate(part.name) else part.shape
            )
        return shapes

    def locate(self, name: str, start: int, stop: int) -> Iterator[StoredRange]:
        """Where a range of the Program's flattened tensor `name` is stored, in order."""
        size = self.parts[name][0][0].size
        for number in range(start // size, math.ceil(stop / size)):
            origin = number * size
            yield StoredRange(
                self.parts[name][number], max(start - origin, 0), min(stop - origin, size), origin
            )


class Weights(Protocol):
    """A Hugging Face folder, a random initialisation, or a training checkpoint."""

    layout: Layout
    side_files: dict[str, bytes]  # config, index, tokenizer and so on, by relative path
    fingerprint: str  # tells these weights from others, wherever they lie

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """A range of the Program's flattened tensor `name`, as float32. Several threads may call it."""

    def read_carried(self, name: str) -> Iterator[bytes]:
        """The bytes of one of `layout.carried`, in chunks."""


class WrappedWeights:
    """Weights that are those of a `base`, but for what a subclass changes."""

    def __init__(self, base: Weights) -> None:
        self.base = base
        self.layout, self.side_files, self.fingerprint = base.layout, base.side_files, base.fingerprint

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        return self.base.read(name, start, stop)

    def read_carried(self, name: str) -> Iterator[bytes]:
        return self.base.read_carried(name)


def read_stored(weights: Weights, tensor: TensorHeader, start: int, stop: int) -> np.ndarray:
    """A range of one of `layout.trained`, as float32."""
    origin = place_in_stack(tensor.name)[1] * tensor.size
    return weights.read(weights.layout.trained[tensor.name], origin + start, origin + stop)


def read_whole_carried(weights: Weights, tensor: TensorHeader) -> np.ndarray:
    """The bytes of a carried tensor, in one array."""
    whole, filled = np.empty(tensor.nbytes, np.uint8), 0
    for chunk in weights.read_carried(tensor.name):
        whole[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
        filled += len(chunk)
    assert filled == tensor.nbytes, tensor
    return whole


def read_index(index: Path) -> dict[str, str]:
    """The file that holds each tensor."""
    places = read_config(index).get("weight_map")
    if not isinstance(places, dict) or not all(map(stays_inside, places.values())):
        raise UserError(f"{index} must map tensors to files in its own folder. Download or copy it again.")
    return places


def stays_inside(name: object) -> bool:
    """Whether a path taken from a file's contents names something within the folder that it is joined to."""
    if not isinstance(name, str) or "\0" in name:
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def describing_layout(
    files: dict[str, bytes], layout: Layout, settings: Mapping[str, object]
) -> dict[str, bytes]:
    """A model's side files, with these settings in its config, and with the index of a changed layout."""
    config = json.loads(files[CONFIG_FILE])
    nested = config.get("text_config")
    for part in (config, nested if isinstance(nested, dict) else {}):
        part |= {key: value for key, value in settings.items() if key in part}
    edited = {CONFIG_FILE: config}
    if INDEX_FILE in files:
        edited[INDEX_FILE] = index = json.loads(files[INDEX_FILE])
        index["metadata"] = {"total_size": sum(tensor.nbytes for tensor in layout.tensors)}
        index["weight_map"] |= {tensor.name: file.name for file in layout.files for tensor in file.tensors}
    return files | {name: json_file(value) for name, value in edited.items()}
