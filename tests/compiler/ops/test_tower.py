"""The vision tower's operators: their kernels against their references, at the true widths."""

import numpy as np
import pytest

from harness.lowering import HOPPER, candidates
from tests.support.backends import on_both_tiers
from tests.support.operators import (
    check_gradient,
    check_operator,
    documents,
    normal,
    on_both_backends,
    on_the_gpu,
    type_of,
)
from trainer_compiler.ops.attention.images import ImageAttention
from trainer_compiler.ops.rope import RopeTable
from trainer_compiler.ops.tower.layers import BiasGelu, BiasResidual, LayerNorm
from trainer_compiler.ops.tower.patches import AddPositions, NormalisePixels
from trainer_compiler.ops.tower.placing import BiasScatter, ReplaceRows

WIDTH = 1152
# Two roundings to bf16: of the rotated queries and keys, and of the softmax's weights.
ATTENTION_TOLERANCE = 6e-3


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def attention_inputs(rng, lengths, heads, head_dim):
    patches, width = sum(lengths), 3 * heads * head_dim
    angles = rng.uniform(0, 7, (patches, head_dim // 2))
    table = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    return [normal(rng, patches, width), normal(rng, width, scale=0.5), table, documents(*lengths)]


@on_both_backends
def test_normalised_pixels(backend, rng):
    pixels = rng.integers(256, size=(13, 768), dtype=np.uint8)
    check_operator(NormalisePixels(2, "bf16"), [pixels, normal(rng, 3, 256, dtype="f32")], backend)


@on_both_backends
def test_positions_are_sampled_up_to_the_tables_edges(backend, rng):
    grids = (1, 1), (2, 6), (11, 3)
    coordinates = np.hstack([np.indices(grid).reshape(2, -1) for grid in grids]).astype(np.int32)
    extents = np.repeat(np.int32(grids).T, np.prod(grids, axis=1), axis=1)
    x, bias, table = normal(rng, extents.shape[1], WIDTH), normal(rng, WIDTH), normal(rng, 25, WIDTH)
    check_operator(AddPositions(), [x, bias, table, coordinates, extents], backend)


@on_both_backends
@pytest.mark.parametrize(("width", "joined"), [(WIDTH, 1), (200, 4)])
def test_layer_norm_far_from_zero(backend, rng, width, joined):
    x = normal(rng, 36, width) + normal(rng, 36, 1, scale=20)
    check_operator(LayerNorm(1e-6, joined), [x, normal(rng, width), normal(rng, width)], backend)


@on_both_backends
@pytest.mark.parametrize(("width", "by_tanh"), [(4304, True), (4608, False)])
def test_gelu(backend, rng, width, by_tanh):
    inputs = [normal(rng, 9, width, scale=3), normal(rng, width)]
    inputs[0][0, :2] = -1e20, -60
    (out,) = check_operator(BiasGelu(by_tanh), inputs, backend)
    # The two forms differ by less than bf16's rounding, except where the result is tiny.
    (expected,) = BiasGelu(by_tanh).reference([it.astype(np.float64) for it in inputs])
    tail = (expected > -0.02) & (expected < -1e-3)
    np.testing.assert_allclose(out[tail].astype(np.float64), expected[tail], rtol=5e-3)


@on_both_backends
def test_residual(backend, rng):
    x, residual = normal(rng, 2, 37, WIDTH)
    check_operator(BiasResidual(), [x, normal(rng, WIDTH), residual], backend)


@on_both_backends
def test_placing(backend, rng):
    x, bias, rows = normal(rng, 21, 5120), normal(rng, 5120), normal(rng, 33, 5120)
    places = np.where(rng.random(21) < 0.3, -1, rng.permutation(33)[:21]).astype(np.int32)
    check_operator(BiasScatter(), [x, bias, places, rows], backend)
    chosen = np.int32(places >= 0)
    check_operator(ReplaceRows(), [x, chosen, rows[:21]], backend, tolerance=0)
    check_operator(ReplaceRows(), [x, chosen], backend, tolerance=0)


def test_replaced_rows_get_no_gradient(rng):
    x, others = rng.normal(size=(2, 5, 3))
    check_gradient(ReplaceRows(), [x, np.int32([0, 1, 1, 0, 1]), others], constants=[2])


@on_both_backends
def test_a_rope_table_of_several_axes(backend, rng):
    table = RopeTable((1.0, 0.5, 0.1, 0.01), axes=(0, 1, 2, 0))
    check_operator(table, [rng.integers(1000, size=(3, 77), dtype=np.int32)], backend)


# Images that end within a tile, on its edge and tiles later, and then padding up to a ragged end.
@on_both_backends
@on_both_tiers
@pytest.mark.parametrize("head_dim", [72, pytest.param(64, marks=pytest.mark.slow)])
def test_attention(backend, rng, tier, head_dim):
    inputs = attention_inputs(rng, [12, 116, 4, 280, *[1] * 8], 2, head_dim)
    check_operator(ImageAttention(head_dim), inputs, backend, ATTENTION_TOLERANCE, tier=tier)


@on_the_gpu
@on_both_tiers
@pytest.mark.parametrize("head_dim", [72, 64])
def test_attention_within_photographs(backend, rng, tier, head_dim):
    inputs = attention_inputs(rng, [1900, 4096, 60, *[1] * 200], 3, head_dim)
    check_operator(ImageAttention(head_dim), inputs, backend, ATTENTION_TOLERANCE, tier=tier)


def test_no_kernel_takes_heads_that_are_not_whole_vectors(rng):
    types = [type_of(it) for it in attention_inputs(rng, [8], 2, 12)]
    assert not candidates(ImageAttention(12), types, HOPPER)
