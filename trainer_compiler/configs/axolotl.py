"""Maps Axolotl's config files for supervised fine-tuning and DPO."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from trainer_compiler.configs import common, preferences, tables
from trainer_compiler.configs.data_sets import Choices, take_sources
from trainer_compiler.configs.translation import (
    DIFFERENT,
    IDLE,
    INVALID,
    NEEDLESS,
    REFUSED,
    UNSUPPORTED,
    Rule,
    Translation,
    as_list,
    is_on,
    shown,
)
from trainer_runtime.data.chat.named_templates import NAMED_TEMPLATES
from trainer_runtime.data.chat.templates import find_templates
from trainer_runtime.data.records.named_formats import RECORD_FORMATS
from trainer_runtime.data.tokenizer import TOKENIZER_FILES, load_tokenizer
from trainer_runtime.weights.hub import model_folder

_COLUMNS = {"field_messages": "messages", "field_tools": "tools", "field": "text", "text_column": "text"}
_ROLES = {"user": ("user", "human"), "assistant": ("assistant", "gpt", "model")}
_OWN_TEMPLATE = "tokenizer_default"
_FALLBACK = f"{_OWN_TEMPLATE}_fallback_"


def translate(config: Translation) -> None:
    model = config.unread.get("base_model")
    config.drop(
        *(key for key in ("base_model_config", "tokenizer_config") if config.unread.get(key) == model)
    )
    config.rename(base_model="model", num_epochs="num_train_epochs", wandb_name="run_name")
    if config.take_switch("reinit_weights"):
        config.give("from_scratch", True, "reinit_weights")
    preferences.read_axolotl(config)
    _read_router(config)
    _read_template(config)
    _read_data(config)
    _read_batches(config)
    _read_adapter(config)
    _read_unfrozen(config)
    _read_schedule(config)
    _read_intervals(config)
    _read_reporting(config)
    common.read_optimizer(config, "optimizer")
    config.rename(sequence_parallel_degree="context_parallel", context_parallel_size="context_parallel")
    if config.take_switch("fp8"):
        config.give("precision", "fp8", "fp8")
    common.read_the_rest(config, tables.AXOLOTL)
    _read_tokens(config)
    config.assume(output_dir="model-out")


def _read_router(config: Translation) -> None:
    """Reads whether a mixture's experts are balanced, which there takes a change to the model's config."""
    for key in ("model_config", "overrides_of_model_config"):
        changes = config.unread.get(key)
        if isinstance(changes, dict) and changes.keys() <= {"output_router_logits", "router_aux_loss_coef"}:
            config.take(key)
            coefficient = (
                changes.get("router_aux_loss_coef") if is_on(changes.get("output_router_logits")) else 0
            )
            if coefficient is None:  # the model's own
                config.remark(IDLE, key)
            else:
                config.give("router_aux_loss_coef", coefficient, key)
            return
    config.assume(router_aux_loss_coef=0)


def _tokenizer_folder(config: Translation) -> Path | None:
    """Fetches the model's tokenizer, unless the file cannot run whatever that holds."""
    model = config.value("model")
    if not isinstance(model, str) or config.has(REFUSED, INVALID):
        return None
    return model_folder(model, TOKENIZER_FILES)


def _read_template(config: Translation) -> None:
    """Finds the one template of the run. A data set of chats may name its own, in place of the file's."""
    key = "chat_template"
    entries = [it for name in ("datasets", "test_datasets") for it in as_list(config.unread.get(name))]
    of_file = _template_choice(config.unread)
    kinds = [(str(it.get("type")), it) for it in entries if isinstance(it, dict)]
    chats = [
        _template_choice(it) or of_file or _OWN_TEMPLATE
        for kind, it in kinds
        if kind.partition(".")[0] == key
    ]
    choices = list(dict.fromkeys([*chats, *filter(None, (preferences.family_of(kind) for kind, _ in kinds))]))
    choice = choices[0] if choices else of_file or _OWN_TEMPLATE
    keys = ", ".join(name for name in (key, f"{key}_jinja") if config.take(name) is not None)
    if (not keys and choices in ([], [_OWN_TEMPLATE])) or config.is_replaced(keys or key, key):
        return
    if choice.startswith(_FALLBACK):
        has_own = find_templates(_tokenizer_folder(config), None)
        choice = _OWN_TEMPLATE if has_own else choice.removeprefix(_FALLBACK)
    if len(choices) > 1:
        config.remark(REFUSED, key, "The data sets have several, and a run has one. Give them all the same.")
    elif choice == _OWN_TEMPLATE:
        config.remark(IDLE, keys)
    elif choice in NAMED_TEMPLATES or "{" in choice or os.path.isfile(choice):
        config.give(key, choice, keys or f"datasets.{key}")
    else:
        advice = f"Choose from {', '.join(NAMED_TEMPLATES)}, or give a jinja file as chat_template_jinja."
        config.remark(REFUSED, f"{key}: {shown(choice)}", advice)


