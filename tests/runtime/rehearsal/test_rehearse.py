import json

import numpy as np
import pytest

from tests.support.models import build_package, compile_program
from tests.support.trainers import HYBRID, HYBRID_MIXTURE, SEQ_LEN, VOCABULARY, Trainer, trainer
from trainer_compiler.assets import HARDWARE_SPECS
from trainer_compiler.ops import run_reference
from trainer_compiler.report.measured import with_profile
from trainer_runtime.package import Package
from trainer_runtime.program import Record, Wait
from trainer_runtime.rehearsal import weights
from trainer_runtime.rehearsal.lone_rank import run_alone
from trainer_runtime.rehearsal.profile import Profile
from trainer_runtime.rehearsal.routing import ForcedRouting, skewed_logits


@pytest.mark.parametrize(("gpus", "accumulation"), [("cpu", 1), ("3xcpu", 2)])
def test_the_last_line_has_the_figures(gpus, accumulation):
    built = trainer(HYBRID, gpus, gradient_accumulation_steps=accumulation)
    result = built.run("rehearse", steps=3).succeeded().json
    assert result["card"] == "cpu" and result["peak_bytes"] == built.program.arena_bytes["device"]
    assert result["step_seconds"] == sorted(result["each_step_seconds"])[1]
    assert result["tokens_per_second_per_gpu"] == pytest.approx(
        accumulation * SEQ_LEN / result["step_seconds"]
    )
    assert result["loss"] == pytest.approx(np.log(VOCABULARY), abs=0.1)


def test_its_prediction_leaves_out_what_nccl_holds(tmp_path):
    card = tmp_path / "crowded.toml"
    spec = (HARDWARE_SPECS / "cpu.toml").read_text()
    card.write_text(
        spec.replace("multiprocessors = 1", "multiprocessors = 2\ncollective_multiprocessors = 1")
    )
    free, held = (trainer(HYBRID, gpus, gradient_accumulation_steps=2) for gpus in ("3xcpu", f"3x{card}"))
    assert held.program.job.predicted_seconds["micro_step"] > free.program.job.predicted_seconds["micro_step"]
    expected = free.run("rehearse", steps=1).succeeded().json["predicted_step_seconds"]
    result = held.run("rehearse", steps=1, profile_file=tmp_path / "times.json").succeeded().json
    assert result["predicted_step_seconds"] == pytest.approx(expected, rel=1e-12)
    assert with_profile(json.loads((held.folder / "report.json").read_text()), tmp_path / "times.json")


def test_a_profile_covers_every_piece_of_work(tmp_path):
    built = trainer(HYBRID, "3xcpu", gradient_accumulation_steps=2)
    result = built.run("rehearse", steps=1, profile_file=tmp_path / "times.json").succeeded()
    assert (
        "reduce_scatter" in result.stderr and "idle" in result.stderr and "compute_idle_share" in result.json
    )
    entries = json.loads((tmp_path / "times.json").read_text())["entries"]
    for entry in ("micro_step", "update"):
        work = [
            (at, i.label)
            for at, i in enumerate(built.program.entries[entry])
            if not isinstance(i, Record | Wait)
        ]
        assert [(span["index"], span["label"]) for span in entries[entry]] == work


def test_only_the_compute_streams_gaps_count_as_idle():
    program = trainer(HYBRID, "3xcpu", gradient_accumulation_steps=2).program
    work = [
        (at, item.stream) for at, item in enumerate(program.entries["micro_step"]) if hasattr(item, "label")
    ]
    first, second, *_ = (at for at, stream in work if stream == "compute")
    other = next(at for at, stream in work if stream == "collective")
    spans = {first: (0.0, 3.0), other: (1.0, 9.0), second: (4.0, 5.0)}
    assert Profile(program, {"micro_step": spans}).compute_idle_share == pytest.approx(0.2)


def test_weights_have_their_initialisers_scales_and_padding_stays_zero(monkeypatch):
    monkeypatch.setattr(weights, "DRAWN_ELEMENTS", 101)
    built = trainer(HYBRID, "cpu", gradient_accumulation_steps=1)

    def worker(rank):
        weights.fill_weights(rank, 0)
        return {group.name: rank.read(group.master) for group in rank.program.groups}

    shards = run_alone(Package(built.folder, run_reference), worker, cuda_graphs=False)
    for tensor in built.program.model.tensors:
        held = [shards[tensor.group][piece.group_start :][: piece.length] for piece in tensor.pieces]
        values, rule = np.concatenate(held), tensor.initialiser
        if rule.kind == "normal":
            assert values.all() and rule.b / 2 < (values - rule.a).std() < rule.b * 2
        elif rule.kind == "constant":
            assert (values == rule.a).all()
        else:
            assert ((rule.a <= np.exp(values)) & (np.exp(values) <= rule.b)).all()
        for piece in held:
            piece[:] = 0
    assert not any(shard.any() for shard in shards.values())


def test_a_loss_that_is_not_finite_is_not_reported_as_a_time():
    def broken(name, attributes, inputs):
        results = run_reference(name, attributes, inputs)
        return [result * np.nan for result in results] if name == "embedding" else results

    assert not trainer(HYBRID).run("rehearse", references=broken).refused("loss of nan").stdout


@pytest.mark.gpu
def test_on_a_gpu_graphs_change_nothing(tmp_path):
    from tests.support.gpus import card

    built = Trainer(build_package("small-hybrid", tmp_path / "trainer", f"8x{card()}"))
    replayed, queued = (
        built.run("rehearse", flag, "--profile").succeeded().json
        for flag in ("--cuda-graphs", "--no-cuda-graphs")
    )
    assert (replayed["loss"], replayed["grad_norm"]) == (queued["loss"], queued["grad_norm"])
    assert 0 < replayed["peak_bytes"] <= built.program.arena_bytes["device"]
    assert 0 < replayed["compute_idle_share"] < 1


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_tenth_of_the_experts_get_the_busy_share(share):
    logits = skewed_logits(4096, 250, 8, share)
    loads = np.sort(logits.sum(axis=0))
    assert (logits.sum(axis=1) == 8).all()
    assert loads[-25:].sum() / loads.sum() == pytest.approx(share, abs=0.02)


def test_a_forced_routing_reaches_every_layer_and_the_kernels():
    built = trainer(HYBRID_MIXTURE, "2xcpu")
    experts, chosen = (HYBRID_MIXTURE[key] for key in ("num_experts", "num_experts_per_tok"))
    assert built.run("rehearse", steps=1, busy_share=1).succeeded().json["peak_load"] == experts / chosen
    assert built.run("rehearse", steps=1).succeeded().json["peak_load"] < experts / chosen
    assert "has none" in trainer(HYBRID, "cpu").run("rehearse", busy_share=0.5).stderr

    forced = ForcedRouting.of(compile_program("qwen3-30b-a3b", "H200", layers=1, seq_len=256), 0.5)
    routes = [it for it in forced.program.entries["micro_step"] if getattr(it, "operator", "") == "route"]
    assert routes and all(it.calls[0].arguments[0] == forced.logits for it in routes)
