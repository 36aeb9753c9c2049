"""The settings that TRL and Axolotl share, most of which they take from transformers and PEFT."""

from __future__ import annotations

import re
from typing import Any

from trainer_compiler.configs.translation import Flag, Translation, as_list, is_on, shown
from trainer_runtime.training.options import REPORTERS

# These decide how another trainer saves memory, shards, computes, loads data or logs, and not what it learns.
_NEEDLESS = """
    gradient_checkpointing* activation_checkpointing* activation_offloading fsdp* deepspeed ddp* local_rank
    attn_implementation use_liger* liger_* torch_compile* torch_empty_cache_steps use_cache accelerator_config
    bf16 bf16_full_eval tf32 dataloader_* dataset_num_proc remove_unused_columns pad_to_multiple_of
    trust_remote_code group_by_length length_column_name auto_find_batch_size data_seed full_determinism
    per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches eval_use_gather_object
    batch_eval_metrics prediction_loss_only include_* label_names greater_is_better do_train do_eval
    do_predict log_* logging_dir logging_strategy logging_first_step logging_nan_inf_filter disable_tqdm debug
    skip_memory_metrics save_safetensors save_only_model save_on_each_node enable_jit_checkpoint
    restore_callback_states_from_checkpoint hub_strategy hub_token hub_private_repo hub_always_push
    hub_revision project trackio_* bnb_* use_bnb_nested_quant router_aux_loss_coef
"""
_DIFFERENT = {
    "fp16 fp16_full_eval float16 float32": "GPUs compute in bf16 here, with fp32 master weights.",
    "push_to_hub hub_model_id": "Nothing is uploaded. `hf upload REPOSITORY OUTPUT_DIR/final` does that.",
    "overwrite_output_dir": "An earlier run is deleted only on --overwrite-output-dir in the command itself.",
    "streaming dataset_streaming": "The data is fetched and tokenized first. Slice a large one: train[:1%].",
    "eval_delay": "Evaluations are not put off.",
}
_UNSUPPORTED = {
    "load_in_4bit load_in_8bit gptq": "The base model is not quantised here. LoRA keeps it in bf16.",
    "neftune_noise_alpha": "No noise is added to the embeddings here.",
    "label_smoothing_factor": "The loss is the plain cross-entropy here.",
    "optim_args optim_target_modules": "AdamW takes only adam_beta1, adam_beta2 and adam_epsilon here.",
    "dataloader_drop_last": "An epoch's last update takes the rows that are left.",
    "ignore_data_skip": "A resumed run always goes on from its place in the data.",
    "parallelism_config": "Every GPU holds a shard. --gpus counts them, and --context-parallel shares rows.",
}
_UNSUPPORTED_WITH_LORA = {
    "lora_dropout": "Adapters have no dropout here. Set it to 0.",
    "use_dora peft_use_dora": "DoRA is not implemented.",
    "use_rslora peft_use_rslora": "For the same scale, multiply lora_alpha by the square root of lora_r.",
    "lora_modules_to_save": "Only the adapters are trained. Train the whole model, with --freeze for parts.",
    "lora_target_parameters": "Adapters go on the layers' projections. Name them in lora_target_modules.",
}
_PLAIN_ADAMW = re.compile(r"adamw(_hf|_anyprecision|_apex_fused|_torch(_fused|_xla|_npu_fused)?)?")
_SMALL_ADAMW = re.compile(r"(paged_|ao_)?adamw(_bnb|_torch)?_(\d+bit|fp8)")
_SCHEDULES = ("linear", "cosine", "cosine_with_min_lr", "constant", "constant_with_warmup", "wsd")


def read_optimizer(config: Translation, key: str) -> None:
    name = str(config.take(key, "")).lower()
    if _SMALL_ADAMW.fullmatch(name):
        config.differ(
            f"{key}: {name}", "This is AdamW with fp32 moments; the plan finds the memory for them."
        )
    elif _PLAIN_ADAMW.fullmatch(name):
        config.needless.append(key)
    elif name:
        config.refuse(f"{key}: {shown(name)}", "The optimizer is AdamW here.")
    config.assume(adam_beta2=0.999, weight_decay=0)


def read_schedule(config: Translation, key: str) -> None:
    name = str(config.unread.get(key, "")).lower()
    if name in _SCHEDULES:
        config.rename(**{key: "lr_scheduler_type"})
    elif name:
        choices = ", ".join(_SCHEDULES)
        config.refuse(f"{key}: {shown(config.take(key))}", f"Choose from {choices}.", "lr_scheduler_type")
    if name != "cosine_with_min_lr":
        config.remark_when_on(config.refusals, {"lr_scheduler_kwargs": "Only cosine_with_min_lr takes any."})
    if name == "constant":  # which has no warm-up in transformers
        config.pass_over("warmup_steps warmup_ratio")
        config.assume(warmup_ratio=0)
    elif "warmup_ratio" in config.unread and not is_on(config.unread.get("warmup_steps")):
        config.pass_over("warmup_steps")


