"""A model's weights with rows for added tokens in its embedding and its head."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from trainer_runtime.program import Model
from trainer_runtime.weights.adapter_names import ROW_FOR_EACH_TOKEN
from trainer_runtime.weights.layout import (
    CONFIG_FILE,
    Weights,
    WrappedWeights,
    describing_layout,
)
from trainer_runtime.weights.model_config import flatten_config, read_config
from trainer_runtime.weights.shards import SPAN_ELEMENTS
from trainer_runtime.weights.tensor_files import TensorHeader

ROW_MULTIPLE = 64  # of a vocabulary that grows, so that the rows of its logits stay aligned


def before_growth(model: Model, side_folder: Path) -> Model:
    """The model as its source stores it, without the rows that added tokens or an adapter gave the build."""
    is_adapters = bool(model.lora and model.lora.resized)
    if not (model.added_tokens or is_adapters):
        return model
    size = flatten_config(read_config(side_folder / CONFIG_FILE)).get("vocab_size")
    if not isinstance(size, int) or size < 1:
        return model
    if not (is_adapters or 0 < model.vocab_size - size < len(model.added_tokens) + ROW_MULTIPLE):
        return model
    tensors = tuple(
        replace(tensor, shape=(size, *tensor.shape[1:])) if tensor.name in ROW_FOR_EACH_TOKEN else tensor
        for tensor in model.tensors
    )
    return replace(
        model, vocab_size=size, tensors=tensors, must_match=model.must_match | {"vocab_size": size}
    )


class WithNewRows(WrappedWeights):
    """A source with a row for each added token: the mean of the rows of the `pieces` that used to spell it.

    So it means something from the first update, it differs from the other added tokens, and its logit is
    never above those of its pieces. The rows that only round the vocabulary up get the mean of all rows.
    """

    def __init__(
        self, source: Weights, source_rows: int, model: Model, pieces: Mapping[int, Sequence[int]]
    ) -> None:
        super().__init__(source)
        self._pieces = pieces
        self._source_rows, rows = source_rows, model.vocab_size
        self._widths = {it.name: it.shape[1] for it in model.tensors if it.name in ROW_FOR_EACH_TOKEN}
        self._mean_row = cache(self._compute_mean_row)

        def resized(tensor: TensorHeader) -> TensorHeader:
            return (
                with_rows(tensor, rows) if source.layout.trained.get(tensor.name) in self._widths else tensor
            )

        files = (replace(it, tensors=tuple(map(resized, it.tensors))) for it in source.layout.files)
        self.layout = replace(source.layout, files=tuple(files))
        self.side_files = dict(source.side_files)
        if rows != source_rows:
            self.side_files = describing_layout(source.side_files, self.layout, {"vocab_size": rows})

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self._widths:
            return self.base.read(name, start, stop)
        width = self._widths[name]
        first, end = start // width, math.ceil(stop / width)
        rows = np.empty((end - first, width), np.float32)
        stored = max(min(end, self._source_rows) - first, 0)
        if stored:
            rows[:stored] = self._source_block(name, first, first + stored)
        for number in range(first + stored, end):
            if not self._pieces.get(number):
                rows[number - first] = self._mean_row(name)
        for number, pieces in self._pieces.items():
            if pieces and first <= number < end:
                rows[number - first] = np.mean([self._source_block(name, it, it + 1)[0] for it in pieces], 0)
        return rows.ravel()[start - first * width : stop - first * width]

    def _source_block(self, name: str, first: int, end: int) -> np.ndarray:
        width = self._widths[name]
        return self.base.read(name, first * width, end * width).reshape(-1, width)

    def _compute_mean_row(self, name: str) -> np.ndarray:
        count, at_once = self._source_rows, SPAN_ELEMENTS // self._widths[name]
        blocks = (self._source_block(name, it, min(it + at_once, count)) for it in range(0, count, at_once))
        return np.sum([block.sum(0, dtype=np.float64) for block in blocks], 0) / count


def with_rows(tensor: TensorHeader, rows: int) -> TensorHeader:
    return replace(tensor, shape=(rows, *tensor.shape[1:]), nbytes=tensor.nbytes // tensor.shape[0] * rows)
