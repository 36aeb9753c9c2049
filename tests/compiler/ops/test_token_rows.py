"""Trained rows in a frozen embedding or head."""

import numpy as np

from tests.support.operators import check_gradient, check_operator, normal, on_both_backends
from trainer_compiler.ops.token_rows import OneHot, RowChanges, WithTrainedRows


@on_both_backends
def test_token_rows(backend):
    rng = np.random.default_rng(0)
    ids, tokens = np.array([9, 2, 4], np.int32), rng.integers(0, 11, 37).astype(np.int32)
    rows, table, x = (normal(rng, count, 264) for count in (3, 11, 37))
    check_operator(OneHot("bf16", 11), [ids], backend)
    check_operator(OneHot("bf16", 37), [ids, tokens], backend)
    check_operator(RowChanges(), [rows, ids, table], backend)
    check_operator(WithTrainedRows(), [rows, ids, x, tokens], backend)
    check_gradient(RowChanges(), [rows, ids, table], constants=[2])
    check_gradient(WithTrainedRows(), [rows, ids, x, tokens], constants=[2])
