"""Dropout, the embedding and the head, saved modules, token rows and patterns, against PEFT in fp32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from harness.compare import assert_close
from tests.compiler.passes.test_lora import SEQ_LEN, TOLERANCE, check_three_updates, computes
from tests.support import oracle
from tests.support.adapters import PREFIX, adapted, trained_parameters, with_adapted_experts
from tests.support.models import compile_program, matmuls, random_model
from tests.support.plans import only_tiling
from tests.support.updates import random_row, run_updates
from trainer_compiler.ops.dropout import DroppedLinear, NextDropoutKeys
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.errors import UserError
from trainer_runtime.program import DROPOUT_KEYS
from trainer_runtime.training.adapting import dropout_keys
from trainer_runtime.weights.adapter_fit import check_trains
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices

SOME = ["q_proj", "k_proj", "v_proj", "down_proj"]
# Each block's matmuls in order, by the modules that each stacks.
SITES = [
    ("q_proj", "k_proj", "v_proj", "in_proj_qkv", "in_proj_z"),
    ("o_proj", "out_proj"),
    ("gate_proj", "up_proj"),
    ("down_proj",),
]


def built_for(folder, gpus="cpu", **flags):
    """A Program for the adapter in `folder`, and its starting weights."""
    adapter = open_adapter(folder / "adapter")
    program = compile_program(folder / "base", gpus, seq_len=SEQ_LEN, **adapter.build_keywords | flags)
    check_trains(adapter, program.model)
    base = open_weights(folder / "base", program.model)
    return program, AdaptedWeights(base, program.model, AdapterChoices(adapter.alpha), adapter)


def saved(folder, model, adapt=adapted, *targets, **settings):
    model.save_pretrained(folder / "base")
    model = adapt(model, 3, 5, *targets, **settings)
    model.save_pretrained(folder / "adapter")
    return model


CASES = {
    "embedding and head": {"targets": [*SOME, "embed_tokens", "lm_head"]},
    "both saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "head and norms saved": {"modules_to_save": ["lm_head", "norm"]},
    "embedding and a projection saved": {"modules_to_save": ["embed_tokens", "layers.1.self_attn.k_proj"]},
    "rows of the embedding": {"trainable_token_indices": [7, 3, 100]},
    "other rows of each": {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]}},
    "patterns": {
        "rank_pattern": {"k_proj": 5, r"1\.mlp\..*": 2},
        "alpha_pattern": {"0.self_attn.q_proj": 11},
    },
    "patterns of rsLoRA": {"rank_pattern": {"v_proj": 8}, "use_rslora": True},
}


@pytest.mark.parametrize(("tied", "gpus"), [(False, "cpu"), (True, "3xcpu")], ids=["untied", "tied"])
@pytest.mark.parametrize("case", CASES)
def test_updates_match_peft(tmp_path, monkeypatch, case, tied, gpus):
    only_tiling(monkeypatch, 32, 32)
    settings = {"targets": SOME} | CASES[case]
    model = saved(tmp_path, random_model("qwen2", tie_word_embeddings=tied), adapted, **settings)
    check_three_updates(*built_for(tmp_path, gpus), model)


def test_updates_of_experts_that_peft_targeted_by_short_names_match(tmp_path):
    model = saved(
        tmp_path, random_model("qwen3_moe"), adapted, ["q_proj", "gate_proj", "up_proj", "down_proj"]
    )
    assert open_adapter(tmp_path / "adapter").config["rank_pattern"]
    check_three_updates(*built_for(tmp_path), model)


def give_our_masks(model, rate, keys):
    """Makes PEFT's dropout apply our masks, for a row that is one document."""
    blocks = {}
    for name, module in model.named_modules():
        if "default" in getattr(module, "lora_A", ()) and ".experts" not in name:
            path = name.removeprefix(PREFIX).split(".")
            blocks.setdefault(path[2] if path[1:] else "head", {})[path[-1]] = module
    for block, modules in blocks.items():
        (keys,) = NextDropoutKeys(24 if block == "head" else 32).reference([keys])
        for leaf, module in modules.items():
            site = next((number for number, leaves in enumerate(SITES) if leaf in leaves), 0)
            mask = torch.tensor(DroppedLinear(rate, site).mask(keys, module.in_features))
            module.lora_dropout["default"].forward = lambda x, mask=mask: x * mask[: x.shape[-2]]