def read_row(config: Translation, batch_key: str, batch: int, length_key: str, length: int) -> int:
    """A GPU's batch, whose size is returned, becomes one row. Its length becomes the limit on a document."""
    batch_given, length_given = batch_key in config.unread, length_key in config.unread
    batch, length = config.take_count(batch_key, batch), config.take_count(length_key, length)
    origin = f"{batch_key} {batch} x {length_key} {length}" if batch_given or length_given else None
    config.give("seq_len", batch * length, origin)
    config.give("max_length", length, length_key if length_given else None)
    return batch


def read_packing(config: Translation, key: str, batch_key: str, batch: int) -> None:
    """Without packing, a row holds one batch of documents, so that the run has the same updates."""
    is_given = key in config.unread
    if is_on(config.take(key)):
        config.needless.append(key)
    else:
        config.give("documents_per_row", batch, f"{key}: false, {batch_key}" if is_given else None)


def read_lora(config: Translation, key: str, is_lora: bool) -> None:
    if not is_lora:
        if "lora_r" in config.unread:
            config.take("lora_r")
            config.differ("lora_r", f"Without `{key}`, the whole model is trained, as in {config.trainer}.")
        config.pass_over("lora_* loraplus_* peft_* use_dora use_rslora")
        return
    if as_list(config.unread.get("lora_target_modules")) == ["all-linear"]:
        config.take("lora_target_modules")
        note_every_projection(config, "lora_target_modules")
    elif "lora_target_modules" in config.unread:
        names = ",".join(map(str, as_list(config.take("lora_target_modules"))))
        config.give("lora_target_modules", names, "lora_target_modules")
    config.remark_when_on(config.refusals, _UNSUPPORTED_WITH_LORA)
    config.pass_over("lora_task_type")
    if "lora_r" in config.unread:
        config.give("lora_r", config.take("lora_r"), f"{key}, lora_r")
    else:
        config.give("lora_r", 16, key)


def note_every_projection(config: Translation, key: str) -> None:
    config.differ(key, "Every projection gets an adapter, but for Qwen3.5's small in_proj_a and in_proj_b.")


def read_evaluation(config: Translation) -> None:
    """Comes after the held-out data has been read."""
    if not {"eval_data", "eval_fraction"} & {*config.flags, *config.unread}:
        config.pass_over("eval_strategy evaluation_strategy eval_steps evals_per_epoch eval_on_start")
        config.pass_over("load_best_model_at_end")
    if "evaluation_strategy" in config.unread:  # its name before transformers 4.41
        config.unread["eval_strategy"] = config.take("evaluation_strategy")
    if str(config.unread.get("eval_strategy")).lower() == "epoch":
        config.take("eval_strategy")
        config.give("evals_per_epoch", 1, "eval_strategy")
        config.pass_over("eval_steps")
    config.pass_over("eval_strategy")
    if config.take_switch("load_best_model_at_end"):
        config.give("keep_best", True, "load_best_model_at_end")
        config.pass_over_if(
            "metric_for_best_model", ("loss", "eval_loss"), "The best has the least eval_loss."
        )
    config.pass_over("metric_for_best_model")


def read_saving(config: Translation) -> None:
    strategy = str(config.unread.get("save_strategy", "steps")).lower()
    if strategy == "epoch" or not is_on(strategy):
        config.take("save_strategy")
        config.give(*(("saves_per_epoch", 1) if strategy == "epoch" else ("save_steps", 0)), "save_strategy")
        config.pass_over("save_steps saves_per_epoch")
    config.pass_over("save_strategy")
    for key in ("resume_from_checkpoint", "auto_resume_from_checkpoints"):
        if str(config.unread.get(key)).lower() == "true":
            config.give("resume", is_on(config.take(key)), key)
    advice = "--resume goes on with a run of ours. To start from another's weights, name them as the model."
    config.remark_when_on(config.refusals, {"resume_from_checkpoint auto_resume_from_checkpoints": advice})


def read_reporting(config: Translation) -> None:
    if "report_to" in config.unread:
        names = [str(name).lower() for name in as_list(config.take("report_to")) if is_on(name)]
        config.give("report_to", [name for name in names if name in REPORTERS], "report_to")
        if others := [name for name in names if name not in REPORTERS]:
            config.differ(
                f"report_to: {shown(', '.join(others))}", "Only tensorboard and wandb get the metrics."
            )
    if str(config.unread.get("logging_steps")).startswith("0"):  # a share; metrics.jsonl has every update
        config.pass_over("logging_steps")


def set_variable(config: Translation, name: str, value: Any, key: str) -> None:
    config.environment[name] = Flag(str(value), key)


def read_the_rest(config: Translation) -> None:
    config.pass_over_if(
        "average_tokens_across_devices", ["true"], "The loss is the mean over all GPUs' targets."
    )
    for key in ("model_revision", "revision_of_model"):
        config.pass_over_if(
            key, ["main", "false"], "Fetch it with `hf download --revision`, and name that folder."
        )
    config.remark_when_on(config.refusals, _UNSUPPORTED)
    config.remark_when_on(config.differences, _DIFFERENT)
    config.pass_over(_NEEDLESS)
