"""A matmul for each group of tokens."""

from dataclasses import replace
from itertools import cycle, pairwise

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.compare import assert_close
from tests.compiler.ops.matmul.test_scaling import TWICE_ROUNDED, WIDE, assert_scales_are_those_of
from tests.compiler.ops.routing.test_routing import logits_for
from tests.support.operators import (
    bf16,
    check_gradient,
    check_operator,
    compare_output,
    normal,
    on_both_backends,
    run_operator,
)
from trainer_compiler.ir import Builder, Type
from trainer_compiler.ops.fp8.quantise import Quantise
from trainer_compiler.ops.fp8.scales import Scales
from trainer_compiler.ops.matmul.epilogues import StoreWide, Swiglu, SwigluGrad
from trainer_compiler.ops.matmul.grouping import Grouping
from trainer_compiler.ops.matmul.layout import NN, NT, TN
from trainer_compiler.ops.matmul.low_rank import LowRank
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.portable import PortableGroupedMatmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.ops.routing.route import ROW_MULTIPLE, Route
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.spec import load_model, make_job
from trainer_runtime.tensor import NUMPY_DTYPES


def test_each_group_has_its_own_weight_scale_and_adapter():
    rng, offsets = np.random.default_rng(0), np.int32([0, 2, 2, 7])
    x, thin, row_scales = rng.normal(size=(9, 5)), rng.normal(size=(9, 2)), np.exp2(rng.integers(3, size=9))
    weights, adapters, scales = rng.normal(size=(3, 4, 5)), rng.normal(size=(3, 4, 2)), np.array([1, 2, 4.0])
    operator = Matmul(NT, Swiglu(True), Scaling(), LowRank(NT), Grouping(3, 1))
    stacks = weights.reshape(-1, 5), row_scales, scales, thin, adapters.reshape(-1, 2)
    _, gate_up = operator.reference([x, *stacks, offsets])
    for group, (start, end) in enumerate(pairwise(offsets)):
        base = x @ weights[group].T * row_scales[:, None] * scales[group]
        np.testing.assert_allclose(gate_up[start:end], (base + thin @ adapters[group].T)[start:end], 2**-8)
    assert gate_up.shape == (9, 4)


def test_gradients_with_an_empty_group():
    rng = np.random.default_rng(0)
    inputs = [normal(rng, 7, 5), normal(rng, 3 * 4, 5), np.int32([0, 2, 2, 7])]
    check_gradient(Matmul(grouping=Grouping(3, 1)), inputs)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_b200s_experts_are_priced_at_the_portable_kernels_rate(precision):
    cost = CostModel(make_job(load_model("qwen3.6-35b-a3b"), "8xB200", precision=precision))
    builder, fp8 = Builder(), precision == "fp8"
    types = [Type("e4m3" if fp8 else "bf16", (rows, 2048)) for rows in (65536, 8 * 1024)]
    types += [Type("f32", (65536,)), Type("f32", (8,))] * fp8 + [Type("i32", (9,))]
    operator = Matmul(scaling=Scaling() if fp8 else None, grouping=Grouping(8, 128))
    builder(operator, *(builder.input(str(index), it) for index, it in enumerate(types)))
    rate = cost.job.hardware.kernel_rates["matmul.portable"].value
    assert operator.flops(types) / cost.seconds(builder.nodes[0]) == pytest.approx(rate, rel=0.1)


def experts(backend):
    """Groups that end both within a tile of two blocks and between tiles, with padding and spare room."""
    blocks = [1, 2, 1, 3, 9, 2, 1] if backend == "gpu" else [1, 2, 1]
    offsets = 128 * np.cumsum([0, *blocks], dtype=np.int32)
    is_token = np.zeros(offsets[-1] + 384, bool)
    for start, end in pairwise(offsets[1:]):  # the first group is all padding
        is_token[start : end - 5] = True
    rng = np.random.default_rng(0)

    def rows(width):
        return normal(rng, len(is_token), width) * bf16(is_token[:, None])

    def stack(height, width):
        return normal(rng, len(blocks) * height, width, scale=0.1)

    return Grouping(len(blocks), 128), offsets, rows, stack


@on_both_backends
@pytest.mark.parametrize("tier", ["portable", "sm90"])
def test_the_kernels_in_each_layout(backend, tier):
    grouping, offsets, rows, stack = experts(backend)
    x, dy, weights = rows(72), rows(256), stack(256, 72)
    for operator, factors in [
        (Matmul(NT, grouping=grouping), (x, weights)),
        (Matmul(NN, grouping=grouping), (dy, weights)),
        (Matmul(TN, StoreWide(), grouping=replace(grouping, along="depth")), (dy, x)),
    ]:
        (out,) = check_operator(operator, [*factors, offsets], backend, tier=tier)
    last = slice(offsets[-2], None)
    assert_close(out[-256:], dy[last].astype("f8").T @ x[last].astype("f8"), 1e-5)


