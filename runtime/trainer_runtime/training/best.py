"""`--keep-best`: which checkpoint had the least held-out loss."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from trainer_runtime.system.json_files import Json
from trainer_runtime.training.output_folder import OutputFolder


class Best(NamedTuple):
    eval_loss: float
    step: int


class BestHead(NamedTuple):
    """The best of a run that trains only the multi-token prediction head."""

    eval_mtp_loss: float
    step: int


def read_best(final: Json | None) -> Best | BestHead | None:
    """The checkpoint that was exported as the best, from the record of `final/`."""
    if not (best := final and final["best"]):
        return None
    return Best(**best) if "eval_loss" in best else BestHead(**best)


def read_scores(output: OutputFolder, held_out: str | None) -> list[tuple[int, float | None]]:
    """The step and loss of each checkpoint that was scored on the data with this fingerprint."""
    manifests = (manifest for _, manifest in output.manifests()) if held_out else ()
    return [
        (it.progress["step"], it.score["eval_loss"])
        for it in manifests
        if it.score and it.score["held_out"] == held_out
    ]


class Ranking:
    """The held-out losses of a run's checkpoints. A loss is None if it has been lost."""

    def __init__(self, scores: Iterable[tuple[int, float | None]]) -> None:
        self.best: Best | None = None
        self.unranked: list[int] = []
        for step, eval_loss in scores:
            self.add(step, eval_loss)

    def add(self, step: int, eval_loss: float | None) -> None:
        if eval_loss is None:
            self.unranked.append(step)
        elif self.is_beaten_by(Best(eval_loss, step)):
            self.best = Best(eval_loss, step)

    def is_beaten_by(self, candidate: Best) -> bool:
        return self.best is None or candidate < self.best

    @property
    def spared(self) -> list[int]:
        """The steps that `--save-total-limit` must not delete, since one of them is the best."""
        return self.unranked + ([self.best.step] if self.best else [])
