"""LoRA adapters: one that is stored, a base with the adapter that a run trains, and the two merged."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.program import ADAPTER_SUFFIXES, Model
from trainer_runtime.weights import peft_format
from trainer_runtime.weights.layout import CONFIG_FILE, INDEX_FILE, Layout, Weights
from trainer_runtime.weights.model_config import read_config
from trainer_runtime.weights.peft_format import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    ADAPTER_SIDE_FILES,
    BASE_CONFIG_FILE,
    BASE_FINGERPRINT_FILE,
    PEFT_PREFIX,
)
from trainer_runtime.weights.scratch import RandomWeights
from trainer_runtime.weights.shards import RangeReader
from trainer_runtime.weights.side_files import read_side_files
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorFile, tensor_header

DEFAULT_ALPHA = 32.0
_SAMPLE_ELEMENTS = 64
# Side files that describe a whole model, and would mislead beside an adapter.
_OF_THE_BASE_ALONE = re.compile(rf"{re.escape(CONFIG_FILE)}|{re.escape(INDEX_FILE)}|(?i:readme).*")


@dataclass
class StoredAdapter:
    """A PEFT folder, or a LoRA run's checkpoint. It is also `Weights`, which export as a PEFT folder."""

    folder: Path
    config: dict[str, Any]
    layout: Layout
    side_files: dict[str, bytes]
    read_range: RangeReader
    fingerprint: str = field(init=False)  # of its base; empty unless this trainer wrote the adapter
    rank: int = field(init=False)
    alpha: float = field(init=False)

    def __post_init__(self) -> None:
        self.rank, self.alpha = peft_format.rank_and_alpha(self.config, self.folder)
        self.fingerprint = self.side_files.get(BASE_FINGERPRINT_FILE, b"").decode(errors="replace").strip()
        self.shapes = {self.layout.trained[tensor.name]: tensor.shape for tensor in self.layout.tensors}

    @classmethod
    def from_peft_folder(cls, folder: Path) -> StoredAdapter:
        config = read_config(folder / ADAPTER_CONFIG_FILE)
        if not (folder / ADAPTER_FILE).exists():
            raise UserError(f"{folder} lacks {ADAPTER_FILE}. Save the adapter with PEFT's `save_pretrained`.")
        file = TensorFile(folder / ADAPTER_FILE)
        layout = peft_format.adapter_layout(file.tensors.values())
        stored_as = {name: stored for stored, name in layout.trained.items()}
        if len(stored_as) < len(file.tensors) or {t.dtype for t in layout.tensors} - FLOAT_DTYPES.keys():
            raise UserError(f"{file.path} must hold each matrix once, in {', '.join(FLOAT_DTYPES)}.")
        ours = (name for name in ADAPTER_SIDE_FILES if (folder / name).exists())
        side_files = read_side_files(folder) | {name: (folder / name).read_bytes() for name in ours}
        return cls(
            folder, config, layout, side_files, lambda name, *span: file.read_floats(stored_as[name], *span)
        )

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        values = self.read_range(name, start, stop)
        if not np.isfinite(values).all():
            raise UserError(f"{self.folder} holds NaN or infinity in {name}. Use an earlier checkpoint.")
        return values

    def read_carried(self, name: str) -> Iterator[bytes]:
        raise KeyError(name)  # every tensor is trained

    def sample(self) -> str:
        """A hash of the start of each matrix, which tells this adapter from others wherever it lies."""
        digest = hashlib.sha256()
        for name, shape in sorted(self.shapes.items()):
            digest.update(self.read(name, 0, min(math.prod(shape), _SAMPLE_ELEMENTS)).tobytes())
        return digest.hexdigest()

    def with_text_only_names(self) -> StoredAdapter:
        renamed = (replace(it, name=peft_format.text_only_name(it.name)) for it in self.layout.tensors)
        return replace(self, layout=peft_format.adapter_layout(renamed))

    def check_adapts(self, model: Model) -> None:
        """Every tensor must be one of a pair of matrices that fits a weight of the model's layers."""
        weights = {t.name.removesuffix(".weight"): t.shape for t in model.tensors if len(t.shape) == 2}
        expected: dict[str, tuple[int, ...]] = {}
        for name in self.shapes:
            module = peft_format.module_of(name) or ""
            if module not in weights or ".layers." not in module:
                raise UserError(
                    f"{self.folder} holds {name}, which is no adapter of a projection in the layers of "
                    f"{model.name}. If it is for this model, merge it with PEFT, and give that as --model."
                )
            (rows, columns), (a, b) = weights[module], (module + end for end in ADAPTER_SUFFIXES)
            expected |= {a: (self.rank, columns), b: (rows, self.rank)}
        if not expected:
            raise UserError(f"{self.folder / ADAPTER_FILE} holds no tensor. Save the adapter again.")
        for name, shape in expected.items():
            if (found := self.shapes.get(name)) != shape:
                has = f"holds {name} with shape {list(found)}" if found else f"lacks {name}"
                raise UserError(
                    f"{self.folder} {has}, where {model.name} at r={self.rank} needs {list(shape)}. "
                    "Give an adapter that was trained for this model."
                )

    def check_fits(self, model: Model) -> None:
        """The build must train exactly these adapters."""
        self.check_adapts(model)
        if self.shapes != {tensor.name: tuple(tensor.shape) for tensor in model.adapters}:
            targets = ",".join(peft_format.target_modules(model, self.shapes))
            built = "for other adapters" if model.adapters else "without LoRA"
            raise UserError(
                f"This trainer was built {built}. For {self.folder}, build it again with "
                f"--lora-r {self.rank} --lora-target-modules {targets}."
            )


