"""What becomes of the keys of TRL's and Axolotl's files."""

import dataclasses
import os
from collections import Counter
from pathlib import Path

import pytest
import yaml

from trainer_compiler.cli.train import train as train_command
from trainer_compiler.configs import tables, translate
from trainer_compiler.configs.other_trainers import recognise
from trainer_compiler.configs.translation import IDLE, INVALID, NEEDLESS, REFUSED, UNSUPPORTED
from trainer_runtime.training.config_file import options_by_key

HERE = Path(__file__).parent
TRL = "model_name_or_path: model\ndataset_name: chats.jsonl\nmax_length: 64\n"
TRL_LORA = TRL + "use_peft: true\n"
AXOLOTL = "base_model: model\ndatasets: [{path: chats.jsonl}]\n"
AXOLOTL_LORA = AXOLOTL + "adapter: lora\nlora_r: 4\n"
HELD_OUT = AXOLOTL + "val_set_size: 0.1\n"


def translated(settings, **typed):
    settings = yaml.safe_load(settings) if isinstance(settings, str) else settings
    config = translate(list(settings.items()), options_by_key(train_command.params), typed)
    config.apply_defaults(config.defaults)
    return config


def flags_of(text, **typed):
    config = translated(text, **typed)
    assert not config.has(UNSUPPORTED, REFUSED, INVALID), config.describe()
    return {name: flag.value for name, flag in config.flags.items()}


def data_set(settings):
    return f"base_model: model\ndatasets: [{{path: chats.jsonl, type: chat_template, {settings}}}]"


def last_line(value):
    return value.splitlines()[-1][-48:] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trl_example", ["rows of 8,192", "Updates:  15;", "cosine, peak 0.0003, warm-up 0"]),
        ("trl_distillation", ["rows of 1,024", "accumulation 4", "cosine_with_min_lr, peak 5e-05"]),
        ("axolotl_full", ["rows of 512", "20 documents", "accumulation 3", "cosine, peak 0.0001"]),
        ("axolotl_lora", ["rows of 512", "20 documents"]),
    ],
)
def test_a_recipe_dry_runs_and_every_key_is_accounted_for(train, name, expected):
    result = train("--config", HERE / f"{name}.yaml", "--dry-run").succeeded()
    assert all(text in result.stdout for text in expected), result.stdout
    settings = yaml.safe_load((HERE / f"{name}.yaml").read_text())
    unsaid = [key for key, value in settings.items() if value is not None and key not in result.stderr]
    assert unsaid == []


def fields_of(*kinds):
    return {it.name: it.default for kind in kinds for it in dataclasses.fields(kind) if it.init}


def sft_fields():
    import trl

    return fields_of(trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig)


def test_every_setting_of_trl_is_in_the_table_and_its_default_is_accepted():
    from trl.scripts.utils import DatasetConfig

    defaults = {key: it for key, it in sft_fields().items() if isinstance(it, str | int | float)}
    assert not translated(defaults).has(UNSUPPORTED, REFUSED, INVALID)

    switched_on = dict.fromkeys(sft_fields(), "1") | {"chat_template_path": __file__}
    config = translated(switched_on | {"datasets": [dict.fromkeys(fields_of(DatasetConfig), "1")]})
    assert [remark.key for remark in config.remarks if "Not known" in remark.text] == []
    assert [key for key in switched_on if key not in config.describe()] == []
    assert recognise(switched_on) is None


def test_the_table_of_trl_calls_needless_only_its_own_settings_and_their_former_names():
    rules = (*tables.SHARED, *tables.TRL)
    keys = {key for rule in rules if rule.verdict in (NEEDLESS, IDLE) for key in rule.keys.split()}
    former = "torch_dtype use_liger dataset_batch_size logging_dir save_safetensors include_tokens_per_second"
    assert keys - sft_fields().keys() == set(former.split())


@pytest.mark.parametrize("name", ["GRPO", "KTO", "RLOO", "Reward", "Distillation"])
def test_no_setting_of_another_trainer_of_trl_gets_past(name):
    import trl

    read = {*sft_fields(), *fields_of(trl.DPOConfig), "chat_template_kwargs"}
    theirs = fields_of(getattr(trl, f"{name}Config")).keys() - read
    assert [key for key in theirs if not translated({"dataset_name": "x", key: "1"}).has(REFUSED)] == []
    assert "TRL's" in recognise(dict.fromkeys(theirs, "1"))


