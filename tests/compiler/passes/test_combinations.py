"""Drawn combinations of shared prefixes, fp8, LoRA, context parallelism, accumulation and host memory.

The models are dense ones and mixtures of experts. Those that have a multi-token prediction head may train it.
Those that see take documents with images. Some are FP8 checkpoints.
"""

import random
from dataclasses import replace

import numpy as np
import pytest

from harness.compare import relative_error
from tests.support.adapters import DEFAULT_TARGETS, adapted, with_adapted_experts
from tests.support.fp8_checkpoints import quantise_folder
from tests.support.models import MIXTURES, compile_program, random_model
from tests.support.mtp import MtpHead, add_head
from tests.support.prefix_trees import corpus_of, draw_documents, rows_of
from tests.support.updates import run_updates
from tests.support.vision import images_for, seeing_model, with_drawn_images
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import load_model, make_job
from trainer_compiler.spec.long_rows import context_degrees
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.data import pack_rows
from trainer_runtime.program import DROPOUT_KEYS
from trainer_runtime.training.adapting import dropout_keys
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices

SEQ_LEN, RANK, ALPHA = 48, 3, 5
PRECISIONS = "fp32", "bf16", "fp8-backward", "fp8"
LORA_SETTINGS = [
    {},
    {"targets": [*DEFAULT_TARGETS, "embed_tokens", "lm_head"], "rank_pattern": {"v_proj": 2}},
    {"modules_to_save": ["lm_head", "norm"], "alpha_pattern": {"q_proj": 7}},
    {"trainable_token_indices": [0, 1, 2], "modules_to_save": ["o_proj"]},
]
FAMILIES = {
    "dense": ["qwen3_5", "qwen3", "llama"],
    "mixture": list(MIXTURES),
    "seeing": ["qwen3_5", "qwen3_5_moe"],
}


def packed(folder, documents, expanded_len):
    return pack_rows(
        replace(corpus_of(documents, SEQ_LEN), images=images_for(folder / "base")), True, expanded_len
    )


def first_update(folder, documents, gpus="cpu", **flags):
    """The loss and the gradients, with all the documents in one update."""
    program = compile_program(folder / "base", gpus, seq_len=SEQ_LEN, **flags)
    weights = open_weights(folder / "base", program.model)
    if flags["lora_r"]:
        weights = AdaptedWeights(
            weights, program.model, AdapterChoices(ALPHA), open_adapter(folder / "adapter")
        )
    rows = rows_of(packed(folder, documents, program.expanded_len))
    assert any(row.images for row in rows) == flags["images"]
    if flags.get("lora_dropout"):  # a token's masks are made to go with it, wherever it is packed
        keys = dropout_keys(0, 1, 0, program.model.vocab_size)
        rows = [replace(row, inputs=row.inputs | {DROPOUT_KEYS: keys[row.tokens]}) for row in rows]
    # The auxiliary loss depends on which documents share a row.
    trace = run_updates(program, weights, [rows], read_weights=False, router_aux_loss_coef=0)
    return {"loss": trace.outcomes[0][0], **trace.gradients}


def draws(kind, quick, count):
    return [
        pytest.param(kind, seed, marks=[] if seed in quick else pytest.mark.slow) for seed in range(count)
    ]


@pytest.mark.parametrize(
    ("kind", "seed"),
    [*draws("dense", range(8), 40), *draws("mixture", (0, 3, 4, 7), 16), *draws("seeing", (0, 7), 16)],
)
def test_a_combination_is_as_near_to_plain_fp32_as_its_precision_alone(tmp_path, kind, seed):
    draw = random.Random(seed)
    precision, lora_r = PRECISIONS[seed % 4], RANK if seed // 4 % 2 else None
    family, ranks, accumulation = (
        draw.choice(FAMILIES[kind]),
        draw.randint(1, 4),
        draw.randint(1, 2),
    )
    combination = {
        "share_prefixes": draw.uniform(1.5, 4),
        "gradient_accumulation_steps": accumulation,
        "host_memory": draw.choice([0, "1MB"]),
    }
    plain = {"lora_r": lora_r, "gradient_accumulation_steps": 2, "fusion": draw.random() < 0.75}
    # At the usual eps, the norm of a document's first output would magnify rounding a thousandfold.
    changes = {"tie_word_embeddings": draw.random() < 0.5, "rms_norm_eps": 1e-2}
    plain["images"] = sees = kind == "seeing"
    if sees:
        model = seeing_model(tmp_path / "base", family, **changes)
    else:
        (model := random_model(family, seed, **changes)).save_pretrained(tmp_path / "base")
    if family.startswith("qwen3_5") and not lora_r:
        add_head(tmp_path / "base", MtpHead(model.get_decoder()))
        plain["train_mtp"] = True
    if seed % 3 == 1:
        quantise_folder(tmp_path / "base")
    degree = combination["context_parallel"] = draw.choice(
        context_degrees(load_model(str(tmp_path / "base")), ranks)
    )
    if lora_r:
        adapt = with_adapted_experts if family in MIXTURES else adapted
        adapt(model, RANK, ALPHA, **draw.choice(LORA_SETTINGS)).save_pretrained(tmp_path / "adapter")
        plain |= open_adapter(tmp_path / "adapter").build_keywords | {"lora_dropout": draw.choice([0, 0.2])}

    drawn = draw_documents(np.random.default_rng(seed), 12, forks=(1, 2, 3, 15), longest_branch=6)
    drawn = [(ids[:SEQ_LEN], labels[:SEQ_LEN]) for ids, labels in drawn]
    drawn = [with_drawn_images(*it, SEQ_LEN // 2) for it in drawn] if sees else drawn
    packing = packed(tmp_path, drawn, int(combination["share_prefixes"] * SEQ_LEN))
    while packing.counts.rows > ranks // degree * accumulation:
        drawn.pop()
        packing = packed(tmp_path, drawn, packing.expanded_len)
    assert packing.distinct_tokens < packing.counts.tokens and packing.counts.targets

    exact = first_update(tmp_path, drawn, **plain)

    def errors(results):
        assert results.keys() == exact.keys()
        return np.array([relative_error(results[name], exact[name]) for name in exact])

    if lora_r and combination["host_memory"]:  # the least budget streams the frozen weights
        combination["host_memory"] = "1GB"
        flags = plain | combination | {"precision": precision, "seq_len": SEQ_LEN}
        job = make_job(load_model(str(tmp_path / "base")), f"{ranks}xcpu", **flags)
        combination["memory_budget"] = Planner(job).smallest.peak_bytes
    combined = errors(
        first_update(tmp_path, drawn, f"{ranks}xcpu", precision=precision, **plain | combination)
    )
    if precision == "fp32":
        assert combined.max() < 1e-5
    else:
        alone = errors(first_update(tmp_path, drawn, precision=precision, **plain))
        assert np.median(combined) < 1.5 * np.median(alone) and combined.max() < 2 * alone.max()
