import numpy as np
import pytest

from harness.compare import assert_close
from tests.support.operators import check_gradient, check_operator, normal, on_both_backends
from trainer_compiler.ops.embedding import Embedding, EmbeddingGrad
from trainer_runtime.tensor import NUMPY_DTYPES

VOCAB_SIZE = 301


def shuffled(rng, counts):
    return rng.permutation(np.repeat(np.arange(len(counts)), counts))


TOKENS = {
    "one position": lambda rng: [VOCAB_SIZE - 1],
    "like text": lambda rng: rng.zipf(1.3, 4200) % VOCAB_SIZE,
    "one token throughout": lambda rng: np.full(333, 7),
    # In sorted order these start and end on, before and after the edges of the kernel's chunks of 64.
    "spans around chunks": lambda rng: shuffled(rng, [64, 63, 1, 65, 0, 127, 2, 190, 128]),
}


def test_gradient_rule():
    rng = np.random.default_rng(0)
    check_gradient(Embedding(), [rng.normal(size=(6, 3)), np.array([5, 0, 5, 2, 5], np.int32)])


def test_the_gradient_joins_that_of_a_tied_head():
    rng, tokens = np.random.default_rng(1), np.array([5, 0, 5, 2, 5], np.int32)
    dy, addend = rng.normal(size=(5, 3)), rng.normal(size=(6, 3))
    (result,) = EmbeddingGrad(6).reference([dy, tokens, addend])
    assert_close(result, addend + np.eye(6)[tokens].T @ dy, 1e-15)


@on_both_backends
@pytest.mark.parametrize("width", [24, 1096])
def test_the_lookup_kernel(backend, width):
    rng = np.random.default_rng(width)
    tokens = np.array([VOCAB_SIZE - 1, 0, *rng.integers(VOCAB_SIZE, size=35)], np.int32)
    check_operator(Embedding(), [normal(rng, VOCAB_SIZE, width), tokens], backend, tolerance=0)
    master = rng.standard_normal((VOCAB_SIZE, width), np.float32)
    (rows,) = check_operator(Embedding("bf16"), [master, tokens], backend)
    assert np.array_equal(rows, master.astype(NUMPY_DTYPES["bf16"])[tokens])


@on_both_backends
@pytest.mark.parametrize("case", TOKENS)
def test_the_gradient_kernels(backend, case):
    rng = np.random.default_rng(2)
    tokens = np.array(TOKENS[case](rng), np.int32)
    check_operator(EmbeddingGrad(VOCAB_SIZE), [normal(rng, len(tokens), 24), tokens], backend)


@on_both_backends
def test_the_gradient_kernels_add_to_an_addend(backend):
    rng = np.random.default_rng(3)
    tokens = shuffled(rng, [1, 0, 130, 3]).astype(np.int32)
    inputs = [normal(rng, len(tokens), 1096), tokens, normal(rng, 5, 1096, dtype="f32")]
    check_operator(EmbeddingGrad(5), inputs, backend)
