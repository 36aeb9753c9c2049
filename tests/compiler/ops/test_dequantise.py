import numpy as np
import pytest

from tests.support.operators import check_operator, on_both_backends
from trainer_compiler.ops.dequantise import Dequantise
from trainer_compiler.ops.fp8.requantise import Requantise
from trainer_runtime.program import SETTINGS
from trainer_runtime.tensor import NUMPY_DTYPES


def stored_matrix(height, width, block_height):
    """Every finite E4M3 value, the scales, and the products."""
    rng = np.random.default_rng(width)
    finite = np.setdiff1d(np.arange(256, dtype=np.uint8), [0x7F, 0xFF])
    values = rng.permutation(np.resize(finite, height * width)).view(NUMPY_DTYPES["e4m3"]).reshape(height, -1)
    scales = rng.uniform(1e-5, 1e-3, (height // block_height, -(-width // 128))).astype(np.float32)
    factors = np.kron(scales, np.ones((block_height, 128), np.float32))[:, :width]
    return values, scales, values.astype(np.float32) * factors


@on_both_backends
@pytest.mark.parametrize("shape", [(256, 384, 128), (42, 200, 6)])
def test_every_value_is_widened_exactly(backend, shape):
    values, scales, exact = stored_matrix(*shape)
    (result,) = check_operator(Dequantise("bf16"), [values, scales], backend)
    assert result.tobytes() == exact.astype(result.dtype).tobytes()


@on_both_backends
@pytest.mark.parametrize(("shape", "experts"), [((256, 384, 128), 1), ((48, 208, 4), 3)])
def test_a_copy_under_one_scale_is_near_and_differs_from_step_to_step(backend, shape, experts):
    (values, scales, exact), found = stored_matrix(*shape), set()
    scales[-1] *= 64
    exact[-shape[2] :] *= 64
    for step in (1, 2):
        draw = np.full(len(SETTINGS), step, np.float64), np.array([7], np.int64)
        copy, scale = check_operator(Requantise(experts, salt=5), [values, scales, *draw], backend)
        ours, wanted = (
            copy.astype(np.float32).reshape(experts, -1) * scale[:, None],
            exact.reshape(experts, -1),
        )
        assert (abs(ours - wanted) <= abs(wanted) / 16 + scale[:, None] / 1024).all()
        assert (scale < 8 * scales.reshape(experts, -1).max(axis=1)).all()
        found.add(scale[0])
    assert len(found) == 2