def test_the_defaults_that_are_assumed_are_those_of_trl():
    theirs, ours = sft_fields(), flags_of("dataset_name: x\neval_strategy: steps")
    names = "learning_rate lr_scheduler_type num_train_epochs adam_beta2 weight_decay max_length save_steps"
    assert {name: ours[name] for name in names.split()} == {name: theirs[name] for name in names.split()}
    assert ours["seq_len"] == theirs["per_device_train_batch_size"] * theirs["max_length"]
    assert ours["eval_steps"] == theirs["logging_steps"]
    assert (ours["save_total_limit"], theirs["save_total_limit"]) == (0, None)


@pytest.mark.parametrize("own", [(*tables.TRL, *tables.TRL_LORA), (*tables.AXOLOTL, *tables.AXOLOTL_LORA)])
def test_a_key_has_one_row_and_is_a_whole_name(own):
    keys = Counter(key for rule in (*tables.SHARED, *tables.SHARED_LORA, *own) for key in rule.keys.split())
    assert [key for key, count in keys.items() if count > 1 or not key.isidentifier()] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TRL + "per_device_train_batch_size: 3", {"seq_len": 192, "max_length": 64, "overlong": "truncate"}),
        ("dataset_name: x\nmax_length: null", {"seq_len": "auto", "overlong": None}),
        (TRL + "packing: true\npacking_strategy: wrapped", {"overlong": None, "documents_per_row": None}),
        (TRL + "assistant_only_loss: true", {"train_on": "assistant"}),
        (TRL + "completion_only_loss: false", {"train_on": "all"}),
        (TRL + "lr_scheduler_type: constant\nwarmup_steps: 9", {"warmup_ratio": 0, "warmup_steps": None}),
        (TRL + "warmup_steps: 0\nwarmup_ratio: 0.1", {"warmup_ratio": 0.1, "warmup_steps": None}),
        (TRL_LORA, {"lora_r": 16, "lora_target_modules": "q_proj,v_proj"}),
        (TRL_LORA + "use_rslora: true\nlora_alpha: 8", {"lora_alpha": 32}),
        (TRL + "lora_r: 8\nlora_dropout: 0.1", {"lora_r": None}),
        (TRL + "save_strategy: 'no'\nsave_steps: 5", {"save_steps": 0}),
        (TRL + "save_strategy: epoch", {"saves_per_epoch": 1, "save_steps": None, "save_total_limit": 0}),
        (TRL + "save_minutes: 5", {"save_minutes": 5, "save_steps": None}),
        (TRL + "overwrite_output_dir: true", {"overwrite_output_dir": None}),
        (TRL + "data_seed: 7\nmax_steps: 0", {"data_seed": 7, "max_steps": None}),
        (TRL + "eval_strategy: steps\nlogging_steps: 3", {"eval_steps": 3}),
        (TRL + "eval_strategy: steps\neval_steps: 5", {"eval_steps": 5}),
        (
            "dataset_name: a/b\ndataset_config: c\ndataset_text_field: body\neval_strategy: epoch\n"
            "load_best_model_at_end: true",
            {
                "data": ["a/b,subset=c,split=train,format=trl,field.text=body"],
                "eval_data": ["a/b,subset=c,split=test,format=trl,field.text=body"],
                "evals_per_epoch": 1,
                "keep_best": True,
            },
        ),
        (AXOLOTL, {"overlong": "drop", "save_total_limit": 4, "saves_per_epoch": 1, "eval_on_start": None}),
        (
            HELD_OUT + "evals_per_epoch: 4",
            {"eval_fraction": 0.1, "evals_per_epoch": 4, "eval_on_start": True},
        ),
        (HELD_OUT + "evals_per_epoch: 0", {"evals_per_epoch": None, "eval_on_start": None}),
        (AXOLOTL + "max_steps: 0\nnum_epochs: 3", {"max_steps": None, "num_train_epochs": 3}),
        (AXOLOTL + "save_steps: 0\nsave_total_limit: 0", {"save_steps": None, "save_total_limit": 4}),
        (AXOLOTL + "excess_length_strategy: raise", {"overlong": "error"}),
        (AXOLOTL + "sequence_len: '500_000'", {"seq_len": 500_000}),
        (AXOLOTL + "micro_batch_size: 2\nbatch_size: 8", {"gradient_accumulation_steps": 4}),
        (AXOLOTL + "train_on_inputs: true\nfp8: true", {"train_on": "all", "precision": "fp8"}),
        (AXOLOTL + "context_parallel_size: 2", {"context_parallel": 2}),
        (AXOLOTL + "streaming: true\nshuffle_merged_datasets: false", {"no_shuffle": True}),
        (AXOLOTL + "reinit_weights: true", {"from_scratch": True}),
        (AXOLOTL + "cosine_min_lr_ratio: 0.1", {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}}),
        (AXOLOTL + "chat_template: llama3", {"chat_template": "llama3"}),
        (data_set("chat_template: qwen3") + "\nchat_template: llama3", {"chat_template": "qwen3"}),
        (AXOLOTL + "chat_template: jinja\nchat_template_jinja: '{{ x }}'", {"chat_template": "{{ x }}"}),
        (
            AXOLOTL + "special_tokens: {eos_token: <e>, pad_token: <p>}\ntokens: ['a,b']",
            {"eos_token": "<e>", "add_tokens": ["<e>", r"a\,b"]},
        ),
        (AXOLOTL_LORA + "lora_target_linear: true", {"lora_target_modules": "all-linear"}),
        (
            "base_model: m\ndatasets: [{path: a/b, name: [x, y], type: alpaca, weight: 0.5}]",
            {"data": [f"a/b,subset={it},split=train,format=alpaca,weight=0.5" for it in "xy"]},
        ),
        (
            "base_model: m\npretraining_dataset: [{path: a/b, skip: 9, text_column: body}]",
            {"data": ["a/b,split=train[9:],format=completion,field.text=body,stream=true"]},
        ),
    ],
    ids=last_line,
)
def test_a_key_becomes_the_flag_that_means_the_same(text, expected):
    flags = flags_of(text)
    assert {name: flags.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "typed", "expected"),
    [
        (AXOLOTL + "evals_per_epoch: 4", {"eval_fraction": "0.1"}, {"evals_per_epoch": 4}),
        (AXOLOTL + "evals_per_epoch: 4", {}, {"evals_per_epoch": None}),
        (
            HELD_OUT + "evals_per_epoch: 4",
            {"eval_data": ["x"]},
            {"eval_fraction": None, "evals_per_epoch": 4},
        ),
        (AXOLOTL + "max_steps: 9", {"num_train_epochs": "2"}, {"max_steps": None}),
        (AXOLOTL + "warmup_steps: 9", {"warmup_ratio": "0.5"}, {"warmup_steps": None}),
        (TRL, {"save_minutes": "5"}, {"save_steps": None}),
        (TRL + "lora_alpha: 8", {"lora_r": "4"}, {"lora_alpha": 8}),
        (TRL + "use_peft: true", {"lora_dropout": "0"}, {"lora_r": 16, "lora_dropout": None}),
    ],
    ids=last_line,
)
def test_a_file_is_read_in_the_light_of_the_command_line(text, typed, expected):
    flags = flags_of(text, **typed)
    assert {name: flags.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (AXOLOTL + "liger_use_token_scaling: true", "liger_use_token_scaling"),
        (AXOLOTL + "liger_of_tomorrow: true", "liger_of_tomorrow"),
        (TRL + "dataloader_of_tomorrow: true", "dataloader_of_tomorrow"),
        (TRL + "lerning_rate: 1", "nearest is 'learning_rate'"),
        (TRL + "loss_type: hinge", "loss_type"),
        (TRL + "model_revision: v2", "model_revision"),
        (TRL + "resume_from_checkpoint: old/checkpoint-9", "resume_from_checkpoint"),
        (TRL_LORA + "lora_task_type: SEQ_CLS", "lora_task_type"),
        ("datasets: [{path: a/b, fraction: 0.5}]", "fraction"),
        (AXOLOTL + "model_type: AutoModelForSequenceClassification", "model_type"),
        (AXOLOTL + "gptq: true", "bf16 or FP8 release"),
        (AXOLOTL + "mixlora_num_experts: 8", "not implemented"),
        (AXOLOTL + "chat_template: metharme", "chat_template_jinja"),
        (AXOLOTL + "plugins: [axolotl.integrations.liger.Other]", "plugins"),
        (AXOLOTL + "unfrozen_parameters: ['lm_head.weight$[:9]']", "range"),
        (AXOLOTL + "adapter: llama-adapter", "adapter"),
        (AXOLOTL_LORA + "peft_layers_to_transform: [0]", "peft_layers_to_transform"),
        (data_set("split_thinking: true"), "split_thinking"),
        (data_set("roles_to_train: [user, assistant]"), "roles_to_train"),
        (data_set("message_property_mappings: {content: body}"), "body"),
        (data_set("chat_template: qwen3}, {path: b, type: chat_template"), "several"),
        ("base_model: m\ndatasets: [{path: a/b, type: my.module}]", "my.module"),
    ],
    ids=last_line,
)
def test_no_flag_gets_past_a_key_that_decides_what_is_trained(dry_run, text, key):
    result = dry_run(text, "--ignore-unsupported")
    result.refused("cannot run")
    assert key in result.stderr.partition("Refused:")[2]


