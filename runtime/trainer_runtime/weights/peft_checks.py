"""Refuses an adapter_config.json that is malformed, or that asks for more than this trainer has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer_runtime.errors import UserError
from trainer_runtime.weights.adapter_names import (
    VOCABULARY,
    is_key,
    vocabulary_module,
)
from trainer_runtime.weights.experts import is_stack
from trainer_runtime.weights.peft_format import ADAPTER_CONFIG_FILE, PATTERNS, is_parameter, token_indices

_OTHER_METHODS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
}
# Every other initialisation also changes the base's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def check_adapter_config(config: Mapping[str, Any], folder: Path) -> None:
    remedy = "Merge it into its base with PEFT, and give the result as --model."
    if config.get("peft_type") != "LORA":
        raise UserError(f"{folder} is a {config.get('peft_type')!r} adapter, and not LoRA. {remedy}")
    for key, method in _OTHER_METHODS.items():
        if config.get(key):
            raise UserError(f"{folder} uses {method} ({key}), which this trainer does not have. {remedy}")
    for name in map(str, config.get("target_parameters") or ()):
        if name.endswith("weight") and not f".{name}".endswith(".gate.weight"):
            raise UserError(f"{folder} has {name} in target_parameters, and that is no router. {remedy}")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        raise UserError(f"{folder} belongs to a base that init_lora_weights={start!r} has changed. {remedy}")
    if wanted := _lacking(config):
        raise UserError(f"{folder / ADAPTER_CONFIG_FILE} must give {wanted}. Correct it.")


def check_targets(config: Mapping[str, Any], paths: Iterable[str], folder: Path) -> None:
    """Checks that the config reaches each adapted path. PEFT would ignore the matrices of any other."""
    for path in paths:
        if key := _leaving_out(config, path):
            raise UserError(
                f"{folder} holds an adapter for {path}, which its {key} leaves out, so PEFT would ignore it. "
                f"Correct {ADAPTER_CONFIG_FILE}, or remove those tensors."
            )


def _leaving_out(config: Mapping[str, Any], path: str) -> str | None:
    """The setting, if any, because of which PEFT puts no adapter at this path."""
    targets, parameters = config.get("target_modules"), config.get("target_parameters")
    if is_parameter(path) and _matches(parameters, path):
        return None
    if is_stack(path):
        return "target_parameters"
    module = path.removesuffix(".weight")  # transformers 4 had routers as modules
    if _matches(config.get("exclude_modules"), module):
        return "exclude_modules"
    if str(targets).lower() == "all-linear":
        return "target_modules" if vocabulary_module(module) else None
    if not (targets or parameters):
        targets = ["q_proj", "v_proj"]  # PEFT's default
    is_shared = config.get("ensure_weight_tying") and vocabulary_module(module)
    if not any(_matches(targets, it) for it in (module, *(VOCABULARY if is_shared else ()))):
        return "target_parameters" if is_parameter(path) else "target_modules"
    layers = config.get("layers_to_transform")
    if layers in (None, []) or is_shared or not isinstance(targets, list) or module in targets:
        return None
    layer = next((int(part) for part in module.split(".") if part.isdecimal()), None)
    return None if layer in (layers if isinstance(layers, list) else [layers]) else "layers_to_transform"


def _matches(setting: object, path: str) -> bool:
    """Whether a list has an end of the path, or a regular expression matches all of it."""
    if isinstance(setting, list):
        return f".{path}".endswith(tuple(f".{end}" for end in setting))
    try:
        return isinstance(setting, str) and bool(re.fullmatch(setting, path))
    except re.error:
        return False


def _lacking(config: Mapping[str, Any]) -> str | None:
    """What the first malformed setting should be."""
    ranks, alphas = (config.get(key) or {} for key in PATTERNS)
    if not (isinstance(ranks, dict) and isinstance(alphas, dict) and all(map(is_key, [*ranks, *alphas]))):
        return "rank_pattern and alpha_pattern as objects whose keys are regular expressions"
    if not all(type(it) is int and it > 0 for it in (config.get("r"), *ranks.values())):
        return "r, and any rank in rank_pattern, as a whole number above 0"
    if not all(
        type(it) in (int, float) and 0 < it < 1e30 for it in (config.get("lora_alpha", ""), *alphas.values())
    ):
        return "lora_alpha, and any alpha in alpha_pattern, as a number above 0"
    if type(dropout := config.get("lora_dropout") or 0) not in (int, float) or not 0 <= dropout < 1:
        return "lora_dropout as a number from 0 to 1"
    if not _is_list_of(str, config.get("modules_to_save") or []):
        return "modules_to_save as a list of names"
    tokens = token_indices(config).items()
    if not all(
        it in VOCABULARY and _is_list_of(int, ids) and min(ids, default=-1) >= 0 for it, ids in tokens
    ):
        return "trainable_token_indices as token ids, of embed_tokens or lm_head"
    return None


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
