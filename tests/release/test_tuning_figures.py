"""The figures that each release's `tune` saved for tiny-hybrid on an H200, over a stand-in for the GPU.

launches.json has the grid, threads and shared bytes of each launch that it timed, in the figures' order.
"""

import json
import shutil
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from tests.support.reports import compile_report
from trainer_compiler.emit.sources import Sources
from trainer_compiler.passes.fp8 import backward
from trainer_compiler.plan.cost import CostModel, timing_key
from trainer_compiler.tuning import store
from trainer_compiler.tuning.migration import upgrade
from trainer_compiler.tuning.store import Tuning, load_tuning, save_tuning
from trainer_compiler.tuning.trials import trials_of
from trainer_runtime.program import Launch

H200 = "H200", "sm_90a"
# 22ca0e6 timed the first job, and a7ed049 all of them.
JOBS = [
    ("2xH200", {}),
    ("H200", {"lora_r": 8}),
    ("2xH200", {"precision": "fp8"}),
    ("H200", {"precision": "fp8", "lora_r": 8, "base_precision": "fp8"}),
]
CHANGED = {"22ca0e6": ("rope_table", "cross_entropy_with_grad"), "a7ed049": ("rope_table",)}


@pytest.fixture(params=CHANGED)
def saved(request):
    return Path(__file__).parent / request.param / "tuning/H200-sm_90a-cublaslt130100.json"


@pytest.fixture
def path(monkeypatch, tmp_path, saved):
    monkeypatch.setattr(store, "cache_folder", lambda kind: tmp_path)
    monkeypatch.setattr(store, "installed_library_version", lambda: 130100)
    return Path(shutil.copy(saved, tmp_path))


@cache
@mock.patch.object(backward, "STRIP", 1 << 30)
def present_launches():
    """SwiGLU's inputs stay in bf16 here, as they do at odd widths. Compressed ones have keys of their own."""
    found = {}
    for gpus, flags in JOBS:
        compiled, sources = compile_report("tiny-hybrid", gpus, **flags)[0], Sources()
        trials = trials_of(compiled.program, CostModel(compiled.plan.job).target, sources)
        sizes = {kernel.name: (kernel.threads, kernel.shared_bytes) for kernel in sources.kernels()}
        for contender in (it for trial in trials for it in trial.contenders):
            launches = (call for call in contender.calls if type(call) is Launch)
            found[timing_key(contender.implementation)] = [[*c.grid, *sizes[c.kernel]] for c in launches]
    return found


def test_a_build_uses_them_and_names_the_kernels_that_have_changed(path, saved, capsys):
    figures, changed = json.loads(saved.read_text()), CHANGED[saved.parts[-3]]
    tuning, note = load_tuning(*H200), capsys.readouterr().err
    assert all(f"{name}.portable" in note for name in changed)
    assert len(tuning.timings) == len(figures["timings"]) - len(changed) - 1  # and the loss's weights

    compiled, report = compile_report("tiny-hybrid", "2xH200", tuning)
    assert compiled.program.algorithms == figures["algorithms"]
    tuned = {row["operator"] for row in report["operators"] if row["tuned"]}
    assert {"matmul", "swiglu_matmul", "delta_rule_backward", "conv_silu_backward", "adam_w"} <= tuned
    assert path.read_bytes() == saved.read_bytes()


def test_each_figure_in_use_is_for_the_launches_that_were_timed(saved):
    """If this fails, a kernel or its key has changed: say which in tuning/migration.py."""
    figures, then = json.loads(saved.read_text()), json.loads(saved.with_name("launches.json").read_text())
    figures["timings"] = dict(zip(figures["timings"], then, strict=True))
    in_use = {key: it["seconds"] for key, it in upgrade(figures)["timings"].items() if not it["sources"]}
    assert {key: present_launches().get(key) for key in in_use} == in_use


def test_tuning_again_adds_to_them(path):
    before = load_tuning(*H200)
    save_tuning(*H200, 130100, Tuning({"another": 0.25}))
    assert load_tuning(*H200) == Tuning({**before.timings, "another": 0.25}, before.algorithms)
