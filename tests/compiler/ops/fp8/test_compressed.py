"""SwiGLU's inputs at one byte a value: the format, and the two epilogues that write and read it."""

from dataclasses import replace

import numpy as np
import pytest

from harness.compare import assert_close, relative_error
from tests.compiler.ops.matmul.test_scaling import TWICE_ROUNDED, assert_scales_are_those_of, operands
from tests.support.backends import GPU
from tests.support.operators import check_operator, normal, on_both_backends, run_operator
from trainer_compiler.ops.fp8.compressed import compressed, decompressed
from trainer_compiler.ops.fp8.scales import rounded
from trainer_compiler.ops.matmul.epilogues import Swiglu, SwigluGrad
from trainer_compiler.ops.matmul.layout import NT
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling

WRITER, READER = Swiglu(True, compressed=True), SwigluGrad(True, compressed=True)


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_values_of_any_size_come_back_nearer_than_in_e4m3(size):
    values = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    error = relative_error(decompressed(compressed(values * size)) / size, values)
    assert 0 < error < relative_error(rounded(values, "e4m3"), values) / 2


@pytest.mark.parametrize("odd", [0, np.inf, np.nan])
def test_zeros_stay_zero_and_what_is_not_finite_spoils_only_its_own_group(odd):
    values = np.zeros((2, 128), np.float32)
    values[1, 70] = odd
    with np.errstate(invalid="ignore"):
        back = decompressed(compressed(values))
    assert np.count_nonzero(back) == np.count_nonzero(~np.isfinite(back)) == 16 * bool(odd)
    assert np.isfinite(back[1, 70]) == (not odd)


@pytest.mark.parametrize(
    ("backend", "sizes"),
    [("emulator", (272, 320, 144)), pytest.param("gpu", (2320, 1856, 784), marks=GPU.marks)],
)
def test_the_epilogues_write_and_read_it(backend, sizes):
    rows, width, depth = sizes
    forward = operands(rows, 2 * width, depth)
    hidden, gate_up = run_operator(Matmul(NT, Swiglu(True), Scaling()), forward, backend)
    same_hidden, kept = run_operator(Matmul(NT, WRITER, Scaling()), forward, backend)
    assert_close(same_hidden, hidden, 0)
    expected = compressed(gate_up.astype("f4"))
    # The kernel multiplies by the step's inverse, so a tie may go the other way.
    assert np.abs(kept.astype(int) - expected).max() <= 1
    assert np.mean(kept != expected) < 0.01

    backward, reader = [*operands(rows, width, depth), kept], Matmul(NT, READER, Scaling())
    gradients = check_operator(reader, backward, backend, TWICE_ROUNDED)
    finding = reader.finding(READER.offered)
    results = run_operator(finding, backward, backend)
    assert_close(results[0], gradients[0], 0)
    assert_scales_are_those_of(results, finding)


@on_both_backends
def test_a_forward_pass_in_bf16_writes_it_too_and_keeps_a_nan(backend):
    rng = np.random.default_rng(0)
    inputs = [normal(rng, 40, 64), normal(rng, 128, 64)]
    inputs[0][17, 3] = np.nan
    _, gate_up = run_operator(Matmul(NT, replace(WRITER, compressed=False)), inputs, backend)
    back = decompressed(run_operator(Matmul(NT, WRITER), inputs, backend)[1])
    assert np.isnan(back[17]).all()
    assert_close(np.delete(back, 17, 0), np.delete(gate_up, 17, 0), 0.01)
