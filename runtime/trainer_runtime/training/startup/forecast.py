"""What a run will take in updates, time and disk, said before any weights are loaded."""

from __future__ import annotations

import math

from trainer_runtime.checkpoints.writer import checkpoint_bytes
from trainer_runtime.data.tokens.token_cache import NO_LABELS
from trainer_runtime.errors import UserError
from trainer_runtime.program import Program
from trainer_runtime.system.terminal_text import counted, format_size
from trainer_runtime.training.batches import Progress
from trainer_runtime.training.logs.console import duration
from trainer_runtime.training.run import Run
from trainer_runtime.training.work import epoch_seconds, tower_seconds
from trainer_runtime.weights.export import export_bytes
from trainer_runtime.weights.layout import Weights

FEW_UPDATES = 20
_SHORTEST_SUGGESTED_ROW = 16
_WASTEFUL_FILL = 0.5


class Forecast:
    """Predicts a run. Without `weights`, which a dry run does not download, the source counts as bf16."""

    def __init__(self, run: Run, program: Program, weights: Weights | None, start: Progress | None) -> None:
        self._run, self._job, self._start = run, program.job, start or Progress()
        self._program, self._batches = program, run.batch_order(program)
        self._schedule = self._batches.schedule(self._start)
        self._updates = self._schedule.total_steps - self._start.step

        self._final_bytes = export_bytes(weights) if weights else _unseen_export_bytes(program)
        carried = sum(tensor.nbytes for tensor in weights.layout.carried) if weights else 0
        # While it lasts, a run from a folder, which could change, keeps a copy of the untrained tensors.
        self._copy_bytes = 0 if run.hub_id or run.source_is_own_checkpoint else carried
        self._checkpoint_bytes = checkpoint_bytes(program, weights)
        self._kept = len(run.output.checkpoint_steps()) if start else 0
        self._saves = 0 if start and not self._updates else self._count_saves()
        if run.options.keep_best:  # any evaluation may be the best so far
            self._saves += math.ceil(self._updates / (run.options.eval_steps or math.inf)) or not self._saves
        self._free_bytes = run.output.free_bytes(run.options.overwrite_output_dir)

    def describe(self) -> str:
        run, job, schedule = self._run, self._job, self._schedule
        resumed = f", {self._start.step:,} of them done" if self._start.step else ""
        sharing = f" / context-parallel {job.context_ranks}" if job.context_ranks > 1 else ""
        lines = {
            "Data": run.data.describe(),
            "Held out": run.eval_data.describe() if run.eval_data else None,
            "Updates": f"{schedule.total_steps:,}{resumed}; rows in each: {self._batches.rows_per_update:,} "
            f"(ranks {job.ranks}{sharing} x accumulation {run.accumulation})",
            "Schedule": f"{schedule.kind}, peak {schedule.peak:g}, warm-up {schedule.warmup_steps:,}",
            "Time": f"{duration(self._seconds())} predicted on {job.ranks} x {job.card}, "
            "without loading and saving",
            "Disk": f"{format_size(self._peak_bytes())} needed, {format_size(self._free_bytes)} free; "
            f"a checkpoint {format_size(self._checkpoint_bytes)}, "
            f"the final model {format_size(self._final_bytes)}",
        }
        return "\n".join(f"{name + ':':<10}{text}" for name, text in lines.items() if text)

    def warnings(self) -> list[str]:
        found = []
        total, warmup = self._schedule.total_steps, self._schedule.warmup_steps
        if 0 < total < FEW_UPDATES:
            found.append(f"The run has only {counted(total, 'update')}. {self._advise_on_few_updates()}")
        data = self._run.data
        filled = data.distinct_tokens / (data.counts.rows * data.corpus.seq_len)
        if data.corpus.documents_per_row and data.counts.rows > 1 and filled < _WASTEFUL_FILL:
            found.append(
                f"Rows are {filled:.0%} full, and padding costs nearly as much time as text. To pack them, "
                "for fewer and larger updates, leave out --documents-per-row, or turn on a config's packing."
            )
        if warmup > total > 0:
            found.append(f"The warm-up of {warmup:,} updates outlasts the run. Lower --warmup-steps.")
        if self._least_bytes() <= self._free_bytes < self._peak_bytes():
            found.append(
                f"The disk will fill up: the run needs {format_size(self._peak_bytes())}. "
                "Free some space, or lower --save-total-limit."
            )
        return found

    def check_disk(self) -> None:
        if self._free_bytes < self._least_bytes():
            smaller = (
                "" if self._run.options.save_steps == 0 else ", or do without checkpoints: --save-steps 0"
            )
            raise UserError(
                f"Too little disk space for {self._run.output.path}: {format_size(self._free_bytes)} is "
                f"free, and saving and exporting take {format_size(self._least_bytes())}. Free some, "
                f"choose another --output-dir{smaller}."
            )

    def _seconds(self) -> float:
        run, options = self._run, self._run.options
        epochs = self._updates / math.ceil(self._batches.rows / self._batches.rows_per_update)
        total = epochs * epoch_seconds(self._program, "micro_step", self._batches.epoch(self._start.epoch))
        total += epochs * tower_seconds(self._program, run.data)
        total += self._updates * self._job.predicted_seconds["update"]
        scores_reference = run.data.corpus.paired and not self._start.step
        if scores_reference:
            total += min(epochs, 1) * epoch_seconds(self._program, "evaluate", self._batches.epoch(0))
        if run.eval_data:
            evaluations = math.ceil(self._updates / (options.eval_steps or math.inf)) or 1
            each = epoch_seconds(self._program, "evaluate", run.eval_data.epoch())
            total += (evaluations + options.eval_on_start + scores_reference) * each
        return total

    def _count_saves(self) -> int:
        options = self._run.options
        if options.save_steps is None:
            by_the_clock = 1 + self._seconds() / (60 * options.save_minutes)
            return int(min(by_the_clock, self._updates)) or 1  # a run saves only between updates
        if options.save_steps == 0:
            return 0
        return math.ceil(self._updates / options.save_steps) or 1

    def _least_bytes(self) -> int:
        """The free disk space without which even an uninterrupted run cannot finish."""
        if self._kept and self._kept >= self._run.options.save_total_limit > 0 and self._saves:
            # A new checkpoint frees an old one.
            return self._copy_bytes + max(self._checkpoint_bytes, self._final_bytes)
        return self._copy_bytes + min(self._saves, 1) * self._checkpoint_bytes + self._final_bytes

    def _peak_bytes(self) -> int:
        """The most disk space that the run takes.

        An old checkpoint is deleted only after the next is whole.
        """
        limit, every = self._run.options.save_total_limit, self._kept + self._saves
        if limit and self._run.options.keep_best:
            limit += 1
        while_saving = min(every, limit + 1) if limit else every
        at_the_end = min(every, limit) if limit else every
        peak = max(
            while_saving * self._checkpoint_bytes, at_the_end * self._checkpoint_bytes + self._final_bytes
        )
        return max(self._least_bytes(), self._copy_bytes + peak - self._kept * self._checkpoint_bytes)

    def _advise_on_few_updates(self) -> str:
        """Says how to get more updates. A shorter row gives more, but must still hold the longest chat."""
        options, data = self._run.options, self._run.data
        if options.max_steps >= 0:
            return "For more, raise --max-steps."
        if most := data.corpus.documents_per_row:
            return f"For more, raise --num-train-epochs{', or lower --documents-per-row' * (most > 1)}."
        if data.corpus.paired:
            return "For more, raise --num-train-epochs, or lower --seq-len as far as the pairs fit."
        tokens, index = data.counts.tokens * options.num_train_epochs, data.corpus.index
        fitting = max(tokens / (FEW_UPDATES * self._batches.rows_per_update), _SHORTEST_SUGGESTED_ROW)
        corpora = [rows.corpus.index for rows in (data, self._run.eval_data) if rows]
        longest_chat = max(one["length"][one["label_start"] != NO_LABELS].max(initial=1) for one in corpora)
        seq_len = 2 ** max(int(math.log2(fitting)), math.ceil(math.log2(longest_chat)))
        seq_len += -seq_len % (16 * self._job.context_ranks)  # so that the parts are equal, in fp8 too
        if seq_len >= min(self._job.seq_len, data.counts.tokens / self._batches.rows_per_update):
            return "For more, raise --num-train-epochs."
        too_long = int((index["length"] > seq_len).sum())
        cost = f" (which splits {too_long:,} of the texts)" if too_long else ""
        return f"For more, raise --num-train-epochs, or build with --seq-len {seq_len}{cost}."


def _unseen_export_bytes(program: Program) -> int:
    """The size of an export whose source is not downloaded: an adapter in fp32, or a model in bf16."""
    model = program.model
    return sum(math.prod(tensor.shape) for tensor in model.adapters or model.tensors) * (
        4 if model.adapters else 2
    )
