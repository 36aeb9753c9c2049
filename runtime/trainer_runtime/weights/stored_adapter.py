"""A LoRA adapter that is stored: a PEFT folder, or a LoRA run's checkpoint."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.weights import peft_format
from trainer_runtime.weights.adapter_names import (
    EMBEDDING,
    HEAD,
    ROWS_SUFFIX,
    VOCABULARY,
    adapted_modules,
    is_of_text_model,
    is_within,
    matrix_names,
    module_of,
    original_of,
    saved_name,
)
from trainer_runtime.weights.experts import is_stack
from trainer_runtime.weights.layout import Layout
from trainer_runtime.weights.model_config import read_config
from trainer_runtime.weights.peft_checks import check_adapter_config, check_targets
from trainer_runtime.weights.peft_format import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    ADAPTER_SIDE_FILES,
    BASE_CONFIG_FILE,
    BASE_FINGERPRINT_FILE,
    Size,
)
from trainer_runtime.weights.shards import RangeReader
from trainer_runtime.weights.side_files import read_side_files
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorFile

_SAMPLE_ELEMENTS = 64
_TOWER = "model.visual."


@dataclass
class StoredAdapter:
    """An adapter's tensors, under the names that Programs give them. As `Weights` it exports a PEFT folder.

    The layout's carried tensors are those that no build trains: a vision tower's, routers' A and B, and
    copies of the base's own that take their place, as PEFT saves of the embedding and the head.
    """

    folder: Path
    config: dict[str, Any]
    layout: Layout
    side_files: dict[str, bytes]
    read_range: RangeReader  # of the trained tensors
    carried: Mapping[str, tuple[TensorFile, str]]  # where each lies, and under which name
    fingerprint: str = field(init=False)  # of its base; empty unless this trainer wrote the adapter
    checksum: str = field(init=False)  # of all its base's bytes, where that is known

    def __post_init__(self) -> None:
        check_adapter_config(self.config, self.folder)
        self.rank, self.alpha = peft_format.size_in(self.config)
        paths = peft_format.whole_paths(self.layout, self.config)
        self.sizes = {module: peft_format.size_in(self.config, path) for module, path in paths.items()}
        self.tokens = peft_format.token_indices(self.config)
        hashes = self.side_files.get(BASE_FINGERPRINT_FILE, b"").decode(errors="replace").split()
        self.fingerprint, self.checksum, *_ = *hashes, "", ""
        self.shapes = self.layout.shapes | {it: f.tensors[key].shape for it, (f, key) in self.carried.items()}

    @classmethod
    def from_peft_folder(cls, folder: Path) -> StoredAdapter:
        config = read_config(folder / ADAPTER_CONFIG_FILE)
        check_adapter_config(config, folder)
        if not (folder / ADAPTER_FILE).exists():
            raise UserError(f"{folder} lacks {ADAPTER_FILE}. Save the adapter with PEFT's `save_pretrained`.")
        file = TensorFile(folder / ADAPTER_FILE)
        names = {
            it: name for it in file.tensors.values() if (name := peft_format.program_name(it.name, config))
        }
        stored_as = {name: tensor.name for tensor, name in names.items()}
        if len(stored_as) < len(names) or {tensor.dtype for tensor in names} - FLOAT_DTYPES.keys():
            raise UserError(f"{file.path} must hold each matrix once, in {', '.join(FLOAT_DTYPES)}.")
        ours = (name for name in ADAPTER_SIDE_FILES if (folder / name).exists())
        side_files = read_side_files(folder) | {name: (folder / name).read_bytes() for name in ours}
        layout = peft_format.adapter_layout(names)
        check_targets(config, peft_format.whole_paths(layout, config).values(), folder)
        carried = {names[tensor]: (file, tensor.name) for tensor in layout.carried}
        return cls(
            folder,
            config,
            layout,
            side_files,
            lambda it, *span: file.read_floats(stored_as[it], *span),
            carried,
        )

    @property
    def base_name(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def base_revision(self) -> str | None:
        return self.config.get("revision")

    @property
    def vocab_size(self) -> int | None:
        """The size of its vocabulary, if it has a tensor that spans it."""
        axes = {matrix_names(EMBEDDING)[0]: 1, matrix_names(HEAD)[1]: 0}
        axes |= {name: 0 for it in VOCABULARY for name in (f"{it}.weight", saved_name(f"{it}.weight"))}
        shapes = ((self.shapes.get(name, ()), axis) for name, axis in axes.items())
        return next((shape[axis] for shape, axis in shapes if len(shape) == 2), None)

    @property
    def build_keywords(self) -> dict[str, Any]:
        """The keywords of `make_job` for a build that trains exactly this adapter."""
        sizes = {module: self.sizes[module] for module in adapted_modules(self.layout.parts)}
        settings = peft_format.module_settings(Size(self.rank, self.alpha), sizes, self.layout.parts)
        settings |= {"r": self.rank, "target_modules": [module.removeprefix("model.") for module in sizes]}
        settings |= {"trainable_token_indices": self.tokens, "vocab_size": self.vocab_size}
        settings["dropout"] = self.config.get("lora_dropout")
        return {f"lora_{name}": value for name, value in settings.items() if value}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        file, key = self.carried.get(name, (None, ""))
        values = file.read_floats(key, start, stop) if file else self.read_range(name, start, stop)
        if not np.isfinite(values).all():
            raise UserError(f"{self.folder} holds NaN or infinity in {name}. Use an earlier checkpoint.")
        return values

    def read_carried(self, name: str) -> Iterator[bytes]:
        file, key = self.carried[peft_format.program_name(name, self.config) or name]
        return file.read_bytes(key)

    def sample(self) -> str:
        """A hash of the start of each tensor, which tells this adapter from others wherever it lies."""
        digest = hashlib.sha256()
        for name, shape in sorted(self.shapes.items()):
            digest.update(self.read(name, 0, min(math.prod(shape), _SAMPLE_ELEMENTS)).tobytes())
        return digest.hexdigest()

    def renamed(self, text_only: bool) -> StoredAdapter:
        """The adapter as an export holds it, with the names and the config for one of its base's classes."""
        base_config = json.loads(self.side_files.get(BASE_CONFIG_FILE, b"{}"))
        layout, config = peft_format.named_for_one_class(self.layout, self.config, base_config, text_only)
        files = self.side_files | {ADAPTER_CONFIG_FILE: config}
        return replace(self, config=json.loads(config), layout=layout, side_files=files)

    def check_adapts(self, base: Mapping[str, Sequence[int]], base_name: str, whole: bool = True) -> None:
        """Checks that the tensors fit the `base`'s shapes. Unless `whole`, those may lack a tower."""
        expected = {
            module + ROWS_SUFFIX: (len(ids), *base[f"{module}.weight"][1:])
            for module, ids in self.tokens.items()
        }
        for name in self.shapes:
            if name not in expected and (whole or not name.startswith(_TOWER)):
                expected |= self._shapes_beside(name, base, base_name)
        if not self.sizes:
            raise UserError(f"{self.folder / ADAPTER_FILE} holds no LoRA matrix. Save the adapter again.")
        saved = list(filter(None, map(original_of, self.shapes)))
        for end in self.config.get("modules_to_save") or ():
            wanted = (it for it in base if is_of_text_model(it) and is_within(it, [end]))
            if not any(is_within(it, [end]) for it in saved) and (lacking := next(wanted, None)):
                raise UserError(
                    f"{self.folder} lacks {lacking}, though its modules_to_save has {end!r}. Save the "
                    "adapter again with PEFT's `save_pretrained`."
                )
        for name, shape in expected.items():
            if (found := self.shapes.get(name)) != shape:
                has = f"holds {name} with shape {list(found)}" if found else f"lacks {name}"
                size = self.sizes.get(module_of(name) or "")
                raise UserError(
                    f"{self.folder} {has}, where {base_name}{f' at r={size.rank}' if size else ''} needs "
                    f"{list(shape)}. Give an adapter that was trained for this model."
                )

    def _shapes_beside(
        self, name: str, base: Mapping[str, Sequence[int]], base_name: str
    ) -> dict[str, tuple[int, ...]]:
        """The shape that a tensor must have, and that of its partner if it is an A or a B."""
        if not (module := module_of(name)):
            if shape := base.get(original_of(name) or name):
                return {name: tuple(shape)}
        elif len(shape := base.get(module + ".weight" * (not is_stack(module)), ())) == 2 + is_stack(module):
            (*experts, rows, columns), (a, b) = shape, matrix_names(module)
            rows, columns = (columns, rows) if module == EMBEDDING else (rows, columns)
            rank = self.sizes[module].rank * math.prod(experts)
            if name in (a, b):
                return {a: (rank, columns), b: (rows, rank)}
        raise UserError(
            f"{self.folder} holds {name}, which belongs to no projection or other module of {base_name}. "
            "If it is for this model, merge it with PEFT, and give that as --model."
        )
