"""The CPU device: a Program's own offsets in arrays of bytes, and each operator's NumPy reference."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainer_runtime.devices.cpu.collectives import CpuTransport
from trainer_runtime.devices.cpu.debug import WorstCaseExecution
from trainer_runtime.devices.peers import Peers
from trainer_runtime.errors import UserError
from trainer_runtime.program import Collective, Compute, Entry, Instruction, Program, Transfer, Work
from trainer_runtime.rank import Filling, References, check_values
from trainer_runtime.system.parallel import map_ahead, reading_threads
from trainer_runtime.tensor import NUMPY_DTYPES, Tensor


class CpuRank:
    """Runs each entry point as it is asked to. It ignores `Compute.calls`, so a GPU's Program runs too."""

    device_name = "cpu"

    def __init__(
        self,
        program: Program,
        peers: Peers,
        transport: CpuTransport,
        references: References | None,
        debug_seed: int | None = None,
    ) -> None:
        if references is None:
            raise UserError("The CPU device needs `references`. Pass trainer_compiler.ops.run_reference.")
        self.program, self.index = program, peers.index
        self._peers, self._transport, self._references = peers, transport, references
        self.waited_seconds = 0.0
        self.allocated_bytes = program.arena_bytes["device"]
        self._arenas = {name: np.zeros(size, np.uint8) for name, size in program.arena_bytes.items()}
        self._saboteur = None if debug_seed is None else WorstCaseExecution(program, self._arenas, debug_seed)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        self._view(tensor)[...] = check_values(tensor, values)
        self._peers.advance()

    def fill(self, fillings: Iterable[Filling]) -> None:
        for _ in map_ahead(lambda it: it[1](self._view(it[0])), fillings, reading_threads(self._peers.size)):
            self._peers.advance()

    def run(self, entry: Entry) -> None:
        instructions, started = self.program.entries[entry], time.perf_counter()
        for instruction in self._saboteur.sabotage(entry) if self._saboteur else instructions:
            self._execute(instruction)
        self.waited_seconds += time.perf_counter() - started

    def read(self, tensor: Tensor) -> np.ndarray:
        self._peers.advance()
        return self._view(tensor).copy()

    fetch = read

    def exchange(self, message: Any) -> list[Any]:
        return self._peers.exchange("an exchange", message)

    def heartbeat(self) -> None:
        self._peers.advance()

    def stop_signal(self) -> int | None:
        return self._peers.stop_signal

    def copy(self, source: Tensor, destination: Tensor) -> None:
        self._view(destination)[...] = self._view(source)

    def run_one(self, entry: Entry, index: int) -> None:
        self._execute(self.program.entries[entry][index])

    def profile(self, entry: Entry) -> dict[int, tuple[float, float]]:
        """Runs an entry point, and gives the start and the seconds of its work, by instruction index."""
        spans, origin = {}, time.perf_counter()
        for index, instruction in enumerate(self.program.entries[entry]):
            if isinstance(instruction, Work):
                start = time.perf_counter()
                self._execute(instruction)
                spans[index] = (start - origin, time.perf_counter() - start)
        return spans

    def algorithms(self) -> dict[str, str]:
        return {}

    def _view(self, tensor: Tensor) -> np.ndarray:
        return tensor.view(self._arenas[tensor.arena])

    # A GPU makes infinities and NaNs in silence too; the Program's `commit` is what notices them.
    @np.errstate(all="ignore")
    def _execute(self, instruction: Instruction) -> None:
        if isinstance(instruction, Compute):
            inputs = [self._input(tensor) for tensor in instruction.inputs]
            self._store(instruction, self._references(instruction.operator, instruction.attributes, inputs))
        elif isinstance(instruction, Collective):
            source, destination = self._view(instruction.source), self._view(instruction.destination)
            self._transport.carry_out(instruction, source.reshape(-1), destination.reshape(-1))
        elif isinstance(instruction, Transfer):
            self.copy(instruction.source, instruction.destination)
        self._peers.advance()

    def _input(self, tensor: Tensor) -> np.ndarray:
        values = self._view(tensor)
        values.flags.writeable = False
        return widened(values)

    def _store(self, compute: Compute, results: Sequence[np.ndarray]) -> None:
        # A result that is a view of an input must not change when an earlier one is stored over that input.
        arena = self._arenas["device"]
        results = [result.copy() if np.may_share_memory(result, arena) else result for result in results]
        for tensor, result in zip(compute.outputs, results, strict=True):
            if np.shape(result) != tensor.shape:
                raise ValueError(f"{compute.label} gave the shape {np.shape(result)}, not {tensor.shape}")
            self._view(tensor)[...] = result


def widened(values: np.ndarray) -> np.ndarray:
    """The values as a reference takes them: types narrower than float32 become float32."""
    is_narrow = values.dtype in (NUMPY_DTYPES["bf16"], NUMPY_DTYPES["e4m3"])
    return values.astype(np.float32) if is_narrow else values
