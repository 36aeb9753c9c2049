"""The multi-token prediction head learns as its torch reference does, and leaves the model alone."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch

from harness.compare import assert_close
from tests.compiler.models import test_images
from tests.support.models import compile_program, matmuls
from tests.support.mtp import MtpHead, add_head, head_tensors, save_with_head, score_documents, score_drafts
from tests.support.training import assemble, finish_update, make_row, read_shards, run_micro_steps
from tests.support.updates import run_updates
from tests.support.vision import seeing_model
from trainer_compiler.ops import run_reference
from trainer_compiler.spec import load_model, make_job
from trainer_runtime.checkpoints.weight_sources import load_weights
from trainer_runtime.data.prefixes.rows import share
from trainer_runtime.engine.mtp import MTP_OUTCOME
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting, host
from trainer_runtime.program import NO_TARGET

SEQ_LEN, STEM = 48, 7
SETTINGS = {
    "learning_rate": 1e-2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "adam_epsilon": 1e-3,
    "adam_beta2": 0.999,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def make(architecture="qwen3_5", **changes):
        folder = tmp_path_factory.mktemp(architecture)
        return folder, *save_with_head(folder, architecture, **changes)

    return make


def documents_of_a_row(rng):
    """The first three start alike, go on differently, and have targets at different places."""
    documents = [rng.integers(0, 101, length) for length in (13, 9, 15, 1, 2, 5)]
    for ids in documents[1:3]:
        ids[:STEM] = documents[0][:STEM]
    return [(ids, np.where(rng.random(len(ids)) < 0.2, NO_TARGET, ids)) for ids in documents]


def draw_updates(rows_each, count=3):
    rng = np.random.default_rng(0)
    return [[documents_of_a_row(rng) for _ in range(rows_each)] for _ in range(count)]


def train(program, folder, updates):
    """Gives the model's outcomes, the head's, and the last weights."""

    def row_of(documents):
        row = make_row(program.expanded_len, documents)
        return share(row, [0, STEM - 1, STEM - 1, 0, 0, 0], SEQ_LEN) if len(row.tokens) > SEQ_LEN else row

    worker = partial(_work, folder, [list(map(row_of, update)) for update in updates])
    ranks = host(None, program, worker, references=run_reference, hosting=Hosting())
    return *ranks[0][:2], assemble(program, [shards for *_, shards in ranks])


def _work(folder, updates, rank):
    load_weights(rank, folder)
    outcomes, head_outcomes = [], []
    for step, rows in enumerate(updates, 1):
        run_micro_steps(rank, rows, step, router_aux_loss_coef=0.1, **SETTINGS)
        outcomes.append(finish_update(rank))
        if port := rank.program.ports.metrics.get(MTP_OUTCOME):
            head_outcomes.append(rank.read(port).tolist())
    return outcomes, head_outcomes, read_shards(rank)


def train_in_torch(model, head, updates, trains_model):
    model, head, outcomes = copy.deepcopy(model), copy.deepcopy(head), []

    def adamw(module):
        groups = [{"params": [it], "weight_decay": 0.1 * (it.dim() > 1)} for it in module.parameters()]
        return torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)

    def step(module, optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), SETTINGS["max_grad_norm"])
        optimizer.step()
        return [loss.item(), norm.item(), 1]

    of_model, of_head = adamw(model), adamw(head)
    for update in updates:
        documents = [document for row in update for document in row]
        outcomes.append(step(head, of_head, score_documents(model, head, documents)[0].mean()))
        if trains_model:
            logits = torch.cat([model(torch.as_tensor(ids)[None]).logits[0, :-1] for ids, _ in documents])
            targets = torch.cat([torch.as_tensor(labels[1:]) for _, labels in documents])
            step(model, of_model, torch.nn.functional.cross_entropy(logits, targets))
    return outcomes, head_tensors(head)


slow = partial(pytest.param, marks=pytest.mark.slow)
ALONE = {"train_only": "mtp"}


@pytest.mark.parametrize(
    ("architecture", "gpus", "rows", "flags"),
    [
        ("qwen3_5", "cpu", 1, {}),
        ("qwen3_5", "3xcpu", 5, {"gradient_accumulation_steps": 2, "share_prefixes": 1.5}),
        ("qwen3_5_moe", "2xcpu", 1, {"context_parallel": 2, "share_prefixes": 1.5, **ALONE}),
        slow("qwen3_5", "4xcpu", 2, {"context_parallel": 2, "fusion": False}),
        slow("qwen3_5", "cpu", 1, {**ALONE}),
        slow("qwen3_5_moe", "3xcpu", 3, ALONE),
    ],
)
def test_three_updates_agree_with_torch(checkpoint, architecture, gpus, rows, flags):
    (folder, model, head), updates = checkpoint(architecture), draw_updates(rows)
    program = compile_program(folder, gpus, seq_len=SEQ_LEN, train_mtp=True, **flags)
    _, outcomes, weights = train(program, folder, updates)
    expected, expected_weights = train_in_torch(model, head, updates, "train_only" not in flags)
    assert all(norm > SETTINGS["max_grad_norm"] for _, norm, _ in expected)
    np.testing.assert_allclose(outcomes, expected, rtol=1e-4)
    for name, values in expected_weights.items():
        np.testing.assert_allclose(weights[name], values, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("architecture", "changes", "gpus", "flags"),
    [
        ("qwen3_5", {"tie_word_embeddings": True}, "cpu", {"precision": "bf16"}),
        ("qwen3_5_moe", {}, "3xcpu", {"precision": "fp8"}),
        slow("qwen3_5", {}, "3xcpu", {"precision": "fp32", "share_prefixes": 1.5}),
        slow("qwen3_5", {}, "cpu", {"precision": "fp8"}),
        slow("qwen3_5", {}, "3xcpu", {"precision": "fp8", "gradient_accumulation_steps": 2}),
        slow("qwen3_5_moe", {}, "2xcpu", {"precision": "bf16", "context_parallel": 2}),
    ],
)
def test_the_model_gets_the_very_bits_that_it_would_without(checkpoint, architecture, changes, gpus, flags):
    folder, _, head = checkpoint(architecture, **changes)
    without, beside = (
        compile_program(folder, gpus, seq_len=SEQ_LEN, train_mtp=it, **flags) for it in (False, True)
    )
    updates = draw_updates(without.job.data_ranks * without.job.accumulation_steps)
    expected, _, expected_weights = train(without, folder, updates)
    outcomes, _, weights = train(beside, folder, updates)
    assert outcomes == expected
    assert all(weights[name].tobytes() == values.tobytes() for name, values in expected_weights.items())
    assert not any(np.array_equal(weights[name], values) for name, values in head_tensors(head).items())


def test_a_head_that_overflows_or_has_no_draft_skips_alone(tmp_path, checkpoint):
    folder, _, head = checkpoint()
    program = compile_program(folder, seq_len=SEQ_LEN, train_mtp=True)
    (outcome,), (of_head,), weights = train(program, folder, [[[([5, 6], [5, 6]), ([7, 8], [7, 8])]]])
    assert outcome[2] and of_head == [0, 0, 0]
    assert all(np.array_equal(weights[name], values) for name, values in head_tensors(head).items())

    _, broken = save_with_head(tmp_path)
    broken.norm.weight.data.fill_(3e38)
    add_head(tmp_path, broken)
    with np.errstate(all="ignore"):
        (outcome,), (of_head,), weights = train(program, tmp_path, draw_updates(1, count=1))
    assert outcome[2] and not of_head[2] and not np.isfinite(of_head[0])
    assert all(np.array_equal(weights[name], values) for name, values in head_tensors(broken).items())
    assert all(np.isfinite(values).all() for values in weights.values())


def test_the_head_alone_makes_no_backward_pass_through_the_model(checkpoint):
    program = compile_program(checkpoint()[0], seq_len=SEQ_LEN, train_mtp=True, **ALONE)
    backward = [it.label for it, _ in matmuls(program) if not it.label.startswith("forward")]
    assert backward and all(" mtp" in label for label in backward)
    assert [group.name for group in program.groups] == ["mtp"]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("qwen3-0.6b", {}, "has no multi-token prediction head"),
        ("qwen3.5-0.8b", {"lora_r": 8}, "--lora-r.*--train-only mtp"),
        ("qwen3.5-0.8b", {"objective": "dpo"}, "--objective dpo.*--train-only mtp"),
    ],
)
def test_refusals(model, flags, words):
    with pytest.raises(UserError, match=words):
        make_job(load_model(model), "cpu", train_mtp=True, **flags)


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, ALONE), slow(3, {"context_parallel": 3, "share_prefixes": 2})]
)
def test_the_head_sees_images_as_the_model_does(tmp_path, ranks, flags):
    model = seeing_model(base := tmp_path / "base", linear_num_key_heads=3)
    text, given = model.model.language_model, []
    add_head(base, head := MtpHead(text))
    program = compile_program(
        base, f"{ranks}xcpu", seq_len=test_images.SEQ_LEN, images=True, train_mtp=True, **flags
    )
    (row, *_), documents = test_images.read_chats(tmp_path, program)
    assert len(row.images) > 1
    trace = run_updates(program, base, [[row]], read_weights=False)

    text.register_forward_pre_hook(lambda _, __, keywords: given.append(keywords), with_kwargs=True)
    for inputs, labels in (documents[member] for member in row.members):
        model.model.rope_deltas = None
        model(**inputs, use_cache=False)
        embeddings, positions = given[-1]["inputs_embeds"], given[-1]["position_ids"]
        positions = torch.arange(len(labels)).expand(3, 1, -1) if positions is None else positions[-3:]
        losses, _ = score_drafts(
            head, text, model.lm_head, embeddings, positions, torch.tensor(labels).long()
        )
        losses.sum().backward()  # the commit makes it the mean's
    for name, weight in head.named_parameters():
        assert_close(trace.gradients[f"mtp.{name}"], weight.grad.numpy(), 1e-4, name)
