"""The backward kernels of frozen norms, convolutions and gates, which leave out their weights' gradients."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.backends import on_both_tiers
from tests.support.delta_rule import random_inputs
from tests.support.operators import check_operator, documents, normal, on_both_backends, run_operator
from trainer_compiler.ops.delta.convolution import ConvSiluGrad
from trainer_compiler.ops.delta.gates import DeltaGatesGrad
from trainer_compiler.ops.delta.rule import DeltaRuleGrad
from trainer_compiler.ops.fp8.norms import WITH_SCALES
from trainer_compiler.ops.norm import GatedRmsNormGrad, RmsNormGrad
from trainer_compiler.ops.rope import NormRopeGrad

ROW, NORM = documents(1, 65, 200, 3), (128, 1e-6, 1.0)
TOKENS = ROW.shape[1]


def cases():
    rng = np.random.default_rng(0)
    (dy, x, z), w = normal(rng, 3, TOKENS, 3 * 128), normal(rng, 128)
    dgates = normal(rng, 2, TOKENS, 3, dtype="f32")
    return {
        "norm": (RmsNormGrad(*NORM), [dy, x, w]),
        "norm with scales": (WITH_SCALES[RmsNormGrad](*NORM, scales=((0, "rows"),)), [dy, x, w, z]),
        "gated norm": (GatedRmsNormGrad(*NORM), [dy, x, w, z]),
        "norm and rotation": (NormRopeGrad(*NORM), [dy, x, w, normal(rng, TOKENS, 64, dtype="f32")]),
        "convolution": (ConvSiluGrad(), [x, normal(rng, 3 * 128, 4), ROW, dy]),
        "gates": (DeltaGatesGrad(), [normal(rng, TOKENS, 6), *normal(rng, 2, 3), *dgates]),
    }


@on_both_backends
@pytest.mark.parametrize("case", cases())
def test_the_other_results_match_the_reference(backend, case):
    operator, inputs = cases()[case]
    outputs = check_operator(replace(operator, frozen=True), inputs, backend)
    assert len(outputs) == len(run_operator(operator, inputs, backend)) - len(operator.weight_gradients)


@on_both_backends
@on_both_tiers
def test_the_delta_rule_keeps_the_bits_of_its_other_results(backend, tier):
    rng, operands = np.random.default_rng(0), random_inputs(documents(1, 70), 1, 2)
    operands["beta"], operands["g"] = normal(rng, 2, 71, 2)
    inputs = [*operands.values(), *normal(rng, 2, 2)]
    whole, frozen = (
        run_operator(DeltaRuleGrad(128, 128, frozen=it), inputs, backend, tier) for it in (False, True)
    )
    assert [it.tobytes() for it in frozen] == [it.tobytes() for it in whole[:5]]