def sources_of(offsets, rows, tokens):
    """Groups with no token, with a last step of padding alone, and with one row of padding."""
    rng, sources = np.random.default_rng(1), np.full(rows, -1, np.int32)
    for (start, end), padding in zip(pairwise(offsets[1:]), cycle([70, 1, 0, 127]), strict=False):
        sources[start : end - padding] = rng.integers(tokens, size=end - padding - start)
    return sources


def test_a_gathered_factor_is_its_dispatched_rows():
    rng, offsets, sources = np.random.default_rng(0), np.int32([0, 2, 5]), np.int32([2, -1, 0, 2, -1, -1])
    x, dy, weights = rng.normal(size=(3, 4)), rng.normal(size=(6, 7)), rng.normal(size=(14, 4))
    rows, over_tokens = x[sources] * (sources >= 0)[:, None], Grouping(2, 1, "depth")
    for plain, name, factors, gathered in [
        (Matmul(grouping=Grouping(2, 1)), "a", (rows, weights), (x, weights)),
        (Matmul(TN, StoreWide(), grouping=over_tokens), "a", (rows, dy), (x, dy)),
        (Matmul(TN, StoreWide(), grouping=over_tokens), "b", (dy, rows), (dy, x)),
    ]:
        operator = replace(plain, grouping=replace(plain.grouping, gathered=name))
        expected = plain.reference([*factors, offsets])
        np.testing.assert_array_equal(operator.reference([*gathered, offsets, sources]), expected)


@on_both_backends
@pytest.mark.parametrize("tier", ["portable", "sm90"])
@pytest.mark.parametrize("form", ["forward", "adapted", "e4m3", "of_a", "of_b"])
def test_the_kernels_gather_tokens(backend, tier, form):
    grouping, offsets, rows, stack = experts(backend)
    rng, dy = np.random.default_rng(2), rows(256)
    x, routing = normal(rng, 50, 336), [offsets, sources_of(offsets, len(dy), 50)]
    forward = Matmul(grouping=replace(grouping, gathered="a"))
    of_weight = Matmul(TN, StoreWide(), grouping=replace(grouping, along="depth", gathered=form[-1]))
    a, b, _, b_scales = times_experts(x[:, :144], stack(272, 144), grouping.groups)
    row_scales = np.exp2(rng.integers(3, size=len(dy))).astype("f4")
    operator, inputs = {
        "forward": (forward, [x, stack(264, 336), *routing]),
        "adapted": (
            replace(forward, layout=NN, low_rank=LowRank(NN)),
            [x[:, :72], stack(72, 40), rows(8), stack(8, 40), *routing],
        ),
        "e4m3": (replace(forward, scaling=Scaling()), [a, b, row_scales, b_scales, *routing]),
        "of_a": (of_weight, [x[:, :256], rows(72), *routing]),
        "of_b": (of_weight, [dy, x, *routing, stack(256, 336).astype("f4")]),
    }[form]
    check_operator(operator, inputs, backend, tier=tier)


@on_both_backends
@pytest.mark.parametrize(("shared_bytes", "width"), [(99 << 10, 328), (163 << 10, 331)])
def test_the_portable_kernel_with_less_shared_memory_and_ragged_rows(backend, shared_bytes, width):
    def smaller(operator, types, target):
        return PortableGroupedMatmul(operator, types, replace(target, shared_bytes=shared_bytes))

    grouping, offsets, rows, stack = experts(backend)
    x, dy = normal(np.random.default_rng(2), 50, width), rows(40)
    routing = offsets, sources_of(offsets, len(dy), 50)
    forward = Matmul(grouping=replace(grouping, gathered="a"))
    check_operator(forward, [x[:, :72], stack(width, 72), *routing], backend, implementation=smaller)
    of_weight = Matmul(TN, StoreWide(), grouping=replace(grouping, along="depth", gathered="b"))
    check_operator(of_weight, [dy, x, *routing], backend, implementation=smaller)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(counts=st.lists(st.sampled_from([0, 0, 1, 64, 127, 128, 129]), min_size=3, max_size=3).filter(any))
