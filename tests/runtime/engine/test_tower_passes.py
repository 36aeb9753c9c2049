"""Which of the tower's passes a row takes, and what a build with a tower asks of its model."""

import json
import shutil
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import compile_program
from tests.support.trainers import stored_tensors, trainer, trial_errors, write_rows
from tests.support.updates import random_row, run_updates
from tests.support.vision import row_with_images, seeing_model
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import load_model, make_job
from trainer_runtime.devices.cpu.executor import CpuRank
from trainer_runtime.engine.tower import deal
from trainer_runtime.errors import UserError

PASSES = [SimpleNamespace(tokens=256 << power) for power in range(7)]
PROJECTION = "model.visual.blocks.1.attn.proj.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    seeing_model(folder := tmp_path_factory.mktemp("source"), dtype="bfloat16")
    return folder


def built(source, **flags):
    return trainer(json.loads((source / "config.json").read_text()), images=True, **flags)


def images_of(sizes):
    return [
        SimpleNamespace(start=end, rows=1, columns=n) for n, end in zip(sizes, accumulate(sizes), strict=True)
    ]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 300) | st.integers(1, 16384), max_size=30))
def test_each_image_takes_one_pass_that_is_more_than_half_full_or_the_smallest(sizes):
    dealt = list(deal(images := images_of(sizes), PASSES))
    assert [image for _, batch in dealt for image in batch] == images
    for tower_pass, batch in dealt:
        tokens = sum(image.columns for image in batch)
        assert 0 < tokens <= tower_pass.tokens <= max(2 * tokens - 1, 256)


def test_equal_photographs_fill_their_passes():
    assert [it.tokens for it, _ in deal(images_of([1024] * 19), PASSES)] == [8192, 8192, 2048, 1024]
    with pytest.raises(UserError, match=r"16,385 tokens.*--max-pixels"):
        list(deal(images_of([16385]), PASSES))


def test_a_row_runs_only_the_passes_that_it_needs_and_text_keeps_its_bits(source, monkeypatch):
    program, entries, run = compile_program(source, seq_len=600, images=True), [], CpuRank.run
    monkeypatch.setattr(CpuRank, "run", lambda rank, entry: (entries.append(entry), run(rank, entry)))
    assert [it.tokens for it in program.tower.passes] == [256, 512, 600]
    text, rows = random_row(np.random.default_rng(0), 600, [70, 9]), [[(2, 3)], [(1, 1), (16, 17)]]
    updates = [[text], *([row_with_images(600, grids, 9)] for grids in rows)]
    with_tower = run_updates(program, source, updates, read_weights=False)
    towers = [entry for entry in entries if entry != "update"]
    assert towers == ["micro_step", "tower_256", "micro_step", "tower_256", "tower_512", "micro_step"]

    plain = run_updates(compile_program(source, seq_len=600), source, [[text]], read_weights=False)
    assert plain.outcomes[0] == with_tower.outcomes[0]
    assert all(np.array_equal(it, with_tower.gradients[name]) for name, it in plain.gradients.items())


def test_the_tower_is_carried_unchanged_and_loads_from_a_checkpoint(source, tmp_path):
    flags = {"data": write_rows(tmp_path / "rows.jsonl", 2), "max_steps": 1, "learning_rate": 0.1}
    built(source).run("train", **flags, model=source, output_dir=tmp_path / "out").succeeded()
    before, after = stored_tensors(source), stored_tensors(tmp_path / "out/final")
    assert before.keys() == after.keys() and before["lm_head.weight"] != after["lm_head.weight"]
    assert all(after[name] == it for name, it in before.items() if ".visual." in name)

    program, update = built(source).program, [[row_with_images(16, [(2, 5)], 9)]]
    saved, exported = (
        run_updates(program, tmp_path / "out" / it, update) for it in ("checkpoint-1", "final")
    )
    assert saved.outcomes[0][0] == pytest.approx(exported.outcomes[0][0], rel=5e-3)


