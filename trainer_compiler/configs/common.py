"""Maps the settings that TRL and Axolotl share, most of which they take from transformers and PEFT."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from trainer_compiler.configs import tables
from trainer_compiler.configs.translation import (
    DIFFERENT,
    IDLE,
    INVALID,
    NEEDLESS,
    UNSUPPORTED,
    Rule,
    Translation,
    as_list,
    as_number,
    is_on,
    shown,
)
from trainer_compiler.spec.training import is_pattern
from trainer_runtime.training.options import REPORTERS

_PLAIN_ADAMW = """
    adamw adamw_hf adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_apex_fused
    adamw_anyprecision paged_adamw_32bit
"""
_SMALL_ADAMW = """
    adamw_8bit adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit adamw_torch_4bit ao_adamw_8bit ao_adamw_4bit
    ao_adamw_fp8
"""
_SCHEDULES = ("linear", "cosine", "cosine_with_min_lr", "constant", "constant_with_warmup", "wsd")
_PATTERNS = ("lora_rank_pattern", "lora_alpha_pattern")
_LORA_KEYS = """
    lora_r lora_alpha lora_target_modules lora_target_parameters lora_target_linear lora_model_dir
    use_rslora peft_use_rslora lora_dropout lora_modules_to_save lora_rank_pattern lora_alpha_pattern
    peft_trainable_token_indices
"""


def read_optimizer(config: Translation, key: str) -> None:
    if str(config.unread.get(key)).lower() in _SMALL_ADAMW.split():
        text = "This is AdamW with fp32 moments; the plan finds the memory for them."
        config.remark(DIFFERENT, f"{key}: {config.take(key)}", text)
    config.apply([Rule(UNSUPPORTED, key, "The optimizer is AdamW here.", unless=_PLAIN_ADAMW)])
    config.assume(adam_beta2=0.999, weight_decay=0)


def read_schedule(config: Translation, key: str) -> None:
    """Reads the length of the run, and the course of its learning rate."""
    config.drop_if_off("max_steps")  # both take 0 for unset
    if str(config.unread.get(key)).lower() in _SCHEDULES:
        config.rename(**{key: "lr_scheduler_type"})
    elif key in config.unread:
        advice = f"Choose from {', '.join(_SCHEDULES)}."
        config.remark(UNSUPPORTED, f"{key}: {shown(config.take(key))}", advice, "lr_scheduler_type")
    name = str(config.value("lr_scheduler_type")).lower()
    if name != "cosine_with_min_lr":
        text = "Only cosine_with_min_lr takes any."
        config.apply([Rule(UNSUPPORTED, "lr_scheduler_kwargs", text, flag="lr_scheduler_type")])
    if name == "constant" and "lr_scheduler_type" in config.flags:  # transformers gives it no warm-up
        config.drop("warmup_steps", "warmup_ratio")
        config.assume(warmup_ratio=0)


def read_row(config: Translation, batch: tuple[str, int], length: tuple[str, int], packing_key: str) -> int:
    """Turns a GPU's batch into one row, and returns its size. Each pair is a key and its default."""
    batch_key, length_key = batch[0], length[0]
    given = config.unread.keys() & {batch_key, length_key, packing_key}
    documents, tokens = config.take_count(*batch), config.take_count(*length)
    origin = f"{batch_key} {documents} x {length_key} {tokens}"
    config.give("seq_len", documents * tokens, origin if given - {packing_key} else None)
    config.give("max_length", tokens, length_key if length_key in given else None)
    if is_on(config.take(packing_key)):
        config.remark(IDLE, packing_key)
    else:  # a row holds one batch of documents, so that the run has the same updates
        origin = f"{packing_key}: false, {batch_key}"
        config.give("documents_per_row", documents, origin if packing_key in given else None)
    return documents


