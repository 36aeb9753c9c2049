"""What a rank does for each of a script's calls. A SharedError refuses a call on all ranks alike."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.checkpoints.carried import WithCopiedTensors, WithPrivateShare
from trainer_runtime.checkpoints.manifest import STATE_PARTS
from trainer_runtime.checkpoints.rank_export import export_from_ranks
from trainer_runtime.checkpoints.writer import PendingCheckpoint
from trainer_runtime.data.vocabulary import EndToken
from trainer_runtime.engine import publishing
from trainer_runtime.engine.losses import Loss
from trainer_runtime.engine.options import OptimizerOptions
from trainer_runtime.engine.packing import RowContents, Share
from trainer_runtime.engine.rank_engine import RankEngine
from trainer_runtime.errors import UserError
from trainer_runtime.hosting.first_rank import SharedError, on_first_rank
from trainer_runtime.program import EXTRA_LOSSES
from trainer_runtime.rank import Rank
from trainer_runtime.system import durable_files
from trainer_runtime.weights.layout import Weights
from trainer_runtime.weights.shards import RangeReader, held_spans

_ACCUMULATE = "build with --gradient-accumulation-steps 2, which takes any number of rows and calls"


@dataclass(frozen=True)
class Start:
    """What a rank begins from, once its device holds the weights."""

    weights: Weights  # which give saves their layout and side files
    seed: int = 0
    applied: int = 0
    reference: RangeReader | None = None  # the adapter that the run began with, unless it was a new one
    recipe: dict[str, Any] = field(default_factory=dict)  # these two are for checkpoints
    remembered: dict[str, Any] = field(default_factory=dict)
    model_folder: Path | None = None


class Worker:
    def __init__(self, load: Callable[[Rank], Start], rank: Rank) -> None:
        self._rank, self._start = rank, (start := load(rank))
        self._engine = RankEngine(rank, start.seed, start.applied)
        self._has_gradient = False
        self._spans = held_spans(rank.program, rank.index)
        self._reference: list[np.ndarray] | None = None  # of each span
        if read := start.reference:
            self._reference = [read(span.name, span.start, span.stop).copy() for span in self._spans]

    def step(self) -> bytes:
        return json.dumps(self._engine.applied).encode()

    def forward(self, share: Share, reference: bool) -> bytes:
        if self._has_gradient and not self._rank.program.accumulates:
            raise SharedError(
                "In this build `forward` would overwrite the gradient. "
                f"Call `optim_step` first, or {_ACCUMULATE}."
            )
        with self._reference_weights() if reference else nullcontext():
            return self._run(share.rows, Loss(), backward=False)

    def forward_backward(self, share: Share, loss: Loss, aux_loss_coef: float) -> bytes:
        program, (rows, num_rows) = self._rank.program, share
        if not rows:
            return b""
        if len(rows) + self._has_gradient > 1 and not program.accumulates:
            cause = "it has had them" if self._has_gradient else f"these documents fill {num_rows:,}"
            raise SharedError(
                f"Between updates this build takes one call, with one row of {program.job.seq_len:,} tokens "
                f"for each rank, and {cause}. Give each update fewer documents, or {_ACCUMULATE}."
            )
        self._has_gradient = True
        self._engine.weigh_aux_loss(aux_loss_coef, num_rows)
        return self._run(rows, loss, backward=True)

    def optim_step(self, options: OptimizerOptions) -> bytes:
        grad_norm, applied, head = 0.0, False, None
        if self._has_gradient:
            self._engine.optim_step(options, num_targets=1)  # which only divides a loss that is not used
            _, grad_norm, applied, _, head = self._engine.outcome()
            self._has_gradient = False
        mtp_loss = head.loss if head and head.applied else None
        return json.dumps([grad_norm, not applied, self._engine.applied, mtp_loss]).encode()

    def save_weights(self, folder: Path, end_tokens: Sequence[EndToken]) -> bytes:
        rank, staging = self._rank, durable_files.unfinished(folder)
        with self._saving(folder, "weights", end_tokens) as weights:
            try:
                export_from_ranks(rank, weights, staging)
                on_first_rank(rank, partial(publishing.publish, "weights", folder))
            except SharedError as error:
                on_first_rank(rank, partial(durable_files.remove, staging))
                raise SharedError(f"Could not write {folder}. {error}") from error
        return b""

    def save_state(self, folder: Path, end_tokens: Sequence[EndToken]) -> bytes:
        if self._has_gradient:
            raise SharedError("A checkpoint holds no gradients, so call `optim_step` before `save_state`.")
        start, step = self._start, self._engine.applied
        notes = {"has_reference": self._reference is not None, "end_tokens": list(map(vars, end_tokens))}
        with self._saving(folder, "state", end_tokens) as weights:
            PendingCheckpoint(
                self._rank,
                folder,
                weights,
                {"step": step, "applied": step},
                start.recipe,
                STATE_PARTS,
                remembered=start.remembered | notes,
                reference=self._reference,
            ).commit(partial(publishing.publish, "state"))
        return b""

    def _run(self, rows: Sequence[RowContents], loss: Loss, backward: bool) -> bytes:
        """Builds each row while the device works on the one before, and gives the scored places' losses."""
        engine, program = self._engine, self._engine.program
        width = rows[0].targets.shape[1] if rows else 1
        outputs = [program.ports.token_losses, *([program.ports.metrics[EXTRA_LOSSES]] if width > 1 else [])]
        queued = []
        for contents in rows:
            row, slots = contents.build(program, loss)
            results = engine.forward_backward([row], outputs)[0] if backward else engine.forward(row, outputs)
            queued.append((slots, results))
        engine.wait()
        first = program.job.place_of(self._rank.index)["context"] * program.job.rank_len
        return b"".join(_at_slots(results, slots - first, width).tobytes() for slots, results in queued)

    @contextmanager
    def _reference_weights(self) -> Iterator[None]:
        """Puts the starting adapter in place for a while. A new one added nothing, as with a scale of 0."""
        rank, program = self._rank, self._rank.program
        assert program.ports.adapter_scale
        changed = (
            [program.ports.adapter_scale] if self._reference is None else [g.master for g in program.groups]
        )
        kept = [rank.fetch(tensor) for tensor in changed]
        if self._reference is None:
            rank.write(program.ports.adapter_scale, np.zeros(1, np.float32))
        for span, values in zip(self._spans, self._reference or (), strict=False):
            span.write(rank, "master", values)
        yield
        self._engine.wait()
        for tensor, values in zip(changed, kept, strict=True):
            rank.write(tensor, values)

    @contextmanager
    def _saving(
        self, folder: Path, kind: publishing.Kind, end_tokens: Sequence[EndToken]
    ) -> Iterator[Weights]:
        """Checks the folder, and gives the source of a save, all of which any rank can read meanwhile."""
        rank, weights, model_folder = self._rank, self._start.weights, self._start.model_folder

        def check() -> None:
            if model_folder and folder == model_folder.resolve():
                raise UserError(f"The engine has started from {folder}, and needs it. Name another folder.")
            publishing.prepare(folder, kind)

        on_first_rank(rank, check)
        for token in end_tokens:
            weights.side_files = token.applied_to(weights.side_files)
        if isinstance(weights, WithPrivateShare) and rank.program.job.ranks > 1:
            shared = folder.with_name(f".{folder.name}.carried")
            remove = partial(on_first_rank, rank, partial(durable_files.remove, shared))
            try:
                yield WithCopiedTensors(rank, weights, shared)
            except SharedError:  # after any other error the ranks may not meet again
                remove()
                raise
            remove()
        else:
            yield weights


def _at_slots(results: Sequence[np.ndarray], slots: np.ndarray, width: int) -> np.ndarray:
    """The first `width` losses of each slot, and zeros for a slot in another rank's part of the row."""
    losses, own = np.column_stack(results)[:, :width], (slots >= 0) & (slots < len(results[0]))
    return np.where(own[:, None], losses.take(slots, axis=0, mode="clip"), np.float32(0))
