"""SwiGLU's kernels that scale sums and write E4M3 give the bits of the kernels that they stand for."""

import numpy as np
import pytest

from harness.compare import assert_close
from tests.compiler.ops.matmul.test_scaling import TIMES_WEIGHT, operands
from tests.support.operators import check_operator, normal, on_both_backends, run_operator
from trainer_compiler.ops.fp8.compressed import compressed_in_order, decompressed_in_order
from trainer_compiler.ops.fp8.quantise import Quantise
from trainer_compiler.ops.fp8.scales import Scales
from trainer_compiler.ops.fp8.swiglu import CastingSwiglu, CastingSwigluGrad
from trainer_compiler.ops.matmul.library import UnscaledMatmul
from trainer_compiler.ops.pointwise import Pointwise

GATE = Pointwise((("silu", (0,)), ("mul", (2, 1))), (3,))
DERIVATIVE = Pointwise(
    (("silu", (0,)), ("mul", (3, 1)), ("mul", (2, 1)), ("mul", (2, 3)), ("silu_grad", (5, 0))), (7, 6, 4)
)


def sizes(backend):
    """Rows and width: ragged for every tile, and on a GPU more than a band and a block's step."""
    return (2192, 4368) if backend == "gpu" else (80, 272)


def result_and_sums(backend, rows, columns, pending):
    """A library matmul's result; and the inputs from which a reader can make it, the sums first."""
    a, b, row_scales, weight_scale = operands(rows, columns, 64)
    scales = [row_scales, weight_scale * np.float32(0.37)]
    addend = [normal(np.random.default_rng(1), rows, columns)] * (pending == 3)
    (result,) = run_operator(TIMES_WEIGHT, [a, b, *scales, *addend], backend, tier="library")
    if not pending:
        return result, [result]
    return result, [*check_operator(UnscaledMatmul(), [a, b], backend), *scales, *addend]


def assert_forms_of(matrices, operator, outputs):
    for (name, form, along), output in zip(operator.results, outputs, strict=True):
        expected = matrix = matrices[name].astype("f4")
        if form == "compressed":  # the kernel multiplies by the step's inverse, so a tie may go the other way
            difference = output.astype(int) - compressed_in_order(matrix)
            assert np.abs(difference).max() <= 1 and np.mean(difference != 0) < 0.01
            continue
        if along:
            (scales,) = Scales((along,)).reference([matrix])
            expected = scales if form == "scales" else Quantise((along,)).reference([matrix, scales])[0]
        np.testing.assert_array_equal(output.astype("f4"), expected, f"{name} {form} {along}")


@on_both_backends
@pytest.mark.parametrize(("pending", "written"), [(2, slice(1, None)), (3, slice(None)), (0, slice(0, 4, 3))])
def test_forward(backend, pending, written):
    rows, width = sizes(backend)
    gate_up, inputs = result_and_sums(backend, rows, 2 * width, pending)
    (hidden,) = run_operator(GATE, np.hsplit(gate_up, 2), backend)
    operator = CastingSwiglu(CastingSwiglu.offered[written], pending=pending)
    outputs = run_operator(operator, inputs, backend)
    assert_forms_of({"hidden": hidden, "gate_up": gate_up}, operator, outputs)
    assert_close(outputs[0], operator.reference([array.astype("f4") for array in inputs])[0], 1e-3)


@on_both_backends
@pytest.mark.parametrize(("pending", "compress"), [(2, True), (3, False)])
def test_backward(backend, pending, compress):
    rows, width = sizes(backend)
    dhidden, (sums, *rest) = result_and_sums(backend, rows, width, pending)
    gate_up = normal(np.random.default_rng(2), rows, 2 * width, scale=3)
    inputs = [sums, compressed_in_order(gate_up.astype("f4")) if compress else gate_up, *rest]
    in_bf16 = tuple(it for it in CastingSwigluGrad.offered if it[1] == "bf16")
    dgate_up, hidden = check_operator(CastingSwigluGrad(in_bf16, pending=pending), inputs, backend)
    if not compress:
        *halves, same_hidden = run_operator(DERIVATIVE, [*np.hsplit(gate_up, 2), dhidden], backend)
        assert_close(dgate_up, np.hstack(halves), 0)
        assert_close(hidden, same_hidden, 0)
    # What full tuning wants, or what an adapter does.
    wanted = (it for it in CastingSwigluGrad.offered if (it[1] != "bf16" if compress else it[2] != "columns"))
    operator = CastingSwigluGrad(tuple(wanted), pending=pending)
    assert_forms_of(
        {"dgate_up": dgate_up, "hidden": hidden}, operator, run_operator(operator, inputs, backend)
    )


@on_both_backends
def test_a_nan_reaches_its_rows_scale_and_the_backward_pass(backend):
    rows, width = sizes(backend)
    _, inputs = result_and_sums(backend, rows, 2 * width, 2)
    inputs[1][17] = np.nan
    scales, _, kept = run_operator(CastingSwiglu(CastingSwiglu.offered[1:], pending=2), inputs, backend)
    with np.errstate(invalid="ignore"):
        spoilt = np.isnan(decompressed_in_order(kept)).any(axis=1)
    assert np.flatnonzero(np.isnan(scales)).tolist() == np.flatnonzero(spoilt).tolist() == [17]
