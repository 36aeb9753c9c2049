"""Refuses an adapter_config.json that is malformed, or that asks for more than this trainer has."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer_runtime.errors import UserError
from trainer_runtime.weights.adapter_names import (
    VOCABULARY,
    is_key,
)
from trainer_runtime.weights.peft_format import ADAPTER_CONFIG_FILE, PATTERNS, token_indices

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
    if any(str(name).endswith("weight") for name in config.get("target_parameters") or ()):
        raise UserError(f"{folder} has target_parameters other than the experts', such as a router. {remedy}")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        raise UserError(f"{folder} belongs to a base that init_lora_weights={start!r} has changed. {remedy}")
    if wanted := _lacking(config):
        raise UserError(f"{folder / ADAPTER_CONFIG_FILE} must give {wanted}. Correct it.")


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
