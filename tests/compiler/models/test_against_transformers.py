"""In fp32 on the CPU: the loss, every gradient tensor and three AdamW updates, against transformers."""

from functools import partial

import numpy as np
import pytest

from tests.support import oracle
from tests.support.models import compile_program, random_model
from tests.support.updates import random_row, run_updates

SEQ_LEN = 203
TOLERANCE = 1e-4
LEARNING_RATE = 1e-3
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
LENGTHS = ([130, 1, 2, 65], [3, 63, 4, 64], [203])


def check_three_updates(folder, model, gpus, rows_per_update, **flags):
    rng = np.random.default_rng(1)
    updates = [[random_row(rng, SEQ_LEN, lengths) for lengths in LENGTHS[:rows_per_update]] for _ in range(3)]
    check_updates(folder, model, gpus, updates, seq_len=SEQ_LEN, **flags)


def check_updates(folder, model, gpus, updates, **flags):
    model.save_pretrained(folder)
    program = compile_program(folder, gpus, **flags)
    ours = run_updates(program, folder, updates, learning_rate=LEARNING_RATE)
    assert all(grad_norm > 1 for _, grad_norm, _ in ours.outcomes), "clipping must be at work"
    parameters, backward = dict(model.named_parameters()), partial(oracle.backward, model)
    oracle.assert_same_updates(ours, parameters, updates, backward, LEARNING_RATE, TOLERANCE)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("architecture", ["qwen3_5", "llama"])
def test_updates_match(tmp_path, architecture, tied, ranks):
    check_three_updates(tmp_path, random_model(architecture, tie_word_embeddings=tied), f"{ranks}xcpu", ranks)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen2", "mistral"])
def test_other_families_match(tmp_path, architecture):
    check_three_updates(tmp_path, random_model(architecture), "2xcpu", 2)


def test_a_window_as_long_as_the_row_changes_nothing(tmp_path):
    check_three_updates(tmp_path, random_model("mistral", sliding_window=SEQ_LEN), "3xcpu", 3)


@pytest.mark.parametrize(
    ("architecture", "rope"),
    [
        ("llama", LLAMA3),
        ("llama", LINEAR),
        ("qwen3", YARN),
        ("qwen3_5", YARN | {"partial_rotary_factor": 0.5}),
    ],
    ids=["llama3", "linear", "yarn", "yarn on half of each head"],
)
def test_rope_scaling_matches(tmp_path, architecture, rope):
    check_three_updates(
        tmp_path, random_model(architecture, head_dim=16, rope_parameters=dict(rope)), "cpu", 1
    )


def test_unfused_accumulated_updates_match(tmp_path):
    model = random_model("qwen3_5", tie_word_embeddings=True)
    check_three_updates(tmp_path, model, "2xcpu", 3, fusion=False, gradient_accumulation_steps=2)
