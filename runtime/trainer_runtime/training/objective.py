"""What a run minimises, as the loop sees it: its rows' inputs, its figures, and its evaluation."""

from __future__ import annotations

from trainer_runtime.data import Packing, Row
from trainer_runtime.engine import mtp
from trainer_runtime.engine.ports import for_mean_loss
from trainer_runtime.engine.rank_engine import Outcome, RankEngine
from trainer_runtime.program import AUX_LOSS, PEAK_LOAD, WEIGHTED_LOSS_SUM
from trainer_runtime.training.adapting import with_dropout
from trainer_runtime.training.batches import Batch
from trainer_runtime.training.run import Run
from trainer_runtime.training.scores import score


class Objective:
    """Supervised fine-tuning: the mean cross-entropy of an update's targets. Every rank has one."""

    def __init__(self, engine: RankEngine, run: Run) -> None:
        self._engine, self._run = engine, run
        self._is_weighted = bool(run.data.corpus.index["width"].any())

    def rows(self, batch: Batch) -> list[Row]:
        """The batch's rows, with the inputs that the loss needs."""
        width = self._engine.program.targets_per_token
        rows = with_dropout(self._engine, self._run.options.seed, batch)
        return [for_mean_loss(row, batch.num_targets, width) for row in rows]

    def figures(self, batch: Batch, outcome: Outcome) -> dict[str, float | None]:
        """The update's `loss`, and the other means that the Program measures, as the logs name them."""
        count = batch.num_targets
        loss = outcome.sums[WEIGHTED_LOSS_SUM] if self._is_weighted else outcome.loss
        figures = {"loss": loss if count else None}
        if (hits := outcome.sums.get("token_hits_sum")) is not None:
            figures["mean_token_accuracy"] = hits / count if count else None
        return figures | self._routing_figures(batch, outcome) | _mtp_figures(outcome)

    def _routing_figures(self, batch: Batch, outcome: Outcome) -> dict[str, float]:
        """The means over the rows that a mixture of experts measures."""
        row_parts = len(batch.positions) * self._engine.program.job.context_ranks
        sums = {name: outcome.sums.get(f"{name}_sum") for name in (AUX_LOSS, PEAK_LOAD)}
        return {name: total / row_parts for name, total in sums.items() if total is not None}

    def evaluate(self, data: Packing) -> dict[str, float] | None:
        """The `eval_` figures of held-out data, or None if a signal has cut the evaluation short."""
        scores = score(self._engine, data)
        return scores.figures(by_file=bool(self._run.options.eval_data)) if scores else None


def count_drafts(outcome: Outcome) -> float:
    """The places at which the update scored the multi-token prediction head."""
    return outcome.sums.get(f"{mtp.COUNTS}_sum", 0)


def _mtp_figures(outcome: Outcome) -> dict[str, float]:
    if outcome.mtp is None or not (drafts := count_drafts(outcome)):
        return {}
    accuracy = outcome.sums[f"{mtp.HITS}_sum"] / drafts
    return {"mtp_loss": outcome.mtp.loss, "mtp_accuracy": accuracy, "mtp_grad_norm": outcome.mtp.grad_norm}
