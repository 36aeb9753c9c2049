"""The weights of a Hugging Face folder."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.program import Model
from trainer_runtime.rank import Rank
from trainer_runtime.system.parallel import map_ahead, reading_threads
from trainer_runtime.tensor import NUMPY_DTYPES
from trainer_runtime.weights.checksums import Checksum
from trainer_runtime.weights.experts import place_in_stack
from trainer_runtime.weights.fp8_checkpoints import (
    SCALE_SUFFIX,
    dequantised,
    dequantised_side_files,
    find_scales,
    fp8_settings,
    scales_of_rows,
)
from trainer_runtime.weights.layout import (
    CONFIG_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    Layout,
    WeightFile,
    read_index,
)
from trainer_runtime.weights.matching import check_config, check_shapes, match_names
from trainer_runtime.weights.model_config import read_config
from trainer_runtime.weights.side_files import read_side_files
from trainer_runtime.weights.tensor_files import (
    CHUNK_BYTES,
    E4M3,
    FLOAT_DTYPES,
    TensorFile,
    TensorHeader,
    convert_into,
    largest_magnitude,
    tensor_header,
)

# The start of every tensor tells most models from others of their shape at once. `checksum` covers the rest.
_SAMPLE_BYTES = 256
_STORED_DTYPES = FLOAT_DTYPES | {E4M3: NUMPY_DTYPES["e4m3"]}


class PretrainedWeights:
    """A model's safetensors files. Opening checks their lengths, and every name and shape against `model`.

    An FP8 checkpoint has the layout and the side files of the bf16 model that it stands for. Without a
    `model`, every tensor is carried but for its E4M3 ones, which a merge must have unrounded.
    """

    def __init__(self, folder: Path, model: Model | None = None) -> None:
        self._folder = folder
        is_fp8 = fp8_settings(read_config(folder / CONFIG_FILE), folder) is not None
        if model:
            check_config(model, folder)
        self.side_files = read_side_files(folder)
        if (folder / SINGLE_FILE).exists():  # transformers also prefers it to an index
            files = {SINGLE_FILE: TensorFile(folder / SINGLE_FILE)}
        else:
            files = _open_shards(folder)
            self.side_files[INDEX_FILE] = (folder / INDEX_FILE).read_bytes()
        self._file_of = file_of = _files_by_tensor(files)
        self._stored = {name: file.tensors[name] for name, file in file_of.items()}
        self.scales = find_scales(self._stored, folder) if is_fp8 else {}  # by the name of their E4M3 tensor
        shown = tuple(WeightFile(name, it.metadata, tuple(self._shown(it))) for name, it in files.items())
        tensors = [tensor for file in shown for tensor in file.tensors]
        stacks = {place_in_stack(name)[0] for name in self.scales}
        in_fp8 = {it.name: stack for it in tensors if (stack := place_in_stack(it.name)[0]) in stacks}
        self.layout = Layout(shown, match_names(model, tensors, folder) if model else in_fp8)
        if is_fp8:
            self.side_files = dequantised_side_files(self.side_files, self.layout)
        if model:
            check_shapes(model, self.layout, folder, self.scales)
        self._shapes = {tensor.name: tensor.shape for tensor in model.tensors} if model else {}
        self._checksum = Checksum(
            {name: tensor.nbytes for name, tensor in self._stored.items()},
            lambda name, start, out: file_of[name].read_into(name, start, out),
        )
        self.fingerprint = self._sample()

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        self.read_into(name, start, values := np.empty(stop - start, np.float32))
        return values

    def read_into(self, name: str, start: int, out: np.ndarray) -> None:
        """Fills a vector from element `start` of the Program's tensor, with no copy if their dtypes agree."""
        if name.endswith(SCALE_SUFFIX):
            out[...] = self._program_scales(name.removesuffix(SCALE_SUFFIX))[start : start + out.size]
            return
        for copies, first, end, origin in self.layout.locate(name, start, start + out.size):
            stored, *repeats = (tensor.name for tensor in copies)
            self._convert(stored, first, part := out[origin + first - start : origin + end - start])
            for repeat in repeats:
                self._convert(repeat, first, again := np.empty_like(part))
                if not np.array_equal(part, again):
                    raise UserError(
                        f"{self._folder} holds different values for {stored} and {repeat}, which its config "
                        "ties. Set tie_word_embeddings to false in config.json, and build again."
                    )

    def read_carried(self, name: str) -> Iterator[bytes]:
        if name not in self.scales:
            return self._file_of[name].read_bytes(name)
        size, step = self._stored[name].size, CHUNK_BYTES // 4

        def in_bf16(start: int) -> bytes:
            self._convert(name, start, values := np.empty(min(step, size - start), FLOAT_DTYPES["BF16"]))
            return values.tobytes()

        return (chunk for _, chunk in map_ahead(in_bf16, range(0, size, step)))

    def check_unchanged(self) -> None:
        """Refuses files that were written to since they were opened, whose values may be a mixture."""
        for file in dict.fromkeys(self._file_of.values()):
            if file.was_modified():
                raise UserError(f"{file.path} changed while it was being read. Start again once it is whole.")

    def checksum(self, rank: Rank | None = None) -> int:
        """A checksum of every stored byte. It reads only what has not been loaded, by any of the ranks."""
        return self._checksum.total(rank)

    def _shown(self, file: TensorFile) -> Iterator[TensorHeader]:
        for name, tensor in file.tensors.items():
            if name in self.scales:
                yield tensor_header(name, "BF16", tensor.shape)
            elif name.removesuffix(SCALE_SUFFIX) not in self.scales:
                yield tensor

    def _convert(self, name: str, start: int, out: np.ndarray) -> None:
        """Fills a vector from a stored tensor. An E4M3 one is dequantised, unless E4M3 is wanted."""
        tensor = self._stored[name]
        dtype = _STORED_DTYPES[tensor.dtype]
        values = out if out.dtype == dtype else np.empty(out.size, dtype)
        self._checksum.read(name, start * dtype.itemsize, values)
        if not np.isfinite(largest_magnitude(values)):
            raise UserError(
                f"{self._file_of[name].path} holds NaN or infinity in {name}. "
                "Download it again, or start from an earlier checkpoint."
            )
        if values is not out:
            is_fp8 = name in self.scales
            convert_into(
                out, dequantised(values, self._scales(name), tensor.shape, start) if is_fp8 else values
            )

    def _scales(self, name: str) -> np.ndarray:
        stored = self.scales[name]
        self._convert(stored.name, 0, scales := np.empty(stored.size, np.float32))
        return scales.reshape(stored.shape)

    def _program_scales(self, name: str) -> np.ndarray:
        """A tensor's scales, flattened. The Program has a row of them for every few rows of a block."""
        parts = [copies[0] for _, copies in sorted(self.layout.parts[name].items())]
        height, width = parts[0].shape[-2:]
        step = self._shapes[name][-2] // self._shapes[name + SCALE_SUFFIX][-2]
        covered = np.arange(0, parts[0].size // width, step)
        return np.concatenate([scales_of_rows(self._scales(it.name), height, covered) for it in parts], None)

    def _sample(self) -> str:
        def start_of(name: str) -> bytes:
            return b"".join(self._file_of[name].read_bytes(name, _SAMPLE_BYTES))

        digest = hashlib.sha256()
        for name, start in map_ahead(start_of, sorted(self._file_of), reading_threads()):
            digest.update(ascii(name).encode() + start)
        return digest.hexdigest()


def _open_shards(folder: Path) -> dict[str, TensorFile]:
    index = folder / INDEX_FILE
    if not index.exists():
        raise UserError(
            f"{folder} holds neither {SINGLE_FILE} nor {INDEX_FILE}. Save the model with transformers' "
            "`save_pretrained`, or pass --from-scratch to start from random weights."
        )
    places = read_index(index)
    files = {name: TensorFile(folder / name) for name in sorted(set(places.values()))}
    for tensor, name in places.items():
        if tensor not in files[name].tensors:
            raise UserError(f"{index} places {tensor} in {name}, which lacks it. Download the model again.")
    return files


def _files_by_tensor(files: dict[str, TensorFile]) -> dict[str, TensorFile]:
    found: dict[str, TensorFile] = {}
    for file in files.values():
        for name in file.tensors:
            if found.setdefault(name, file) is not file:
                raise UserError(
                    f"{name} is in both {found[name].path} and {file.path}. Download the model again."
                )
    return found
