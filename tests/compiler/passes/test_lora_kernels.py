"""LoRA steps through their real kernels: on the emulator against the CPU device, on a GPU against PEFT."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from harness.compare import relative_error
from tests.support import oracle
from tests.support.adapters import DEFAULT_TARGETS, adapted, trained_parameters, with_adapted_experts
from tests.support.emulated_programs import KERNEL_SIZES, check_program_on_emulator, compile_for_emulator
from tests.support.models import build_package, random_model
from tests.support.updates import random_row, run_updates
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.package import program_file
from trainer_runtime.program import DROPOUT_KEYS
from trainer_runtime.training.adapting import dropout_keys
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices

ALPHA, SEQ_LEN = 20, 96
# Every token takes every expert, so that rounding cannot change the routing.
EXPERTS = {"hidden_size": 256, "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
SIZES = KERNEL_SIZES | {"qwen3_moe": KERNEL_SIZES["qwen3"] | EXPERTS | {"num_hidden_layers": 1}}
# On Hopper, the experts' thin matmuls take the portable kernel unless the rank is a multiple of 8.
# The rest of PEFT's settings, in two sets that it allows together.
DROPOUT = {
    "lora_dropout": 0.1,
    "targets": [*DEFAULT_TARGETS, "embed_tokens", "lm_head"],
    "rank_pattern": {"k_proj": 5},
}
ROWS = {
    "trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]},
    "modules_to_save": ["norm", "o_proj"],
}
MODELS = [
    pytest.param("qwen3_5", 12, {}, id="dense"),
    pytest.param("qwen3_moe", 12, {}, id="experts-12"),
    pytest.param("qwen3_moe", 16, {}, id="experts-16"),
    pytest.param("qwen3", 12, DROPOUT, id="dropout"),
    pytest.param("qwen3", 8, ROWS, id="rows"),
]


def saved(folder, architecture, rank, settings):
    model = random_model(architecture, **SIZES[architecture]).bfloat16().float()
    model.save_pretrained(folder / "base")
    model = (with_adapted_experts if architecture == "qwen3_moe" else adapted)(model, rank, ALPHA, **settings)
    model.save_pretrained(folder / "adapter")
    return model.eval(), {"seq_len": SEQ_LEN, **open_adapter(folder / "adapter").build_keywords}


def weights_for(program, folder):
    base, adapter = open_weights(folder / "base", program.model), open_adapter(folder / "adapter")
    return AdaptedWeights(base, program.model, AdapterChoices(ALPHA), adapter)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "rank", "settings"), MODELS)
def test_a_tight_plan_agrees_with_the_cpu_device(tmp_path, architecture, rank, settings):
    _, flags = saved(tmp_path, architecture, rank, settings)
    compiled = compile_for_emulator(tmp_path / "base", "2xH100", tight=True, **flags)
    rng = np.random.default_rng(0)
    rows = [random_row(rng, SEQ_LEN, lengths) for lengths in ([70, 1, 20], [3, 93])]
    if "lora_dropout" in flags:
        rows = [
            replace(it, inputs={DROPOUT_KEYS: dropout_keys(0, 1, n, SEQ_LEN)}) for n, it in enumerate(rows)
        ]
    check_program_on_emulator(compiled, weights_for(compiled.program, tmp_path), [rows])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize(("architecture", "rank", "settings"), MODELS)
def test_gradients_on_a_gpu_are_as_near_to_fp32_as_their_precision_allows(
    tmp_path, architecture, rank, settings, precision
):
    """In bf16 they may be twice as far off as PEFT's own, and in fp8 twice as far as the CPU device's."""
    model, flags = saved(tmp_path, architecture, rank, settings)
    row = random_row(np.random.default_rng(0), SEQ_LEN, [70, 1, 20])

    def ours(gpus):
        package = build_package(tmp_path / "base", tmp_path / gpus, gpus, **flags, precision=precision)
        program = program_file.load(package)
        return run_updates(program, weights_for(program, tmp_path), [[row]], package).gradients

    def pefts(dtype):
        twin = copy.deepcopy(model).to("cuda", dtype)
        oracle.backward(twin, [row])
        return {name: weight.grad.float().cpu().numpy() for name, weight in trained_parameters(twin).items()}

    exact, found = pefts(torch.float32), ours("auto")
    rounded = pefts(torch.bfloat16) if precision == "bf16" else ours("cpu")
    for name, gradient in exact.items():
        assert relative_error(found[name], gradient) <= 2 * relative_error(rounded[name], gradient), name
