"""The delta rule's scans of a row in segments, against the token-by-token recurrence in float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from harness.compare import assert_close
from harness.lowering import HOPPER, candidates
from tests.compiler.ops.delta.test_delta_rule import backward_types, check, slow_on_the_gpu
from tests.support.backends import on_both_tiers
from tests.support.delta_rule import (
    RESULTS,
    TOLERANCE,
    assert_same_bits,
    random_inputs,
    recurrence,
    run_kernels,
    with_document_changed,
)
from tests.support.operators import documents, on_both_backends, run_operator
from trainer_compiler.ops.delta import kernels
from trainer_compiler.ops.delta.rule import DeltaRuleGrad

LENGTH = 2 * 64  # of a segment
# Five segments, the last of one short chunk. The first document spans three edges.
ONE_LONG = (3 * LENGTH + 40, 100)
AT_THE_EDGES = (LENGTH, LENGTH - 1, LENGTH + 2, 2, LENGTH + 30)


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(kernels, "_SHORTEST_SEGMENT", LENGTH // 64)


def run_in_segments(operator, arrays, backend, tier, shared_bytes=HOPPER.shared_bytes, **attributes):
    def make(operator, types, target):
        chosen = candidates(
            operator, types, replace(target, multiprocessors=132, shared_bytes=shared_bytes), tier
        )[0]
        assert chosen.segments == 5
        return chosen

    return run_operator(
        replace(operator, in_segments=True, **attributes), arrays, backend, implementation=make
    )


def slowly_forgetting(lengths, *sizes):
    """Much of a state outlasts a segment, so that a wrong transition shows."""
    inputs = random_inputs(documents(*lengths), *sizes)
    inputs["g"] *= 0.1
    inputs["beta"] *= 0.5
    return inputs


@on_both_backends
@on_both_tiers
@pytest.mark.parametrize("lengths", [ONE_LONG, AT_THE_EDGES], ids=["one long", "at the edges"])
def test_documents(short_segments, backend, tier, lengths):
    check(slowly_forgetting(lengths), backend, tier, runner=run_in_segments)


@pytest.mark.slow
@slow_on_the_gpu
@pytest.mark.parametrize(("tier", "sizes"), [("portable", (64, 128)), ("sm90", (128, 64))], ids=str)
def test_other_head_sizes(short_segments, backend, tier, sizes):
    check(slowly_forgetting(ONE_LONG, 2, 2, *sizes), backend, tier, sizes, runner=run_in_segments)


@on_both_backends
def test_one_token_over_and_over_loses_no_more_than_in_one_scan(short_segments, backend):
    inputs = random_inputs(documents(sum(ONE_LONG)))
    for name in "q", "k", "v":
        inputs[name][:] = inputs[name][0]
    inputs["g"][:], inputs["beta"][:] = (-1e-6, -0.02), (1, 0.5)
    expected, whole = recurrence(**inputs), run_kernels(inputs, backend, "sm90")
    for name, actual in run_kernels(inputs, backend, "sm90", runner=run_in_segments).items():
        error = np.linalg.norm(whole[name] - expected[name]) / np.linalg.norm(expected[name])
        assert_close(actual, expected[name], max(1.5 * error, TOLERANCE), name)


@on_both_backends
def test_a_document_leaves_the_others_bits_alone(short_segments, backend):
    inputs = slowly_forgetting((150, 200, 174))
    other_inputs, others = with_document_changed(inputs, 1)
    before, after = (
        run_kernels(it, backend, "sm90", runner=run_in_segments) for it in (inputs, other_inputs)
    )
    for name in RESULTS:
        assert np.array_equal(before[name][others], after[name][others]), name
        assert not np.array_equal(before[name], after[name]), name


@pytest.mark.slow
@slow_on_the_gpu
@pytest.mark.parametrize(("tier", "shared_bytes"), [("sm90", 163 << 10), ("portable", 99 << 10)])
def test_the_bits_do_not_depend_on_the_memory(short_segments, backend, tier, shared_bytes):
    again = partial(run_kernels, slowly_forgetting(ONE_LONG, 2, 6), backend, tier)
    in_little = partial(run_in_segments, shared_bytes=shared_bytes, workspace_bytes=0)
    assert_same_bits(again(runner=run_in_segments), again(runner=in_little))


@pytest.mark.parametrize(
    ("tokens", "value_heads", "allowed", "segments"),
    [(262144, 6, True, 22), (262144, 6, False, 1), (65536, 24, True, 1), (2048, 6, True, 1)],
)
def test_only_a_long_row_of_few_heads_is_cut(tokens, value_heads, allowed, segments):
    types = backward_types(tokens, value_heads // 3, value_heads)
    assert {
        it.segments for it in candidates(DeltaRuleGrad(128, 128, in_segments=allowed), types, HOPPER)
    } == {segments}