@pytest.mark.parametrize(
    ("family", "gpus", "flags"),
    [
        ("qwen3_5", "cpu", {}),
        ("llama", "2xcpu", {"context_parallel": 2, "fusion": False}),
        ("qwen3_5_moe", "cpu", {}),
    ],
)
def test_with_our_masks_peft_gives_our_gradients(tmp_path, monkeypatch, family, gpus, flags):
    only_tiling(monkeypatch, 32, 32)
    if family.endswith("moe"):
        model = saved(tmp_path, random_model(family), with_adapted_experts)
    else:
        model = saved(tmp_path, random_model(family), adapted, [*sum(SITES, ()), "lm_head"])
    program, weights = built_for(tmp_path, gpus, lora_dropout=0.25, **flags)
    plain, keys = random_row(np.random.default_rng(0), SEQ_LEN, [SEQ_LEN]), dropout_keys(1, 2, 3, SEQ_LEN)
    ours, undropped = (
        run_updates(program, weights, [[row]]) for row in (replace(plain, inputs={DROPOUT_KEYS: keys}), plain)
    )
    assert_close(undropped.outcomes[0][0], oracle.backward(model, [plain]), TOLERANCE, "loss without keys")
    model.zero_grad()
    give_our_masks(model, 0.25, keys)
    assert_close(ours.outcomes[0][0], oracle.backward(model, [plain]), TOLERANCE, "loss")
    for name, weight in trained_parameters(model).items():
        assert_close(ours.gradients[name], weight.grad.numpy(), TOLERANCE, name)
        assert not np.allclose(ours.gradients[name], undropped.gradients[name], rtol=1e-2, atol=0)


def test_dpo_and_a_rate_of_zero_compile_no_dropout():
    for flags in {"lora_dropout": 0}, {"lora_dropout": 0.1, "objective": "dpo"}:
        assert DROPOUT_KEYS not in compile_program("tiny-hybrid", lora_r=2, **flags).ports.row_inputs


def test_on_hopper_dropout_adds_no_pass_but_its_masked_gradient_and_swiglus():
    program = compile_program("qwen3.8-27b", "1xH200", layers=4, seq_len=2048, lora_r=32, lora_dropout=0.05)
    assert "swiglu_matmul" in {it.variant for _, it in matmuls(program) if it.low_rank}
    assert not any(
        c.attributes["steps"][0][0] == "add" for c in computes(program) if c.operator == "pointwise"
    )


@pytest.mark.parametrize(
    "flags", [{"lora_trainable_token_indices": [3]}, {"lora_target_modules": "q_proj,lm_head"}]
)
def test_no_shortcut_leaves_rows_unwritten_that_the_heads_adapter_sums(flags):
    step = computes(compile_program("qwen3-0.6b", "1xH100", layers=1, seq_len=1024, lora_r=8, **flags))
    shortened = [compute for compute in step if compute.shortcuts and compute.operator == "matmul"]
    assert {(1024, 151936), (1024, 1024)} == {
        it.outputs[0].shape for it in shortened if it.outputs[0].dtype == "bf16"
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"lora_dropout": 1}, "from 0 to 0.99"),
        ({"lora_dropout": 0.1, "lora_r": None}, "Add --lora-r"),
        ({"lora_modules_to_save": "lm_hed"}, "Did you mean 'lm_head'"),
        ({"lora_modules_to_save": "layers"}, "leaves no module"),
        ({"lora_rank_pattern": {"q_prj": 2}}, "no adapted module"),
        ({"lora_rank_pattern": {"up_proj": 0}}, "from 1 to the hidden size"),
        ({"lora_alpha_pattern": {"up_proj(": 2}}, "not a regular expression"),
        ({"lora_alpha_pattern": {"up_proj": "2"}}, "a number above 0"),
        ({"lora_trainable_token_indices": [10**6]}, "has 1,000,000"),
        ({"lora_trainable_token_indices": {"up_proj": [1]}}, "takes token ids"),
        ({"lora_trainable_token_indices": [1], "lora_target_modules": "lm_head"}, "beside another change"),
    ],
)
def test_mistakes_are_refused(flags, words):
    with pytest.raises(UserError, match=words):
        compile_program("tiny-hybrid", **{"lora_r": 2} | flags)
