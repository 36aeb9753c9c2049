import numpy as np
import pytest

from harness.compare import assert_close
from harness.settings import DEFAULTS, settings
from tests.support.operators import bf16, check_operator, normal, on_both_backends, run_operator
from trainer_compiler.ops.movement.transfers import Clear
from trainer_compiler.ops.optimizer import BLOCK, AdamW, CastShard, Commit, CommitApart, Sum

SHARD = 17 * 64


def f32(*values):
    return np.array(values, np.float32)


def rank(index):
    return np.array([index], np.int32)


def coefficients(totals=(1, 4), **changes):
    return Commit().reference([f32(*totals), settings(**changes)])[1]


def random_state():
    """Master weights, both moments and a gradient."""
    master, first, second, gradient = normal(np.random.default_rng(0), 4, SHARD, dtype="f32")
    return [master, first, second**2, gradient]


@pytest.mark.parametrize("max_grad_norm", [0, 1.5, 1e4])
def test_two_ranks_clip_and_update_as_torch_does(max_grad_norm):
    torch = pytest.importorskip("torch")
    rng, size, decayed = np.random.default_rng(1), BLOCK + 64, 2 * BLOCK + 100
    start = normal(rng, 2 * size, dtype="f32")
    theirs = [torch.tensor(part, requires_grad=True) for part in np.split(start, [decayed])]
    optimizer = torch.optim.AdamW(
        [{"params": theirs[:1]}, {"params": theirs[1:], "weight_decay": 0}],
        lr=DEFAULTS["learning_rate"],
        betas=(DEFAULTS["adam_beta1"], DEFAULTS["adam_beta2"]),
        eps=DEFAULTS["adam_epsilon"],
        weight_decay=DEFAULTS["weight_decay"],
    )
    ours = [[shard, np.zeros_like(shard), np.zeros_like(shard)] for shard in np.split(start, 2)]
    for step in 1, 2, 3:
        gradient = normal(rng, 2 * size, dtype="f32", scale=step)
        for parameter, part in zip(theirs, np.split(gradient, [decayed]), strict=True):
            parameter.grad = torch.tensor(part)
        norm = torch.nn.utils.clip_grad_norm_(theirs, max_grad_norm or np.inf)
        optimizer.step()

        totals = f32(21, *Sum(squares=True).reference([gradient])[0])
        outcome, decision = Commit().reference([totals, settings(step=step, max_grad_norm=max_grad_norm)])
        assert_close(outcome, [21 / DEFAULTS["num_targets"], norm, 1], 1e-5)
        for index, shard in enumerate(np.split(gradient, 2)):
            ours[index] = AdamW(decayed).reference([*ours[index], shard, decision, rank(index)])
    moved = np.concatenate([state[0] for state in ours]) - start
    assert_close(moved, torch.cat(theirs).detach().numpy() - start, 1e-5)


@on_both_backends
@pytest.mark.parametrize("changes", [{}, {"max_grad_norm": 0}, {"max_grad_norm": 9, "step": 100_000}])
def test_the_commit_kernel(backend, changes):
    inputs = [f32(21, 4), settings(**changes)]
    for actual, expected in zip(
        run_operator(Commit(), inputs, backend), Commit().reference(inputs), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=2e-7)


@on_both_backends
def test_a_block_apart_follows_its_mean_gradient_and_skips_with_the_model(backend):
    def decide(totals, of_model):
        inputs = [f32(*totals), settings(), of_model]
        results = run_operator(CommitApart(), inputs, backend)
        for actual, expected in zip(results, CommitApart().reference(inputs), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=2e-7)
        return results

    outcome, decision = decide((24, 16 * 8**2, 8), coefficients())
    of_mean = coefficients((1, 16))
    assert outcome.tolist() == [3, 4, 1]
    np.testing.assert_allclose(decision, [1, of_mean[1] / 8, *of_mean[2:]], rtol=2e-7)
    for totals in [(np.nan, 4, 8), (1, np.inf, 8), (0, 0, 0)]:
        assert not decide(totals, coefficients())[1].any()
    assert not decide((24, 4, 8), coefficients((np.nan, 4)))[1].any()


@on_both_backends
@pytest.mark.parametrize(
    ("totals", "num_targets"),
    [((np.nan, 4), 7), ((np.inf, 4), 7), ((1, np.nan), 7), ((1, np.inf), 7), ((0, 0), 0)],
)
def test_a_broken_or_empty_update_changes_nothing(backend, totals, num_targets):
    inputs = [f32(*totals), settings(num_targets=num_targets)]
    outcome, decision = run_operator(Commit(), inputs, backend)
    assert outcome[2] == 0
    np.testing.assert_equal([outcome, decision], list(Commit().reference(inputs)))
    state = [*random_state()[:3], np.full(SHARD, np.nan, np.float32), decision, rank(0)]
    np.testing.assert_array_equal(run_operator(AdamW(SHARD), state, backend), state[:3])
    np.testing.assert_array_equal(AdamW(SHARD).reference(state), state[:3])


@on_both_backends
@pytest.mark.parametrize("index", [0, 1, 2])
def test_the_adamw_kernel_decays_only_the_start_of_the_group(backend, index):
    inputs = [*random_state(), coefficients(), rank(index)]
    check_operator(AdamW(decayed=SHARD + 501), inputs, backend, tolerance=2e-7)


@on_both_backends
def test_padding_stays_zero_without_an_epsilon(backend):
    inputs = [*np.zeros((4, 64), np.float32), coefficients(adam_epsilon=0), rank(0)]
    assert not np.any(run_operator(AdamW(32), inputs, backend))
    assert not np.any(AdamW(32).reference(inputs))


@on_both_backends
@pytest.mark.parametrize("squares", [False, True])
@pytest.mark.parametrize("size", [1, 12_345])
def test_the_sum_kernels(backend, squares, size):
    x = 1 + normal(np.random.default_rng(size), size, dtype="f32")
    (total,) = check_operator(Sum(squares), [x, *([f32(1000)] if squares else [])], backend, tolerance=2e-7)
    assert_close(total, [1000 + np.square(x, dtype=float).sum() if squares else x.sum(dtype=float)], 2e-7)


@on_both_backends
def test_a_cast_fills_the_slot_of_its_rank_alone(backend):
    inputs = [random_state()[0], rank(1)]
    expected = np.full((3, SHARD), np.nan, np.float32)
    expected[1] = bf16(inputs[0])
    for slots in run_operator(CastShard("bf16", 3), inputs, backend), CastShard("bf16", 3).reference(inputs):
        np.testing.assert_array_equal(bf16(slots[0]).astype(np.float32), expected.reshape(-1))


@on_both_backends
def test_clearing_forgets_even_nan(backend):
    (cleared,) = check_operator(Clear(), [f32(1, np.nan, np.inf)], backend)
    assert cleared.tolist() == [0, 0, 0]
