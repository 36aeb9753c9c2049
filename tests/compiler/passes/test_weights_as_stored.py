"""A step makes no pass over weights for what it can take from them as they are stored."""

import numpy as np
import pytest

from tests.compiler.passes.test_fp8 import UnevenExperts, family, first_update, with_value
from tests.support.models import EXPERTS, compile_program
from trainer_compiler.ops import run_reference
from trainer_compiler.ops.fp8.scales import scale_for
from trainer_compiler.pipeline import compile_job
from trainer_compiler.spec import make_job
from trainer_runtime.checkpoints.weight_sources import load_weights
from trainer_runtime.hosting import host
from trainer_runtime.program import Compute


def labels(program, operator):
    work = (it for it in program.entries["micro_step"] if isinstance(it, Compute))
    return [it.label for it in work if it.operator == operator]


@pytest.mark.parametrize("tied", [False, True])
def test_one_rank_looks_tokens_up_in_the_master_weights_with_the_bits_of_a_cast(tied):
    model = family("llama", tie_word_embeddings=tied)
    program = compile_job(make_job(model, "cpu", seq_len=48, precision="bf16")).program
    assert sum("cast_embedding" in label for label in labels(program, "cast_shard")) == tied
    one, two = (first_update(model, gpus, precision="bf16") for gpus in ("cpu", "2xcpu"))
    assert np.array_equal(one.token_losses[0], two.token_losses[1])


def test_only_trained_weights_are_searched_for_their_scales_in_a_step():
    flags = {"layers": 2, "seq_len": 128, "precision": "fp8"}
    full, adapted = (compile_program("qwen3-0.6b", "H100", lora_r=r, **flags) for r in (None, 8))
    assert labels(full, "shard_scale")
    assert labels(adapted, "quantise_shard") and not labels(adapted, "shard_scale")


def stored_scales(rank):
    load_weights(rank, UnevenExperts(rank.program.model, 1))
    return [(rank.read(it.weights), rank.read(it.scale)) for it in rank.program.frozen if it.scale]


def test_the_host_finds_the_scales_that_a_search_would():
    job = make_job(family("qwen3_moe"), "cpu", seq_len=48, precision="fp8", lora_r=4)
    (groups,) = host(None, compile_job(job).program, stored_scales, references=run_reference)
    assert {scales.size for _, scales in groups} == {1, EXPERTS["num_experts"]}
    for weights, scales in groups:
        unpadded = np.abs(np.trim_zeros(weights.astype(np.float32), "b"))
        assert np.array_equal(scales, scale_for(unpadded.reshape(scales.size, -1).max(axis=1)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_frozen_weight_that_is_not_finite_skips_the_update(value):
    weights = with_value("0.mlp.down_proj.weight", value)
    ((_, _, applied),) = first_update(family("llama"), weights=weights, precision="fp8", lora_r=4).outcomes
    assert not applied