def _template_choice(settings: dict[str, Any]) -> str:
    name, jinja = settings.get("chat_template"), settings.get("chat_template_jinja")
    return str((jinja if name in (None, "jinja") else name) or name or "")


def _read_data(config: Translation) -> None:
    streams = config.take_switch("streaming")
    if streams and "datasets" not in config.unread:
        config.remark(IDLE, "streaming")
    _read_order(config, streams or "pretraining_dataset" in config.unread)
    if "pretraining_dataset" in config.unread:
        config.drop("datasets")
        if len(as_list(config.unread["pretraining_dataset"])) > 1:
            advice = "Axolotl reads only the first. List them under `datasets`, with `streaming: true`."
            config.remark(REFUSED, "pretraining_dataset", advice, "data")
    for key, flag in (("datasets", "data"), ("pretraining_dataset", "data"), ("test_datasets", "eval_data")):
        origin = key + ", streaming" * (streams and key == "datasets")
        if (items := as_list(config.take(key))) and not config.is_replaced(origin, flag):
            for number, item in enumerate(items):
                entry = config.within(f"{key}[{number}]", {"path": item} if isinstance(item, str) else item)
                config.append(flag, _read_data_set(entry, key, streams, preferences.is_dpo(config)), origin)
    config.drop_if_off("val_set_size")
    config.rename(val_set_size="eval_fraction")
    if config.take_switch("train_on_inputs"):
        config.give("train_on", "all", "train_on_inputs")
    if strategy := config.take("excess_length_strategy"):
        config.give("overlong", "error" if strategy == "raise" else strategy, "excess_length_strategy")
    config.assume(overlong="drop")


def _read_order(config: Translation, streams: bool) -> None:
    """Reads whether to shuffle. Axolotl's sampler does so whatever the merge did, but a stream has none."""
    after, before = "shuffle_merged_datasets", "shuffle_before_merging_datasets"
    if config.take_switch("curriculum_sampling"):
        config.give("no_shuffle", True, "curriculum_sampling")
        config.apply([Rule(UNSUPPORTED, f"{after} {before}", "A curriculum keeps the files' order here.")])
    elif streams and after in config.unread:
        config.give("no_shuffle", not is_on(config.take(after)), after)
    config.drop(after, before)


def _read_data_set(entry: Translation, key: str, streams: bool, paired: bool) -> list[str]:
    is_pretraining = key == "pretraining_dataset"
    kind = entry.take("type", "pretrain" if is_pretraining else None)
    columns = (preferences.take_pair_columns if paired else _take_columns)(entry, kind)
    if skipped := entry.take("skip"):
        entry.unread["split"] = f"{entry.take('split', 'train')}[{skipped}:]"
    builder = entry.take("ds_type")
    if "data_files" in entry.unread and os.path.isdir(str(entry.unread.get("path"))):
        entry.unread["path"] = builder or "json"  # Axolotl then reads the files, and not the folder
    choices = [
        *columns,
        ("weight", entry.take("weight")),
        ("stream", "true" if is_pretraining or (streams and key == "datasets") else None),
    ]
    sources = take_sources(entry, None if key == "test_datasets" else "train", choices, builder)

    for name in ("chat_template", "chat_template_jinja"):
        entry.take(name)
    mappings = entry.within("message_property_mappings", entry.take("message_property_mappings", {}))
    for ours, theirs in mappings.unread.items():
        if ours != theirs:
            entry.unread[f"message_field_{ours}"] = theirs
    if not _are_usual_roles(entry.take("roles", {})):
        entry.remark(REFUSED, "roles", "Rename them in the records to system, user, assistant and tool.")
    entry.apply(tables.AXOLOTL_DATA_SET)
    entry.refuse_the_rest()
    return sources


def _take_columns(entry: Translation, kind: Any) -> Choices:
    kind = "completion" if kind == "pretrain" else kind
    if kind is not None and not (isinstance(kind, str) and kind in RECORD_FORMATS):
        advice = f"Choose from {', '.join(RECORD_FORMATS)}. `input_output` holds any prompt, written out."
        entry.remark(REFUSED, f"type: {shown(kind)}", advice)
    return [("format", kind), *((f"field.{ours}", entry.take(name)) for name, ours in _COLUMNS.items())]


