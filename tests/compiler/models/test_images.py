"""In fp32 on the CPU, from chats with images: the loss and three updates, against transformers."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import oracle
from tests.support.adapters import DEFAULT_TARGETS, adapted, trained_parameters, with_adapted_experts
from tests.support.corpora import chat, jsonl, load, say
from tests.support.models import compile_program
from tests.support.photos import data_uri, encoded, photo
from tests.support.prefix_trees import rows_of
from tests.support.updates import run_updates
from tests.support.vision import model_inputs, seeing_model
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.data import pack_rows
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices

SEQ_LEN, TOLERANCE, LEARNING_RATE, RANK, ALPHA = 282, 1e-4, 1e-3, 3, 5
CAT, DOG, OWL, ANT = photo(37, 21), photo(17, 50), photo(61, 43), photo(9, 13)
OTHER_OWL = photo(61, 43, seed=1)
# The first three begin with the same tokens, but only the first two with the same image.
CHATS = [
    (["<image>Who?", "An owl."], [OWL]),
    (["<image>Who?", "A bird.", "And <image>?", "An ant."], [OWL, ANT]),
    (["<image>Who?", "An owl."], [OTHER_OWL]),
    (["Is <image><image> a cat?", "One is."], [CAT, DOG]),
    (["Hello.", "Good morning."], []),
    (["<image>", "A dog.", "<image>", "An owl."], [DOG, OWL]),
    (["<image> or <image> or <image>", "No."], [ANT, OWL, CAT]),
    (["<image>" * 5, "Owls."], [OWL, OTHER_OWL] * 2 + [OWL]),
    (["zq" * 110, "Pardon?"], []),
]


def messages_of(turns):
    return [say(("user", "assistant")[number % 2], text) for number, text in enumerate(turns)]


def read_chats(folder, program):
    """Our rows, and for each document what transformers is given and its labels."""
    records = [chat(*messages_of(it), images=[data_uri(encoded(p)) for p in its]) for it, its in CHATS]
    (folder / "chats.jsonl").write_text(jsonl(records))
    corpus = load(folder / "chats.jsonl", folder / "base", SEQ_LEN, program.model.vocab_size)
    documents = [
        (model_inputs(folder / "base", messages_of(turns), pictures), corpus.entry.read(document)[1])
        for (turns, pictures), document in zip(CHATS, corpus.index, strict=True)
    ]
    return rows_of(pack_rows(corpus, False, program.expanded_len)), documents


def their_loss(model, documents, rows):
    """Leaves the gradients of the mean loss in the model, which finds each document's positions itself."""
    total = 0
    for inputs, labels in (documents[member] for row in rows for member in row.members):
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        total += F.cross_entropy(logits, torch.tensor(labels[1:]).long(), reduction="sum")
    (loss := total / sum(row.num_targets for row in rows)).backward()
    return loss.item()


def check_three_updates(folder, architecture, ranks, lora=False, tower_targets=(), **flags):
    model = seeing_model(folder / "base", architecture, linear_num_key_heads=3, tie_word_embeddings=ranks > 1)
    flags |= {"lora_r": RANK} if lora else {}
    program = compile_program(folder / "base", f"{ranks}xcpu", seq_len=SEQ_LEN, images=True, **flags)
    start = open_weights(folder / "base", program.model)
    if lora:
        dense = partial(adapted, targets=[*DEFAULT_TARGETS, *tower_targets])
        model = (dense if architecture == "qwen3_5" else with_adapted_experts)(model, RANK, ALPHA)
        model.get_base_model().model.visual.requires_grad_(False)
        model.save_pretrained(folder / "adapter")
        start = AdaptedWeights(start, program.model, AdapterChoices(ALPHA), open_adapter(folder / "adapter"))

    rows, documents = read_chats(folder, program)
    assert min(len(row.images) for row in rows) == 0 and max(len(row.images) for row in rows) > 3
    at_once = program.job.data_ranks * program.job.accumulation_steps
    updates = [[rows[(2 * step + n) % len(rows)] for n in range(at_once)] for step in range(3)]
    ours = run_updates(program, start, updates, learning_rate=LEARNING_RATE, router_aux_loss_coef=0)

    parameters = {name.replace("language_model.", ""): it for name, it in trained_parameters(model).items()}
    backward = partial(their_loss, model, documents)
    oracle.assert_same_updates(ours, parameters, updates, backward, LEARNING_RATE, TOLERANCE)
    return [row for taken in updates for row in taken]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "ranks", "lora"),
    [
        ("qwen3_5", 1, False),
        slow("qwen3_5", 1, True),
        slow("qwen3_5", 3, False),
        ("qwen3_5", 3, True),
        slow("qwen3_5_moe", 1, False),
        slow("qwen3_5_moe", 1, True),
        ("qwen3_5_moe", 3, False),
        slow("qwen3_5_moe", 3, True),
    ],
)
def test_updates_match(tmp_path, architecture, ranks, lora):
    check_three_updates(tmp_path, architecture, ranks, lora)


@pytest.mark.parametrize(("architecture", "ranks"), [("qwen3_5", 1), slow("qwen3_5_moe", 3)])
def test_shared_images_pass_through_the_tower_once(tmp_path, architecture, ranks):
    rows = check_three_updates(tmp_path, architecture, ranks, share_prefixes=2, gradient_accumulation_steps=2)
    assert any(len(row.images) < sum(len(CHATS[member][1]) for member in row.members) for row in rows)


@pytest.mark.parametrize(
    ("architecture", "lora", "sharing"),
    [slow("qwen3_5", False, 1), ("qwen3_5", True, 2), slow("qwen3_5_moe", False, 2)],
)
def test_an_image_may_lie_across_two_ranks(tmp_path, architecture, lora, sharing):
    rows = check_three_updates(tmp_path, architecture, 3, lora, context_parallel=3, share_prefixes=sharing)
    ends = np.array([(it.start, it.start + it.rows * it.columns - 1) for row in rows for it in row.images])
    assert np.ptp(ends // (SEQ_LEN // 3), axis=1).any()


def test_a_loaded_adapters_changes_to_the_tower_count(tmp_path):
    check_three_updates(tmp_path, "qwen3_5", 1, lora=True, tower_targets=["qkv", "attn.proj", "linear_fc2"])
