"""FP8 checkpoints: as LoRA's base against PEFT on the dequantised weights, merged, and trained whole."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from harness.compare import relative_error
from tests.compiler.passes.test_lora import SEQ_LEN, check_three_updates
from tests.compiler.passes.test_lora_kernels import SIZES
from tests.support.adapters import DEFAULT_TARGETS, adapted
from tests.support.emulated_programs import check_program_on_emulator, compile_for_emulator
from tests.support.fp8_checkpoints import quantise_folder
from tests.support.models import build_package, compile_program, random_model
from tests.support.updates import random_row, run_updates
from trainer_compiler import api, pipeline
from trainer_compiler.plan.planner import Planner
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.errors import UserError
from trainer_runtime.package import program_file
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices

# Matrices of several blocks, the last of them ragged.
WIDE = {"hidden_size": 144, "intermediate_size": 136}


def save_both(folder, model, save=None, dtype=torch.float32, **options):
    """Saves a model as an FP8 checkpoint in fp8/, and dequantised in plain/."""
    model.to(dtype).save_pretrained(folder / "fp8", **save or {})
    (folder / "plain").mkdir()
    shutil.copy(folder / "fp8/config.json", folder / "plain")
    exact = {name: it.to(dtype) for name, it in quantise_folder(folder / "fp8", **options).items()}
    safetensors.torch.save_file(exact, folder / "plain/model.safetensors", {"format": "pt"})
    return exact


def bytes_in_fp8(program):
    return sum(group.weights.size for group in program.frozen if group.weights.dtype == "e4m3")


@pytest.mark.parametrize(
    ("architecture", "gpus", "options"),
    [
        ("qwen3_5", "cpu", {"scale_dtype": torch.bfloat16}),
        ("qwen3", "2xcpu", {"pattern": r".*(k|gate|down)_proj\.weight"}),  # which the config does not say
    ],
)
def test_lora_matches_peft_on_the_dequantised_weights(tmp_path, architecture, gpus, options):
    save_both(tmp_path, random_model(architecture, **WIDE), {"max_shard_size": "300KB"}, **options)
    model = adapted(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), 3, 5, DEFAULT_TARGETS
    )
    model.save_pretrained(tmp_path / "adapter")
    program = compile_program(tmp_path / "fp8", gpus, seq_len=SEQ_LEN, lora_r=3)
    base, adapter = open_weights(tmp_path / "fp8", program.model), open_adapter(tmp_path / "adapter")
    check_three_updates(program, AdaptedWeights(base, program.model, AdapterChoices(5), adapter), model)
    assert bytes_in_fp8(program) >= sum(it.size for it in base.layout.tensors if it.name in base.scales) > 0


@pytest.mark.parametrize("stacked", [False, True], ids=["separate", "stacked"])
def test_experts_give_the_bits_of_the_dequantised_model(tmp_path, stacked):
    model = random_model(
        "qwen3_moe", hidden_size=144, moe_intermediate_size=136, num_experts=3, num_hidden_layers=5
    )
    save_both(tmp_path, model, {"save_original_format": not stacked}, torch.bfloat16)
    updates, traces, sizes = [[random_row(np.random.default_rng(0), 24, [24])]] * 2, [], []
    for name in ("fp8", "plain"):
        program = compile_program(tmp_path / name, seq_len=24, lora_r=2, precision="bf16")
        assert (bytes_in_fp8(program) > 5 * 3 * 3 * 144 * 136) == (name == "fp8")
        sizes.append(program.arena_bytes["device"])
        traces.append(run_updates(program, tmp_path / name, updates))
    assert traces[0].outcomes == traces[1].outcomes and sizes[0] < 0.9 * sizes[1]


@pytest.mark.parametrize(
    ("architecture", "gpus", "flags"),
    [
        ("qwen3_5_moe", "2xcpu", {"precision": "fp8", "base_precision": "fp8"}),
        ("llama", "cpu", {"precision": "fp8-backward"}),
    ],
)
def test_fp8_matmuls_leave_the_stored_values_exact(tmp_path, architecture, gpus, flags):
    save_both(tmp_path, random_model(architecture, rms_norm_eps=1e-2), dtype=torch.bfloat16)
    rng = np.random.default_rng(0)
    programs = {
        "exact": compile_program(tmp_path / "plain", gpus, seq_len=24, lora_r=2, precision="bf16"),
        "plain": compile_program(
            tmp_path / "plain", gpus, seq_len=24, lora_r=2, precision=flags["precision"]
        ),
        "fp8": compile_program(tmp_path / "fp8", gpus, seq_len=24, lora_r=2, **flags),
    }
    rows, errors = [random_row(rng, 24, [24]) for _ in range(programs["fp8"].job.ranks)], {}
    folders = {name: tmp_path / ("fp8" if name == "fp8" else "plain") for name in programs}
    gradients = {name: run_updates(it, folders[name], [rows]).gradients for name, it in programs.items()}
    for name in ("plain", "fp8"):
        pairs = ((gradients[name][key], it) for key, it in gradients["exact"].items() if it.any())
        errors[name] = np.median([relative_error(*pair) for pair in pairs])
    assert 0.5 * errors["plain"] < errors["fp8"] < 1.5 * errors["plain"]
    assert bytes_in_fp8(programs["fp8"]) and not any(group.scale for group in programs["fp8"].frozen)
    evaluated = [getattr(it, "operator", "") for it in programs["fp8"].entries["evaluate"]]
    assert "dequantise" in evaluated and "requantise" not in evaluated


def test_streaming_keeps_the_bits(tmp_path):
    save_both(tmp_path, random_model("qwen3_moe", num_hidden_layers=4, **WIDE), dtype=torch.bfloat16)
    job = api.make_job(api.load_model(tmp_path / "fp8"), "cpu", seq_len=24, lora_r=2, host_memory="10MB")
    budget = Planner(job).smallest.peak_bytes * 11 // 10
    whole, streamed = (pipeline.compile_job(it).program for it in (job, replace(job, memory_budget=budget)))
    assert ("host", "e4m3") in {(it.weights.arena, it.weights.dtype) for it in streamed.frozen}
    updates = [[random_row(np.random.default_rng(0), 24, [24])]] * 2
    assert (
        run_updates(streamed, tmp_path / "fp8", updates).outcomes
        == run_updates(whole, tmp_path / "fp8", updates).outcomes
    )


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "gpus"), [("qwen3_5", "1xRTX3090"), ("qwen3_moe", "2xH100")])
def test_the_real_kernels_agree_with_the_cpu_device(tmp_path, architecture, gpus):
    save_both(tmp_path, random_model(architecture, **SIZES[architecture]), dtype=torch.bfloat16)
    compiled = compile_for_emulator(tmp_path / "fp8", gpus, tight=True, seq_len=96, lora_r=16)
    rng = np.random.default_rng(0)
    rows = [random_row(rng, 96, [70, 26]) for _ in range(compiled.program.job.ranks)]
    check_program_on_emulator(compiled, tmp_path / "fp8", [rows])


@pytest.mark.gpu
def test_a_gpu_gives_the_bits_of_the_dequantised_model(tmp_path):
    save_both(tmp_path, random_model("qwen3_moe", **SIZES["qwen3_moe"]), dtype=torch.bfloat16)
    updates, outcomes = [[random_row(np.random.default_rng(0), 96, [70, 26])]] * 2, []
    for name, precision in (("plain", "bf16"), ("fp8", "bf16"), ("fp8", "fp8")):
        flags = {"seq_len": 96, "lora_r": 16, "precision": precision}
        package = build_package(tmp_path / name, tmp_path / f"{name}-{precision}", "auto", **flags)
        outcomes.append(run_updates(program_file.load(package), tmp_path / name, updates, package).outcomes)
    assert outcomes[0] == outcomes[1] != outcomes[2]
    assert outcomes[2][0][0] == pytest.approx(outcomes[0][0][0], rel=0.02)


def test_a_config_alone_says_which_modules_are_left_unquantised(tmp_path):
    left = ["lm_head", "model.layers.0.self_attn", "layers.1.mlp.gate"]
    save_both(tmp_path, random_model("llama"), modules_to_not_convert=left)
    tensors = compile_program(tmp_path / "fp8/config.json", seq_len=8, lora_r=2).model.tensors
    scaled = {it.name.removesuffix(".weight_scale_inv") for it in tensors if it.name.endswith("_scale_inv")}
    assert len(scaled) == 10 and "model.layers.1.mlp.gate_proj" in scaled
    assert not any(name.startswith("model.layers.0.self_attn") for name in scaled)


def stored(folder):
    files = folder.glob("*.safetensors")
    return {name: it for path in files for name, it in safetensors.torch.load_file(path).items()}


def train_and_resume(folder, lora_r):
    """Gives final/."""
    (data := folder.with_suffix(".jsonl")).write_text(json.dumps({"input_ids": list(range(20))}))
    job = api.make_job(api.load_model(folder), "cpu", seq_len=24, lora_r=lora_r)
    trainer = api.build(job, folder.with_suffix(".trainer"))
    for steps in (1, 2):
        options = api.TrainingOptions(max_steps=steps, resume=True, learning_rate=0.01, warmup_ratio=0)
        result = trainer.train(folder, data, folder.with_suffix(".out"), options)
    return result.model


@pytest.mark.parametrize("lora_r", [2, None], ids=["merged", "trained whole"])
def test_the_result_is_that_of_the_exact_weights_rounded_once_to_bf16(tmp_path, capsys, lora_r):
    model = random_model("qwen3_moe", num_hidden_layers=1, num_experts=2, **WIDE)
    exact, results = save_both(tmp_path, model, {"max_shard_size": "50KB"}), {}
    for name in ("fp8", "plain"):
        results[name] = train_and_resume(tmp_path / name, lora_r)
        if lora_r:
            api.export(results[name], tmp_path / f"{name}-merged", merge=True)
            results[name] = tmp_path / f"{name}-merged"
    assert ("saved in bf16" in capsys.readouterr().err) == (not lora_r)
    assert "quantization_config" not in (results["fp8"] / "config.json").read_text()
    _, problems = transformers.AutoModelForCausalLM.from_pretrained(results["fp8"], output_loading_info=True)
    ours, theirs = stored(results["fp8"]), stored(results["plain"])
    assert ours.keys() == exact.keys() and not any(problems.values())
    for name, weight in ours.items():
        assert torch.equal(weight, theirs[name].to(weight.dtype)), name
        assert not name.endswith("proj.weight") or not torch.equal(weight, exact[name].bfloat16())
        assert (weight.dtype == torch.bfloat16) == name.endswith("proj.weight")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "gptq"}, "quantised by 'gptq'.*bf16 release, or an FP8 release"),
        ({"weight_block_size": None}, "fp8 with weight_block_size = None"),
        ({"activation_scheme": "static"}, "fp8 with activation_scheme = 'static'"),
    ],
)
def test_other_quantised_checkpoints_are_refused(tmp_path, settings, words):
    save_both(tmp_path, random_model("llama"), **settings)
    with pytest.raises(UserError, match=words):
        api.load_model(tmp_path / "fp8")
    with pytest.raises(UserError, match=words):
        open_weights(tmp_path / "fp8", compile_program(tmp_path / "plain", seq_len=8).model)


def test_a_base_that_is_not_the_builds_or_lacks_a_scale_is_refused(tmp_path):
    save_both(tmp_path, random_model("llama"))
    model = compile_program(tmp_path / "fp8", seq_len=8, lora_r=2).model
    with pytest.raises(UserError, match="as F32, and this trainer was built for an FP8 checkpoint"):
        open_weights(tmp_path / "plain", model)
    tensors = stored(tmp_path / "fp8")
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    safetensors.torch.save_file(tensors, tmp_path / "fp8/model.safetensors")
    with pytest.raises(
        UserError, match=r"lacks a model.layers.1.mlp.up_proj.weight_scale_inv of shape \[1, 1\]"
    ):
        open_weights(tmp_path / "fp8", model)
