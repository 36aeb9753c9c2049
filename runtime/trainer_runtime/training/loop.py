"""One rank's way through a run. All ranks take every decision alike, and the first one keeps the record."""

from __future__ import annotations

import math
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from trainer_runtime.engine.mtp import trains_only_mtp
from trainer_runtime.engine.rank_engine import Outcome, RankEngine
from trainer_runtime.hosting.first_rank import SharedError
from trainer_runtime.rank import Rank
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.training.batches import Batch, Progress
from trainer_runtime.training.callbacks import Occasion, Verdict
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.logs.metrics import MetricsLine, finite_or_none
from trainer_runtime.training.logs.skipped import describe_rows
from trainer_runtime.training.objective import Objective, count_drafts
from trainer_runtime.training.preferences.objective import PreferenceObjective
from trainer_runtime.training.run import Run
from trainer_runtime.training.saving import Saver
from trainer_runtime.training.startup.sequence import StartingPoint, start_up
from trainer_runtime.training.work import model_flops


class Ending(NamedTuple):
    """Why a run ended, if it neither finished nor was paused."""

    signal: int | None = None
    error: str | None = None


def run_rank(run: Run, rank: Rank) -> Ending:
    console = Console(rank.index == 0, run.options.logging_steps)
    try:
        with ExitStack() as resources:
            resources.callback(console.close)
            return Loop(rank, run, start_up(rank, run, console, resources), console).train()
    except SharedError as error:
        console.say(f"Error: {error}")  # now, since a launcher kills every rank once the first has exited
        return Ending(error=str(error))


