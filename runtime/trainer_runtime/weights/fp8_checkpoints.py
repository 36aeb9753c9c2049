"""FP8 checkpoints as Qwen publishes them: E4M3 matrices, each with a scale for every 128 x 128 block."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.errors import UserError
from trainer_runtime.tensor import NUMPY_DTYPES
from trainer_runtime.weights.layout import CONFIG_FILE, INDEX_FILE, Layout, describing_layout
from trainer_runtime.weights.tensor_files import E4M3, FLOAT_DTYPES, TensorHeader

BLOCK = 128
# Follows a matrix's name in that of its scales, in a checkpoint and in a Program. They multiply it.
SCALE_SUFFIX = "_scale_inv"
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(NUMPY_DTYPES["e4m3"]).astype(np.float32)

_KEY = "quantization_config"
_USUAL = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def fp8_settings(config: Mapping[str, Any], source: str | Path) -> dict[str, Any] | None:
    """The quantization_config of an FP8 checkpoint, or None for an unquantised one. Refuses any other."""
    found = next((part[_KEY] for part in _parts(config) if part.get(_KEY)), None)
    if found is None:
        return None
    settings = found if isinstance(found, dict) else {}
    method = settings.get("quant_method")
    unusual = [f"{key} = {settings[key]!r}" for key, it in _USUAL.items() if settings.get(key, it) != it]
    if method == "fp8" and not unusual:
        return settings
    kind = f"fp8 with {unusual[0]}" if method == "fp8" else repr(method) if method else "an unknown method"
    raise UserError(
        f"{source}: this checkpoint is quantised by {kind}, and cannot be trained. Use the model's bf16 "
        f"release, or an FP8 release in Qwen's format (E4M3 in blocks of {BLOCK} x {BLOCK}). With --lora-r, "
        "what does not fit the GPU is streamed from host memory."
    )


def find_scales(tensors: Mapping[str, TensorHeader], folder: Path) -> dict[str, TensorHeader]:
    """The scales of each E4M3 tensor, by that tensor's name."""
    found = {}
    for name, tensor in tensors.items():
        if tensor.dtype != E4M3:
            continue
        scales = tensors.get(name + SCALE_SUFFIX)
        shape = (*tensor.shape[:-2], *(math.ceil(size / BLOCK) for size in tensor.shape[-2:]))
        if not scales or len(shape) < 2 or scales.shape != shape or scales.dtype not in FLOAT_DTYPES:
            raise UserError(
                f"{folder} stores {name} as {E4M3}, and lacks a {name}{SCALE_SUFFIX} of shape {list(shape)} "
                f"in {', '.join(FLOAT_DTYPES)}. Download the model again, or use its bf16 release."
            )
        found[name] = scales
    return found


def scales_of_rows(scales: np.ndarray, height: int, rows: np.ndarray) -> np.ndarray:
    """The row of `scales` that covers each of `rows`, which count on through stacked matrices of `height`."""
    matrix, row = np.divmod(rows, height)
    covering: np.ndarray = scales.reshape(-1, *scales.shape[-2:])[matrix, row // BLOCK]
    return covering


def dequantised(values: np.ndarray, scales: np.ndarray, shape: tuple[int, ...], start: int) -> np.ndarray:
    """E4M3 values from element `start` of a flattened tensor, times their scales, as float32."""
    height, width = shape[-2:]
    first, skipped = divmod(start, width)
    rows = np.arange(first, math.ceil((start + values.size) / width))
    factors = scales_of_rows(scales, height, rows).repeat(BLOCK, axis=1)[:, :width].ravel()
    result: np.ndarray = E4M3_VALUES[values.view(np.uint8)] * factors[skipped : skipped + values.size]
    return result


def dequantised_side_files(side_files: Mapping[str, bytes], layout: Layout) -> dict[str, bytes]:
    """The side files of the bf16 model that `layout` holds."""
    config = json.loads(side_files[CONFIG_FILE])
    for part in _parts(config):
        part.pop(_KEY, None)
    empty_index = {INDEX_FILE: b'{"weight_map": {}}'} if INDEX_FILE in side_files else {}
    return describing_layout(
        {**side_files, **empty_index, CONFIG_FILE: json.dumps(config).encode()}, layout, {}
    )


def _parts(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
