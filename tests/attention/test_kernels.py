"""Both tiers against the float64 reference, on the emulator and on a GPU."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.support.operators import (
    bf16,
    check_operator,
    documents,
    normal,
    on_both_backends,
    on_the_gpu,
    ragged_documents,
    run_operator,
)
from trainer_compiler.ops.attention import Attention, AttentionGrad
from trainer_compiler.ops.attention_portable import PortableAttentionGrad

RAGGED = (1, 2, 3, 4, 63, 64, 65, 130)
# Both the weights and the results are rounded to bf16, at 1.7e-3 each.
TOLERANCE, LOGSUMEXP_TOLERANCE = 3e-3, 1e-6
on_both_tiers = pytest.mark.parametrize("tier", ["portable", "sm90"])


@dataclass(frozen=True)
class Case:
    head_dim: int
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    dout: np.ndarray
    documents: np.ndarray

    @classmethod
    def random(cls, bounds, head_dim, group, key_heads=1, logit_scale=1.0, seed=0):
        rng, tokens, width = np.random.default_rng(seed), bounds.shape[1], key_heads * head_dim
        q, dout = (normal(rng, tokens, group * width, scale=scale) for scale in (logit_scale, 1.0))
        return cls(head_dim, q, normal(rng, tokens, width), normal(rng, tokens, width), dout, bounds)

    @property
    def inputs(self):
        return [self.q, self.k, self.v, self.documents]

    def check(self, backend, tier, **attributes):
        tolerances = TOLERANCE, LOGSUMEXP_TOLERANCE
        saved = check_operator(Attention(self.head_dim), self.inputs, backend, tolerances, tier=tier)
        backward = AttentionGrad(self.head_dim, **attributes)
        check_operator(backward, [*self.inputs, *saved, self.dout], backend, TOLERANCE, tier=tier)

    def run(self, backend, tier, **attributes):
        """The bits of out, dq, dk and dv."""
        saved = run_operator(Attention(self.head_dim), self.inputs, backend, tier)
        backward = AttentionGrad(self.head_dim, **attributes)
        gradients = run_operator(backward, [*self.inputs, *saved, self.dout], backend, tier)
        return [x.view(np.uint16) for x in (saved[0], *gradients)]


@on_both_backends
@on_both_tiers
@pytest.mark.parametrize(("head_dim", "group", "key_heads"), [(64, 3, 2), (128, 1, 1), (256, 2, 1)])
def test_ragged_documents(backend, tier, head_dim, group, key_heads):
    Case.random(documents(*RAGGED), head_dim, group, key_heads).check(backend, tier)


@on_both_backends
@on_both_tiers
@pytest.mark.parametrize("lengths", [(2,), (129,), (128, 128), (300,), (70, *[1] * 200)], ids=len)
def test_awkward_rows(backend, tier, lengths):
    Case.random(documents(*lengths), 256, group=2).check(backend, tier)


@on_both_backends
@on_both_tiers
def test_large_logits(backend, tier):
    Case.random(documents(*RAGGED), 256, group=2, logit_scale=60.0).check(backend, tier)


@on_both_backends
@on_both_tiers
def test_changing_a_document_leaves_the_others_bit_identical(backend, tier):
    case = Case.random(documents(*RAGGED), 256, group=2)
    inside = case.documents[1] - case.documents[0] == 64
    changes = {n: np.where(inside[:, None], bf16(-9 * getattr(case, n)), getattr(case, n)) for n in "qkv"}
    before, after = case.run(backend, tier), replace(case, **changes).run(backend, tier)
    for one, other in zip(before, after, strict=True):
        assert np.array_equal(one[~inside], other[~inside])
        assert not np.array_equal(one[inside], other[inside])


@on_both_backends
@on_both_tiers
@pytest.mark.parametrize(("head_dim", "group", "key_heads"), [(64, 3, 2), (256, 2, 1)])
def test_results_do_not_depend_on_the_workspace(backend, tier, head_dim, group, key_heads):
    case = Case.random(documents(140, 400, 3), head_dim, group, key_heads)
    roomy, cramped = case.run(backend, tier), case.run(backend, tier, workspace_bytes=0)
    assert all(map(np.array_equal, roomy, cramped))


@on_both_backends
@pytest.mark.parametrize("head_dim", [48])
def test_the_portable_tier_takes_other_head_sizes(backend, head_dim):
    Case.random(documents(3, 150), head_dim, group=2).check(backend, "portable")


@on_both_backends
def test_the_portable_backward_fits_an_a100(backend):
    def on_an_a100(operator, types, target):
        return PortableAttentionGrad(operator, types, replace(target, shared_bytes=163 << 10))

    case = Case.random(documents(3, 150), 256, group=2)
    saved = run_operator(Attention(256), case.inputs, backend, "portable")
    inputs = [*case.inputs, *saved, case.dout]
    check_operator(AttentionGrad(256), inputs, backend, TOLERANCE, implementation=on_an_a100)


@on_the_gpu
@on_both_tiers
@pytest.mark.parametrize(("head_dim", "group", "key_heads"), [(64, 3, 2), (128, 4, 2), (256, 6, 2)])
def test_long_rows_repeat_bit_for_bit_in_any_workspace(backend, tier, head_dim, group, key_heads):
    short = ragged_documents(np.random.default_rng(1), 1200)
    case = Case.random(np.hstack([short, 1200 + documents(1901)]), head_dim, group, key_heads)
    case.check(backend, tier, workspace_bytes=40_000_000)
    first = case.run(backend, tier)
    for workspace_bytes in (0, 40_000_000, 10**9):
        assert all(map(np.array_equal, first, case.run(backend, tier, workspace_bytes=workspace_bytes)))
