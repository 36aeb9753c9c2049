"""Hugging Face's config.json, with its old and new spellings brought to one flat form."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from trainer_runtime.errors import UserError

_MISTRAL_WINDOW = 4096  # transformers' default; null, which becomes 0 here, means no window


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a Hugging Face model folder.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it or download it again.") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold a JSON object. Correct it or download it again.")
    return config


def flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings, with the RoPE ones beside the rest and nulls left out."""
    text = config.get("text_config")
    flat = dict(text if isinstance(text, dict) else config)
    flat |= {
        key: config[key]
        for key in ("tie_word_embeddings", "vision_config", "image_token_id")
        if key in config
    }
    if isinstance(flat.get("model_type"), str):
        flat["model_type"] = flat["model_type"].removesuffix("_text")
    if "num_local_experts" in flat:  # as transformers saves Qwen3's
        flat["num_experts"] = flat.pop("num_local_experts")
    # A checkpoint that is silent about these must not pass for a model that has them otherwise.
    flat.setdefault("rope_type", "default")
    if flat.get("model_type") == "mistral":
        flat["sliding_window"] = flat.get("sliding_window", _MISTRAL_WINDOW) or 0
    for key in ("rope_parameters", "rope_scaling"):
        rope = flat.pop(key, None)
        if isinstance(rope, dict):
            flat |= {"rope_type" if name == "type" else name: value for name, value in rope.items()}
    return {key: value for key, value in flat.items() if value is not None}
