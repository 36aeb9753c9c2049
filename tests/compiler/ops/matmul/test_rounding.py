"""The weight gradient that rounds its own factors."""

import numpy as np
import pytest

from harness.compare import relative_error
from tests.compiler.ops.matmul.test_scaling import WIDE
from tests.support.operators import check_operator, normal, on_both_backends
from trainer_compiler.ops.matmul.epilogues import StoreWide
from trainer_compiler.ops.matmul.layout import TN
from trainer_compiler.ops.matmul.rounding import RoundingMatmul


@on_both_backends
@pytest.mark.parametrize("add", [False, True])
def test_each_token_of_the_vocabulary_keeps_its_precision_however_unlikely(backend, add):
    rng, sizes = np.random.default_rng(0), np.exp2(-np.arange(272) % 40 - 39.0)
    dlogits, hidden = normal(rng, 144, 272, scale=sizes), normal(rng, 144, 48)
    addend = [normal(rng, 272, 48, dtype="f32", scale=sizes[:, None])] * add
    (out,) = check_operator(
        RoundingMatmul(TN, StoreWide()), [dlogits, hidden, *addend], backend, WIDE[backend]
    )
    exact = dlogits.astype("f8").T @ hidden.astype("f8") + sum(addend)
    assert 0.03 < relative_error(out / sizes[:, None], exact / sizes[:, None]) < 0.045
