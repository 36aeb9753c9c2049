"""A whole model that is made of a base and a LoRA adapter."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.system.parallel import map_ahead
from trainer_runtime.weights.adapter_changes import AdapterChanges
from trainer_runtime.weights.adapter_names import EMBEDDING_WEIGHT, HEAD_WEIGHT, ROW_FOR_EACH_TOKEN
from trainer_runtime.weights.experts import place_in_stack
from trainer_runtime.weights.export import round_for_export
from trainer_runtime.weights.layout import (
    CONFIG_FILE,
    Layout,
    Weights,
    WrappedWeights,
    describing_layout,
    read_stored,
)
from trainer_runtime.weights.model_config import flatten_config
from trainer_runtime.weights.new_rows import with_rows
from trainer_runtime.weights.peft_format import text_only_name
from trainer_runtime.weights.shards import SPAN_ELEMENTS
from trainer_runtime.weights.stored_adapter import StoredAdapter
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorHeader


class MergedWeights(WrappedWeights):
    """A base with an adapter's changes, each rounded once. The tensors that it changes count as carried.

    The model has the adapter's vocabulary. A tied head that the adapter sets apart gets a tensor of its own.
    """

    def __init__(self, base: Weights, adapter: StoredAdapter, side_files: dict[str, bytes]) -> None:
        super().__init__(base)
        stored = {text_only_name(tensor.name): tensor for tensor in base.layout.tensors}
        table = stored[EMBEDDING_WEIGHT if EMBEDDING_WEIGHT in stored else HEAD_WEIGHT]
        is_tied = bool(flatten_config(json.loads(base.side_files[CONFIG_FILE])).get("tie_word_embeddings"))
        self._changes = changes = AdapterChanges(adapter, adapter.shapes, is_tied)
        rows = _vocabulary(adapter, table.shape[0], changes)
        # An adapter may name a tensor as it is stored, or the stack of experts that it is part of.
        stacked = replace(base.layout, trained={it.name: place_in_stack(n)[0] for n, it in stored.items()})
        shapes = {name: it.shape for name, it in stored.items()} | stacked.shapes
        adapter.check_adapts(shapes | dict.fromkeys(ROW_FOR_EACH_TOKEN, (rows, table.shape[1])), "the base")

        # For each tensor that changes: its new header, and the base's tensor that it starts from.
        self._changed: dict[str, tuple[TensorHeader, TensorHeader]] = {}
        for name, tensor in stored.items():
            new = with_rows(tensor, rows) if name in ROW_FOR_EACH_TOKEN else tensor
            if new != tensor or changes.touches(name) or changes.touches(place_in_stack(name)[0]):
                self._changed[tensor.name] = new, tensor
            if tensor.name in self._changed and tensor.dtype not in FLOAT_DTYPES:
                raise UserError(
                    f"The base stores {tensor.name} as {tensor.dtype}. Give an unquantised one as --model."
                )
        settings: dict[str, object] = {"vocab_size": rows} if rows != table.shape[0] else {}
        added = []
        if changes.unties:
            settings["tie_word_embeddings"] = False
            added = [
                with_rows(replace(table, name=it), rows) for it in ROW_FOR_EACH_TOKEN if it not in stored
            ]
            self._changed |= {tensor.name: (tensor, table) for tensor in added}
        self.layout = self._layout(table, added)
        self.side_files = describing_layout(side_files, self.layout, settings) if settings else side_files

    def read_carried(self, name: str) -> Iterator[bytes]:
        if name not in self._changed:
            return self.base.read_carried(name)
        (tensor, source), own = self._changed[name], text_only_name(name)
        stack, number = place_in_stack(own)

        def merge(part: tuple[int, np.ndarray]) -> bytes:
            start, values = part
            for it, origin in dict.fromkeys([(own, 0), (stack, number * tensor.size)]):
                if self._changes.touches(it):
                    values = self._changes.applied(it, origin + start, values)
            return round_for_export(tensor, values).tobytes()

        return (merged for _, merged in map_ahead(merge, self._ranges(source, tensor.size)))

    def _layout(self, table: TensorHeader, added: list[TensorHeader]) -> Layout:
        layout, new = self.base.layout, {name: tensor for name, (tensor, _) in self._changed.items()}
        files = (
            replace(
                file,
                tensors=(*(new.get(it.name, it) for it in file.tensors), *added * (table in file.tensors)),
            )
            for file in layout.files
        )
        return Layout(tuple(files), {name: it for name, it in layout.trained.items() if name not in new})

    def _ranges(self, source: TensorHeader, size: int) -> Iterator[tuple[int, np.ndarray]]:
        """The first `size` values of a base's tensor, in ranges with their starts. Zeros follow its end."""
        base, start = self.base, 0
        if source.name in base.layout.trained:
            starts = range(0, source.size, SPAN_ELEMENTS)
            chunks = (read_stored(base, source, it, min(it + SPAN_ELEMENTS, source.size)) for it in starts)
        else:
            chunks = (np.frombuffer(it, FLOAT_DTYPES[source.dtype]) for it in base.read_carried(source.name))
        while start < size:
            values = next(chunks, np.zeros(SPAN_ELEMENTS, np.float32))[: size - start]
            yield start, values
            start += values.size


def _vocabulary(adapter: StoredAdapter, base_rows: int, changes: AdapterChanges) -> int:
    """The merged model's rows. The adapter must give the embedding and the head those that they lack."""
    rows = max([adapter.vocab_size or base_rows, *(max(ids) + 1 for ids in adapter.tokens.values())])
    for name in ROW_FOR_EACH_TOKEN if rows > base_rows else ():
        if not changes.defines(name, range(base_rows, rows)):
            raise UserError(
                f"{adapter.folder} has {rows:,} tokens, where the base has {base_rows:,}, and lacks "
                f"their rows of {name}. Save it again with PEFT's save_embedding_layers=True."
            )
    return rows
