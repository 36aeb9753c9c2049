"""The emulator and the harness are only worth what they catch."""

from dataclasses import dataclass

import numpy as np
import pytest

from harness.compare import assert_close
from tests.support.operators import (
    bf16,
    check_gradient,
    compare_output,
    documents,
    normal,
    ragged_documents,
    run_operator,
)
from tests.support.probes import probe_kernel, run_probe
from trainer_compiler.ir import Type
from trainer_compiler.ops.launch.hopper import tile_map
from trainer_compiler.ops.matmul.library import LibraryMatmul
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_runtime.program import Zero

WRONG = "relative error"
# In the order of `Fault` in faults.cuh, with what the failure must say.
PORTABLE_FAULTS = {
    "reads padding": "reads 16 bytes out of bounds, at row 0, byte 16",
    "writes input": "writes 2 bytes out of bounds.*read-only",
    "misaligned": "not aligned",
    "past shared": "byte 1024 of 1024 of shared memory",
    "no copy wait": WRONG,
    "no barrier": WRONG,
    "no barrier before reuse": WRONG,
    "unwritten": WRONG,
    "deadlock": "deadlock\n.*threads 0 to 31: at a named barrier",
}
SM90_FAULTS = {
    "no load wait": f"{WRONG}|has ended",
    "wrong byte count": "deadlock\n.*threads 0 to 127: at an mbarrier on byte 8192",
    "no proxy fence": "no proxy fence",
    "operand overwritten": "overwritten before the wait for wgmma",
    "sum read early": WRONG,
    "sum written early": "accumulator was written",
    "no store wait": "before the wait for its TMA stores",
}
FAULTS = {"none": None, **PORTABLE_FAULTS, **SM90_FAULTS}


def check_reverse_rows(fault):
    x = normal(np.random.default_rng(0), 64, 8)
    kernel = probe_kernel("faults.cuh", "reverse_rows", 64, shared_bytes=1024)
    (out,) = run_probe(
        "emulator", [x], [Type("bf16", x.shape)], lambda x, out: kernel.launch(1, x=x, out=out, fault=fault)
    )
    assert_close(out, x[::-1], 0)


def check_square(fault):
    x = normal(np.random.default_rng(0), 64, 64)
    kernel = probe_kernel("faults.cuh", "square", 128, shared_bytes=9216)

    def launch(x, out):
        return kernel.launch(1, x=tile_map(x, 64, 64), out=tile_map(out, 64, 64), fault=fault)

    (out,) = run_probe("emulator", [x], [Type("bf16", x.shape)], launch)
    assert_close(out, x.astype("f8") @ x.astype("f8"), 3e-3)


@pytest.mark.parametrize("name", [*PORTABLE_FAULTS, *SM90_FAULTS])
def test_a_mistake_is_caught_and_the_next_launch_is_unharmed(name):
    check = check_reverse_rows if name in PORTABLE_FAULTS else check_square
    with pytest.raises(AssertionError, match=FAULTS[name]):
        check(list(FAULTS).index(name))
    check(0)


def test_a_write_beside_the_outputs_is_caught():
    class Careless(LibraryMatmul):
        def calls(self, inputs, outputs, workspace):
            return [*super().calls(inputs, outputs, workspace), Zero(outputs[0].rows(4, 5))]

    with pytest.raises(AssertionError, match="wrote bytes"):
        run_operator(Matmul(), [bf16(np.ones((4, 8)))] * 2, implementation=Careless)


def test_one_wrong_element_cannot_hide_in_a_large_tensor():
    expected = np.ones((1000, 1000))
    actual = bf16(expected)
    actual[3, 7] = 1.5
    with pytest.raises(AssertionError, match=r"\(3, 7\) is 1.5"):
        compare_output(actual, expected, None, "ones")


def test_a_wrong_gradient_rule_is_caught():
    @dataclass(frozen=True)
    class Swapped:
        name = variant = "swapped"
        infer, reference, named = Matmul().infer, Matmul().reference, Matmul().named

        def backward(self, builder, node, gradients):
            return Matmul().backward(builder, node, gradients)[::-1]

    with pytest.raises(AssertionError, match="gradient of input 0"):
        check_gradient(Swapped(), list(np.random.default_rng(0).standard_normal((2, 4, 4))))


def test_documents_partition_a_row():
    assert documents(1, 3).tolist() == [[0, 1, 1, 1], [1, 4, 4, 4]]
    starts, ends = ragged_documents(np.random.default_rng(0), 1000)
    lengths = np.diff([*np.unique(starts), 1000])
    assert len(lengths) > 5
    assert np.array_equal([starts, ends], documents(*lengths))