@example(counts=[0, 300, 0])
@pytest.mark.parametrize("tier", ["portable", "sm90"])
def test_gathering_kernels_follow_any_routing(tier, counts):
    rng, grouping = np.random.default_rng(0), Grouping(3, ROW_MULTIPLE, gathered="a")
    _, sources, _, offsets = Route(1, True).reference([logits_for(counts, rng).astype("f4")])
    x, weights = normal(rng, sum(counts), 40), normal(rng, 3 * 256, 40)
    (rows,) = check_operator(Matmul(grouping=grouping), [x, weights, offsets, sources], tier=tier)
    assert (rows.any(axis=1) == (sources >= 0)).all()
    of_weight = Matmul(TN, StoreWide(), grouping=replace(grouping, along="depth", gathered="b"))
    (gradients,) = check_operator(of_weight, [rows, x, offsets, sources], tier=tier)
    assert gradients.reshape(3, -1).any(axis=1).tolist() == [count > 0 for count in counts]


@on_both_backends
@pytest.mark.parametrize("rank", [0, 8])
def test_hoppers_weighted_swiglu_epilogues(backend, rank):
    grouping, offsets, rows, stack = experts(backend)
    x, weights, width = rows(40), rows(1)[:, 0].astype("f4"), 264

    def operator(layout, epilogue):
        return Matmul(layout, epilogue, low_rank=LowRank(layout) if rank else None, grouping=grouping)

    thin = [rows(rank), stack(2 * width, rank)] if rank else []
    inputs = [x, stack(2 * width, 40), *thin, offsets, weights]
    hidden, gate_up = check_operator(operator(NT, Swiglu(True, weighted=True)), inputs, backend, [4e-3, None])
    thin = [rows(rank), stack(rank, width)] if rank else []
    inputs = [x, stack(40, width), *thin, offsets, gate_up, weights]
    backward = operator(NN, SwigluGrad(True, weighted=True))
    _, again, _ = check_operator(backward, inputs, backend, [4e-3, None, 3e-3])
    assert_close(again, hidden, 0)


def in_e4m3(x, along="rows"):
    (scales,) = Scales((along,)).reference([x.astype("f4")])
    return Quantise((along,)).reference([x.astype("f4"), scales])[0].astype(NUMPY_DTYPES["e4m3"]), scales


def times_experts(x, weights, groups):
    """The first four operands of a scaled matmul. No two experts have the same scale."""
    a, a_scales = in_e4m3(x)
    return [a, (weights * 512).astype(a.dtype), a_scales, np.linspace(1, 3, groups, dtype="f4") / 1024]


@on_both_backends
@pytest.mark.parametrize("tier", ["portable", "sm90"])
def test_e4m3_factors_with_a_scale_for_each_expert(backend, tier):
    grouping, offsets, rows, stack = experts(backend)
    x, dy, groups = rows(144), rows(256), grouping.groups
    factors, forward = times_experts(x, stack(272, 144), groups), Matmul(scaling=Scaling(), grouping=grouping)
    check_operator(forward, [*factors, offsets], backend, tier=tier)
    inputs = [*factors, rows(8), stack(8, 272), offsets]
    check_operator(replace(forward, low_rank=LowRank(NN)), inputs, backend, tier=tier)

    (a, a_scales), (b, b_scales) = (in_e4m3(it * bf16(np.arange(it.shape[1])), "columns") for it in (dy, x))
    operator = Matmul(NT, StoreWide(), Scaling(per_column=True), grouping=replace(grouping, along="depth"))
    check_operator(operator, [a, b, a_scales, b_scales, offsets], backend, WIDE[backend], tier=tier)


@on_both_backends
def test_hoppers_weighted_swiglu_epilogues_in_e4m3_and_the_scales_that_they_find(backend):
    grouping, offsets, rows, stack = experts(backend)
    x, weights, width = rows(48), rows(1)[:, 0].astype("f4"), 272

    def results(epilogue, inputs, tolerances):
        plain = Matmul(NT, epilogue, Scaling(), grouping=grouping)
        finding = plain.finding(plain.offered)
        outputs = run_operator(finding, inputs, backend)
        expected = plain.reference([it if it.dtype.kind == "i" else it.astype("f8") for it in inputs])
        for output, wanted, tolerance in zip(outputs, expected, tolerances, strict=False):
            compare_output(output, wanted, tolerance, str(finding))
        assert_scales_are_those_of(outputs, finding)
        return outputs

    inputs = [*times_experts(x, stack(2 * width, 48), grouping.groups), offsets, weights]
    hidden, gate_up, *_ = results(Swiglu(True, weighted=True), inputs, [TWICE_ROUNDED, None])
    inputs = [*times_experts(x, stack(width, 48), grouping.groups), offsets, gate_up, weights]
    _, again, *_ = results(SwigluGrad(True, weighted=True), inputs, [TWICE_ROUNDED, None, 3e-3])
    assert_close(again, hidden, 0)
