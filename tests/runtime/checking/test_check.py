"""`python DIR check`."""

import hashlib
import itertools
import json
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.fake_cuda import FakeDriver
from tests.support.gpus import architecture, card
from tests.support.models import build_package
from tests.support.trainers import (
    HYBRID,
    HYBRID_MIXTURE,
    LLAMA,
    MIXTURE,
    Trainer,
    small_job,
    trainer,
    trial_errors,
)
from trainer_compiler.emit.nvcc import compile_sources
from trainer_compiler.emit.sources import KernelSource
from trainer_compiler.ops.attention.cudnn import SHORT_TOKENS
from trainer_compiler.pipeline import build, compile_job
from trainer_compiler.spec import load_model, make_job
from trainer_runtime.checking import collectives, command, kernels
from trainer_runtime.devices.cpu import collectives as cpu_collectives
from trainer_runtime.devices.cpu.executor import CpuRank
from trainer_runtime.errors import UserError
from trainer_runtime.program import TRIAL_TOKENS, TRIAL_VOCABULARY, Compute, Gemm, Launch, RaggedAttention

LARGER_THAN_THE_WINDOWS = {"vocab_size": TRIAL_VOCABULARY + 90}
SEQ_LEN = TRIAL_TOKENS + 70


def larger(config=HYBRID, gpus="2xcpu", **options):
    return trainer(config | LARGER_THAN_THE_WINDOWS, gpus, SEQ_LEN, **options)


@pytest.mark.parametrize(
    ("config", "gpus", "options"),
    [
        (HYBRID, "2xcpu", {}),
        (LLAMA, "cpu", {"gradient_accumulation_steps": 2}),
        (LLAMA | {"model_type": "qwen3", "head_dim": 8}, "3xcpu", {"fusion": False}),
        (LLAMA, "cpu", {"objective": "dpo", "targets_per_token": 3, "share_prefixes": 2}),
        (HYBRID_MIXTURE, "cpu", {}),
        (MIXTURE, "cpu", {"lora_r": 2}),
    ],
)
def test_every_trial_can_be_computed_from_its_windows_alone(config, gpus, options):
    """On the CPU the kernel is the reference itself, so any difference is the fault of a window."""
    built = larger(config, gpus, **options)
    errors = trial_errors(built)
    assert len(errors) == len(built.program.trials) > 20
    assert [compute.label for compute, error in errors if error > 1e-4] == []


@pytest.mark.parametrize("options", [{}, {"config": LLAMA, "objective": "dpo", "targets_per_token": 3}])
def test_every_trial_notices_a_result_that_is_a_tenth_too_large(monkeypatch, options):
    store = CpuRank._store

    def wrong(result):
        return result // 2 if result.dtype.kind == "i" else result * 1.1  # an index must stay in range

    monkeypatch.setattr(
        CpuRank, "_store", lambda rank, work, results: store(rank, work, [*map(wrong, results)])
    )
    errors = trial_errors(larger(**options))
    blind = {compute.operator for compute, error in errors if error <= kernels.TOLERANCE}
    assert blind <= {"zeros", "clear"}


@pytest.mark.parametrize("flags", [{}, {"objective": "dpo", "precision": "fp8"}], ids=str)
def test_the_trials_reach_every_kernel_and_library_call_of_a_gpu_package(flags):
    program = compile_job(make_job(load_model("small-hybrid"), "8xB200", **flags)).program

    def calls(computes):
        made = [call for compute in computes for call in compute.calls]
        products = {(g.a.shape, g.b.shape, g.transpose_a, g.transpose_b) for g in made if isinstance(g, Gemm)}
        attentions = {(a.q.shape, a.dout is None) for a in made if isinstance(a, RaggedAttention)}
        return products | attentions | {call.kernel for call in made if isinstance(call, Launch)}

    tried = calls(program.entries[trial.entry][trial.index] for trial in program.trials)
    assert tried == calls(i for items in program.entries.values() for i in items if isinstance(i, Compute))


def test_a_fit_machine():
    lines = larger().run("check").succeeded().stdout.splitlines()
    assert lines[-1] == "Verdict: fit to train." and all(line.startswith("ok ") for line in lines[:-1])
    assert any("collectives of 2 ranks" in line and "GB/s" in line for line in lines)


def test_a_kernel_that_writes_nothing_is_named(monkeypatch):
    store = CpuRank._store

    def lazy(rank, compute, results):
        if compute.operator != "conv_silu":
            store(rank, compute, results)

    monkeypatch.setattr(CpuRank, "_store", lazy)
    result = larger().run("check")
    assert result.status == 1 and result.stdout.endswith("Verdict: NOT fit to train (conv_silu).\n")


