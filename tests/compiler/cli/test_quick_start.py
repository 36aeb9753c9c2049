"""What a command leaves undone on its way to the first update."""

import json

from tests.support.models import run_python
from trainer_compiler import api


def test_the_commands_load_without_scipy():
    script = "import sys, trainer_compiler.cli.commands; print(*sys.modules)"
    assert "scipy" not in run_python("-c", script).stdout.split()


def test_only_a_build_into_a_folder_plans_other_budgets(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_COMPILER_CACHE", str(tmp_path / "cache"))
    job = api.make_job(api.load_model("tiny-hybrid"), "cpu", seq_len=64, layers=1, memory_budget="20MB")
    folders = api.build(job).package.folder, api.build(job, tmp_path / "named").package.folder
    cached, named = (json.loads((folder / "report.json").read_text()) for folder in folders)
    assert named["has_tradeoffs"] and named["budget_curves"]
    assert cached == named | {"has_tradeoffs": False, "budget_curves": [], "with_more_host_memory": None}
