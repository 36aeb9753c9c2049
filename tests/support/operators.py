"""Checks an operator's kernels against its reference, and its gradient rule against finite differences."""

import numpy as np

from harness.compare import assert_close
from harness.lowering import candidates, lower
from tests.emulator import aligned_bytes
from tests.support.backends import CompilerOnly, on_both_backends, on_the_gpu, open_backend
from trainer_compiler.ir import Builder, Type
from trainer_runtime.tensor import NUMPY_DTYPES

__all__ = [
    "bf16",
    "check_gradient",
    "check_operator",
    "documents",
    "normal",
    "on_both_backends",
    "on_the_gpu",
    "ragged_documents",
    "run_operator",
]

POISON = 0xFF  # NaN in every float type
# Rounding to bf16 alone costs 1.7e-3.
TOLERANCES = {"e4m3": 0, "bf16": 3e-3, "f32": 1e-5, "f64": 1e-12, "i32": 0, "u8": 0}
# No single element may be further off than this many tolerances of the largest one.
WORST_ELEMENT = 8


def bf16(values):
    return np.asarray(values).astype(NUMPY_DTYPES["bf16"])


def normal(rng, *shape, dtype="bf16", scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(NUMPY_DTYPES[dtype])


def documents(*lengths):
    """`Ports.documents` for a row of documents of these lengths."""
    ends = np.cumsum(lengths)
    return np.repeat([ends - lengths, ends], lengths, axis=1).astype(np.int32)


def ragged_documents(rng, tokens, longest=200):
    """Random documents that fill a row, many of them tiny or next to a tile's length."""
    lengths = []
    while (left := tokens - sum(lengths)) > 0:
        choices = rng.integers(1, 5), rng.integers(63, 66), rng.integers(1, longest + 1)
        lengths.append(min(left, longest, int(rng.choice(choices))))
    return documents(*lengths)


def type_of(array):
    return Type(next(name for name, dtype in NUMPY_DTYPES.items() if dtype == array.dtype), array.shape)


def run_operator(
    operator, inputs, backend="emulator", tier=None, implementation=None, padded=True, aliases=()
):
    """The outputs of the first candidate of `tier`, or of `implementation(operator, types, target)`.

    Outputs and workspace start as NaN, and no other byte of the arena may change.
    """
    device, types = open_backend(backend), [type_of(array) for array in inputs]
    if implementation:
        chosen = implementation(operator, types, device.target)
        assert chosen.obstacle() is None, chosen.obstacle()
    else:
        able = candidates(operator, types, device.target, tier)
        assert able, f"no candidate of tier {tier} runs {operator} on {', '.join(map(str, types))}"
        chosen = able[0]
    lowered = lower(chosen, padded, aliases)
    arena = aligned_bytes(lowered.arena_bytes, POISON)
    for tensor, array in zip(lowered.inputs, inputs, strict=True):
        tensor.view(arena)[...] = array
    before = arena.copy()
    device.run(lowered, arena)
    for tensor in lowered.writable:
        tensor.view(before)[...] = tensor.view(arena)
    strays = np.flatnonzero(arena != before)
    assert not strays.size, f"{operator} wrote bytes {strays[0]} to {strays[-1]}, beside {lowered.writable}"
    return [tensor.view(arena).copy() for tensor in lowered.outputs]


def check_operator(operator, inputs, backend="emulator", tolerance=None, in_place=True, **choices):
    """Compares `run_operator`'s outputs, which it returns, with the float64 reference.

    `tolerance` is one relative error or one for each output; None is what the output's dtype allows.
    With `in_place`, each aliasing that the operator permits must then give the very same bits.
    """
    outputs = run_operator(operator, inputs, backend, **choices)
    if isinstance(open_backend(backend), CompilerOnly):
        return outputs
    expected = operator.reference([_exact(array) for array in inputs])
    tolerances = tolerance if isinstance(tolerance, tuple | list) else [tolerance] * len(outputs)
    for i, (actual, wanted, allowed) in enumerate(zip(outputs, expected, tolerances, strict=True)):
        compare_output(actual, wanted, allowed, f"output {i} of {operator}")
    for pair in operator.overwritable([type_of(array) for array in inputs]) if in_place else ():
        again = run_operator(operator, inputs, backend, aliases=[pair], **choices)
        same = [a.tobytes() == b.tobytes() for a, b in zip(outputs, again, strict=True)]
        assert all(same), f"{operator} gives other bits with output {pair[0]} over input {pair[1]}"
    return outputs


def compare_output(actual, expected, tolerance, what):
    if tolerance is None:
        tolerance = TOLERANCES[type_of(actual).dtype]
    actual = actual.astype(np.float64)
    wrong = np.argwhere(~(np.abs(actual - expected) <= WORST_ELEMENT * tolerance * np.abs(expected).max()))
    if len(wrong):
        first = tuple(wrong[0].tolist())
        what += (
            f" ({len(wrong)} wrong within {wrong.min(0)} to {wrong.max(0)} of {actual.shape};"
            f" {first} is {actual[first]}, not {expected[first]:.6g})"
        )
    assert_close(actual, expected, tolerance, what)
    assert not len(wrong), what


def check_gradient(operator, inputs, outputs=(0,), constants=(), tolerance=1e-6, step=1e-5):
    """Compares the gradient rule, run in float64, with central differences along random directions.

    Only `outputs` are given gradients. Every float input must get one, but for `constants`.
    """
    rng, arrays = np.random.default_rng(0), [_exact(array) for array in inputs]
    builder = Builder()
    values = {builder.input(f"input{i}", type_of(array)): array for i, array in enumerate(arrays)}
    results = builder.apply(operator, *values)
    weights = {i: rng.standard_normal(results[i].shape) for i in outputs}
    given = {i: builder.input(f"gradient{i}", results[i].type) for i in outputs}
    values.update({given[i]: weights[i] for i in outputs})
    gradients = operator.backward(builder, builder.nodes[0], [given.get(i) for i in range(len(results))])
    for node in builder.nodes:
        values.update(
            zip(node.outputs, node.operator.reference([values[v] for v in node.inputs]), strict=True)
        )

    def objective(index, change):
        moved = operator.reference([a + change if i == index else a for i, a in enumerate(arrays)])
        return sum(np.vdot(moved[i], weights[i]) for i in outputs)

    for index, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        if array.dtype != np.float64 or index in constants:
            assert gradient is None, f"input {index} of {operator} is constant, but gets a gradient"
            continue
        assert gradient is not None, f"input {index} of {operator} gets no gradient"
        assert gradient.type == type_of(array) == type_of(values[gradient])
        directions = rng.standard_normal((4, *array.shape))
        measured = [
            (objective(index, step * d) - objective(index, -step * d)) / (2 * step) for d in directions
        ]
        derived = [np.vdot(values[gradient], direction) for direction in directions]
        assert_close(derived, measured, tolerance, f"the gradient of input {index} of {operator}")


def _exact(array):
    return array if array.dtype.kind in "iu" else array.astype(np.float64)