@dataclass(frozen=True)
class AdapterChoices:
    """What a run decides of its adapter beyond what the build does."""

    alpha: float = DEFAULT_ALPHA
    seed: int = 0
    base_name: str = ""  # a hub id or a folder, for adapter_config.json
    base_revision: str | None = None
    text_only_names: bool = False


class AdaptedWeights:
    """A frozen base and its adapter. Both can be read, but checkpoints and exports take only the adapter.

    Unless there is one to `start` from, the adapter is new, and so changes nothing yet.
    """

    def __init__(
        self, base: Weights, model: Model, choices: AdapterChoices, start: StoredAdapter | None = None
    ) -> None:
        self.base, self.start, self.alpha, self.fingerprint = base, start, choices.alpha, base.fingerprint
        self._adapter = start or RandomWeights(replace(model, tensors=model.adapters), choices.seed)
        self._names = {tensor.name for tensor in model.adapters}
        stored_as = {name: stored for stored, name in base.layout.trained.items()}

        def peft_name(name: str) -> str:
            module = peft_format.module_of(name) or ""
            stored = stored_as[f"{module}.weight"].removesuffix(".weight")
            return PEFT_PREFIX + (module if choices.text_only_names else stored) + name.removeprefix(module)

        tensors = (tensor_header(peft_name(it.name), "F32", tuple(it.shape)) for it in model.adapters)
        self.layout = peft_format.adapter_layout(tensors)
        config = peft_format.encode_config(model, self.alpha, choices.base_name, choices.base_revision)
        self.side_files = _about_the_tokenizer(base.side_files) | {
            BASE_CONFIG_FILE: base.side_files[CONFIG_FILE],
            BASE_FINGERPRINT_FILE: f"{base.fingerprint}\n".encode(),
            ADAPTER_CONFIG_FILE: config,
        }

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        return (self._adapter if name in self._names else self.base).read(name, start, stop)

    def read_carried(self, name: str) -> Iterator[bytes]:
        raise KeyError(name)  # every tensor of the layout is trained


class MergedWeights:
    """A base with an adapter added in: W + (alpha / r) B A, in float32, for the export to round once."""

    def __init__(self, base: Weights, adapter: StoredAdapter) -> None:
        self._base, self._adapter = base, adapter
        self.layout, self.fingerprint = base.layout, base.fingerprint
        self.side_files = _merged_side_files(base, adapter)
        self._matrix = lru_cache(8)(self._read_matrix)

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        values, adapter = self._base.read(name, start, stop), self._adapter
        a_name, b_name = (name.removesuffix(".weight") + end for end in ADAPTER_SUFFIXES)
        if a_name not in adapter.shapes:
            return values
        a, b = self._matrix(a_name), self._matrix(b_name)
        width = a.shape[1]
        first, end = start // width, math.ceil(stop / width)
        change = (b[first:end] @ a).ravel()[start - first * width : stop - first * width]
        merged: np.ndarray = values + change * np.float32(adapter.alpha / adapter.rank)
        return merged

    def read_carried(self, name: str) -> Iterator[bytes]:
        return self._base.read_carried(name)

    def _read_matrix(self, name: str) -> np.ndarray:
        shape = self._adapter.shapes[name]
        return self._adapter.read(name, 0, math.prod(shape)).reshape(shape)


def _merged_side_files(base: Weights, adapter: StoredAdapter) -> dict[str, bytes]:
    """A base's side files, with the tokenizer, templates and end tokens that the adapter was trained with."""
    theirs = _about_the_tokenizer(adapter.side_files)
    if BASE_CONFIG_FILE in theirs and adapter.fingerprint == base.fingerprint:
        theirs[CONFIG_FILE] = theirs[BASE_CONFIG_FILE]
    return base.side_files | {name: it for name, it in theirs.items() if name not in ADAPTER_SIDE_FILES}


def _about_the_tokenizer(side_files: dict[str, bytes]) -> dict[str, bytes]:
    return {name: contents for name, contents in side_files.items() if not _OF_THE_BASE_ALONE.fullmatch(name)}
