"""LoRA adapters: one that is stored, and a base with the adapter that a run trains."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.program import ADAPTER_SUFFIXES, CheckpointTensor, Model
from trainer_runtime.weights import peft_format
from trainer_runtime.weights.experts import is_stack, place_in_stack
from trainer_runtime.weights.layout import CONFIG_FILE, INDEX_FILE, Layout, Weights
from trainer_runtime.weights.model_card import CARD_FILE
from trainer_runtime.weights.model_config import read_config
from trainer_runtime.weights.peft_format import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    ADAPTER_SIDE_FILES,
    BASE_CONFIG_FILE,
    BASE_FINGERPRINT_FILE,
    named_for_one_class,
)
from trainer_runtime.weights.scratch import RandomWeights
from trainer_runtime.weights.shards import RangeReader
from trainer_runtime.weights.side_files import read_side_files
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorFile, TensorHeader, tensor_header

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
    checksum: str = field(init=False)  # of all its base's bytes, where that is known
    rank: int = field(init=False)
    alpha: float = field(init=False)

    def __post_init__(self) -> None:
        self.rank, self.alpha = peft_format.rank_and_alpha(self.config, self.folder)
        hashes = self.side_files.get(BASE_FINGERPRINT_FILE, b"").decode(errors="replace").split()
        self.fingerprint, self.checksum, *_ = *hashes, "", ""
        self.shapes = {self.layout.trained[tensor.name]: tensor.shape for tensor in self.layout.tensors}

    @property
    def base_name(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def base_revision(self) -> str | None:
        return self.config.get("revision")

    @property
    def modules(self) -> list[str]:
        """The adapted modules, as --lora-target-modules takes them."""
        return [module.removeprefix("model.") for module in peft_format.adapted_modules(self.shapes)]

    @classmethod
    def from_peft_folder(cls, folder: Path) -> StoredAdapter:
        config = read_config(folder / ADAPTER_CONFIG_FILE)
        if not (folder / ADAPTER_FILE).exists():
            raise UserError(f"{folder} lacks {ADAPTER_FILE}. Save the adapter with PEFT's `save_pretrained`.")
        file = TensorFile(folder / ADAPTER_FILE)
        layout = peft_format.adapter_layout(
            {tensor: peft_format.program_name(name, config) for name, tensor in file.tensors.items()}
        )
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

    def renamed(self, text_only: bool) -> StoredAdapter:
        """The adapter as an export holds it, with the names and the config for one of its base's classes."""
        base_config = json.loads(self.side_files.get(BASE_CONFIG_FILE, b"{}"))
        layout, config = named_for_one_class(self.layout, self.config, base_config, text_only)
        return replace(self, layout=layout, side_files=self.side_files | {ADAPTER_CONFIG_FILE: config})

    def check_adapts(self, shapes: Mapping[str, Sequence[int]], base_name: str) -> None:
        """Checks that every tensor is one of a pair of matrices that fits a weight of the base's layers."""
        weights = {
            name.removesuffix(".weight"): it for name, it in shapes.items() if len(it) == 2 + is_stack(name)
        }
        expected: dict[str, tuple[int, ...]] = {}
        for name in self.shapes:
            module = peft_format.module_of(name) or ""
            if module not in weights or ".layers." not in module:
                raise UserError(
                    f"{self.folder} holds {name}, which is no adapter of a projection in the layers of "
                    f"{base_name}. If it is for this model, merge it with PEFT, and give that as --model."
                )
            (*experts, rows, columns), (a, b) = weights[module], (module + end for end in ADAPTER_SUFFIXES)
            rank = self.rank * math.prod(experts)
            expected |= {a: (rank, columns), b: (rows, rank)}
        if not expected:
            raise UserError(f"{self.folder / ADAPTER_FILE} holds no tensor. Save the adapter again.")
        for name, shape in expected.items():
            if (found := self.shapes.get(name)) != shape:
                has = f"holds {name} with shape {list(found)}" if found else f"lacks {name}"
                raise UserError(
                    f"{self.folder} {has}, where {base_name} at r={self.rank} needs {list(shape)}. "
                    "Give an adapter that was trained for this model."
                )

    def check_fits(self, model: Model) -> None:
        """Checks that the build trains exactly these adapters."""
        self.check_adapts({tensor.name: tensor.shape for tensor in model.tensors}, model.name)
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
    base_name: str = ""  # a hub id or a folder as the user typed it, for adapter_config.json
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
        weight_of = {
            it.removesuffix(".weight"): place_in_stack(key)[0] for key, it in base.layout.trained.items()
        }
        adapted = set(peft_format.adapted_modules(self._names))

        def header(matrix: CheckpointTensor) -> TensorHeader:
            weight = weight_of[peft_format.module_of(matrix.name) or ""]
            return tensor_header(
                peft_format.stored_name(matrix.name, weight, adapted), "F32", tuple(matrix.shape)
            )

        self.layout, config = named_for_one_class(
            peft_format.adapter_layout({header(matrix): matrix.name for matrix in model.adapters}),
            peft_format.new_config(model, self.alpha, choices.base_name, choices.base_revision),
            json.loads(base.side_files[CONFIG_FILE]),
            choices.text_only_names,
        )
        self.side_files = shared_with_an_adapter(base.side_files) | {
            CARD_FILE: base.side_files.get(CARD_FILE, b""),  # for the licence, which the run's card keeps
            BASE_CONFIG_FILE: base.side_files[CONFIG_FILE],
            BASE_FINGERPRINT_FILE: f"{base.fingerprint}\n".encode(),
            ADAPTER_CONFIG_FILE: config,
        }

    def record_checksum(self, checksum: str) -> None:
        """Stores a checksum of the whole base beside the adapter, for a merge to compare."""
        self.side_files[BASE_FINGERPRINT_FILE] = f"{self.fingerprint}\n{checksum}\n".encode()

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        return self.holder_of(name).read(name, start, stop)

    def holder_of(self, name: str) -> Weights:
        return self._adapter if name in self._names else self.base

    def read_carried(self, name: str) -> Iterator[bytes]:
        raise KeyError(name)  # every tensor of the layout is trained


def shared_with_an_adapter(side_files: dict[str, bytes]) -> dict[str, bytes]:
    """The side files that mean the same beside a base and beside its adapter, such as the tokenizer."""
    return {name: contents for name, contents in side_files.items() if not _OF_THE_BASE_ALONE.fullmatch(name)}
