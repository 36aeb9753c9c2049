"""The records, columns and weights that a config of TRL or Axolotl trains."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.corpora import say, write_tokenizer
from tests.support.models import run_python
from tests.support.trainers import LLAMA, metrics, random_tensors, write_records, write_source

TRL = "model_name_or_path: model\nmax_length: 256\nper_device_train_batch_size: 1\n"
AXOLOTL = "base_model: model\nsequence_len: 256\n"
CHAT = [say("user", "Where?"), say("assistant", "Here.")]


def counts(result, what):
    """The figure that the forecast gives for the training data, and then for any held-out data."""
    lines = re.findall(r"^(?:Data|Held).*", result.succeeded().stdout, re.MULTILINE)
    return [int(re.search(rf"([\d,]+) {what}", line)[1].replace(",", "")) for line in lines]


@pytest.fixture
def crates(train):
    Path("crates/en").mkdir(parents=True)
    for name, count in {"crates/train": 20, "crates/test": 7, "a": 6, "b": 4}.items():
        write_records(Path(f"{name}.jsonl"), [{"text": f"{name} {number}"} for number in range(count)])
    Path("lines.txt").write_text("One.\nTwo.\nThree.\n")


@pytest.mark.parametrize(
    ("text", "documents"),
    [
        (TRL + "dataset_name: crates", [20]),
        (TRL + "dataset_name: crates\ndataset_train_split: train\neval_strategy: epoch", [20, 7]),
        (TRL + "datasets: [{path: json, data_dir: crates}]", [20]),
        (TRL + "datasets: [{path: ., data_dir: crates, split: test}]", [7]),
        (TRL + "datasets: [{path: json, data_files: {train: a.jsonl, test: b.jsonl}}]", [6]),
        (TRL + "datasets: [{path: json, data_files: [a.jsonl, b.jsonl], split: 'train[:8]'}]", [8]),
        (TRL + "datasets: [{path: text, data_files: lines.txt}]", [3]),
        (TRL + "dataset_mixture: {datasets: [{id: crates, columns: [text], weight: 0.5}], seed: 0}", [10]),
        (TRL + "dataset_mixture: {datasets: [{id: crates, split: train}], test_split_size: 5}", [15, 5]),
        (AXOLOTL + "datasets: [{path: crates, type: completion}]\nval_set_size: 5", [15, 5]),
        (AXOLOTL + "datasets: [{path: crates}]\ntest_datasets: [{path: crates}]", [20, 7]),
        (AXOLOTL + "datasets: [{path: a.jsonl}]\ntest_datasets: [{path: b.jsonl, split: train}]", [6, 4]),
        (AXOLOTL + "datasets: [{path: crates, ds_type: json, data_files: [b.jsonl]}]", [4]),
        (AXOLOTL + "pretraining_dataset: [{path: crates, skip: 2}]\nmax_steps: 99", [18]),
    ],
    ids=lambda value: value.splitlines()[-1][-56:] if isinstance(value, str) else "",
)
def test_the_records_are_those_that_the_other_trainer_loads(crates, dry_run, text, documents):
    assert counts(dry_run(text), "documents") == documents


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (TRL + "dataset_name: rows.jsonl\ndataset_text_field: body", "body"),
        (TRL + "dataset_name: rows.jsonl\ndataset_text_field: text", "text"),
        (TRL + "datasets: [{path: rows.jsonl, columns: [text, instruction, output]}]", "text"),
        (AXOLOTL + "datasets: [{path: rows.jsonl, type: completion}]", "text"),
        (AXOLOTL + "datasets: [{path: rows.jsonl, type: completion, field: body}]", "body"),
        (AXOLOTL + "datasets: [{path: rows.jsonl, type: input_output}]", "segments"),
        (AXOLOTL + "datasets: [{path: rows.jsonl, type: alpaca}]", "output"),
    ],
    ids=lambda value: value.splitlines()[-1][-56:],
)
def test_the_column_that_a_config_names_is_trained_and_no_other(dry_run, text, column):
    record = {"instruction": "Where?", "output": "x" * 30, "text": "x" * 60, "body": "x" * 90}
    segments = [{"label": False, "text": "Where?"}, {"label": True, "text": "x" * 120}]
    targets = {"output": 31, "text": 60, "body": 90, "segments": 120}  # a byte is a token
    for more in [{}] * (column != "segments") + [{"messages": CHAT, "segments": segments}]:
        write_records(Path("rows.jsonl"), [record | more])
        assert counts(dry_run(text), "targets") == [targets[column]]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Where?", "completion": "Nowhere.", "label": False},
        {"prompt": "Where?", "chosen": CHAT, "rejected": CHAT[:1], "messages": CHAT},
    ],
    ids=["KTO", "DPO"],
)
def test_a_preference_config_with_no_key_of_its_own_is_refused_for_its_data(dry_run, record):
    write_records(Path("rows.jsonl"), [record])
    dry_run(TRL + "dataset_name: rows.jsonl").refused("rows.jsonl")


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("model_name_or_path: model\ndataset_name: rows.jsonl\nmax_length: 64", "1 truncated"),
        ("base_model: model\ndatasets: [{path: rows.jsonl}]\nsequence_len: 64", "1 dropped"),
    ],
    ids=["TRL", "Axolotl"],
)
def test_a_chat_that_is_too_long_fares_as_in_the_other_trainer(dry_run, text, outcome):
    long = [say("user", "Where?"), say("assistant", "Far. " * 30)]
    write_records(Path("rows.jsonl"), [{"messages": CHAT}, {"messages": long}])
    assert outcome in dry_run(text).succeeded().stdout


def test_special_tokens_must_be_the_tokenizers_own(dry_run):
    write_tokenizer(Path("model"), bos_token="<|im_start|>", unk_token="<|endoftext|>")
    text = AXOLOTL + "datasets: [{path: chats.jsonl}]\nspecial_tokens: {unk_token: <|endoftext|>, bos_token: "
    dry_run(text + "<|im_start|>}").succeeded()
    dry_run(text + "<s>}", "--ignore-unsupported").refused("bos_token: The tokenizer's is <|im_start|>")


@pytest.mark.parametrize("name", ["qwen_25", "tokenizer_default_fallback_chatml"])
def test_a_base_model_takes_the_template_that_is_named(dry_run, name):
    write_tokenizer(Path("model"), chat_template=None)
    text = AXOLOTL + f"datasets: [{{path: chats.jsonl, type: chat_template}}]\nchat_template: {name}"
    assert counts(dry_run(text), "documents") == [40]


def test_trl_takes_the_tokens_and_the_eos_of_the_tokenizer_whose_template_it_takes(dry_run):
    text = TRL + "dataset_name: chats.jsonl\nassistant_only_loss: true\n"
    of_instruct = counts(dry_run(text), "tokens")
    write_tokenizer(Path("instruct"))
    write_tokenizer(Path("model"), {"<|endoftext|>": True}, eos_token="<|endoftext|>", chat_template=None)
    result = dry_run(text + "chat_template_path: instruct")
    assert counts(result, "tokens") == of_instruct and "--eos-token <|im_end|>" in result.stderr


def test_a_pattern_of_lora_targets_is_one_of_peft(dry_run):
    text = AXOLOTL + "datasets: [{path: chats.jsonl}]\nadapter: lora\nlora_r: 2\nlora_target_modules: "
    dry_run(text + r"'model.language_model.layers.[\d]+.mlp.(up|down)_proj'").succeeded()
    dry_run(text + r"'model.layers.[\d]+.nothing'").refused("nothing")


def test_a_run_of_axolotl_trains_a_tied_embedding_keeps_four_checkpoints_and_resumes_as_it_was(train):
    config = LLAMA | {"vocab_size": 512, "tie_word_embeddings": True}
    before = random_tensors(config, np.float32)
    write_source(Path("model"), config, before)
    write_records(Path("rows.jsonl"), [{"text": "A crate."}])
    Path("run.yaml").write_text(
        "base_model: model\ndatasets: [{path: rows.jsonl, type: completion}]\nsequence_len: 64\n"
        "max_steps: 0\nnum_epochs: 5\nlearning_rate: 0.01\n"
        "unfrozen_parameters: [^model.embed_tokens.weight$, model.layers.0.mlp.down_proj]"
    )
    command = "--config", "run.yaml", "--gpus", "cpu"
    run_python("-m", "trainer_compiler", "train", *command, "--weight-decay", "0.5", "--warmup-ratio", "0.4")

    after = load_file("model-out/final/model.safetensors")
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"}
    assert len(metrics(Path("model-out"))) == 5 and len(list(Path("model-out").glob("checkpoint-*"))) == 4
    resumed = train(*command, "--resume", "--num-train-epochs", "10", "--dry-run").succeeded()
    assert "warm-up 4" in resumed.stdout and "--weight-decay 0," not in resumed.stderr
