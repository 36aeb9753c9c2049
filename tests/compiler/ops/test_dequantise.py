import numpy as np
import pytest

from tests.support.operators import check_operator, on_both_backends
from trainer_compiler.ops.dequantise import Dequantise
from trainer_runtime.tensor import NUMPY_DTYPES


@on_both_backends
@pytest.mark.parametrize(("height", "width", "block_height"), [(256, 384, 128), (42, 200, 6)])
def test_every_value_is_widened_exactly(backend, height, width, block_height):
    rng = np.random.default_rng(width)
    finite = np.setdiff1d(np.arange(256, dtype=np.uint8), [0x7F, 0xFF])
    values = rng.permutation(np.resize(finite, height * width)).view(NUMPY_DTYPES["e4m3"]).reshape(height, -1)
    scales = rng.uniform(1e-5, 1e-3, (height // block_height, -(-width // 128))).astype(np.float32)
    (result,) = check_operator(Dequantise("bf16"), [values, scales], backend)
    factors = np.kron(scales, np.ones((block_height, 128), np.float32))[:, :width]
    assert result.tobytes() == (values.astype(np.float32) * factors).astype(result.dtype).tobytes()
