import json

import pytest
from click.testing import CliRunner

from benchmarks.expert_block import ExpertBlock
from benchmarks.experts import experts
from tests.support.models import random_model
from trainer_compiler.spec import load_model, make_job


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_the_block_has_six_grouped_matmuls_and_no_dispatched_copy(kernels):
    block = ExpertBlock(make_job(load_model("qwen3.6-35b-a3b"), "8xH200", seq_len=32768, kernels=kernels))
    names = [step.label.split()[0] for step in block.steps]
    assert sum(name.startswith("grouped") for name in names) == 6 and names.count("matmul") == 3
    assert "dispatch" not in names and ("weighted_swiglu" in names) == (kernels == "portable")


@pytest.mark.slow
def test_steps_are_set_against_each_other(tmp_path):
    random_model("qwen3_5_moe").save_pretrained(tmp_path / "model")
    flags = f"--model {tmp_path}/model --gpus 2xcpu --seq-len 32 --steps 1 --keep-layers 1"
    output = CliRunner().invoke(experts, f"pytorch even skewed {flags}", catch_exceptions=False).stdout
    _, even, skewed = json.loads(output.splitlines()[-1]).values()
    assert skewed["peak_load"] > even["peak_load"]
    assert f"{even['step_seconds'] / skewed['step_seconds']:.3f}x" in output