def _are_usual_roles(roles: Any) -> bool:
    return isinstance(roles, dict) and all(
        name in _ROLES.get(role, (role,)) for role, names in roles.items() for name in as_list(names)
    )


def _read_batches(config: Translation) -> None:
    read_row = preferences.read_batch if preferences.is_dpo(config) else common.read_row
    batch = read_row(config, ("micro_batch_size", 1), ("sequence_len", 512), "sample_packing")
    if "batch_size" in config.unread and "gradient_accumulation_steps" not in config.unread:
        config.give("gradient_accumulation_steps", config.take_count("batch_size", 1) // batch, "batch_size")
    config.drop("batch_size")


def _read_tokens(config: Translation) -> None:
    special = config.within("special_tokens", config.take("special_tokens", {}))
    if eos := special.take("eos_token"):
        config.give("eos_token", eos, "special_tokens.eos_token")
    added = [*as_list(eos), *as_list(special.take("additional_special_tokens"))]
    common.add_tokens(config, added, "special_tokens")
    common.add_tokens(config, as_list(config.take("tokens")), "tokens")
    if special.take("pad_token"):
        special.remark(NEEDLESS, "pad_token", tables.PADDING)
    named = {name: special.take(name) for name in ("bos_token", "unk_token") if name in special.unread}
    special.refuse_the_rest()
    if named and (folder := _tokenizer_folder(config)):
        own = load_tokenizer(folder).special_tokens
        for name, token in named.items():
            if own.get(name) == token:
                special.remark(IDLE, name)
            else:
                advice = "Remove the key, or set it in a copy of the model's tokenizer files."
                special.remark(REFUSED, name, f"The tokenizer's is {shown(own.get(name))}. {advice}")


def _read_adapter(config: Translation) -> None:
    config.drop_if_off("adapter")
    kind = config.take("adapter")
    if kind == "qlora":
        config.remark(DIFFERENT, "adapter: qlora", tables.UNQUANTISED_BASE)
    elif kind not in (None, "lora"):
        config.remark(REFUSED, f"adapter: {shown(kind)}", "Choose from lora and qlora.")
    common.read_lora(config, "adapter", kind is not None, tables.AXOLOTL_LORA)


def _read_unfrozen(config: Translation) -> None:
    """Reads what is trained: patterns that match from the start of a name, and whose dots are plain dots."""
    key = "unfrozen_parameters"
    config.drop_if_off(key)
    patterns = list(map(str, as_list(config.take(key))))
    if any(re.search(r"\[\d*:\d*\]$", pattern) for pattern in patterns):
        config.remark(REFUSED, key, "A tensor is trained whole here. Leave out its range.", "train_only")
    elif patterns:
        choices = "|".join(re.sub(r"(?<!\\)\.(?!\+)", r"\\.", pattern) for pattern in patterns)
        config.give("train_only", [f"^(?:{choices})"], key)


def _read_schedule(config: Translation) -> None:
    key = "cosine_min_lr_ratio"
    kind = config.typed.get("lr_scheduler_type", config.unread.get("lr_scheduler", "cosine"))
    if (
        kind == "cosine"
        and is_on(config.unread.get(key))
        and not config.is_replaced(key, "lr_scheduler_type")
    ):
        config.take("lr_scheduler")
        config.give("lr_scheduler_kwargs", {"min_lr_rate": config.take(key)}, key)
        config.give("lr_scheduler_type", "cosine_with_min_lr", f"lr_scheduler, {key}")
    config.drop(key)
    common.read_schedule(config, "lr_scheduler")
    config.assume(warmup_ratio=0.03)


def _read_intervals(config: Translation) -> None:
    config.drop_if_off("save_steps", "saves_per_epoch", "save_total_limit")  # it takes 0 for unset
    common.read_evaluation(config, common.take_eval_strategy(config))
    if common.holds_out(config) and (config.value("eval_steps") or config.value("evals_per_epoch")):
        config.assume(eval_on_start=True)
    common.read_saving(config)
    config.rename(auto_resume_from_checkpoints="resume")
    config.assume(saves_per_epoch=1, save_total_limit=4)


def _read_reporting(config: Translation) -> None:
    common.read_reporting(config)
    if config.take_switch("use_wandb"):
        config.append("report_to", ["wandb"], "use_wandb")
    elif "WANDB_PROJECT" in config.environment:
        config.append("report_to", ["wandb"], "wandb_project")
    if config.take_switch("use_tensorboard"):
        config.append("report_to", ["tensorboard"], "use_tensorboard")