class Loop:
    """Decides when to update, evaluate, save and stop. The engine does the work on the device."""

    def __init__(self, rank: Rank, run: Run, start: StartingPoint, console: Console) -> None:
        self._rank, self._run, self._options, self._console = rank, run, run.options, console
        self._journal, self._progress = start.journal, start.progress
        self._engine = RankEngine(rank, run.options.seed, start.progress.applied)
        self._objective = (
            PreferenceObjective(self._engine, run, start)
            if run.data.corpus.paired
            else Objective(self._engine, run)
        )
        self._batches = run.batch_order(rank.program)
        self._schedule = self._batches.schedule(start.progress)
        self._saver = Saver(rank, run, start, console)
        self._first_step, self._lap_start = start.progress.step, 0.0
        self._verdict: Verdict | None = None  # of a callback
        self._trains_only_mtp = trains_only_mtp(rank.program)

    def train(self) -> Ending:
        batch = self._batches.batch(self._progress, self._rank.index)
        self._lap()
        while True:
            is_best = False
            if self._evaluation_is_due():
                is_best = self._evaluate()
                self._lap()
            stop_signal, save_is_due = self._agree()
            if stop_signal:
                return self._stop(stop_signal)
            if self._verdict == "pause":
                return self._stop(None)
            if self._is_last_step():
                return self._finish()
            if (save_is_due or is_best) and self._progress.step > self._first_step:
                self._sync_metrics()
                self._saver.start(self._progress)
                self._lap()
            batch = self._update(batch)
            self._saver.poll()

    def _is_last_step(self) -> bool:
        return self._progress.step == self._schedule.total_steps or self._verdict == "finish"

    def _call_back(self, occasion: Occasion, record: MetricsLine) -> None:
        if self._run.callbacks:
            self._verdict = self._run.callbacks.call(self._rank, occasion, record) or self._verdict
            self._lap()

    def _lap(self) -> float:
        """Seconds since the last call. An update's time counts the host's work, but no evaluation or save."""
        started, self._lap_start = self._lap_start, time.perf_counter()
        return self._lap_start - started

    def _agree(self) -> tuple[int | None, bool]:
        views = self._rank.exchange([self._rank.stop_signal(), self._saver.is_due(self._progress.step)])
        return next((number for number, _ in views if number), None), any(due for _, due in views)

    def _update(self, batch: Batch) -> Batch:
        """Makes one update. Returns the next batch, which it builds while the device works on this one."""
        rank, engine, before = self._rank, self._engine, self._progress
        after = self._batches.after_update(before)
        rate = self._schedule.rate(after.step)
        with ProgressBar(
            "Making the first update", shown=rank.index == 0 and before.step == self._first_step
        ):
            engine.weigh_aux_loss(self._options.router_aux_loss_coef, len(batch.positions))
            engine.forward_backward(self._objective.rows(batch))
            engine.optim_step(self._options, batch.num_targets, rate)
            following = self._batches.batch(after, rank.index)
            outcome = engine.outcome()
        seconds = self._lap()

        self._progress = after
        record = self._describe_update(batch, outcome, rate, seconds)
        self._record(record)
        self._console.show_update(record, self._schedule.total_steps, seconds)
        if outcome.applied:
            self._progress = replace(after, applied=engine.applied, non_finite_streak=0)
            self._note_skipped_head(outcome)
        else:
            self._note_skipped(before, batch, outcome)
        self._call_back("update", record)
        return following

    def _describe_update(self, batch: Batch, outcome: Outcome, rate: float, seconds: float) -> MetricsLine:
        job = self._rank.program.job
        flops = model_flops(
            self._rank.program, batch.distinct_tokens, batch.squared_lengths, batch.num_targets
        )
        figures = self._objective.figures(batch, outcome) | {"grad_norm": outcome.grad_norm}
        record: dict[str, Any] = {
            "step": self._progress.step,
            **{name: finite_or_none(value) for name, value in figures.items()},
            "learning_rate": rate,
            "num_tokens": batch.num_tokens,
            "tokens_per_second": batch.num_tokens / seconds,
            "mfu": flops / seconds / (job.ranks * job.peak_flops),
            "num_targets": batch.num_targets,
            "epoch": self._progress.epoch + self._progress.row / self._batches.rows,
        }
        if not outcome.applied:
            record["skipped"] = "not finite" if self._has_targets(batch, outcome) else "no targets"
        return record

    def _has_targets(self, batch: Batch, outcome: Outcome) -> bool:
        return bool(count_drafts(outcome) if self._trains_only_mtp else batch.num_targets)

    def _note_skipped_head(self, outcome: Outcome) -> None:
        if (head := outcome.mtp) and not head.applied and count_drafts(outcome):
            self._console.warn(
                f"The multi-token prediction head skipped step {self._progress.step}, with loss "
                f"{head.loss:.4g} and gradient norm {head.grad_norm:.4g}. The model was updated as usual."
            )

    def _note_skipped(self, before: Progress, batch: Batch, outcome: Outcome) -> None:
        step = self._progress.step
        if not self._has_targets(batch, outcome):
            self._console.warn(f"The rows of step {step} hold no target, so it changed nothing.")
            return
        rows = describe_rows(self._engine, self._batches.epoch(before.epoch), batch)
        self._console.warn(
            f"Skipped step {step}, with loss {outcome.loss:.4g} and gradient norm {outcome.grad_norm:.4g}. "
            f"Weights and moments are untouched. Its rows, in epoch {before.epoch + 1}:\n{rows}"
        )
        self._progress = replace(self._progress, non_finite_streak=before.non_finite_streak + 1)
        if self._progress.non_finite_streak >= self._options.max_skipped_updates:
            raise self._diverged(
                f"{self._progress.non_finite_streak} updates in a row, up to step {step}, were"
            )

    def _diverged(self, which: str) -> SharedError:
        self._saver.wait()
        return SharedError(
            f"Stopped without a final model: {which} not finite (see --max-skipped-updates). "
            "Look at the rows named above, or lower --learning-rate; "
            "--resume goes on from the last checkpoint."
        )

    def _evaluation_is_due(self) -> bool:
        step, every = self._progress.step, self._options.eval_steps
        if self._run.eval_data is None or self._progress.evaluated_step == step:
            return False
        if self._is_last_step():
            return True
        return self._options.eval_on_start if step == 0 else bool(every and step % every == 0)

    def _evaluate(self) -> bool:
        """Evaluates the held-out data. Returns whether --keep-best wants these weights saved."""
        assert self._run.eval_data is not None
        if (figures := self._objective.evaluate(self._run.eval_data)) is None:
            return False
        step = self._progress.step
        self._progress = replace(self._progress, evaluated_step=step)
        record = {"step": step} | {name: finite_or_none(value) for name, value in figures.items()}
        self._record(record)
        shown = (f"{printable(name)} {value:.4f}" for name, value in figures.items())
        self._console.say("  ".join([f"step {step}", *shown]))
        self._call_back("evaluation", record)
        # A frozen model's own loss cannot tell one checkpoint from another.
        ranked_by = "eval_mtp_loss" if self._trains_only_mtp else "eval_loss"
        return self._saver.note_evaluation(step, figures.get(ranked_by, math.nan))

    def _stop(self, number: int | None) -> Ending:
        """Saves and stops, for the signal `number`, or for None because a callback has paused the run."""
        self._console.close()
        cause = signal.Signals(number).name if number else "Paused"
        if self._progress.step == 0:
            self._console.say("Stopped before the first update, with nothing to save.")
            return Ending(signal=number)
        self._console.say(f"{cause}: saving step {self._progress.step} before stopping.")
        self._sync_metrics()
        folder = self._saver.save_now(self._progress)
        self._console.say(f"Stopped. --resume goes on from {folder}.")
        return Ending(signal=number)

    def _finish(self) -> Ending:
        self._console.close()
        if self._progress.non_finite_streak and not self._progress.applied:
            raise self._diverged("every update was")
        self._sync_metrics()
        self._saver.finish(self._progress)
        if self._journal:
            self._journal.draw_curves(finished=True)
        return Ending()

    def _record(self, record: MetricsLine) -> None:
        if self._journal:
            self._journal.add(record)

    def _sync_metrics(self) -> None:
        """Puts the metrics on the disk, so that after a power cut no checkpoint is ahead of them."""
        if self._journal:
            self._journal.metrics.sync()
