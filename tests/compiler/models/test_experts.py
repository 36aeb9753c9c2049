"""Mixtures of experts in fp32 on the CPU: both losses, every gradient and three updates, as transformers'.

With LoRA, they are held against PEFT.
"""

import re
from functools import partial

import numpy as np
import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from harness.compare import assert_close
from tests.support import oracle
from tests.support.adapters import STACKS, adapted, trained_parameters, with_adapted_experts
from tests.support.models import MIXTURES, compile_program, random_model
from tests.support.prefix_trees import corpus_of, rows_of
from tests.support.training import make_row
from tests.support.updates import random_row, run_updates
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.data import pack_rows
from trainer_runtime.weights.adapter_fit import check_trains
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices

SEQ_LEN, TOLERANCE, RATE, COEFFICIENT = 48, 1e-4, 1e-3, 0.3
RANK, ALPHA = 3, 5
LENGTHS = ([20, 1, 2, 17], [3, 30], [48])


def backward(model, rows):
    """Leaves the gradients in the model, and returns the mean loss and the mean auxiliary loss."""
    loss, aux_losses, config = oracle.backward(model, rows), [], model.config
    for row in rows:
        starts = sorted(set(row.documents[0, : row.num_tokens].tolist()))
        documents = (torch.tensor(row.tokens[None, at : row.documents[1, at]]).long() for at in starts)
        logits = [model(ids, use_cache=False, output_router_logits=True).router_logits for ids in documents]
        by_layer = tuple(map(torch.cat, zip(*logits, strict=True)))
        aux_losses.append(load_balancing_loss_func(by_layer, config.num_experts, config.num_experts_per_tok))
    aux_loss = torch.stack(aux_losses).mean()
    (COEFFICIENT * aux_loss).backward()
    return loss, aux_loss.item()


def check_three_updates(folder, model, gpus, rows_per_update, adapt=None, **flags):
    rng = np.random.default_rng(1)
    updates = [[random_row(rng, SEQ_LEN, lengths) for lengths in LENGTHS[:rows_per_update]] for _ in range(3)]
    model.save_pretrained(folder)
    program = compile_program(folder, gpus, seq_len=SEQ_LEN, lora_r=RANK if adapt else None, **flags)
    start = open_weights(folder, program.model)
    if adapt:
        model = adapt(model, RANK, ALPHA)
        model.save_pretrained(folder / "adapter")
        check_trains(adapter := open_adapter(folder / "adapter"), program.model)
        start = AdaptedWeights(start, program.model, AdapterChoices(ALPHA), adapter)
    ours = run_updates(program, start, updates, learning_rate=RATE, router_aux_loss_coef=COEFFICIENT)
    trained = trained_parameters(model)
    assert ours.weights.keys() == trained.keys()
    optimizer = oracle.adamw(trained.values(), RATE)
    for step, rows in enumerate(updates):
        optimizer.zero_grad()
        loss, aux_loss = backward(model, rows)
        assert_close(ours.outcomes[step][0], loss, TOLERANCE, "loss")
        assert_close(ours.aux_losses[step], aux_loss, TOLERANCE, "auxiliary loss")
        for name, weight in trained.items() if step == 0 else ():
            assert_close(ours.gradients[name], weight.grad.numpy(), TOLERANCE, f"gradient of {name}")
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        assert_close(ours.outcomes[step][1], norm, TOLERANCE, "gradient norm")
        optimizer.step()
    for name, weight in trained.items():
        assert_close(ours.weights[name], weight.detach().numpy(), TOLERANCE, name)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", MIXTURES)
def test_updates_match(tmp_path, family, ranks):
    check_three_updates(tmp_path, random_model(family), f"{ranks}xcpu", ranks)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", MIXTURES)
def test_lora_updates_match_peft(tmp_path, family, ranks):
    check_three_updates(tmp_path, random_model(family), f"{ranks}xcpu", ranks, with_adapted_experts)


@pytest.mark.parametrize(
    ("stack", "modules"), [(STACKS[0], []), (STACKS[1], ["shared_expert.up_proj", "shared_expert_gate"])]
)
def test_lora_on_one_stack_of_experts(tmp_path, stack, modules):
    adapt = partial(adapted, targets=modules, target_parameters=[stack])
    flags = {
        "lora_target_modules": [stack, *modules],
        "gradient_accumulation_steps": 2,
        "fusion": bool(modules),
    }
    check_three_updates(tmp_path, random_model("qwen3_5_moe"), "cpu", 2, adapt, **flags)


def test_dense_layers_and_weights_that_are_not_normalised(tmp_path):
    model = random_model("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], norm_topk_prob=False)
    check_three_updates(tmp_path, model, "2xcpu", 3, fusion=False, gradient_accumulation_steps=2)


@pytest.mark.parametrize("frozen", [r"mlp\.gate\.", r"mlp\.experts|shared_expert_gate"])
def test_frozen_routers_and_experts(tmp_path, frozen):
    model = random_model("qwen3_5_moe")
    for name, weight in model.named_parameters():
        weight.requires_grad_(not re.search(frozen, name))
    check_three_updates(tmp_path, model, "2xcpu", 2, freeze=frozen)


def test_a_split_row_pools_its_counts(tmp_path):
    check_three_updates(tmp_path, random_model("qwen3_5_moe"), "2xcpu", 1, context_parallel=2)


@pytest.mark.parametrize(("family", "gpus"), [("qwen3_moe", "cpu"), ("qwen3_5_moe", "2xcpu")])
def test_every_copy_of_a_shared_token_counts_in_the_auxiliary_loss(tmp_path, family, gpus):
    model, rng = random_model(family), np.random.default_rng(0)
    model.save_pretrained(tmp_path)
    prefix = rng.integers(101, size=20)
    documents = [np.append(prefix[:shared], rng.integers(101, size=5)) for shared in (20, 20, 20, 7, 0)]
    flags = {"share_prefixes": 2, "context_parallel": 1 if gpus == "cpu" else 2}
    program = compile_program(tmp_path, gpus, seq_len=SEQ_LEN, **flags)
    (row,) = rows_of(pack_rows(corpus_of([(it, it) for it in documents], SEQ_LEN), True, 2 * SEQ_LEN))
    ours = run_updates(program, tmp_path, [[row]], router_aux_loss_coef=COEFFICIENT)
    loss, aux_loss = backward(model, [make_row(2 * SEQ_LEN, documents)])
    assert_close(ours.outcomes[0][0], loss, TOLERANCE, "loss")
    assert_close(ours.aux_losses[0], aux_loss, TOLERANCE, "auxiliary loss")
    for name, weight in model.named_parameters():
        assert_close(ours.gradients[name], weight.grad.numpy(), TOLERANCE, f"gradient of {name}")
