"""Puts a case on the GPU, and runs, checks and times its candidates there."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np

from benchmarks.cases import Candidate, Case, Output, Random
from harness.compare import relative_error
from harness.lowering import Lowered, load_kernels, lower, target_of
from trainer_compiler.emit.sources import Sources
from trainer_compiler.ops.launch.implementation import Kernel, Target, candidates
from trainer_compiler.ops.matmul.library import LibraryMatmul
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_runtime.devices.cpu.executor import widened
from trainer_runtime.devices.cuda.binding import Binder
from trainer_runtime.devices.cuda.driver import BoundCall, call, cu
from trainer_runtime.devices.cuda.gpu import Gpu
from trainer_runtime.program import Copy
from trainer_runtime.tensor import NUMPY_DTYPES, Tensor

RANDOM_PERIOD = 1_000_003  # a prime, so that no two rows of a tiled matrix are alike
SAMPLES, SAMPLE_BYTES = 48, 64 << 10
MOST_REPEATS = 2000


def candidates_of(case: Case) -> Mapping[str, Candidate]:
    if case.candidates is not None:
        return case.candidates
    # The first makes other cases' inputs, so it must not need a library that may be missing.
    return {k.__name__: k for k in sorted(candidates(case.operator), key=lambda k: k.needs_cudnn)}


def lower_candidates(case: Case, target: Target) -> dict[str, Lowered]:
    """Lowers each candidate that can run the case. Their layouts differ only in the workspace, at the end."""
    made = {label: make(case.operator, case.types, target) for label, make in candidates_of(case).items()}
    return {
        label: lower(each, aliases=case.aliases) for label, each in made.items() if each.obstacle() is None
    }


@cache
def normal_block(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(RANDOM_PERIOD, np.float32)


class Bench:
    def __init__(self, seconds: float, busy_multiprocessors: int = 0) -> None:
        self.gpu, self.seconds, self.busy_multiprocessors = Gpu(), seconds, busy_multiprocessors
        self.target = target_of(self.gpu)

    @contextmanager
    def arena(self, size: int) -> Iterator[Binder]:
        address = call(cu.cuMemAlloc, size)
        try:
            yield Binder(self.gpu, {"device": int(address)})
        finally:
            cu.cuMemFree(address)

    def run_once(self, case: Case, lowered: Lowered, binder: Binder) -> list[BoundCall]:
        """Runs the calls on fresh inputs, and returns them, bound."""
        self._prepare(case, lowered, binder)
        load_kernels(binder, lowered, self.target)
        steps = [binder.bind(each) for each in lowered.calls]
        self.gpu.run(steps)
        return steps

    def reference_error(self, case: Case, lowered: Lowered) -> float:
        """The worst output's distance from the operator's NumPy reference."""
        with self.arena(lowered.arena_bytes) as binder:
            self._prepare(case, lowered, binder)
            inputs = [self._read(binder, tensor) for tensor in lowered.inputs]
            self.run_once(case, lowered, binder)
            outputs = [self._read(binder, tensor) for tensor in lowered.outputs]
        return max(map(relative_error, outputs, case.operator.reference(inputs)))

    def sample(self, binder: Binder, tensor: Tensor) -> np.ndarray:
        """Runs of elements from all over a tensor, its very end included."""
        size = tensor.end - tensor.offset
        length = min(size, SAMPLE_BYTES)
        starts = {size - length, *(np.linspace(0, size - length, SAMPLES).astype(int) // 16 * 16).tolist()}
        runs = [self.gpu.download(binder.address(tensor) + start, length) for start in sorted(starts)]
        return np.concatenate(runs).view(NUMPY_DTYPES[tensor.dtype])

    def time(self, steps: Sequence[BoundCall]) -> np.ndarray:
        """Each step's seconds in a long run. At its power limit the GPU's clock swings, hence the mean."""
        repeats = int(np.clip(self.seconds / self.gpu.run(steps, 2)[1], 4, MOST_REPEATS))
        turns = itertools.cycle(steps)
        times = self.gpu.run([lambda stream: next(turns)(stream)], repeats * len(steps))
        return np.reshape(times, (repeats, -1))[repeats // 4 :].mean(axis=0)

    @contextmanager
    def contended(self) -> Iterator[None]:
        """Keeps `busy_multiprocessors` from other work. Nothing within may wait for the whole GPU."""
        if not self.busy_multiprocessors:
            yield
            return
        stop, sources = self.gpu.allocate_pinned(4), Sources()
        kernel = Kernel("../../benchmarks/occupy.cuh", "occupy", {}, 1, self.target.shared_bytes)
        launch = sources.launch(
            kernel.launch(self.busy_multiprocessors, stop=Tensor("host", 0, "i32", (1,), 1))
        )
        binder = Binder(self.gpu, {"host": stop.ctypes.data})
        load_kernels(binder, Lowered((), (), (), (launch,), sources, 0), self.target)
        stop[:] = 0
        binder.bind(launch)(self.gpu.new_stream())
        try:
            yield
        finally:
            stop[:] = 1
            self.gpu.synchronize()

    @cached_property
    def copy_bytes_per_second(self) -> float:
        size = 1 << 30
        halves = [Tensor("device", start, "u8", (size,), size) for start in (0, size)]
        with self.arena(2 * size) as binder:
            return 2 * size / min(self.gpu.run([binder.bind(Copy(*halves))], 8))

    @cached_property
    def matmul_flops_per_second(self) -> float:
        case = Case("ceiling", Matmul(), [Random((8192, 8192))] * 2)
        lowered = lower(LibraryMatmul(Matmul(), case.types, self.target))
        with self.arena(lowered.arena_bytes) as binder:
            return case.operator.flops(case.types) / self.time(self.run_once(case, lowered, binder)).sum()

    def _prepare(self, case: Case, lowered: Lowered, binder: Binder) -> None:
        """Fills the inputs, and poisons the rest of the arena."""
        base = binder.address(lowered.inputs[0]) - lowered.inputs[0].offset
        call(cu.cuMemsetD8, base, 0xFF, lowered.arena_bytes)
        for seed, (source, tensor) in enumerate(zip(case.inputs, lowered.inputs, strict=True)):
            self.fill(binder.address(tensor), tensor, source, seed)

    def fill(self, address: int, tensor: Tensor, source: Random | Output | np.ndarray, seed: int) -> None:
        size = tensor.end - tensor.offset
        if isinstance(source, Output):
            lowered = next(iter(lower_candidates(source.case, self.target).values()))
            with self.arena(lowered.arena_bytes) as binder:
                self.run_once(source.case, lowered, binder)
                call(cu.cuMemcpyDtoD, address, binder.address(lowered.outputs[source.index]), size)
                self.gpu.synchronize()
            return
        if isinstance(source, Random):
            values = normal_block(seed)[: tensor.size] * source.scale + source.mean
            source = values.astype(NUMPY_DTYPES[tensor.dtype])
        self.gpu.upload(address, source)
        filled = source.nbytes
        while filled < size:
            call(cu.cuMemcpyDtoD, address + filled, address, min(filled, size - filled))
            filled *= 2
        self.gpu.synchronize()

    def _read(self, binder: Binder, tensor: Tensor) -> np.ndarray:
        raw = self.gpu.download(binder.address(tensor), tensor.end - tensor.offset)
        return widened(raw.view(NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape))