def test_keys_that_tune_the_training_are_refused_together_and_a_flag_goes_on(dry_run):
    Path("zero.json").write_text('{"optimizer": {"type": "Lamb"}}')
    text = AXOLOTL + "optimizer: muon\nneftune_noise_alpha: 5\nlr_scheduler: rex\nflash_attention: 1\n"
    text += "adapter: lora\nlora_r: 2\npeft_use_dora: true\ndeepspeed: zero.json"
    keys = "muon", "neftune_noise_alpha", "rex", "peft_use_dora", "deepspeed"
    dry_run(text).refused(*keys, "Needless here", "flash_attention", "pass --ignore-unsupported")
    stderr = dry_run(text, "--ignore-unsupported").succeeded().stderr
    assert all(key in stderr.partition("Ignored")[2] for key in keys)


@pytest.mark.parametrize(
    "text",
    [AXOLOTL + "adapter: qlora\nlora_r: 2\nload_in_4bit: true", TRL_LORA + "lora_r: 2\nload_in_8bit: true"],
    ids=last_line,
)
def test_a_base_that_is_to_be_quantised_is_not_and_the_run_says_so(dry_run, text):
    assert flags_of(text)["lora_r"] == 2 and "precision" not in flags_of(text)
    assert "trains over the unquantised base" in dry_run(text).succeeded().stderr.partition("Different")[2]


