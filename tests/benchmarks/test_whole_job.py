"""The timed job through its kills and resumes, with a tiny model on the CPU."""

import json

import pytest

from benchmarks.whole_job import DD, TOTAL
from tests.benchmarks.test_comparisons import run_benchmark
from tests.runtime.weights.test_published_layout import own_layout
from tests.support.models import run_python
from tests.support.trainers import assert_same_run


@pytest.mark.slow
@pytest.mark.parametrize("kind", [[], ["--fp8-checkpoint"]], ids=["bf16", "fp8"])
def test_a_killed_job_ends_with_the_bits_of_an_unbroken_one(request, tmp_path, kind):
    config, job = tmp_path / "tiny.json", tmp_path / "job"
    config.write_text(json.dumps(own_layout()[0]))
    flags = ["--gpus=cpu", "--lora-r=4", "--seq-len=32", "--max-steps=60"]
    finished = run_benchmark(request, "whole_job", config, "--folder", job, *flags, *kind)

    result = json.loads(finished.stdout.splitlines()[-1])
    assert [*result["seconds"]] == ["Warm start", "Warm resume", "Cold resume", "Cold start"]
    assert all(it[TOTAL] > it["Python and imports"] > 0 < it[DD] for it in result["seconds"].values())
    assert finished.stderr.count("Resuming from") == 2 and len(result["losses"]) == 60
    places = "--data", job / "data.jsonl", "--output-dir", tmp_path / "unbroken"
    run_python("-m", "trainer_compiler", "train", job / "model", *places, *flags)
    assert_same_run(job / "run", tmp_path / "unbroken")
    again = run_benchmark(request, "whole_job", config, "--folder", job, *flags, check=False)
    assert "start afresh" in again.stderr
