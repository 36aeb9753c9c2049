"""Finds the model that a user names: a bundled spec, a spec file, a Hugging Face folder or a hub id."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer_compiler.assets import MODEL_SPECS
from trainer_compiler.spec.model import ModelSpec, read_model
from trainer_compiler.spec.table import Table, suggestion
from trainer_runtime.data.tokenizer import TOKENIZER_FILES
from trainer_runtime.data.vocabulary import find_new_tokens, refuse_garbled_tokens
from trainer_runtime.errors import UserError
from trainer_runtime.weights.experts import place_in_stack
from trainer_runtime.weights.fp8_checkpoints import SCALE_SUFFIX, fp8_settings
from trainer_runtime.weights.hub import is_local, model_folder
from trainer_runtime.weights.layout import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, read_index
from trainer_runtime.weights.model_config import flatten_config, read_config
from trainer_runtime.weights.new_rows import ROW_MULTIPLE
from trainer_runtime.weights.tensor_files import TensorFile

# Settings that change a model's mathematics, each with the only value that we implement.
IMPLEMENTED: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "attn_output_gate": True,
    "use_sliding_window": False,
}


def bundled_models() -> list[str]:
    return sorted(path.stem for path in MODEL_SPECS.glob("*.toml"))


def load_model(name: str | os.PathLike[str], add_tokens: Sequence[str] = ()) -> ModelSpec:
    """Reads the model that `name` stands for, with room in its vocabulary for `add_tokens`."""
    name = os.fspath(name)
    spec = _find_model(name)
    if isinstance(add_tokens, str) or not all(token.strip() for token in add_tokens):
        raise UserError("--add-tokens takes a list of tokens, none of which may be blank, as in '<a>,<b>'.")
    return _with_room_for(spec, name, tuple(add_tokens)) if add_tokens else spec


def _with_room_for(spec: ModelSpec, name: str, tokens: tuple[str, ...]) -> ModelSpec:
    needed = spec.vocab_size + len(tokens)  # where there is no tokenizer to say how many rows are spare
    if (
        names_checkpoint(name)
        and ((folder := model_folder(name, TOKENIZER_FILES)) / "tokenizer.json").exists()
    ):
        refuse_garbled_tokens(folder, tokens)
        new = find_new_tokens(folder, tokens)
        if not new.ids:
            return spec
        spec, needed = replace(spec, added_ids=tuple(new.ids.values())), new.size
    rows = spec.vocab_size if needed <= spec.vocab_size else math.ceil(needed / ROW_MULTIPLE) * ROW_MULTIPLE
    padding = rows - max(needed, spec.vocab_size)
    return replace(spec, vocab_size=rows, added_tokens=tokens, padding_rows=padding)


def _find_model(name: str) -> ModelSpec:
    path = Path(os.path.expanduser(name))
    if _is_bundled(name):
        return _from_spec_file(MODEL_SPECS / f"{name.lower()}.toml")
    if path.suffix.lower() == ".toml":
        return _from_spec_file(path)
    if path.is_file():
        stem = path.resolve().parent.name if path.name == "config.json" else path.stem
        return model_from_config(read_config(path), stem, str(path))
    if not path.exists() and "/" not in name:
        raise UserError(
            f"There is no model called {name!r}.{suggestion(name.lower(), bundled_models())} Name one from "
            "`trainer-compiler list`, a spec file, a Hugging Face folder or a hub id such as owner/model."
        )
    config = model_folder(name, [CONFIG_FILE]) / CONFIG_FILE
    spec = model_from_config(read_config(config), path.resolve().name, str(config))
    if spec.unquantised is None:
        return spec
    return replace(spec, unquantised=tuple(sorted({*spec.unquantised, *_stored_without_scales(name)})))


def _stored_without_scales(model: str) -> set[str]:
    """The tensors that an FP8 checkpoint's files leave unquantised, whether or not its config lists them."""
    folder = model_folder(model, [CONFIG_FILE, INDEX_FILE])
    if is_local(model) and (folder / SINGLE_FILE).exists():
        names = set(TensorFile(folder / SINGLE_FILE).tensors)
    else:
        names = set(read_index(folder / INDEX_FILE)) if (folder / INDEX_FILE).exists() else set()
    plain = (name for name in names if not name.endswith(SCALE_SUFFIX) and name + SCALE_SUFFIX not in names)
    return {place_in_stack(name)[0] for name in plain}


def names_checkpoint(name: str) -> bool:
    """Whether the model is named by something that also has weights: a folder or a hub id."""
    is_file = os.path.isfile(os.path.expanduser(name))
    return not (_is_bundled(name) or name.lower().endswith(".toml") or is_file)


def model_from_config(config: dict[str, Any], name: str, source: str = "config.json") -> ModelSpec:
    flat = flatten_config(config)
    table = Table(flat, source)
    has_experts = any(flat.get(key) for key in ("num_experts", "n_routed_experts"))
    if has_experts and flat.get("model_type") not in ("qwen3_5_moe", "qwen3_moe"):
        table.refuse("the only mixtures of experts (MoE) that are supported are qwen3_5_moe and qwen3_moe.")
    if key := _window_setting(flat):
        table.refuse(
            f"{key} = {flat[key]!r} asks for sliding-window attention, which is not supported. "
            "Use a model with full attention."
        )
    fp8 = fp8_settings(config, source)
    spec = read_model(table, name)
    for key, value in IMPLEMENTED.items():
        if flat.get(key, value) != value:
            table.refuse(f"{key} = {flat[key]!r} is not supported. Use a model with {key} = {value!r}.")
    spec = _with_bundled_seq_len(spec)
    if fp8 is None:
        return spec
    listed = fp8.get("modules_to_not_convert") or fp8.get("ignored_layers") or []
    if not isinstance(listed, list):
        table.refuse("modules_to_not_convert must be a list of names.")
    return replace(spec, unquantised=tuple(map(str, listed)))


def _window_setting(flat: dict[str, Any]) -> str | None:
    """The key that turns a window on. Qwen2's is off by default, and Mistral's is judged by --seq-len."""
    if "use_sliding_window" in flat:
        return "use_sliding_window" if flat["use_sliding_window"] else None
    is_on = "sliding_window" in flat and flat.get("model_type") not in ("qwen2", "mistral")
    return "sliding_window" if is_on else None


def _is_bundled(name: str) -> bool:
    return name.lower() in bundled_models() and not Path(name, "config.json").is_file()


def _from_spec_file(path: Path) -> ModelSpec:
    table = Table.from_toml(path)
    spec = read_model(table, table.text("name", path.stem))
    table.refuse_unknown_keys()
    return spec


def _with_bundled_seq_len(spec: ModelSpec) -> ModelSpec:
    """A checkpoint of a bundled model gets that model's default sequence length."""
    for name in bundled_models():
        bundled = _from_spec_file(MODEL_SPECS / f"{name}.toml")
        if replace(bundled, name=spec.name, seq_len=spec.seq_len) == spec:
            return replace(spec, seq_len=bundled.seq_len)
    return spec
