"""The engine's work on one rank. All ranks make the same calls, each with its own rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trainer_runtime.data import Row
from trainer_runtime.engine.mtp import MTP_OUTCOME, trains_only_mtp
from trainer_runtime.engine.options import OptimizerOptions
from trainer_runtime.engine.ports import write_row, write_settings
from trainer_runtime.engine.tower import run_tower
from trainer_runtime.program import AUX_WEIGHT, OUTCOME, Entry
from trainer_runtime.rank import Rank
from trainer_runtime.tensor import Tensor


class Outcome(NamedTuple):
    """What became of an update. It is the same on every rank."""

    loss: float
    grad_norm: float
    applied: bool
    sums: dict[str, float]  # each metric of the Program's whose name ends in "_sum"
    mtp: Outcome | None = None  # of the multi-token prediction head, which is updated apart


class RankEngine:
    """Queues work on a rank. Only `wait` and `outcome` wait, so the host can prepare what comes next.

    A pass gives an array for each of its `outputs`, which holds its values after the next wait.
    """

    def __init__(self, rank: Rank, seed: int = 0, applied: int = 0) -> None:
        self.rank, self.program = rank, rank.program
        self.applied = applied  # updates, which is AdamW's step
        self._announced_step: int | None = None
        if port := self.program.ports.seed:
            rank.write(port, np.array([seed % 2**63], np.int64))

    def forward(self, row: Row, outputs: Sequence[Tensor], entry: Entry | None = None) -> list[np.ndarray]:
        """Queues a forward pass: by default the one that has the bits of `forward_backward`'s."""
        return self._run(entry or self.program.scoring_entry, row, outputs)

    def forward_backward(self, rows: Iterable[Row], outputs: Sequence[Tensor] = ()) -> list[list[np.ndarray]]:
        """Queues both passes of each row, whose inputs include its token weights. The gradients add up."""
        return [self._run("micro_step", row, outputs) for row in rows]

    def weigh_aux_loss(self, coefficient: float | None, num_rows: int) -> None:
        """From now on adds `coefficient` times the mean auxiliary loss of `num_rows`, over all ranks."""
        if port := self.program.ports.row_inputs.get(AUX_WEIGHT):
            weight = (coefficient or 0) / (num_rows * self.program.job.context_ranks)
            self.rank.write(port, np.array([weight], np.float32))

    def optim_step(self, options: OptimizerOptions, num_targets: int, rate: float | None = None) -> None:
        """Queues an update, at `rate` in place of the options' own. `outcome` comes next."""
        scheduled = {} if rate is None else {"learning_rate": rate}
        self._announced_step = self.applied + 1
        counts = {"step": self._announced_step, "num_targets": num_targets}
        write_settings(self.rank, vars(options) | scheduled | counts)
        self.rank.run("update")

    def outcome(self) -> Outcome:
        """Waits for the update."""
        ports = self.program.ports
        sums = {name: self.rank.fetch(port) for name, port in ports.metrics.items() if name.endswith("_sum")}
        outcome = self._read_outcome(ports.outcome)._replace(sums={n: it.item() for n, it in sums.items()})
        if port := ports.metrics.get(MTP_OUTCOME):
            outcome = outcome._replace(mtp=(head := self._read_outcome(port)))
            if trains_only_mtp(self.program):
                outcome = outcome._replace(grad_norm=head.grad_norm, applied=head.applied)
        self.applied += outcome.applied
        return outcome

    def _read_outcome(self, port: Tensor) -> Outcome:
        read = dict(zip(OUTCOME, self.rank.read(port).tolist(), strict=True))
        return Outcome(read["loss"], read["grad_norm"], bool(read["applied"]), {})

    def wait(self) -> None:
        self.rank.read(self.program.ports.rank)

    def _run(self, entry: Entry, row: Row, outputs: Sequence[Tensor]) -> list[np.ndarray]:
        if self._announced_step != self.applied + 1:  # by which fp8 weights are rounded
            self._announced_step = self.applied + 1
            write_settings(self.rank, {"step": self._announced_step})
        if row.images:
            run_tower(self.rank, row.images)
        write_row(self.rank, row)
        self.rank.run(entry)
        return [self.rank.fetch(port) for port in outputs]
