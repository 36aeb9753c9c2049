"""Checks that a run may use its output folder, locks it, and moves earlier results out of the way."""

from __future__ import annotations

import os
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainer_runtime.errors import UserError
from trainer_runtime.hosting.first_rank import SharedError, on_first_rank
from trainer_runtime.rank import Rank
from trainer_runtime.system.terminal_text import listed
from trainer_runtime.training.best import spared_steps
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.logs.curves import describe_data
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.run import Run

# By default, an NFS client may go on believing for 60 s that a new folder does not exist (acdirmax).
_NFS_CACHE_SECONDS = 65.0
_NAMES_SHOWN = 3


def check_usable(output: OutputFolder, options: TrainingOptions) -> None:
    existing = output.nearest_existing()
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"{existing} is not a folder that can be written to. Choose another --output-dir.")
    check_folder_is_free(output, options)


def check_folder_is_free(output: OutputFolder, options: TrainingOptions) -> None:
    """Refuses another tool's results whatever the flags, and an earlier run's unless a flag deals with it."""
    if foreign := [path.name for path in output.foreign_paths()]:
        names = listed(foreign, _NAMES_SHOWN)
        raise UserError(
            f"{output.path} holds {names}, which this trainer did not write and will not delete. "
            "A run needs such names for itself. Choose another --output-dir, or move them away."
        )
    if output.holds_a_run() and not (options.resume or options.overwrite_output_dir):
        raise UserError(
            f"{output.path} already holds a run. Pass --resume to go on with it, "
            "--overwrite-output-dir to delete it, or choose another --output-dir."
        )


def claim(rank: Rank, run: Run, resources: ExitStack) -> None:
    """Locks the folder until `resources` is closed, and checks that every rank sees the same one."""

    def lock() -> str:
        mark = resources.enter_context(run.output.claimed())
        check_folder_is_free(run.output, run.options)  # another run may have started since the first check
        return mark

    mark = on_first_rank(rank, lock)
    sees_it = rank.exchange(run.output.has_mark(mark, rank.heartbeat, _NFS_CACHE_SECONDS))
    if not all(sees_it):
        raise SharedError(
            f"Rank {sees_it.index(False)} does not see the {run.output.path} that rank 0 writes to. "
            "Choose an --output-dir on a file system that all nodes share."
        )


def make_room(run: Run, resumed: bool, recipe: dict[str, Any], console: Console) -> None:
    """Deletes or renames what an earlier run left, and writes this run's trainer_run.json."""
    output = run.output
    if run.options.overwrite_output_dir:
        console.say_kept(output.delete_run())
    earlier = output.read_description()
    for result in filter(Path.exists, (output.final, output.final_weights)):
        console.say(f"The earlier {result.name} is now {output.set_aside(result, 'previous')}")
    if not resumed and output.holds_a_run() and earlier.get("recipe") != recipe:
        console.say(f"Another run's metrics are now {output.set_aside(output.metrics, 'previous')}")
    # A crash may have come between a save and its pruning.
    console.say_kept(output.prune(run.options.save_total_limit, spared_steps(output, run.options.keep_best)))
    run_id = earlier["id"] if earlier and resumed else secrets.token_hex(8)
    output.write_description(run_id, recipe, run.remembered | {"data": describe_data(run)})
