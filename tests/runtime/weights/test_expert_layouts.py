"""Experts that are stored stacked, and one by one: either gives the same run, and is exported as it came."""

from unittest.mock import ANY

import numpy as np
import pytest
import safetensors.numpy

from tests.support.adapters import causal_lm, loss_of
from tests.support.trainers import (
    HYBRID_MIXTURE,
    MIXTURE,
    assert_same_run,
    files,
    metrics,
    random_tensors,
    stopping_after,
    stored_tensors,
    trainer,
    write_rows,
    write_source,
)
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.errors import UserError

EXPERTS = "model.layers.0.mlp.experts"


def one_by_one(tensors):
    apart = {name: values for name, values in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if name.endswith("gate_up_proj")):
        module = name.removesuffix(".gate_up_proj")
        for expert, (gate_up, down) in enumerate(
            zip(tensors[name], tensors[f"{module}.down_proj"], strict=True)
        ):
            matrices = zip(("gate", "up", "down"), (*np.split(gate_up, 2), down), strict=True)
            apart |= {f"{module}.{expert}.{kind}_proj.weight": values for kind, values in matrices}
    return apart


def write_in_three_files(folder, config, tensors):
    shards = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    return write_source(folder, config, tensors, shards.get)


def bytes_of(folder):
    return {name: stored[3] for name, stored in stored_tensors(folder).items()}


@pytest.fixture
def job(tmp_path):
    source = write_in_three_files(tmp_path / "source", MIXTURE, one_by_one(random_tensors(MIXTURE)))
    return {"model": source, "data": write_rows(tmp_path / "rows.jsonl", 9), "learning_rate": 0.01}


def test_both_layouts_give_one_run_through_a_stop_and_a_resume(tmp_path, job, monkeypatch):
    built, stacked = trainer(MIXTURE, "3xcpu"), write_source(tmp_path / "stacked", MIXTURE)
    built.run("train", **job | {"model": stacked}, output_dir=tmp_path / "of-stacked").succeeded()
    built.run("train", **job, output_dir=(unbroken := tmp_path / "unbroken")).succeeded()
    assert metrics(unbroken) == metrics(tmp_path / "of-stacked")
    trained = one_by_one(safetensors.numpy.load_file(tmp_path / "of-stacked/final/model.safetensors"))
    assert bytes_of(unbroken / "final") == {name: values.tobytes() for name, values in trained.items()}
    assert bytes_of(unbroken / "final") != bytes_of(job["model"])

    with stopping_after(1, monkeypatch):
        built.run("train", **job, output_dir=(out := tmp_path / "out"))
    assert not (out / "final").exists()
    built.run("train", **job, output_dir=out, resume=True).succeeded()
    assert_same_run(out, unbroken)
    built.run("export", out / "checkpoint-3", output_dir=tmp_path / "exported").succeeded()
    assert stored_tensors(tmp_path / "exported") == stored_tensors(out / "final")


@pytest.mark.parametrize("flags", [{"freeze": r"experts\.gate_up|layers\.1\.mlp"}, {"layers": 1}], ids=str)
def test_experts_that_are_not_trained_keep_their_bits(tmp_path, job, flags):
    trainer(MIXTURE, **flags).run(
        "train", **job, output_dir=(out := tmp_path / "out"), max_steps=1
    ).succeeded()
    before, after = bytes_of(job["model"]), bytes_of(out / "final")
    changed = {name for name in before if ".experts." in name and before[name] != after[name]}
    trained = ("down",) if "freeze" in flags else ("gate", "up", "down")
    assert changed == {f"{EXPERTS}.{expert}.{kind}_proj.weight" for expert in range(4) for kind in trained}

    # A whole build reads them from the checkpoint, which only carries them.
    whole = job | {"model": out / "checkpoint-1"}
    trainer(MIXTURE).run("train", **whole, output_dir=tmp_path / "again", max_steps=0).succeeded()
    assert bytes_of(tmp_path / "again/final") == after


def test_an_untrained_export_keeps_the_experts_of_the_prediction_layers(tmp_path, job):
    tensors = random_tensors(HYBRID_MIXTURE)
    tensors |= {name.replace("model.", "mtp."): it for name, it in tensors.items() if EXPERTS in name}
    spelt = {name.replace("model.", "model.language_model."): it for name, it in one_by_one(tensors).items()}
    job["model"] = write_in_three_files(tmp_path / "hybrid", HYBRID_MIXTURE, spelt)
    trainer(HYBRID_MIXTURE).run("train", **job, output_dir=tmp_path / "out", max_steps=0).succeeded()
    assert files(tmp_path / "out/final") == files(job["model"]) | {"README.md": ANY}


@pytest.mark.parametrize("config", [MIXTURE, HYBRID_MIXTURE], ids=lambda config: config["model_type"])
def test_transformers_loads_a_mixture_that_was_trained_from_scratch(tmp_path, job, config):
    built, final = trainer(config), tmp_path / "out/final"
    built.run(
        "train", from_scratch=True, data=job["data"], output_dir=final.parent, learning_rate=0.1
    ).succeeded()
    loss = built.run("eval", model=final, data=job["data"]).json["eval_loss"]
    assert loss == pytest.approx(loss_of(causal_lm(final), job["data"]), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"2.up_proj.weight": None}, r"lacks \S+experts.2.up_proj.weight"),
        ({"4.up_proj.weight": (8, 12)}, r"holds \S+experts.4.up_proj.weight, unknown"),
        (
            {"3.down_proj.weight": (8, 12)},
            r"experts.3.down_proj.weight with shape \[8, 12\].* needs \[12, 8\]",
        ),
        ({"down_proj": (4, 12, 8)}, "both whole and for single experts"),
    ],
)
def test_experts_that_do_not_make_the_stack_are_refused(tmp_path, changes, message):
    tensors = one_by_one(random_tensors(MIXTURE))
    tensors |= {f"{EXPERTS}.{name}": shape and np.ones(shape, "f4") for name, shape in changes.items()}
    write_source(tmp_path, MIXTURE, {name: it for name, it in tensors.items() if it is not None})
    with pytest.raises(UserError, match=message):
        open_weights(tmp_path, trainer(MIXTURE).program.model)
