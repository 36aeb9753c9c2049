"""Brings a checkpoint's manifest, `checkpoint.json`, to the present format."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections.abc import Iterable
from datetime import date
from pathlib import Path

from trainer_runtime.system.json_files import Json, read_json, read_records

FORMAT_VERSION = 2

_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")
# Format 1 recorded these only where they were used.
_UNUSED: Json = {
    "share_prefixes": 1,
    "data_seed": None,
    "lr_scheduler_kwargs": {},
    "lora_alpha": None,
    "text_only_names": False,
    "adapter_fingerprint": None,
    "best_by": None,
}


def upgrade(manifest: Json, folder: Path) -> Json:
    """Gives the manifest of the checkpoint in `folder`. What format 1 left out is read from around it."""
    if manifest["format_version"] == FORMAT_VERSION:
        return manifest
    layout, progress = manifest["layout"], manifest["progress"]
    trained = _count_layers(layout["trained"])
    stored = _count_layers(tensor["name"] for file in layout["files"] for tensor in file["tensors"])
    recipe = {
        "cut_to_layers": trained if 0 < trained < stored else None,
        "trained": zlib.crc32(" ".join(sorted(set(layout["trained"].values()))).encode()),
    } | manifest["recipe"]
    added = from_format_1(recipe, folder.parent, folder / "source")
    score = _score(recipe["best_by"], progress, folder.parent) if recipe.get("best_by") else None
    fingerprint = hashlib.sha256(json.dumps(manifest).encode() + b"\n").hexdigest()
    return manifest | added | {"format_version": FORMAT_VERSION, "score": score, "fingerprint": fingerprint}


def from_format_1(recipe: Json, output: Path, side_files: Path) -> Json:
    """The `recipe` and `remembered` of a run, from its old recipe and the side files of what it saved."""
    adapter = read_json(side_files / "adapter_config.json")
    config = read_json(side_files / ("base_model_config.json" if adapter else "config.json"))
    recipe = _UNUSED | recipe | {"config": config}
    if adapter or config:
        recipe |= {"lora_r": adapter.get("r"), "lora_dropout": 0.0}
    # LoRA in fp8 had no other base.
    recipe["base_precision"] = "fp8" if recipe["lora_alpha"] and recipe.get("precision") == "fp8" else "bf16"
    names = "seq_len", "precision", "base_precision", "share_prefixes", "lora_r"
    build = {name: recipe.get(name) for name in names}
    build |= {"lora_target_modules": adapter.get("target_modules"), "host_memory": 0}
    build |= {"lora_dropout": 0.0, "lora_trainable_token_indices": None}
    # A run with more checkpoints than the default keeps was told to keep them.
    options = {"save_total_limit": 0 if len(list(output.glob("checkpoint-*"))) > 2 else 2}
    options["keep_best"] = bool(recipe["best_by"])
    written = next(path for path in (output / "trainer_run.json", side_files, output) if path.exists())
    data_options = {"overlong": "drop", "template_date": str(date.fromtimestamp(written.stat().st_mtime))}
    remembered = {"build": build, "options": options, "data_options": data_options, "packing_version": 1}
    return {"recipe": recipe, "remembered": remembered}


def _score(held_out: str, progress: Json, output: Path) -> Json | None:
    lines = (line for line in read_records(output / "metrics.jsonl") if line["step"] == progress["step"])
    loss = next((line["eval_loss"] for line in lines if isinstance(line.get("eval_loss"), float)), None)
    was_scored = loss is not None or progress["evaluated_step"] == progress["step"]
    return {"eval_loss": loss, "held_out": held_out} if was_scored else None


def _count_layers(names: Iterable[str]) -> int:
    return max((int(match[1]) + 1 for match in map(_LAYER.match, names) if match), default=0)
