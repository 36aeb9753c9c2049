"""Maps the config files of `trl sft` and `trl dpo`, and of scripts such as open-r1's on their parser."""

from __future__ import annotations

import os
from dataclasses import replace

from trainer_compiler.configs import common, preferences, tables
from trainer_compiler.configs.data_sets import Choices, take_sources
from trainer_compiler.configs.translation import (
    DIFFERENT,
    REFUSED,
    Rule,
    Translation,
    as_list,
    is_on,
    shown,
)
from trainer_runtime.data.tokenizer import TOKENIZER_FILES, load_tokenizer
from trainer_runtime.errors import UserError
from trainer_runtime.weights.hub import model_folder

_BATCH_KEY = "per_device_train_batch_size"
_DATA_SET_KEYS = ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split")
_FRACTION = Rule(REFUSED, "fraction", "Take a part of each with a slice, as in `split: train[:1000]`.")
# A config may be a stranger's, and other variables could make this process load code or send data away.
_HARMLESS_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    *(f"WANDB_{name}" for name in ("PROJECT", "ENTITY", "MODE", "TAGS", "RUN_GROUP")),
)


def translate(config: Translation) -> None:
    config.rename(model_name_or_path="model")
    preferences.read_trl(config)
    strategy = common.take_eval_strategy(config)
    _read_data(config, evaluates=is_on(strategy))
    if preferences.is_dpo(config):
        preferences.read_batch(config, (_BATCH_KEY, 8), ("max_length", 1024), "packing")
        config.assume(overlong="truncate")
    else:
        _read_targets(config)
        _read_lengths(config)
    _read_template(config)
    _read_lora(config)
    _read_environment(config)
    if "warmup_ratio" in config.unread:
        config.drop_if_off("warmup_steps")
    common.read_optimizer(config, "optim")
    common.read_schedule(config, "lr_scheduler_type")
    common.read_evaluation(config, strategy)
    if strategy == "steps" and common.holds_out(config):
        config.assume(eval_steps=config.unread.get("logging_steps", 10))
    common.read_saving(config)
    common.read_reporting(config)
    if config.take_switch("use_cpu"):
        config.give("gpus", "cpu", "use_cpu")
    if config.unread.get("train_sampling_strategy") == "sequential":
        config.take("train_sampling_strategy")
        config.give("no_shuffle", not is_on(config.unread.get("shuffle_dataset")), "train_sampling_strategy")
    config.drop("shuffle_dataset")
    common.read_the_rest(config, tables.TRL)
    config.assume(learning_rate=2e-5, lr_scheduler_type="linear", num_train_epochs=3, warmup_ratio=0)
    config.assume(save_steps=500, save_total_limit=0, output_dir="trainer_output")


def _read_data(config: Translation, evaluates: bool) -> None:
    if config.unread.get("dataset_text_field") in ("messages", "conversations"):
        config.drop("dataset_text_field")  # TRL reads these as chats, even when they are named as the text
    column = config.take("dataset_text_field")
    streams = [key for key in ("streaming", "dataset_streaming") if config.take_switch(key)]
    record_format = None if preferences.is_dpo(config) else "trl"
    choices = [("stream", "true" if streams else None), ("format", record_format), ("field.text", column)]
    also = ", dataset_text_field" * bool(column) + "".join(f", {key}" for key in streams)
    if "dataset_mixture" in config.unread:
        _read_handbook_mixture(config, choices, also)
    elif "datasets" in config.unread:
        _read_mixture(config, choices, also)
    elif "dataset_name" in config.unread:
        keys = ", ".join(key for key in _DATA_SET_KEYS if key in config.unread) + also
        data_set = {"path": config.take("dataset_name"), "name": config.take("dataset_config")}
        for flag, split in [("data", "train"), ("eval_data", "test")][: 1 + evaluates]:
            entry = config.within("dataset_name", data_set)
            config.give(
                flag, take_sources(entry, config.take(f"dataset_{split}_split", split), choices), keys
            )
        config.drop("test_split_size")  # which TRL applies to `datasets` alone
    else:  # the data is left to the command line
        if column:
            config.give("data_fields", f"text={column}", "dataset_text_field")
        for key in streams:
            config.remark(DIFFERENT, key, "A value of --data is streamed only if it ends in ,stream=true.")
    config.rename(test_split_size="eval_fraction")
    config.drop(*_DATA_SET_KEYS, "datasets")