def read_lora(config: Translation, key: str, is_lora: bool, table: Sequence[Rule]) -> None:
    """Reads the adapters' settings. `key` is the setting that asks for adapters."""
    rules = (*tables.SHARED_LORA, *table)
    if not is_lora and "lora_r" not in config.typed:
        if config.take("lora_r") is not None:
            config.remark(DIFFERENT, "lora_r", f"Without `{key}`, the whole model is trained, as there.")
        config.drop(*_LORA_KEYS.split(), *(name for rule in rules for name in rule.keys.split()))
        return
    if folder := config.take("lora_model_dir"):
        config.give("adapter", folder, f"{key}, lora_model_dir")
        config.drop(*_LORA_KEYS.split())  # as in Axolotl, the stored adapter's own settings hold
        config.apply(rules)
        return
    config.give("lora_r", config.take("lora_r", 16), f"{key}, lora_r")
    config.rename(lora_dropout="lora_dropout")
    _read_lora_targets(config)
    _read_other_modules(config)
    for switch in ("use_rslora", "peft_use_rslora"):
        if config.take_switch(switch):
            _read_rslora(config, switch)
    config.apply(rules)


def _read_lora_targets(config: Translation) -> None:
    key = "lora_target_modules"
    names = [str(name) for name in as_list(config.take(key))]
    config.drop_if_off("lora_target_parameters")
    stacks = [str(name) for name in as_list(config.take("lora_target_parameters"))]  # of experts
    keys = [key] * bool(names) + ["lora_target_parameters"] * bool(stacks)
    if config.take_switch("lora_target_linear"):  # which Axolotl joins to the names
        outside = [name for name in names if re.search(r"\b(embed_tokens|lm_head)$", name)]
        config.give(key, ",".join(["all-linear", *outside]), ", ".join(["lora_target_linear", *keys]))
    elif stacks and names and is_pattern(names[0]):
        config.give(
            key, "|".join([f"(?:{names[0]})", *(rf".*\.{re.escape(it)}" for it in stacks)]), ", ".join(keys)
        )
    elif keys:
        config.give(key, ",".join(names + stacks), ", ".join(keys))


def _read_other_modules(config: Translation) -> None:
    """Reads what is trained beside the adapters, and the modules that have a rank or alpha of their own."""
    saved, rows = "lora_modules_to_save", "peft_trainable_token_indices"
    config.drop_if_off(saved, rows, *_PATTERNS)
    if names := as_list(config.take(saved)):
        config.give(saved, ",".join(map(str, names)), saved)
    if tokens := _with_numbers(config.take(rows)):  # PEFT takes a list to be of the embedding's rows
        by_module = tokens if isinstance(tokens, dict) else {"embed_tokens": tokens}
        config.give("lora_trainable_token_indices", by_module, rows)
    for key in (key for key in _PATTERNS if key in config.unread):
        config.give(key, _with_numbers(config.take(key)), key)


