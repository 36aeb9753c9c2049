"""The timed job through a kill and a resume, with a tiny model on the CPU."""

import json

import pytest

from benchmarks.whole_job import STAGES
from tests.benchmarks.test_comparisons import run_benchmark
from tests.runtime.weights.test_published_layout import own_layout, shapes_of
from tests.support.trainers import SEQ_LEN, assert_same_run, stored_tensors, trainer, write_rows


@pytest.mark.slow
def test_a_killed_job_ends_with_the_bits_of_an_unbroken_one(request, tmp_path):
    (config, shards, _), model, listing = own_layout(), tmp_path / "model", tmp_path / "tensors.json"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(config))
    shapes = shapes_of(config)
    tensors = {n: {"shape": shapes.get(n, [3]), "dtype": "BF16", "shard": shards[n]} for n in shards}
    listing.write_text(json.dumps(tensors))
    built, data = trainer(config, lora_r=4), write_rows(tmp_path / "rows.jsonl", 2)
    flags = ["--tensors", listing, "--output-dir", tmp_path / "out", "--data", data, "--learning-rate=3e-3"]
    flags += ["--gpus=cpu", "--lora-r=4", f"--seq-len={SEQ_LEN}"]
    finished = run_benchmark(request, "whole_job", model, *flags, "--max-steps=60")

    result = json.loads(finished.stdout.splitlines()[-1])
    assert stored_tensors(model).keys() == shards.keys()
    assert tuple(result["seconds"]) == STAGES and "Resuming from" in finished.stderr
    assert len(result["losses"]) == 60 and result["losses"][-1] < result["losses"][0] - 0.1
    job = {"model": model, "data": data, "learning_rate": 3e-3, "max_steps": 60}
    built.run("train", **job, output_dir=tmp_path / "unbroken").succeeded()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    assert "start afresh" in run_benchmark(request, "whole_job", model, *flags, check=False).stderr
