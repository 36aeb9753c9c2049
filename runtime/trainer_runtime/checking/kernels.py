"""Runs the package's own Program at full size, and compares its trials with the NumPy references.

Each reference is given the very inputs that the kernel had, so an error is that kernel's alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from trainer_runtime.checking.findings import Finding
from trainer_runtime.checking.images import entries_in_turn, with_images
from trainer_runtime.checking.objectives import write_objectives
from trainer_runtime.data import Row
from trainer_runtime.data.prefixes.indices import PADDING, copy_indices
from trainer_runtime.devices.cpu.executor import widened
from trainer_runtime.engine.options import OptimizerOptions
from trainer_runtime.engine.ports import for_mean_loss, write_row, write_settings
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.faults import RankFault
from trainer_runtime.package import Package
from trainer_runtime.program import (
    NO_TARGET,
    TRIAL_TOKENS,
    TRIAL_VOCABULARY,
    Call,
    Collective,
    Compute,
    Gemm,
    Launch,
    RaggedAttention,
    Record,
    Trial,
    Wait,
)
from trainer_runtime.rank import References
from trainer_runtime.rehearsal.lone_rank import LoneRank, run_alone
from trainer_runtime.rehearsal.weights import fill_weights
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.tensor import NUMPY_DTYPES

# Relative, over a whole result. Rounding to bf16 gives about 0.002, and a chain of such matmuls 0.005.
TOLERANCE = 0.02
# So large that a wrong step shows in the weights.
LEARNING_RATE = 0.01
# Of the sampled tokens: one alone, one short of a chunk, one past it, and one that spans several tiles.
# cuDNN takes the last two, so that one of its sequences starts at an offset, and an odd one.
DOCUMENT_STARTS = (0, 1, 64, 129, TRIAL_TOKENS)
_SHARED_TOKENS = 20  # where prefixes are shared, the third and the fourth begin as the second does
LIBRARIES: dict[type, str] = {Gemm: "cuBLASLt", RaggedAttention: "cuDNN"}


def check_kernels(package: Package, timeout: float) -> Iterator[Finding]:
    assert package.references is not None
    begun: list[Compute] = []
    try:
        worker = partial(run_trials, package.references, on_trial=begun.append)
        errors = run_alone(package, worker, cuda_graphs=False, timeout=timeout)
    except UserError as fault:
        if begun:
            detail = f"{fault} The last trial to begin was `{begun[-1].label}`."
            yield Finding("FAILED", begun[-1].operator, f"{detail} {_avoidance(begun[-1].calls)}")
        elif isinstance(fault, RankFault) and (calls := package.program.calls(RaggedAttention)):
            yield Finding("FAILED", "cuDNN", f"{fault} It was starting up. {_avoidance(calls)}")
        else:
            raise
        return
    for compute, error in errors:
        if not error <= TOLERANCE:
            detail = f"off by {error:.2g} of its reference in `{compute.label}` ({_names(compute.calls)})"
            yield Finding("FAILED", compute.operator, f"{detail}. {_avoidance(compute.calls)}")
            return  # what follows has been fed its results
    worst, error = max(errors, key=lambda pair: pair[1])
    summary = (
        f"{len(errors)} trials at full size agree with NumPy; {worst.operator} differs most, by {error:.2g}"
    )
    yield Finding("ok", "kernels", summary)


def _names(calls: Sequence[Call]) -> str:
    libraries = (LIBRARIES[type(call)] for call in calls if type(call) in LIBRARIES)
    kernels = (call.kernel for call in calls if isinstance(call, Launch))
    return ", ".join(dict.fromkeys((*libraries, *kernels))) or "no kernel"


def _avoidance(calls: Sequence[Call]) -> str:
    library = any(isinstance(call, Gemm) for call in calls)
    return f"A build with `--kernels {'emitted' if library else 'portable'}` may avoid it."


def run_trials(
    references: References, rank: LoneRank, on_trial: Callable[[Compute], None] = lambda _: None
) -> list[tuple[Compute, float]]:
    program, errors = rank.program, []
    trials = {(trial.entry, trial.index): trial for trial in program.trials}
    fill_weights(rank, seed=0)
    _write_row(rank)
    write_objectives(rank, DOCUMENT_STARTS)
    with ProgressBar("Checking kernels", len(trials), unit="trials") as bar:
        for entry in entries_in_turn(rank):
            for index, instruction in enumerate(program.entries[entry]):
                if (entry, index) in trials and isinstance(instruction, Compute):
                    on_trial(instruction)
                    errors.append(
                        (instruction, _run_trial(rank, trials[entry, index], instruction, references))
                    )
                    bar.advance()
                elif not isinstance(instruction, Record | Wait):
                    rank.run_one(entry, index)
                    if isinstance(instruction, Collective) and instruction.kind == "all_to_all":
                        _silence_other_ranks(rank, instruction)
    return errors


def _silence_other_ranks(rank: LoneRank, exchange: Collective) -> None:
    """Zeroes the gradients that other ranks would send, since their parts of the row have no targets."""
    if exchange.label.startswith("backward"):
        received = exchange.destination
        rows = received.row_count // rank.program.job.context_ranks
        first, *others = (received.rows(top, top + rows) for top in range(rows, received.row_count, rows))
        rank.write(first, np.zeros(first.shape, NUMPY_DTYPES[first.dtype]))
        for block in others:
            rank.copy(first, block)


@np.errstate(all="ignore")
def _run_trial(rank: LoneRank, trial: Trial, compute: Compute, references: References) -> float:
    inputs = [widened(rank.read(tensor)) for tensor in trial.inputs]
    for tensor in trial.outputs:
        if all(tensor.buffer != source.buffer for source in compute.inputs):
            # Or a kernel that wrote nothing would pass on what an earlier one left there.
            rank.write(tensor, np.full(tensor.shape, np.nan, NUMPY_DTYPES[tensor.dtype]))
    rank.run_one(trial.entry, trial.index)
    expected = references(compute.operator, trial.attributes, inputs)
    return max(map(_relative_error, (widened(rank.read(tensor)) for tensor in trial.outputs), expected))


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    difference, scale = _norm(actual - expected), _norm(expected)
    if not math.isfinite(difference + scale):
        return math.inf
    return difference / scale if scale else math.inf if difference else 0.0


def _norm(values: np.ndarray) -> float:
    """The L2 norm in float64, because the squares of small gradients underflow."""
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def _write_row(rank: LoneRank) -> None:
    length = rank.program.job.seq_len
    positions, random = np.arange(length), np.random.default_rng(0)
    vocabulary = rank.program.model.vocab_size
    expanded_len = rank.program.expanded_len
    # No document is longer than a row, even where the row stands for more tokens.
    starts = {*DOCUMENT_STARTS, *range(0, expanded_len, length)}
    bounds: Sequence[int] = [*sorted(start for start in starts if start < expanded_len), expanded_len]
    document = np.searchsorted(bounds, np.arange(expanded_len), side="right")
    targets = np.where(positions < TRIAL_TOKENS, random.integers(vocabulary, size=length), NO_TARGET)
    num_targets = min(rank.program.job.rank_len, TRIAL_TOKENS)
    tokens = random.integers(min(vocabulary, TRIAL_VOCABULARY), size=length, dtype=np.int32)
    documents = np.take(bounds, [document - 1, document]).astype(np.int32)
    inputs = _shared_inputs(length, expanded_len) if expanded_len > length else {}
    row = Row(tokens, targets.astype(np.int32), documents, length, num_targets, (), inputs)
    write_row(rank, for_mean_loss(with_images(row, rank.program), num_targets))
    write_settings(rank, vars(OptimizerOptions(LEARNING_RATE)) | {"step": 1, "num_targets": num_targets})


def _shared_inputs(seq_len: int, expanded_len: int) -> dict[str, np.ndarray]:
    """Inputs in which the sampled tokens copy only one another, so that trials need nothing beyond them."""
    sources = np.arange(expanded_len)
    for start in DOCUMENT_STARTS[2:-1]:
        sources[start : start + _SHARED_TOKENS] -= start - DOCUMENT_STARTS[1]
    sources[sources >= seq_len] = PADDING
    return copy_indices(sources, seq_len) | {"target_counts": np.ones(seq_len, np.float32)}
