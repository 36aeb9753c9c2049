"""Scales and E4M3 copies. Kernels must give the very bits of their references."""

import numpy as np
import pytest

from harness.settings import settings
from tests.support.operators import bf16, check_operator, normal, on_both_backends, run_operator
from trainer_compiler.ops.fp8.quantise import Quantise, Transpose
from trainer_compiler.ops.fp8.scales import Scales, scale_for
from trainer_compiler.ops.fp8.weights import QuantiseShard, ShardScale
from trainer_compiler.ops.routing.fp8_dispatch import DispatchQuantise, DispatchScales
from trainer_runtime.tensor import NUMPY_DTYPES

WAYS = [("rows", "columns"), ("rows",), ("columns",)]
RANK_1 = np.array([1], np.int32)


def uneven(rows, columns):
    """Rows and columns of very different sizes, with an all-zero row and column and a huge outlier."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)) * np.exp(4 * rng.standard_normal((rows, 1)))
    x *= np.exp(2 * rng.standard_normal(columns))
    x[3], x[:, 5], x[-1, -1] = 0, 0, -3e38
    return bf16(x)


def test_a_scale_is_the_least_power_of_two_that_fits():
    magnitudes = np.array([448, 449, 224, 225, 1, 0, 1e-45, 3.4e38, np.inf, np.nan], np.float32)
    expected = [1, 2, 0.5, 1, 2**-8, 2**-126, 2**-126, 2**120, np.nan, np.nan]
    np.testing.assert_array_equal(scale_for(magnitudes), np.array(expected, np.float32))


@on_both_backends
@pytest.mark.parametrize("along", WAYS)
@pytest.mark.parametrize("shape", [(16, 16), (1040, 1296)])
def test_scales_and_copies(backend, along, shape):
    x = uneven(*shape)
    scales = run_operator(Scales(along), [x], backend)
    for found, expected in zip(scales, Scales(along).reference([x.astype("f4")]), strict=True):
        np.testing.assert_array_equal(found, expected)
    copies = check_operator(Quantise(along), [x, *scales], backend)
    for copy in copies:
        largest = np.abs(copy.astype("f4")).max(axis=1)
        assert np.all((largest == 0) | (largest >= 224)) and np.sum(largest == 0) == 1


@on_both_backends
def test_scales_of_every_bf16_value(backend):
    x = np.zeros((4096, 16), NUMPY_DTYPES["bf16"])
    for column, values in enumerate(np.arange(2**16, dtype=np.uint16).view(x.dtype).reshape(16, -1)):
        if column in (0, 3, 7, 15):  # the smallest, those around 1, and the largest with infinities and NaNs
            x[:, 0] = values
            (scales,) = run_operator(Scales(("rows",)), [x], backend)
            with np.errstate(invalid="ignore"):
                np.testing.assert_array_equal(scales, scale_for(np.abs(values.astype("f4"))))


@on_both_backends
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_makes_its_scales_nan(backend, value):
    x = uneven(48, 32)
    x[17, 9] = value
    of_rows, of_columns = run_operator(Scales(WAYS[0]), [x], backend)
    assert [np.flatnonzero(np.isnan(scales)).tolist() for scales in (of_rows, of_columns)] == [[17], [9]]


@on_both_backends
def test_copies_of_more_tiles_than_a_band_holds(backend):
    x = uneven(2192, 16)
    (plain, _) = check_operator(Quantise(WAYS[0]), [x, *Scales(WAYS[0]).reference([x.astype("f4")])], backend)
    check_operator(Transpose(), [plain], backend)
    check_operator(Transpose(), [plain.reshape(16, -1)], backend)
    (stack,) = check_operator(Transpose(3), [plain[:864].reshape(3 * 48, 96)], backend)
    assert stack[96:192].tobytes() == plain[288:576].reshape(48, 96).T.tobytes()


@on_both_backends
def test_scales_and_copies_of_dispatched_rows(backend):
    x, sources = uneven(48, 400), np.random.default_rng(0).integers(-9, 48, 272, np.int32).clip(-1)
    of_rows, of_columns = Scales(("rows", "columns")).reference([x.astype("f4")])
    check_operator(DispatchScales(), [of_rows, sources], backend, 0)
    check_operator(DispatchQuantise(), [x, of_columns, sources], backend)


def quantised(shard, rank=0, ranks=1, step=3, seed=42, salt=7, run=None):
    scales = np.full(ranks, 2.0**-12, np.float32)
    inputs = [shard, np.array([rank], np.int32), scales, settings(step=step), np.array([seed], np.int64)]
    operator = QuantiseShard(ranks, salt)
    slots, scale = run(operator, inputs) if run else operator.reference(inputs)
    return slots.reshape(ranks, -1)[rank].astype("f4") * scale


@on_both_backends
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_shard_kernels(backend, dtype):
    shard = normal(np.random.default_rng(0), 140_016, dtype=dtype, scale=0.02)
    shard[::7] *= 1e-4
    check_operator(ShardScale(3), [shard, RANK_1], backend)
    draw = {"rank": 1, "ranks": 3, "seed": 2**40 + 5, "salt": 2**32 - 3}
    on_device = quantised(shard, **draw, run=lambda *arguments: run_operator(*arguments, backend))
    np.testing.assert_array_equal(on_device, quantised(shard, **draw))


@on_both_backends
@pytest.mark.parametrize(("ranks", "experts"), [(1, 3), (2, 5), (3, 2)])
def test_each_expert_has_its_own_scale_however_shards_cut_it(backend, ranks, experts):
    size, draw = 8208, [settings(step=3), np.array([42], np.int64)]
    stack = (
        normal(np.random.default_rng(0), experts, size, dtype="f32") * np.logspace(0, -8, experts)[:, None]
    )
    shards = np.split(np.pad(stack.ravel(), (0, -stack.size % (128 * ranks))).astype("f4"), ranks)
    own = [[shard, np.int32([rank])] for rank, shard in enumerate(shards)]
    spans = {"experts": experts, "expert_size": size}
    gathered = sum(check_operator(ShardScale(ranks, **spans), it, backend, 0)[0] for it in own)
    results = [run_operator(QuantiseShard(ranks, 7, **spans), [*it, gathered, *draw], backend) for it in own]
    copy = np.concatenate([slots.reshape(ranks, -1)[rank] for rank, (slots, _) in enumerate(results)])
    assert not copy[stack.size :].any()
    for index, expert in enumerate(stack.astype("f4")):
        alone = [expert, RANK_1]
        values, scale = QuantiseShard(1, 7).reference([*alone, *ShardScale(1).reference(alone), *draw])
        np.testing.assert_array_equal(copy[index * size :][:size].astype("f4"), values)
        assert all(scales[index] == scale for _, scales in results)


def test_weights_are_rounded_to_nearest_on_a_grid_that_favours_no_value():
    shard = np.random.default_rng(0).uniform(0.001, 448 * 2.0**-12, 4096).astype(np.float32)
    errors = np.array([quantised(shard, step=step) for step in range(1, 1601)]) / shard - 1
    assert np.abs(errors).max() <= 1 / 16 and errors.std() < 0.03  # stochastic rounding has 0.037
    # The mean of 1,600 independent draws has a deviation of 0.0007.
    assert np.abs(errors.mean(axis=0)).max() < 0.003


def test_the_rounding_depends_on_seed_step_and_group_but_not_on_ranks():
    shard = np.random.default_rng(0).normal(0, 0.02, 4096).astype(np.float32)
    whole = quantised(shard)
    parts = [quantised(part, rank, ranks=4) for rank, part in enumerate(np.split(shard, 4))]
    assert np.array_equal(np.concatenate(parts), whole)
    for change in ({"step": 4}, {"seed": 43}, {"seed": 42 + 2**32}, {"salt": 8}):
        assert np.mean(quantised(shard, **change) != whole) > 0.99