def test_a_kernel_that_faults_is_named(monkeypatch):
    def faulty(rank, compute, results, store=CpuRank._store):
        if compute.operator == "attention_grad":
            raise UserError("The GPU reported a fault.")
        store(rank, compute, results)

    monkeypatch.setattr(CpuRank, "_store", faulty)
    result = larger().run("check")
    assert result.status == 1 and "FAILED  attention_grad: The GPU reported a fault." in result.stdout
    assert "`--kernels portable`" in result.stdout


def test_a_wrong_collective_is_named(monkeypatch):
    monkeypatch.setattr(cpu_collectives, "_sum_in_order", lambda parts: parts[0])
    result = larger().run("check")
    assert result.status == 1 and "reduce_scatter gave wrong values" in result.stdout
    assert "NCCL" not in result.stdout  # which a CPU package does not use


@pytest.mark.parametrize(
    ("visible", "rate", "status", "words"),
    [
        (8, 330e9, "ok", "all_gather 330 GB/s"),
        (8, 320e9, "warning", "assumes 650 GB/s, so training may be slower than predicted. See `nvidia-smi"),
        (1, 20e9, "warning", "--gpus-per-node"),
        (1, None, "FAILED", "--gpus-per-node"),
        (8, None, "FAILED", "NCCL_P2P_DISABLE=1"),
    ],
)
def test_slow_or_broken_links_under_srun_get_their_advice(
    tmp_path, monkeypatch, visible, rate, status, words
):
    def round_trip(*_):
        if rate is None:
            raise UserError("NCCL failed.")
        return {"all_gather": rate}

    build(make_job(load_model("tiny-hybrid"), "8xB200", layers=1), tmp_path, plan_only=True)
    job = SimpleNamespace(ranks=8, architecture="sm_100a")
    for name, value in {"PROCID": 0, "LOCALID": 0, "STEP_NUM_TASKS": 8, "STEP_TASKS_PER_NODE": 8}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    FakeDriver(monkeypatch).count = visible
    monkeypatch.setattr(collectives, "_round_trip", round_trip)
    package = SimpleNamespace(folder=tmp_path, program=SimpleNamespace(job=job))
    (finding,) = collectives.check_collectives(package, timeout=1)
    assert finding.status == status and words in finding.detail


def test_the_compared_window_gives_cudnn_a_sequence_at_an_offset():
    lengths = [stop - start for start, stop in itertools.pairwise(kernels.DOCUMENT_STARTS)]
    assert sum(lengths) == TRIAL_TOKENS and sum(length > SHORT_TOKENS for length in lengths) >= 2


def test_a_damaged_package_is_named(tmp_path):
    built = Trainer(shutil.copytree(trainer().folder, tmp_path / "copy"))
    with (built.folder / "program.json").open("a") as file:
        file.write(" ")
    result = built.run("check")
    assert result.status == 1 and "program.json is damaged" in result.stdout


def test_train_checks_a_new_kind_of_gpu_until_it_has_passed_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_COMPILER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(command, "KNOWN_ARCHITECTURES", ())
    job = small_job(tmp_path, max_steps=1, overwrite_output_dir=True)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, "FAILED  x\n"))
        trainer().run("train", **job).refused("--skip-check")
        assert not job["output_dir"].exists()
        trainer().run("train", **job, skip_check=True).succeeded()
    assert "Verdict: fit to train." in trainer().run("train", **job).succeeded().stderr
    assert "Verdict" not in trainer().run("train", **job).succeeded().stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "tiers"), [(1, "auto"), (8, "library")])
def test_on_a_gpu(tmp_path, ranks, tiers):
    built = Trainer(build_package("small-hybrid", tmp_path / "trainer", f"{ranks}x{card()}", kernels=tiers))
    result = built.run("check")
    print(result.stdout)
    assert result.status == 0 and ("NCCL" in result.stdout) == (ranks > 1)
    assert ("cuDNN" in result.stdout) == bool(built.program.calls(RaggedAttention))


@pytest.mark.gpu
def test_a_wrong_cubin_is_caught_by_its_checksum_and_then_by_its_numbers(tmp_path):
    built = Trainer(build_package("small-hybrid", tmp_path / "trainer", f"1x{card()}"))
    path = next(built.folder.glob("kernels/norm_rope_grad_*.cu"))
    source = KernelSource(path.stem, path.read_text(), None, {})
    wrong = replace(source, text=source.text.replace("offset = 1.0f", "offset = 1.25f"))
    image = compile_sources([wrong], architecture())[0].path.read_bytes()
    path.with_suffix(".cubin").write_bytes(image)
    built.run("rehearse").refused(f"{path.stem}.cubin is damaged")

    manifest = json.loads((built.folder / "manifest.json").read_text())
    manifest["sha256"][f"kernels/{path.stem}.cubin"] = hashlib.sha256(image).hexdigest()
    (built.folder / "manifest.json").write_text(json.dumps(manifest))
    result = built.run("check")
    assert result.status == 1 and path.stem in result.stdout and "(norm_rope_grad)" in result.stdout
