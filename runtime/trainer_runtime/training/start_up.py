"""Brings the ranks and the output folder to the state in which the next update begins."""

from __future__ import annotations

import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from trainer_runtime.checkpoints.opening import load_weights
from trainer_runtime.rank import Rank
from trainer_runtime.together import on_first_rank
from trainer_runtime.training import resuming
from trainer_runtime.training.console import Console
from trainer_runtime.training.course import Progress
from trainer_runtime.training.journal import Journal
from trainer_runtime.training.run import Run
from trainer_runtime.weights.layout import Weights


@dataclass
class Start:
    weights: Weights
    progress: Progress
    resumed: bool
    journal: Journal | None = None  # the first rank's


def start_up(rank: Rank, run: Run, console: Console, resources: ExitStack) -> Start:
    """An earlier run's files are touched only once every rank holds its weights."""
    output, options = run.output, run.options
    weights = run.open_weights(rank.program)
    recipe = run.recipe(rank.program, weights)

    def claim() -> None:
        resources.enter_context(output.claimed())
        resuming.check_folder_is_free(output, options)

    on_first_rank(rank, claim)
    manifest = resuming.restore_newest(rank, output, recipe, console) if options.resume else None
    if manifest:
        start = Start(weights, Progress(**manifest.progress), resumed=True)
        console.say(f"Resuming from {output.checkpoint(start.progress.step)}")
        if changes := resuming.changes(manifest.recipe, recipe):
            console.warn(
                f"The settings differ from the checkpoint's, and the new ones hold: {'; '.join(changes)}."
            )
    else:
        if options.resume:
            console.say(f"There is no checkpoint in {output.path}: starting from the beginning.")
        start = Start(weights, Progress(), resumed=False)
        load_weights(rank, weights)
    rank.exchange("loaded")

    def open_journal() -> None:
        _prepare_folder(run, start, recipe, console)
        start.journal = Journal(run, rank.program.model.name, start.progress, console)
        resources.callback(start.journal.close)

    on_first_rank(rank, open_journal)
    return start


def _prepare_folder(run: Run, start: Start, recipe: dict[str, Any], console: Console) -> None:
    output = run.output
    if run.options.overwrite_output_dir:
        output.delete_run()
    if output.final.exists():
        console.say(f"The earlier final model is now {output.set_aside(output.final, 'previous')}")
    output.prune(run.options.save_total_limit)  # a crash may have come between a commit and its pruning
    run_id = output.read_description().get("id") if start.resumed else None
    output.write_description(run_id or secrets.token_hex(8), recipe)
