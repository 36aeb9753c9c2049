"""Random weights, for training from scratch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainer_runtime.program import Initialiser, Model
from trainer_runtime.system.json_files import json_file
from trainer_runtime.weights.layout import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, Layout, WeightFile
from trainer_runtime.weights.model_config import flatten_config, read_config
from trainer_runtime.weights.side_files import read_side_files
from trainer_runtime.weights.tensor_files import TensorHeader, tensor_header

# Each block of a tensor has its own random stream, so a rank draws only what it holds.
_BLOCK = 1 << 16
_FILE_BYTES = 5_000_000_000
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


class RandomWeights:
    """Random weights, each of which depends only on the seed, its tensor's name and its place there.

    `side_folder` lends its tokenizer and other side files.
    """

    def __init__(self, model: Model, seed: int, side_folder: Path | None = None) -> None:
        self._seed = seed
        self._initialisers = {tensor.name: tensor.initialiser for tensor in model.tensors}
        self.fingerprint = f"random, seed {seed}"
        files = _deal([tensor_header(tensor.name, "F32", tensor.shape) for tensor in model.tensors])
        self.layout = Layout(files, {name: name for name in self._initialisers})
        self.side_files = read_side_files(side_folder) if side_folder else {}
        config = dict(model.config)
        if side_folder and CONFIG_FILE in self.side_files:
            lent = flatten_config(read_config(side_folder / CONFIG_FILE))
            config |= {key: lent[key] for key in _TOKEN_KEYS if key in lent}
        self.side_files[CONFIG_FILE] = json_file(config, sort_keys=True)
        if len(files) > 1:
            places = {tensor.name: file.name for file in files for tensor in file.tensors}
            total = sum(tensor.nbytes for tensor in self.layout.tensors)
            index = {"metadata": {"total_size": total}, "weight_map": places}
            self.side_files[INDEX_FILE] = json_file(index, sort_keys=True)

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        stream = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "little")
        origin = start - start % _BLOCK
        values = np.empty(stop - origin, np.float32)
        for first in range(origin, stop, _BLOCK):
            _draw(self._initialisers[name], [stream, first, self._seed], values[first - origin :][:_BLOCK])
        return values[start - origin :]

    def read_carried(self, name: str) -> Iterator[bytes]:
        raise KeyError(name)  # every tensor is trained


def _draw(initialiser: Initialiser, key: list[int], block: np.ndarray) -> None:
    if initialiser.kind == "constant":
        block[:] = initialiser.a
        return
    generator = np.random.Generator(np.random.PCG64(key))
    if initialiser.kind == "normal":
        generator.standard_normal(dtype=np.float32, out=block)
        block *= initialiser.b
        block += initialiser.a
    else:
        uniform = generator.uniform(initialiser.a, initialiser.b, block.size)
        block[:] = uniform if initialiser.kind == "uniform" else np.log(uniform)


def _deal(tensors: list[TensorHeader]) -> tuple[WeightFile, ...]:
    """Fills files of a size that the hub accepts, named as transformers names them."""
    shards: list[list[TensorHeader]] = [[]]
    for tensor in tensors:
        if shards[-1] and sum(other.nbytes for other in shards[-1]) + tensor.nbytes > _FILE_BYTES:
            shards.append([])
        shards[-1].append(tensor)
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    return tuple(
        WeightFile(name if len(shards) > 1 else SINGLE_FILE, {"format": "pt"}, tuple(shard))
        for name, shard in zip(names, shards, strict=True)
    )
