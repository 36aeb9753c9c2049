"""When a run saves, what a failed save means, and the export at its end."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from trainer_runtime.checkpoints.loading import load_checkpoint
from trainer_runtime.checkpoints.manifest import STATE_PARTS, DamagedCheckpoint, Score, write_score
from trainer_runtime.checkpoints.rank_export import export_from_ranks
from trainer_runtime.checkpoints.writer import PendingCheckpoint, checkpoint_bytes
from trainer_runtime.engine.mtp import trains_only_mtp
from trainer_runtime.hosting.first_rank import SharedError, on_first_rank
from trainer_runtime.rank import Rank
from trainer_runtime.system import durable_files
from trainer_runtime.training.batches import Progress
from trainer_runtime.training.best import Best, BestHead, Ranking, read_scores
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.run import Run
from trainer_runtime.training.startup.sequence import StartingPoint
from trainer_runtime.weights.export import export_bytes
from trainer_runtime.weights.shards import Part


class Saver:
    """Writes a run's checkpoints and its final model. Every rank has one, and calls it at the same points."""

    def __init__(self, rank: Rank, run: Run, start: StartingPoint, console: Console) -> None:
        self._rank, self._run, self._console = rank, run, console
        self._options, self._output = run.options, run.output
        self._source, self._recipe = start.weights, start.recipe
        self._saved_step = start.progress.step if start.resumed else None
        self._pending: tuple[int, PendingCheckpoint] | None = None
        self._last_start = time.monotonic()
        self._last_failed = False
        self._evaluated: Best | None = None  # the last evaluation
        self._ranking = Ranking(on_first_rank(rank, lambda: read_scores(run.output, start.recipe["best_by"])))
        for step in self._ranking.unranked:
            console.warn(
                f"The held-out loss of {run.output.checkpoint(step)} went with its line of metrics.jsonl. It "
                "is kept, and cannot be chosen as the best. `eval` gives its loss, and `export` its model."
            )
        on_first_rank(rank, self._prune)  # a crash may have come between a save and its pruning

    def is_due(self, step: int) -> bool:
        """Whether this rank thinks it is time to save. Clocks differ, so the caller makes the ranks agree."""
        if self._options.save_steps is None:
            return time.monotonic() - self._last_start >= 60 * self._options.save_minutes
        return self._options.save_steps > 0 and step % self._options.save_steps == 0

    def note_evaluation(self, step: int, eval_loss: float) -> bool:
        """Keeps the loss for this step's checkpoint, and returns whether `--keep-best` wants one saved."""
        if not math.isfinite(eval_loss):
            return False
        if self._options.keep_best:
            self.wait()
        self._evaluated = Best(eval_loss, step)
        if not (self._options.keep_best and self._ranking.is_beaten_by(self._evaluated)):
            return False
        if self._saved_step == step:  # the run was stopped before it could evaluate this checkpoint
            on_first_rank(self._rank, lambda: write_score(self._output.checkpoint(step), self._score(step)))
            self._ranking.add(step, eval_loss)
        return True

    def start(self, progress: Progress) -> None:
        """Begins a save, and returns once the state has left the devices. `poll` or `wait` commits it."""
        self.wait()
        self._last_start = time.monotonic()
        self._pending = progress.step, self._write(self._output.checkpoint(progress.step), progress)

    def poll(self) -> None:
        if self._pending and self._pending[1].written():
            self.wait()

    def wait(self) -> None:
        """Commits the save that is under way. One failure is only a warning; a second in a row is raised."""
        if self._pending is None:
            return
        (step, checkpoint), self._pending = self._pending, None
        try:
            self._commit(step, checkpoint)
        except SharedError as error:
            if self._last_failed:
                raise
            self._last_failed = True
            self._console.warn(f"{error} Training goes on, and stops if the next save fails too.")

    def save_now(self, progress: Progress) -> Path:
        """Saves this step, unless it is saved already, however earlier saves have fared."""
        self._last_failed = False
        self.wait()
        folder = self._output.checkpoint(progress.step)
        if self._saved_step != progress.step:
            self._commit(progress.step, self._write(folder, progress))
        return folder

    def finish(self, progress: Progress) -> None:
        """Saves the last checkpoint if it can, and writes `final/`."""
        rank, output = self._rank, self._output
        saved = self._save_last(progress)
        if self._options.keep_best and self._evaluated and self._evaluated.step == progress.step:
            self._ranking.add(progress.step, self._evaluated.eval_loss)  # the devices hold it, saved or not
        best: Best | BestHead | None = self._ranking.best
        if best:
            best = BestHead(*best) if trains_only_mtp(rank.program) else best
            self._console.say(
                f"Exporting the best checkpoint: step {best.step}, {best._fields[0]} {best[0]:.4f}"
            )
            if best.step != progress.step:
                saved = self._load_best(output.checkpoint(best.step))
        staging = durable_files.unfinished(output.final)
        try:
            export_from_ranks(rank, self._source, staging)
            on_first_rank(rank, lambda: self._publish_final(progress.step, best))
        except SharedError as error:
            on_first_rank(rank, lambda: durable_files.remove(staging))
            failure = f"Could not write {output.final}. {error}"
            saved = saved or self._rescue_weights(progress, failure)
            raise SharedError(f"{failure} `export` can still write it from {saved}.") from error

    def _save_last(self, progress: Progress) -> Path | None:
        """Saves the last step, unless that fails or would take the room that `final/` needs."""
        self._last_failed = False
        self.wait()
        if self._options.save_steps == 0 and not self._options.keep_best:
            return None
        try:
            if self._saved_step == progress.step or on_first_rank(self._rank, self._has_room_for_both):
                return self.save_now(progress)
            cause = f"The disk has no room for both {self._output.checkpoint(progress.step)} and the model."
        except SharedError as error:
            cause = str(error)
        self._console.warn(f"{cause} The finished model is written without that checkpoint.")
        return None

    def _has_room_for_both(self) -> bool:
        limit, steps = self._options.save_total_limit, self._output.checkpoint_steps()
        replaces_one = limit and set(steps[limit - 1 :]) - set(self._ranking.spared)
        taken = 0 if replaces_one else checkpoint_bytes(self._rank.program, self._source)
        return self._output.free_bytes(overwriting=False) >= taken + export_bytes(self._source)

    def _load_best(self, folder: Path) -> Path:
        try:
            load_checkpoint(self._rank, folder, ["master"])
        except DamagedCheckpoint as damage:
            raise SharedError(
                f"The best checkpoint, {folder}, is damaged: {damage.cause}. Restore it from a copy, or "
                "delete it to export the next best, and then pass --resume."
            ) from damage
        return folder

    def _rescue_weights(self, progress: Progress, failure: str) -> Path:
        """Saves the weights alone, which are nowhere but on the devices."""
        try:
            self._write(self._output.final_weights, progress, ["master"]).commit()
        except SharedError as error:
            raise SharedError(f"{failure} {error}") from error
        return self._output.final_weights

    def _publish_final(self, step: int, best: Best | BestHead | None) -> None:
        names = sorted([*self._source.side_files, *(file.name for file in self._source.layout.files)])
        final = {"files": names, "step": step, "best": best and best._asdict()}
        self._output.describe(recipe=self._recipe, final=final)
        self._make_way(self._output.final)
        durable_files.publish(self._output.final)

    def _score(self, step: int) -> Score | None:
        if self._evaluated and self._evaluated.step == step and self._run.eval_data:
            return {
                "eval_loss": self._evaluated.eval_loss,
                "held_out": self._run.eval_data.corpus.fingerprint,
            }
        return None

    def _write(
        self, folder: Path, progress: Progress, parts: Sequence[Part] = STATE_PARTS
    ) -> PendingCheckpoint:
        return PendingCheckpoint(
            self._rank,
            folder,
            self._source,
            asdict(progress),
            self._recipe,
            parts,
            remembered=self._run.remembered,
            score=self._score(progress.step),
        )

    def _commit(self, step: int, checkpoint: PendingCheckpoint) -> None:
        try:
            on_first_rank(self._rank, lambda: self._make_way(checkpoint.folder))
            checkpoint.commit()
        except SharedError as error:
            if self._saved_step is None:
                raise
            last = self._output.checkpoint(self._saved_step)
            raise SharedError(f"{error} The last whole checkpoint is {last}.") from error
        self._saved_step, self._last_failed = step, False
        if self._options.keep_best and (score := self._score(step)):
            self._ranking.add(step, score["eval_loss"])
        self._console.say(f"Saved {checkpoint.folder}")
        on_first_rank(self._rank, self._prune)

    def _prune(self) -> None:
        self._console.say_kept(self._output.prune(self._options.save_total_limit, self._ranking.spared))

    def _make_way(self, folder: Path) -> None:
        if os.path.lexists(folder):
            self._console.say_kept([self._output.set_aside(folder, "previous")])
