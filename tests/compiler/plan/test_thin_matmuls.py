"""Our Hopper matmul has one large tile, which a thin matmul would leave most of the GPU idle with."""

import pytest

from tests.support.models import compile_program
from trainer_runtime.program import Compute, Gemm


@pytest.mark.parametrize("gpu", ["H100", "H100-NVL", "H100-PCIe", "H200", "H200-NVL", "GH200"])
def test_an_adapters_thin_matmuls_go_to_cublaslt(gpu):
    program = compile_program("llama-3.1-8b", gpu, layers=1, seq_len=4096, lora_r=16)
    work = [it for it in program.entries["micro_step"] if isinstance(it, Compute)]
    thin = [it for it in work if it.label.endswith(("_lora_a", "/weight_gradient"))]
    assert len(thin) == 12 and all(isinstance(it.calls[0], Gemm) for it in thin)
