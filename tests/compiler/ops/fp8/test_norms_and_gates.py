"""A norm or gate that finds scales gives the plain one's bits, and the scales of exactly those."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from harness.compare import assert_close
from tests.compiler.ops.fp8.test_swiglu import result_and_sums
from tests.support.operators import bf16, normal, on_both_backends, run_operator
from trainer_compiler.ops.fp8.gates import GateWithScales
from trainer_compiler.ops.fp8.norms import OF_SUMS, WITH_SCALES
from trainer_compiler.ops.fp8.scales import Scales
from trainer_compiler.ops.norm import GatedRmsNorm, GatedRmsNormGrad, RmsNorm, RmsNormGrad
from trainer_compiler.ops.pointwise import Pointwise

BOTH = ((0, "rows"), (0, "columns"))


@on_both_backends
@pytest.mark.parametrize(
    ("kind", "width", "groups", "scales"),
    [
        (RmsNorm, 1040, 1, BOTH),
        (RmsNorm, 1040, 1, ()),
        (RmsNorm, 48, 1, BOTH[1:]),
        (GatedRmsNorm, 128, 3, BOTH),
        (RmsNormGrad, 1040, 1, BOTH),
    ],
)
def test_norm_with_scales(backend, kind, width, groups, scales):
    rng, plain = np.random.default_rng(0), kind(width, 1e-6, 1.0)
    shape = (3001 if backend == "gpu" else 301, groups * width)
    x, dy, other = (bf16(rng.standard_normal(shape) * np.exp(rng.standard_normal(shape))) for _ in range(3))
    w = normal(rng, width, scale=3)
    inputs = {RmsNorm: [x, w], GatedRmsNorm: [x, w, other], RmsNormGrad: [dy, x, w, other]}[kind]
    check_scales(plain, WITH_SCALES[kind], scales, inputs, backend)


@on_both_backends
@pytest.mark.parametrize(("function", "scales"), [("sigmoid", BOTH), ("silu", BOTH[:1]), ("silu", ())])
def test_gate_with_scales(backend, function, scales):
    rng, shape = np.random.default_rng(0), (3001 if backend == "gpu" else 75, 1048)
    inputs = [bf16(rng.standard_normal(shape) * np.exp(rng.standard_normal(shape))) for _ in range(2)]
    check_scales(
        Pointwise(((function, (0,)), ("mul", (2, 1))), (3,)), GateWithScales, scales, inputs, backend
    )


@on_both_backends
@pytest.mark.parametrize("pending", [2, 3])
@pytest.mark.parametrize("gated", [False, True])
def test_a_norms_gradient_scales_sums_as_the_matmul_would(backend, gated, pending):
    rng, rows = np.random.default_rng(0), 3008 if backend == "gpu" else 48
    width, columns = (128, 384) if gated else (1040, 1040)
    dy, (sums, *rest) = result_and_sums(backend, rows, columns, pending)
    others = [normal(rng, rows, columns), normal(rng, width), normal(rng, rows, columns)]
    plain = (
        GatedRmsNormGrad(width, 1e-6, 0.0)
        if gated
        else WITH_SCALES[RmsNormGrad](width, 1e-6, 1.0, scales=BOTH)
    )
    folded = OF_SUMS[GatedRmsNormGrad](**asdict(plain)) if gated else plain
    results = run_operator(replace(folded, pending=pending), [sums, *others, *rest], backend)
    for result, wanted in zip(results, run_operator(plain, [dy, *others], backend), strict=True):
        assert_close(result, wanted, 0)


def check_scales(plain, kind, scales, inputs, backend):
    expected = run_operator(plain, inputs, backend)
    results = run_operator(kind(**asdict(plain), scales=scales), inputs, backend)
    for result, wanted in zip(results, expected, strict=False):
        assert_close(result, wanted, 0)
    for (_, along), found in zip(scales, results[len(expected) :], strict=True):
        np.testing.assert_array_equal(found, Scales((along,)).reference([results[0].astype("f4")])[0])
