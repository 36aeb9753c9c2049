"""`train`, from outside the ranks: what is said before they start and after they end."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainer_runtime.checkpoints.weight_sources import side_folder
from trainer_runtime.data.prefixes.saving import find_saving
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting, host, is_main_process
from trainer_runtime.package import Package
from trainer_runtime.program import Program
from trainer_runtime.system.json_files import Json, read_records
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.training import adapting
from trainer_runtime.training.batches import Progress
from trainer_runtime.training.best import Best, BestHead, read_best
from trainer_runtime.training.logs import reporters
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.logs.journal import try_drawing_curves
from trainer_runtime.training.loop import run_rank
from trainer_runtime.training.run import Run
from trainer_runtime.training.startup import resuming
from trainer_runtime.training.startup.forecast import Forecast
from trainer_runtime.weights.cut_builds import describe_cut, layers_of_cut_build
from trainer_runtime.weights.hub import download_weights
from trainer_runtime.weights.layout import Weights
from trainer_runtime.weights.side_files import describe_left_behind


@dataclass(frozen=True)
class Result:
    """Where a run stands when `train` returns."""

    step: int
    loss: float | None  # of the last update
    eval_loss: float | None  # of the last evaluation
    model: Path | None  # final/, or None if a callback paused the run
    checkpoint: Path | None  # the newest
    best: Best | BestHead | None  # with `keep_best`, the checkpoint that `model` was made from


class RunFailed(UserError):
    """The ranks have stopped together, and the first has already printed this message."""


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the run, which saved a checkpoint first."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def dry_run(program: Program, run: Run, on_this_machine: bool = True) -> str:
    """Checks and describes a run, without downloading weights.

    In a forecast for another machine, what only this one lacks is a warning and no error.
    """
    console = Console(is_main_process())
    has_weights = (
        on_this_machine or run.from_scratch or any(Path(run.model_folder or "").glob("*.safetensors"))
    )
    weights = run.open_weights(program) if has_weights and not run.hub_id else None
    if not (has_weights or run.hub_id):
        console.warn(f"{run.model_folder} holds no safetensors weights, which the run itself will need.")
    if run.options.resume and resuming.has_finished(run, program, weights):
        return f"The run in {run.output.path} has already finished."
    forecast = _forecast(program, run, weights)
    for check in (forecast.check_disk, partial(reporters.check_installed, run.options.reporters)):
        try:
            check()
        except UserError as error:
            if on_this_machine:
                raise
            console.warn(f"The run could not start on this machine. {error}")
    _advise(program, run, weights, forecast, console)
    return forecast.describe()


def run_training(package: Package, run: Run, hosting: Hosting) -> Result:
    program, console = package.program, Console(is_main_process())
    reporters.check_installed(run.options.reporters)
    if run.hub_id and run.model_folder:
        download_weights(run.hub_id, run.model_folder)
    weights = run.open_weights(program)
    recipe = run.recipe(program, weights)
    if run.options.resume and resuming.has_finished(run, program, weights):
        console.say(f"The run in {run.output.path} has already finished.")
        if is_main_process():  # a kill may have come between the export and the curves
            try_drawing_curves(run.output, program.model.name, True, console)
        return _result(run)

    forecast = _forecast(program, run, weights)
    console.say(forecast.describe())
    _advise(program, run, weights, forecast, console)
    forecast.check_disk()

    # Ranks that a launcher started each read their own flags and files, and must have read the same.
    held_out = run.eval_data.corpus.fingerprint if run.eval_data else None
    in_step = "eval_steps", "eval_on_start", "save_steps", "resume", "max_skipped_updates", "keep_best"
    cadence = [*(getattr(run.options, name) for name in in_step), bool(run.callbacks)]
    ending, *_ = host(
        package.folder,
        program,
        partial(run_rank, run),
        hosting=hosting,
        references=package.references,
        data_fingerprint=hashlib.sha256(json.dumps([recipe, held_out, cadence]).encode()).hexdigest(),
        graceful_stop=True,
        folder=run.output.path,
    )
    if ending.error:
        raise RunFailed(ending.error)
    if ending.signal:
        raise Interrupted(ending.signal)
    if cut := describe_cut(layers_of_cut_build(program.model)):
        console.warn(cut)
    return _result(run)


def _forecast(program: Program, run: Run, weights: Weights | None) -> Forecast:
    newest = resuming.preview(run.output, run.recipe(program, weights)) if run.options.resume else None
    return Forecast(run, program, weights, Progress(**newest.progress) if newest else None)


def _advise(
    program: Program, run: Run, weights: Weights | None, forecast: Forecast, console: Console
) -> None:
    for remark in adapting.remarks(program, weights, training=True):
        console.warn(remark)
    for token in run.end_tokens:
        cause = "is the --eos-token" if token.ends_documents else "ends the trained turns"
        console.say(
            f"{printable(token.text)} {cause}, so the trained model's config, generation config and "
            "tokenizer will name it as an eos."
        )
    could_share = program.expanded_len == program.job.seq_len and not run.options.resume
    if could_share and is_main_process() and (saving := find_saving(run.data)):
        console.say(saving.describe())
    for warning in forecast.warnings():
        console.warn(warning)
    if run.model_folder and (left := describe_left_behind(side_folder(run.model_folder))):
        console.say(left)
    if cut := describe_cut(layers_of_cut_build(program.model)):
        console.warn(cut)


def _result(run: Run) -> Result:
    output = run.output
    last: Json = {}
    for record in read_records(output.metrics):
        last |= record
    final = output.final_record()
    return Result(
        step=final["step"] if final else max([0, *output.checkpoint_steps()]),
        loss=last.get("loss"),
        eval_loss=last.get("eval_loss"),
        model=output.final if output.final.exists() else None,
        checkpoint=output.newest_checkpoint(),
        best=read_best(final),
    )