def _read_mixture(config: Translation, choices: Choices, also: str) -> None:
    items = as_list(config.take("datasets"))
    if not config.is_replaced(f"datasets{also}", "data"):
        entries = [config.within(f"datasets[{number}]", item) for number, item in enumerate(items)]
        config.give("data", _sources(entries, choices), f"datasets{also}")


def _read_handbook_mixture(config: Translation, choices: Choices, also: str) -> None:
    """Reads the mixture of the alignment handbook and open-r1, in which a weight is a share of a data set."""
    mixture = config.within("dataset_mixture", config.take("dataset_mixture"))
    items = as_list(mixture.take("datasets"))
    if not config.is_replaced(f"dataset_mixture{also}", "data"):
        names = {"id": "path", "config": "name"}
        entries = [mixture.within(f"datasets[{number}]", item) for number, item in enumerate(items)]
        entries = [replace(it, unread={names.get(k, k): v for k, v in it.unread.items()}) for it in entries]
        config.give("data", _sources(entries, choices), f"dataset_mixture{also}")
    if size := mixture.take("test_split_size"):
        config.give("eval_fraction", size, "dataset_mixture.test_split_size")
    text = "A weight or a held-out share takes the same records for every seed."
    mixture.apply([Rule(DIFFERENT, "seed", text)])
    mixture.refuse_the_rest()


def _sources(entries: list[Translation], choices: Choices) -> list[str]:
    sources = []
    for entry in entries:
        columns = [("column", name) for name in as_list(entry.take("columns"))]
        sources += take_sources(entry, "train", [*choices, *columns, ("weight", entry.take("weight"))])
        entry.apply([_FRACTION])
        entry.refuse_the_rest()
    return sources


def _read_targets(config: Translation) -> None:
    if config.take_switch("assistant_only_loss"):
        config.give("train_on", "assistant", "assistant_only_loss")
        config.drop("completion_only_loss")
    elif "completion_only_loss" in config.unread:
        choice = "completion" if is_on(config.take("completion_only_loss")) else "all"
        config.give("train_on", choice, "completion_only_loss")
    else:
        config.assume(train_on="completion")


def _read_lengths(config: Translation) -> None:
    key = "max_seq_length" if "max_seq_length" in config.unread else "max_length"  # renamed in TRL 0.16
    if key in config.valueless:  # which asks for no limit
        config.give("seq_len", "auto", key)
        config.remark(DIFFERENT, key, "Documents are packed into a row that suits the data.")
        config.drop(_BATCH_KEY, "packing", "packing_strategy")
        return
    if is_on(config.unread.get("packing")) and config.unread.get("packing_strategy", "bfd") != "bfd":
        text = "Long text is cut into pieces, and a chat never is: one that does not fit stops the run."
        config.remark(DIFFERENT, f"packing_strategy: {shown(config.take('packing_strategy'))}", text)
    else:
        config.drop("packing_strategy")
        config.assume(overlong="truncate")
    common.read_row(config, (_BATCH_KEY, 8), (key, 1024), "packing")


def _read_template(config: Translation) -> None:
    """Reads a jinja file's name, or a tokenizer's, from which TRL also takes the added tokens and the eos."""
    key = "chat_template_path"
    path = config.take(key)
    if path is None or config.is_replaced(key, "chat_template"):
        return
    if os.path.isfile(os.path.expanduser(str(path))):
        config.give("chat_template", path, key)
        return
    try:
        folder = model_folder(str(path), TOKENIZER_FILES)
        tokenizer = load_tokenizer(folder if (folder / "tokenizer.json").exists() else None)
    except UserError as error:
        config.remark(REFUSED, key, str(error))
        return
    config.give("chat_template", str(folder), key)
    common.add_tokens(
        config, [it.content for it in tokenizer.added_tokens.values() if it.content.strip()], key
    )
    if (eos := tokenizer.special_tokens.get("eos_token")) and "eos_token" not in config.unread:
        config.give("eos_token", eos, key)


def _read_lora(config: Translation) -> None:
    is_lora = config.take_switch("use_peft")
    if is_lora:
        config.assume(lora_target_modules="q_proj,v_proj", lora_dropout=0.05)
    common.read_lora(config, "use_peft", is_lora, tables.TRL_LORA)


def _read_environment(config: Translation) -> None:
    for name, value in config.within("env", config.take("env", {})).unread.items():
        if name in _HARMLESS_VARIABLES:
            config.set_variable(name, value, "env")
        else:
            config.remark(DIFFERENT, f"env.{name}", "A file does not set it. Export it in the shell.")