def without(tensors, part):
    return {name: it for name, it in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("spoil", "settings", "words"),
    [
        (lambda it: without(it, "visual"), {}, "no weights for a vision tower"),
        (lambda it: without(it, PROJECTION), {}, f"lacks {PROJECTION}"),
        (lambda it: it | {PROJECTION: it[PROJECTION][:3]}, {}, "[3, 24]"),
        (lambda it: it | {PROJECTION: it[PROJECTION].astype(np.int8)}, {}, "I8"),
        (
            lambda it: it | {PROJECTION: np.full((24, 24), np.nan, "f4")},
            {},
            f"NaN or infinity in {PROJECTION}",
        ),
        (dict, {"num_heads": 3}, "num_heads"),
        (dict, {"rope_parameters": {"rope_theta": 7}}, "rope_theta"),
    ],
)
def test_another_tower_is_refused_by_name(source, tmp_path, spoil, settings, words):
    folder = shutil.copytree(source, tmp_path / "model")
    tensors = spoil(safetensors.numpy.load_file(source / "model.safetensors"))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["vision_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    flags = {"model": folder, "data": write_rows(tmp_path / "rows.jsonl", 2)}
    built(source).run("train", **flags, output_dir=tmp_path / "out").refused(words)


def test_a_tower_is_never_random(source, tmp_path):
    flags = {"data": write_rows(tmp_path / "rows.jsonl", 2), "output_dir": tmp_path / "out"}
    built(source).run("train", **flags, from_scratch=True).refused("vision tower", "from scratch")


@pytest.mark.parametrize("model", ["qwen3-8b", "tiny-hybrid"])
def test_a_model_without_a_tower_takes_no_images(model):
    with pytest.raises(UserError, match=f"{model} has no vision tower"):
        make_job(load_model(model), "cpu", images=True)


@pytest.mark.parametrize(
    "setting", [{"deepstack_visual_indexes": [1]}, {"hidden_act": "silu"}, {"patch_size": [4, 4]}]
)
def test_an_unknown_kind_of_tower_stops_only_builds_with_images(source, tmp_path, setting):
    config = json.loads((source / "config.json").read_text())
    config["vision_config"] |= setting
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_model(tmp_path)
    assert make_job(model, "cpu").tower is None
    with pytest.raises(UserError, match=f"vision_config: {next(iter(setting))}"):
        make_job(model, "cpu", images=True)


@pytest.mark.parametrize(
    "flags",
    [
        {"train_only": "visual"},
        {"train_only": "lm_head|merger"},
        {"lora_r": 2, "lora_target_modules": "q_proj,linear_fc1"},
        {"lora_r": 2, "lora_target_modules": r".*visual.*qkv"},
    ],
)
def test_training_the_tower_is_refused_by_name(source, flags):
    with pytest.raises(UserError, match="vision tower"):
        compile_program(source, seq_len=16, images=True, **flags)


@pytest.mark.parametrize("tower", [{}, {"intermediate_size": 2000}], ids=["small", "larger than the step"])
def test_the_least_budget_has_room_for_the_tower(source, tmp_path, tower):
    config = json.loads((source / "config.json").read_text())
    config["vision_config"] |= tower
    (tmp_path / "config.json").write_text(json.dumps(config))
    planner = Planner(make_job(load_model(tmp_path), "cpu", seq_len=300, images=True))
    least = planner.smallest.peak_bytes
    assert planner.fits(least) and not planner.fits(round(0.9 * least))
    program = compile_program(tmp_path, seq_len=300, images=True, memory_budget=least)
    assert program.arena_bytes["device"] <= least


@pytest.mark.parametrize("flags", [{}, {"gpus": "2xcpu", "context_parallel": 2, "share_prefixes": 2}])
def test_check_tries_the_towers_operators(source, flags):
    errors = trial_errors(built(source, **flags))
    assert {"image_attention", "bias_scatter", "replace_rows"} <= {compute.operator for compute, _ in errors}
    assert max(error for _, error in errors) < 1e-5