def test_trl_implies_a_dropout_and_axolotl_does_not():
    assert flags_of(TRL_LORA)["lora_dropout"] == 0.05
    assert flags_of(TRL_LORA + "lora_dropout: 0")["lora_dropout"] == 0
    assert "lora_dropout" not in flags_of(AXOLOTL_LORA)


def test_a_stored_adapters_own_settings_outweigh_the_files():
    flags = flags_of(AXOLOTL_LORA + "lora_model_dir: old\nlora_alpha: 8\nlora_target_linear: true")
    assert flags["adapter"] == "old" and not any(name.startswith("lora_") for name in flags)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "lora_dropout: 0.1\nlora_modules_to_save: [embed_tokens, lm_head]",
            {"dropout": 0.1, "modules_to_save": ("embed_tokens", "lm_head")},
        ),
        (
            "lora_target_linear: true\nlora_target_modules: [q_proj, lm_head]",
            {"target_modules": ("all-linear", "lm_head")},
        ),
        (
            "lora_rank_pattern: {q_proj: 2}\nlora_alpha_pattern: {q_proj: 1.5}",
            {"rank_pattern": (("q_proj", 2),), "alpha_pattern": (("q_proj", 1.5),)},
        ),
        (
            "peft_trainable_token_indices: [5, 6]",
            {"trainable_token_indices": (("model.embed_tokens", (5, 6)),)},
        ),
    ],
    ids=last_line,
)
def test_the_rest_of_lora_reaches_the_job(dry_run, monkeypatch, text, expected):
    jobs = []
    monkeypatch.setattr("trainer_compiler.api.describe_run", lambda job, _: jobs.append(job) or "")
    dry_run(AXOLOTL_LORA + text + "\ntrain_on_inputs: true").succeeded()
    assert {name: getattr(jobs[0].lora, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (
            "model_name_or_path: model\nper_device_train_batch_size: 1\nstage: sft\nfinetuning_type: lora\n"
            "dataset: identity",
            "LlamaFactory",
        ),
        ("model: model\ntuner_type: lora\ndataset: a/b\nper_device_train_batch_size: 1", "ms-swift"),
        ("model: model\ndataset: a/b\nper_device_train_batch_size: 1", "ms-swift"),
        ("model: {_component_: a.b}\ncheckpointer: {_component_: c.d}", "torchtune"),
        (TRL + "num_generations: 8\nbeta: 0.04", "GRPO"),
        (TRL + "beta: 0.1\ncpo_alpha: 1", "CPO"),
        (TRL + "beta: 0.1\ndesirable_weight: 1.0", "KTO"),
        (AXOLOTL + "rl: orpo", "other than DPO"),
    ],
    ids=last_line,
)
def test_a_file_of_another_trainer_is_refused_as_that(dry_run, text, kind):
    result = dry_run(text, "model", "--data", "chats.jsonl", "--ignore-unsupported")
    result.refused(kind)
    assert "--ignore-unsupported" not in result.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TRL + "learning_rate: fast\nper_device_train_batch_size: 0", ["learning_rate", "batch_size: 0"]),
        (TRL + "seed: 1\nseed: 2", ["seed", "twice"]),
        ("base_model: model\ndatasets: [[1], {type: completion}]", ["datasets[0]", "datasets[1]"]),
        (
            AXOLOTL + "special_tokens: [a]\nval_set_size: -1\ntokens: {a: b}",
            ["special_tokens", "val_set_size"],
        ),
    ],
    ids=["numbers", "repeats", "data sets", "shapes"],
)
def test_no_flag_goes_on_with_invalid_values(dry_run, text, words):
    dry_run(text, "--ignore-unsupported").refused(*words, "Invalid")


