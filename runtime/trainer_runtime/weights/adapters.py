"""A frozen base with the LoRA adapter that a build trains or evaluates."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trainer_runtime.program import Model, Ports
from trainer_runtime.tensor import Tensor
from trainer_runtime.weights import peft_format
from trainer_runtime.weights.adapter_changes import AdapterChanges
from trainer_runtime.weights.adapter_fit import held_tensors
from trainer_runtime.weights.adapter_names import (
    ROWS_SUFFIX,
    module_of,
    original_of,
    saved_name,
    scale_of_port,
    tokens_port,
)
from trainer_runtime.weights.layout import CONFIG_FILE, INDEX_FILE, Layout, Weights
from trainer_runtime.weights.model_card import CARD_FILE
from trainer_runtime.weights.peft_format import ADAPTER_CONFIG_FILE, BASE_CONFIG_FILE, BASE_FINGERPRINT_FILE
from trainer_runtime.weights.scratch import RandomWeights
from trainer_runtime.weights.shards import RangeReader
from trainer_runtime.weights.stored_adapter import StoredAdapter
from trainer_runtime.weights.tensor_files import tensor_header

DEFAULT_ALPHA = 32.0
# Side files that describe a whole model, and would mislead beside an adapter.
_OF_THE_BASE_ALONE = re.compile(rf"{re.escape(CONFIG_FILE)}|{re.escape(INDEX_FILE)}|(?i:readme).*")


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

    Unless there is one to `start` from, the adapter is new, and so changes nothing yet. Whatever of `start`
    the build has no place for is merged into the base. A resumed run has no `start`, and takes the tensors
    that it only carries from `kept`.
    """

    def __init__(
        self,
        base: Weights,
        model: Model,
        choices: AdapterChoices,
        start: StoredAdapter | None = None,
        kept: StoredAdapter | None = None,
    ) -> None:
        self.base, self.start, self.alpha, self.fingerprint = base, start, choices.alpha, base.fingerprint
        self._model, self._source, self._names = model, start or kept, {it.name for it in model.adapters}
        self._new = RandomWeights(replace(model, tensors=model.adapters), choices.seed)
        self._held = held_tensors(start, model) if start else set()
        self._of_frozen = self._of_trained = None
        if source := self._source:
            merged = {*source.carried, *(start.shapes if start else ())} - self._held
            rest = {name for name in self._held if not module_of(name)}
            self._of_frozen, self._of_trained = (
                AdapterChanges(source, names, bool(model.ties)) for names in (merged, merged | rest)
            )
        self.layout, self.side_files = self._stored(choices) if model.lora else (base.layout, base.side_files)

    @property
    def reference(self) -> RangeReader | None:
        """Reads the adapter as it begins. None if a zero in `Ports.adapter_scale` gives the same model."""
        lora, sizes = self._model.lora, peft_format.built_sizes(self._model, self.alpha)
        is_plain = lora and not lora.alphas and all(size.rank == lora.rank for size in sizes.values())
        return None if is_plain and all(map(module_of, self._names)) and not self.start else self.read

    def port_values(self, ports: Ports) -> Iterator[tuple[Tensor, np.ndarray]]:
        """The adapter's scales and tokens, which are written once."""
        if lora := self._model.lora:
            assert ports.adapter_scale
            yield ports.adapter_scale, np.array([self.alpha / lora.rank], np.float32)
            for name, port in ports.row_inputs.items():
                if scale := scale_of_port(name, self.alpha):
                    yield port, np.array([scale], np.float32)
            for module, ids in lora.tokens.items():
                yield ports.row_inputs[tokens_port(module)], np.array(ids, np.int32)

    def record_checksum(self, checksum: str) -> None:
        """Stores a checksum of the whole base beside the adapter, for a merge to compare."""
        self.side_files[BASE_FINGERPRINT_FILE] = f"{self.fingerprint}\n{checksum}\n".encode()

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self._names:
            return self._read_base(self._of_frozen, name, start, stop)
        if original := original_of(name):
            return self._read_base(self._of_trained, original, start, stop)
        if name.endswith(ROWS_SUFFIX):
            return self._read_rows(name.removesuffix(ROWS_SUFFIX))[start:stop]
        return (self.start if self.start and name in self._held else self._new).read(name, start, stop)

    def changed(self, name: str, values: np.ndarray) -> np.ndarray:
        """A whole flattened tensor of a vision tower, as the adapter leaves it."""
        return self._of_frozen.applied(name, 0, values) if self._of_frozen else values

    def holder_of(self, name: str) -> Weights:
        """The base, if it holds the tensor as it is to be loaded."""
        return (
            self if name in self._names or (self._of_frozen and self._of_frozen.touches(name)) else self.base
        )

    def read_carried(self, name: str) -> Iterator[bytes]:
        assert self._source
        file, key = self._source.carried[peft_format.program_name(name, self._config) or name]
        return file.read_bytes(key)

    def _read_base(self, changes: AdapterChanges | None, name: str, start: int, stop: int) -> np.ndarray:
        values = self.base.read(self._model.ties.get(name, name), start, stop)
        return changes.applied(name, start, values) if changes and changes.touches(name) else values

    def _read_rows(self, module: str) -> np.ndarray:
        assert self._model.lora
        width, tokens = self._model.config["hidden_size"], self._model.lora.tokens[module]
        spans = ((token * width, (token + 1) * width) for token in tokens)
        return np.concatenate([self._read_base(self._of_trained, f"{module}.weight", *it) for it in spans])

    def _stored(self, choices: AdapterChoices) -> tuple[Layout, dict[str, bytes]]:
        """The layout and the side files of the PEFT folder that the adapter is saved as."""
        model, base, source = self._model, self.base, self._source
        headers = {it.name: tensor_header(it.name, "F32", tuple(it.shape)) for it in model.adapters}
        sizes = peft_format.built_sizes(model, self.alpha)
        for name, (file, key) in source.carried.items() if source else ():
            module = module_of(name)
            if saved_name(f"{module}.weight" if module else name) in self._names:
                continue  # that copy has taken its values over
            headers[name] = file.tensors[key]
            if source and module:
                sizes[module] = source.sizes[module]
        self._config = peft_format.new_config(model, self.alpha, sizes, headers)
        self._config |= {"base_model_name_or_path": choices.base_name, "revision": choices.base_revision}
        names = peft_format.stored_names(headers, model, base.layout)
        layout, config = peft_format.named_for_one_class(
            peft_format.adapter_layout({replace(it, name=names[name]): name for name, it in headers.items()}),
            self._config,
            json.loads(base.side_files[CONFIG_FILE]),
            choices.text_only_names,
        )
        return layout, shared_with_an_adapter(base.side_files) | {
            CARD_FILE: base.side_files.get(CARD_FILE, b""),  # for the licence, which the run's card keeps
            BASE_CONFIG_FILE: base.side_files[CONFIG_FILE],
            BASE_FINGERPRINT_FILE: f"{base.fingerprint}\n".encode(),
            ADAPTER_CONFIG_FILE: config,
        }


def shared_with_an_adapter(side_files: dict[str, bytes]) -> dict[str, bytes]:
    """The side files that mean the same beside a base and beside its adapter, such as the tokenizer."""
    return {name: contents for name, contents in side_files.items() if not _OF_THE_BASE_ALONE.fullmatch(name)}
