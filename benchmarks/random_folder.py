"""Writes a full-size Hugging Face folder of random weights, as fast as the disk takes it."""

import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from trainer_compiler.models import define
from trainer_compiler.models.network import StoredTensor
from trainer_compiler.passes.fp8_checkpoint import find_quantised
from trainer_compiler.spec import ModelSpec, load_model, make_job
from trainer_runtime.program import CheckpointTensor, Initialiser, Model
from trainer_runtime.system import durable_files
from trainer_runtime.tensor import NUMPY_DTYPES
from trainer_runtime.weights.fp8_checkpoints import BLOCK, SCALE_SUFFIX
from trainer_runtime.weights.layout import CONFIG_FILE, INDEX_FILE, WeightFile
from trainer_runtime.weights.scratch import RandomWeights
from trainer_runtime.weights.tensor_files import E4M3, TensorHeader, tensor_header, write_tensor_file

DRAWN_ELEMENTS = 1_000_003  # and then repeated. A prime, so that no two rows are alike.
FILES_AT_ONCE = 8
FP8_SCALE = 2e-4


def write_model(spec: ModelSpec, folder: Path) -> None:
    write_config(spec, folder, fp8=False)
    (folder / INDEX_FILE).write_bytes(write_weights(folder))


def write_config(spec: ModelSpec, folder: Path, fp8: bool) -> None:
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}
    folder.mkdir(parents=True)
    (folder / CONFIG_FILE).write_text(json.dumps(spec.to_config() | (settings if fp8 else {})))


def write_documents(path: Path, vocab_size: int, count: int, length: int) -> None:
    documents = np.random.default_rng(0).integers(vocab_size, size=(count, length)).tolist()
    path.write_text("".join(f"{json.dumps({'input_ids': ids})}\n" for ids in documents))


def write_weights(folder: Path) -> bytes:
    """Writes and syncs the weights of the config in `folder`. Gives the index, without which none loads."""
    spec = load_model(folder)
    model = define(spec, spec.seq_len, "bf16")
    quantised = find_quantised(model, make_job(spec, "cpu", lora_r=1))
    stored = {rows.source.name: rows.source for weight in model.parameters for rows in weight.rows}
    tensors = tuple(CheckpointTensor(it.name, it.shape, "", (), it.initialiser) for it in stored.values())
    random = RandomWeights(Model(spec.name, spec.vocab_size, tensors, {}, {}, (), {}, {}), seed=0)

    # Tensors of one kind are windows on one array, so that nothing is made while the files are written.
    pools: dict[tuple[Initialiser, bool], np.ndarray] = {}
    for it in sorted(stored.values(), key=lambda it: -math.prod(it.shape)):
        if (it.initialiser, is_fp8 := it in quantised) not in pools:
            drawn = random.read(it.name, 0, DRAWN_ELEMENTS) / (FP8_SCALE if is_fp8 else 1)
            drawn = drawn.clip(-448, 448).astype(NUMPY_DTYPES["e4m3" if is_fp8 else "bf16"])
            bits = drawn.view(f"u{drawn.itemsize}")
            pools[it.initialiser, is_fp8] = np.tile(bits, math.prod(it.shape) // DRAWN_ELEMENTS + 2)

    def contents(it: StoredTensor) -> list[tuple[TensorHeader, np.ndarray]]:
        header = tensor_header(it.name, E4M3 if it in quantised else "BF16", it.shape)
        values = pools[it.initialiser, it in quantised][zlib.crc32(it.name.encode()) % DRAWN_ELEMENTS :]
        shape = (*it.shape[:-2], *(math.ceil(size / BLOCK) for size in it.shape[-2:]))
        scales = tensor_header(it.name + SCALE_SUFFIX, "F32", shape), np.full(shape, FP8_SCALE, np.float32)
        return [(header, values[: header.size]), *([scales] if it in quantised else [])]

    def write(number: int, file: WeightFile) -> dict[str, str]:
        name = f"model-{number:05}.safetensors"
        held = [pair for tensor in file.tensors for pair in contents(stored[tensor.name])]
        write_tensor_file(folder / name, held, file.metadata)
        durable_files.sync(folder / name)
        return {header.name: name for header, _ in held}

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        places = pool.map(write, *zip(*enumerate(random.layout.files), strict=True))
        weight_map = {key: it for some in places for key, it in some.items()}
    return json.dumps({"metadata": {}, "weight_map": weight_map}).encode()  # transformers wants both keys