def test_the_command_line_wins_and_voids_refusals_of_what_it_replaces(dry_run):
    text = "base_model: far/away\ndatasets: [{path: a/b, type: mine}]\nlearning_rate: 1\nsequence_len: 64"
    dry_run(text).refused("type: mine")
    result = dry_run(text, "model", "--data", "chats.jsonl", "--learning-rate", "0.5").succeeded()
    assert "peak 0.5" in result.stdout and "far/away" not in result.stderr


def test_a_file_sets_only_harmless_variables_and_its_secrets_are_not_shown(dry_run):
    result = dry_run(
        TRL + "hub_token: hf_secret\nenv: {WANDB_PROJECT: mine, PYTHONSTARTUP: run.py}"
    ).succeeded()
    assert os.environ["WANDB_PROJECT"] == "mine" and os.environ.get("PYTHONSTARTUP") != "run.py"
    assert "env.PYTHONSTARTUP" in result.stderr and "hf_secret" not in result.stderr


def test_a_file_of_our_own_keeps_our_defaults_and_has_all_its_mistakes_named(dry_run):
    ours = "model: model\ndata: chats.jsonl\noutput_dir: out\nseq_len: 64\n"
    assert "cosine, peak 1e-05" in dry_run(ours).succeeded().stdout
    dry_run(ours + "bf16: true\nseed: x").refused("'bf16'", "'seed'")


def test_the_command_line_wins_over_a_file_of_our_own_in_any_of_its_ways(dry_run):
    ours = "model: far/away\ndata: chats.jsonl\noutput_dir: out\nseq_len: 64\nmax_steps: 1000\n"
    command = "model", "--documents-per-row", "1", "--num-train-epochs", "2"
    assert "Updates:  80;" in dry_run(ours, *command).succeeded().stdout