def _with_numbers(value: object) -> object:
    """A setting with numbers in place of the text that YAML's scalars arrive as."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    number = as_number(value)
    return value if number is None else int(number) if number.is_integer() else number


def _read_rslora(config: Translation, key: str) -> None:
    """rsLoRA divides alpha by the root of the rank, which is plain LoRA with a larger alpha."""
    alpha, rank = as_number(config.unread.get("lora_alpha", 32)), as_number(config.value("lora_r"))
    if any(map(config.value, _PATTERNS)):
        config.remark(
            UNSUPPORTED, key, "Beside patterns, multiply each alpha by the root of its rank instead."
        )
    elif alpha and rank and rank > 0:  # the flags name any other value as invalid
        config.take("lora_alpha")
        config.give("lora_alpha", alpha * math.sqrt(rank), f"{key}, lora_alpha")


def add_tokens(config: Translation, tokens: Sequence[object], key: str) -> None:
    if not all(isinstance(token, str) for token in tokens):
        config.remark(INVALID, key, "Each token must be a string.")
    elif tokens:
        config.append("add_tokens", [",".join(str(it).replace(",", r"\,") for it in tokens)], key)


def holds_out(config: Translation) -> bool:
    return is_on(config.value("eval_data")) or is_on(config.value("eval_fraction"))


def take_eval_strategy(config: Translation) -> str | None:
    older = config.take("evaluation_strategy")  # its name before transformers 4.41
    strategy = config.take("eval_strategy", older)
    return strategy if strategy is None else str(strategy).lower() if is_on(strategy) else "no"


def read_evaluation(config: Translation, strategy: str | None) -> None:
    """Reads when to evaluate, once the held-out data is known."""
    config.drop_if_off("eval_steps", "evals_per_epoch", "eval_fraction")
    if strategy == "no" or not holds_out(config):
        config.drop("eval_steps", "evals_per_epoch", "eval_on_start")
    if not holds_out(config):
        config.drop("load_best_model_at_end")
    if strategy == "epoch" and holds_out(config):
        config.give("evals_per_epoch", 1, "eval_strategy")
        config.drop("eval_steps")
    elif strategy in ("no", "steps", "epoch"):
        config.remark(IDLE, "eval_strategy")
    elif strategy:
        config.remark(UNSUPPORTED, f"eval_strategy: {shown(strategy)}", "Choose from no, steps and epoch.")
    if config.take_switch("load_best_model_at_end"):
        config.give("keep_best", True, "load_best_model_at_end")
        best = "The best step has the least eval_loss."
        config.apply([Rule(UNSUPPORTED, "metric_for_best_model", best, unless="loss eval_loss")])
        config.apply([Rule(UNSUPPORTED, "greater_is_better", best)])
    config.drop("metric_for_best_model", "greater_is_better")


def read_saving(config: Translation) -> None:
    strategy = str(config.unread.get("save_strategy", "steps")).lower()
    if strategy == "epoch" or not is_on(strategy):
        config.take("save_strategy")
        config.give(*(("saves_per_epoch", 1) if strategy == "epoch" else ("save_steps", 0)), "save_strategy")
        config.drop("save_steps", "saves_per_epoch")
    text = "Checkpoints come at intervals. load_best_model_at_end keeps the best as well."
    config.apply([Rule(DIFFERENT, "save_strategy", text, unless="steps")])
    if str(config.unread.get("resume_from_checkpoint")).lower() == "true":
        config.rename(resume_from_checkpoint="resume")


def read_reporting(config: Translation) -> None:
    if "report_to" in config.unread:
        names = [str(name).lower() for name in as_list(config.take("report_to")) if is_on(name)]
        config.give("report_to", [name for name in names if name in REPORTERS], "report_to")
        if others := [name for name in names if name not in REPORTERS]:
            config.remark(DIFFERENT, f"report_to: {shown(', '.join(others))}", tables.OTHER_LOGGERS)
    if (as_number(config.unread.get("logging_steps", 1)) or 0) < 1:  # a share of the run
        config.apply([Rule(NEEDLESS, "logging_steps", tables.LOGS)])
    for key in ("wandb_project", "wandb_entity", "wandb_mode"):
        config.drop_if_off(key)
        if key in config.unread:
            config.set_variable(key.upper(), config.take(key), key)


def read_the_rest(config: Translation, table: Sequence[Rule]) -> None:
    """Applies the tables, after looking into the two settings that can hide more than sharding."""
    for key, hidden in (
        ("deepspeed", ("optimizer", "scheduler")),
        ("accelerator_config", ("split_batches",)),
    ):
        if key in config.unread:
            settings = _json_object(config.take(key))
            if found := [name for name in hidden if is_on(settings.get(name))]:
                advice = "Remove that from it. The run follows this file's own keys."
                config.remark(UNSUPPORTED, f"{key}, which sets {' and '.join(found)}", advice)
            else:
                config.remark(NEEDLESS, key, tables.SHARDING)
    config.apply((*tables.SHARED, *table))


def _json_object(value: object) -> dict[str, object]:
    """A setting that is a mapping, or the name of a JSON file with one. A missing file sets nothing."""
    try:
        value = (
            json.loads(Path(value).read_bytes())
            if isinstance(value, str) and Path(value).is_file()
            else value
        )
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
