"""The published mixtures of experts fit the machines that the manual names."""

import pytest

from tests.support.models import build_package, compile_program
from trainer_runtime.package import Package

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "gpus", "lora_r"),
    [("qwen3-30b-a3b", "8xH100", None), ("qwen3.6-35b-a3b", "H200", 32), ("qwen3.5-122b-a10b", "8xH200", 32)],
)
def test_it_plans_without_a_dispatched_copy(model, gpus, lora_r):
    program = compile_program(model, gpus, lora_r=lora_r)
    operators = {getattr(it, "operator", None) for it in program.entries["micro_step"]}
    assert "combine" in operators and "dispatch" not in operators


def test_the_35b_builds_for_b200s(tmp_path):
    program = Package(build_package("qwen3.6-35b-a3b", tmp_path / "package", "8xB200")).program
    assert any(kernel.name.startswith("grouped_matmul") for kernel in program.kernels)
