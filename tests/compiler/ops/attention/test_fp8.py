"""The backward pass whose score gradients are in fp8."""

from dataclasses import replace

import numpy as np
import pytest

from harness.compare import assert_close, relative_error
from tests.support.attention import RAGGED, Case
from tests.support.operators import (
    bf16,
    check_operator,
    documents,
    on_both_backends,
    on_the_gpu,
    ragged_documents,
    run_operator,
)
from trainer_compiler.ops.attention.fp8 import Fp8AttentionGrad
from trainer_compiler.ops.attention.operators import Attention, AttentionGrad

# The kernel's score gradients differ from the reference's in their last bits, which tips a few roundings.
TOLERANCES = 5e-3, 5e-3, 3e-3
# E5M2 and E4M3 together round a term by 6%.
FP8_ERROR = 0.07


def backward_inputs(case, backend):
    return [*case.inputs, *run_operator(Attention(256), case.inputs, backend, "sm90"), case.dout]


@on_both_backends
@pytest.mark.parametrize(("group", "key_heads"), [(2, 2), (1, 1)])
def test_it_rounds_as_its_reference_does_and_leaves_dv_as_it_was(backend, group, key_heads):
    inputs = backward_inputs(Case.random(documents(*RAGGED), 256, group, key_heads), backend)
    dq, dk, dv = check_operator(Fp8AttentionGrad(256), inputs, backend, TOLERANCES)
    in_bf16 = run_operator(AttentionGrad(256), inputs, backend, "sm90")
    assert_close(dv, in_bf16[2], 0)
    assert all(0.03 < relative_error(*pair) < FP8_ERROR for pair in zip((dq, dk), in_bf16, strict=False))


@on_both_backends
def test_results_do_not_depend_on_the_workspace(backend):
    inputs = backward_inputs(Case.random(documents(70, 330, 3), 256, 2, key_heads=2), backend)
    roomy, cramped = (run_operator(Fp8AttentionGrad(256, size), inputs, backend) for size in (10**9, 0))
    assert all(map(np.array_equal, roomy, cramped))


@on_both_backends
def test_each_query_keeps_its_precision_whatever_the_size_of_its_gradient(backend):
    case = Case.random(documents(150), 256, group=1)
    sizes = np.exp2(np.arange(150) % 50 - 60.0)[:, None] * (np.arange(150) % 7 > 0)[:, None]
    inputs = backward_inputs(replace(case, dout=bf16(case.dout * sizes)), backend)
    dq, dk, _ = run_operator(Fp8AttentionGrad(256), inputs, backend)
    wanted = run_operator(AttentionGrad(256), inputs, backend, "sm90")
    assert not dq[::7].any()
    assert_close(
        *(np.delete(x, np.s_[::7], 0) / np.delete(sizes, np.s_[::7], 0) for x in (dq, wanted[0])), FP8_ERROR
    )
    assert_close(dk, wanted[1], FP8_ERROR)


@on_the_gpu
def test_a_long_row_loses_nothing_of_the_many_keys_beside_a_sink(backend):
    """The first key takes most of the weight, and the tensor cores would truncate the others' terms."""
    short = ragged_documents(np.random.default_rng(1), 700)
    case = Case.random(np.hstack([short, 700 + documents(16000)]), 256, group=2)
    case.q[:, ::256], case.k[:, 0], case.k[700, 0], case.v[700] = 16, 0, 13, 0
    inputs = backward_inputs(case, backend)
    found = run_operator(Fp8AttentionGrad(256), inputs, backend)
    wanted = run_operator(AttentionGrad(256), inputs, backend, "sm90")
    assert_close(found[0][-4000:, 1:256], wanted[0][-4000:, 1:256], FP8_ERROR)
    assert_close(found[1][701:], wanted[1][701:], FP8_ERROR)
    cramped = run_operator(Fp8AttentionGrad(256, 60_000_000), inputs, backend)
    assert all(map(np.array_equal, found, cramped))
