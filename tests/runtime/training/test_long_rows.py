"""The commands, with packages whose ranks share rows."""

import json

import numpy as np
import pytest

from tests.support.models import run_python
from tests.support.trainers import (
    HYBRID,
    VOCABULARY,
    assert_same_run,
    command_line,
    metrics,
    small_job,
    stopping_after,
    trainer,
    trial_errors,
    write_records,
)
from trainer_compiler.ops import run_reference
from trainer_runtime.checking.kernels import TOLERANCE
from trainer_runtime.devices.cpu.collectives import AmongPeers
from trainer_runtime.devices.cpu.executor import CpuRank
from trainer_runtime.program import TRIAL_TOKENS

MODEL, SEQ_LEN = HYBRID | {"linear_num_key_heads": 2}, 16


def built(gpus="4xcpu", degree=2, seq_len=SEQ_LEN, **options):
    return trainer(MODEL, gpus, seq_len, context_parallel=degree, **options)


def unsplit():
    return built("2xcpu", 1)


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path, MODEL, rows=14, eval_fraction=0.2, eval_steps=2)


def assert_same_figures(output, other):
    for ours, theirs in zip(metrics(output), metrics(other), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_run_has_the_unsplit_figures_and_resumes_at_any_degree(job, tmp_path, monkeypatch):
    outputs = {name: {"output_dir": tmp_path / name} for name in ("unsplit", "split", "same", "other")}
    unsplit().run("train", **job | outputs["unsplit"]).succeeded()
    said = built().run("train", **job | outputs["split"]).succeeded().stderr
    assert "rows in each: 2 (ranks 4 / context-parallel 2 x accumulation 1)" in said
    assert_same_figures(tmp_path / "split", tmp_path / "unsplit")
    for name, resuming in ("same", built()), ("other", unsplit()):
        with stopping_after(3, monkeypatch):
            assert built().run("train", **job | outputs[name]).status == 143
        resuming.run("train", **job | outputs[name], resume=True).succeeded()
    assert_same_run(tmp_path / "same", tmp_path / "split")
    assert_same_figures(tmp_path / "other", tmp_path / "split")


def test_mfu_counts_the_same_work(job, tmp_path):
    def flops(package, output):
        package.run("train", **job | {"output_dir": output}, max_steps=1).succeeded()
        line = json.loads((output / "metrics.jsonl").read_text().splitlines()[-2])
        return line["mfu"] / line["tokens_per_second"] * package.program.job.ranks

    assert flops(built(), tmp_path / "split") == pytest.approx(flops(unsplit(), tmp_path / "unsplit"))


def test_a_row_that_is_not_finite_in_its_second_part_is_named(tmp_path):
    def references(name, attributes, inputs):
        results = run_reference(name, attributes, inputs)
        return [np.where((inputs[1] == 2)[:, None], np.nan, results[0])] if name == "embedding" else results

    job = small_job(tmp_path, MODEL, no_shuffle=True)
    write_records(job["data"], [{"input_ids": [1] * (SEQ_LEN - 2) + [token, 1]} for token in (1, 2)])
    said = built().run("train", **job, references=references).stderr
    assert (
        f"row 2 (ranks 2 to 3, loss not finite): {job['data']}:2" in said and "row 1 (ranks 0 to 1):" in said
    )


def test_the_train_command_chooses_a_row_that_the_ranks_can_share(tmp_path):
    job = small_job(
        tmp_path, MODEL | {"num_attention_heads": 3, "linear_num_key_heads": 3, "linear_num_value_heads": 3}
    )
    flags = command_line(**job, gpus="3xcpu", context_parallel=3, seq_len="auto", dry_run=True)
    assert (
        "(ranks 3 / context-parallel 3 x"
        in run_python("-m", "trainer_compiler", "train", job["model"], *flags).stdout
    )


def test_a_rehearsal_counts_one_ranks_tokens():
    result = built().run("rehearse", steps=1).succeeded().json
    assert result["tokens_per_second_per_gpu"] == pytest.approx(SEQ_LEN / 2 / result["step_seconds"])
    assert result["loss"] == pytest.approx(np.log(VOCABULARY), abs=0.1)


@pytest.mark.parametrize(
    "options",
    [{}, {"seq_len": TRIAL_TOKENS + 70}, {"seq_len": 2 * TRIAL_TOKENS + 70, "share_prefixes": 1.5}],
    ids=str,
)
def test_every_trial_of_check_holds_on_its_window(options):
    errors = trial_errors(built(**options))
    assert {"deal_heads", "join_heads", "own_share", "place_share"} <= {it.operator for it, _ in errors}
    assert [it.label for it, error in errors if error > 1e-4] == []


def test_check_notices_a_wrong_arrangement_of_heads(monkeypatch):
    store = CpuRank._store

    def reversed_columns(rank, work, results):
        store(rank, work, [results[0][:, ::-1]] if work.operator.endswith("_heads") else results)

    monkeypatch.setattr(CpuRank, "_store", reversed_columns)
    errors = [error for it, error in trial_errors(built()) if it.operator.endswith("_heads")]
    assert errors and min(errors) > TOLERANCE


def test_check_tries_the_exchange(monkeypatch):
    assert "all_to_all" in built().run("check").succeeded().stdout
    carry_out = AmongPeers.carry_out

    def keep_own(transport, collective, source, destination):
        carry_out(transport, collective, source, destination)
        if collective.kind == "all_to_all":
            destination[:] = source

    monkeypatch.setattr(AmongPeers, "carry_out", keep_own)
    result = built().run("check")
    assert result.status == 1 and "all_to_all gave wrong values" in result.stdout


def test_the_report_shows_the_exchanges():
    report = json.loads((built().folder / "report.json").read_text())
    assert report["predicted_tokens_per_second"] * report["predicted_step_seconds"] == pytest.approx(
        2 * SEQ_LEN
    )
    assert sum(row["stream"] == "exchange" for row in report["timeline"]) == 14
    assert "waiting for exchanges" in [row["part"] for row in report["step_parts"]]
    assert "each row over 2 ranks" in (built().folder / "report.html").read_text()
