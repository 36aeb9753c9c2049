"""The matmuls of an adapter with dropout, and the masks that they draw."""

import numpy as np
import pytest

from tests.support.operators import check_gradient, check_operator, normal, on_both_backends
from trainer_compiler.ops.dropout import DroppedInputGrad, DroppedLinear, DroppedWeightGrad, NextDropoutKeys


def random_keys(rng, tokens):
    return rng.integers(-(2**31), 2**31, tokens).astype(np.int32) | 1


@on_both_backends
@pytest.mark.parametrize(
    ("tokens", "width", "rank"),
    [
        (331, 328, 20),
        pytest.param(70, 1032, 96, marks=pytest.mark.slow),
        pytest.param(130, 72, 264, marks=pytest.mark.slow),
    ],
)
def test_the_matmuls_match_their_references(backend, tokens, width, rank):
    rng = np.random.default_rng(0)
    x, a, dy = normal(rng, tokens, width), normal(rng, rank, width), normal(rng, tokens, rank)
    for keys in random_keys(rng, tokens), np.zeros(tokens, np.int32):
        check_operator(NextDropoutKeys(24 if rank % 8 else 32), [keys], backend)
        check_operator(DroppedLinear(0.3, 2), [x, a, keys], backend)
        check_operator(DroppedInputGrad(0.3, 2), [dy, a, keys], backend)
        check_operator(DroppedWeightGrad(0.3, 2), [x, dy, keys], backend)
    check_operator(
        DroppedWeightGrad(0.3, 2), [x, dy, keys + 5, normal(rng, rank, width, dtype="f32")], backend
    )
    check_operator(DroppedInputGrad(0.3, 2), [dy, a, keys + 5, x], backend)


def test_the_gradient_rule():
    rng = np.random.default_rng(0)
    check_gradient(DroppedLinear(0.3, 1), [normal(rng, 9, 11), normal(rng, 3, 11), random_keys(rng, 9)])


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_have_their_rate_and_are_independent(rate):
    keys, size = random_keys(np.random.default_rng(0), 1024), 1024
    (later,) = NextDropoutKeys().reference([keys])
    mask, of_next_site, of_next_block = (
        DroppedLinear(rate, site).mask(it, size) for site, it in [(0, keys), (1, keys), (0, later)]
    )
    assert np.unique(mask) == pytest.approx([0, 1 / (1 - rate)])
    deviation = np.sqrt(rate * (1 - rate))
    drawn, *others = (((it == 0) - rate) / deviation for it in (mask, of_next_site, of_next_block))
    # Each figure below is a standard normal variable if the draws are independent.
    assert abs(drawn.sum()) / size < 4
    for axis in (0, 1):
        assert np.std(drawn.sum(axis) / np.sqrt(size)) == pytest.approx(1, abs=0.1)
        others += [np.roll(drawn, shift, axis) for shift in (1, 2, 3, 4, 8, 64)]
    assert max(abs((drawn * other).sum()) / size for other in others) < 4
