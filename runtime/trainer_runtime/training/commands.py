"""`train` and `eval`: everything that can be checked without a device is checked first."""

from __future__ import annotations

import hashlib
import json
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from trainer_runtime.checkpoints.opening import is_checkpoint, load_weights, open_weights, side_folder
from trainer_runtime.data import Corpus, DataOptions, Packing, load_corpus
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting, host, speaks
from trainer_runtime.hub import SIDE_FILES, is_local, model_folder
from trainer_runtime.package import Package
from trainer_runtime.program import Program
from trainer_runtime.rank import Rank
from trainer_runtime.training import reporters, resuming
from trainer_runtime.training.console import Console
from trainer_runtime.training.course import Progress
from trainer_runtime.training.forecast import Forecast
from trainer_runtime.training.loop import train_rank
from trainer_runtime.training.metrics import read_records
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.run import Run
from trainer_runtime.training.update import evaluate
from trainer_runtime.weights.byte_tokenizer import BYTE_VALUES
from trainer_runtime.weights.matching import check_config


def prepare_run(
    program: Program,
    model: str | None,
    from_scratch: bool,
    data: tuple[str, ...],
    output: OutputFolder,
    options: TrainingOptions,
    data_options: DataOptions,
) -> Run:
    """Of a model on the hub, this fetches only the side files."""
    _check_options(program, options)
    if model is None and not from_scratch:
        raise UserError("There are no weights to start from. Name a --model, or pass --from-scratch.")
    _check_output(output, options)
    folder = None if model is None else _find_model(model, output, options.resume)
    if folder and not from_scratch:
        check_config(program.model, side_folder(folder))
    own_checkpoint = folder is not None and output.owns(folder)
    tokenizer = side_folder(folder) if folder else None
    if from_scratch and tokenizer and not any(tokenizer.glob("tokenizer*")):
        tokenizer = None
    corpus = _load(program, data, tokenizer, data_options)
    held_out = _load(program, options.eval_data, tokenizer, data_options) if options.eval_data else None
    if options.eval_fraction:
        corpus, held_out = corpus.split(options.eval_fraction)
    return Run(
        options=options,
        output=output,
        model_folder=folder,
        hub_id=None if model is None or from_scratch or own_checkpoint or is_local(model) else model,
        source_is_own_checkpoint=own_checkpoint,
        from_scratch=from_scratch,
        reads_bytes=not tokenizer
        and bool(corpus.entry.tokens.max() < BYTE_VALUES <= program.model.vocab_size),
        accumulation=options.gradient_accumulation_steps or program.job.accumulation_steps,
        data=corpus.pack(shuffle=not options.no_shuffle),
        data_fingerprint=corpus.fingerprint,
        eval_data=held_out.pack(shuffle=False) if held_out else None,
    )


def train(package: Package, run: Run, hosting: Hosting, dry_run: bool) -> int:
    """Returns the exit status."""
    program, console = package.program, Console(speaks())
    weights = None
    if not (run.hub_id and dry_run):
        run = replace(run, model_folder=model_folder(run.hub_id)) if run.hub_id else run
        weights = run.open_weights(program)
    recipe = run.recipe(program, weights)
    if run.options.resume and resuming.has_finished(run.output, recipe):
        console.say(f"The run in {run.output.path} has already finished.")
        return _report_finished(run.output)

    newest = resuming.preview(run.output, recipe) if run.options.resume else None
    forecast = Forecast(run, program, weights, Progress(**newest.progress) if newest else None)
    (click.echo if dry_run and speaks() else console.say)(forecast.describe())
    for warning in forecast.warnings():
        console.warn(warning)
    forecast.check_disk()
    if dry_run:
        return 0

    # Ranks that a launcher started each read their own flags and files, and must have read the same.
    held_out = run.eval_data.corpus.fingerprint if run.eval_data else None
    cadence = [run.options.eval_steps, run.options.eval_on_start, run.options.save_steps, run.options.resume]
    ending, *_ = host(
        package.folder,
        program,
        partial(train_rank, run),
        hosting=hosting,
        references=package.references,
        data_fingerprint=hashlib.sha256(json.dumps([recipe, held_out, cadence]).encode()).hexdigest(),
        graceful_stop=True,
    )
    if ending.failure and speaks():
        raise UserError(ending.failure)
    if ending.failure or ending.signal:
        return 128 + ending.signal if ending.signal else 1
    return _report_finished(run.output)


def evaluate_model(
    package: Package, model: str, data: tuple[str, ...], data_options: DataOptions, hosting: Hosting
) -> None:
    program, folder = package.program, model_folder(model)
    open_weights(folder, program.model)
    corpus = _load(program, data, side_folder(folder), data_options)
    packing = corpus.pack(shuffle=False)
    Console(speaks()).say(packing.describe())
    loss, *_ = host(
        package.folder,
        program,
        partial(_evaluate_rank, folder, packing),
        hosting=hosting,
        references=package.references,
        data_fingerprint=corpus.fingerprint,
    )
    if loss is None or not math.isfinite(loss):
        raise UserError(f"The loss of {model} on this data is not finite. Check that its weights are sound.")
    if speaks():
        click.echo(json.dumps({"eval_loss": loss, "num_targets": packing.counts.targets}))


def _evaluate_rank(folder: Path, packing: Packing, rank: Rank) -> float | None:
    load_weights(rank, folder)
    with Console(rank.index == 0).counting("evaluating", packing.counts.rows) as bar:
        return evaluate(rank, packing, bar.update)


def _find_model(model: str, output: OutputFolder, resume: bool) -> Path:
    own_checkpoint = resuming.newest_readable(output) if resume else None
    try:
        folder = model_folder(model, SIDE_FILES)
    except UserError as error:
        if own_checkpoint is None:
            raise
        Console(speaks()).warn(f"{error} The checkpoint holds all that this run needs of it.")
        return own_checkpoint
    if not output.owns(folder):
        return folder
    if own_checkpoint is None or not is_checkpoint(folder):
        raise UserError(
            f"A run in {output.path} would replace {folder}, which it starts from. "
            "Choose another --output-dir."
        )
    return own_checkpoint


def _load(program: Program, data: tuple[str, ...], tokenizer: Path | None, options: DataOptions) -> Corpus:
    job, model = program.job, program.model
    return load_corpus(data, tokenizer, seq_len=job.seq_len, vocab_size=model.vocab_size, options=options)


def _check_options(program: Program, options: TrainingOptions) -> None:
    if (options.gradient_accumulation_steps or 1) > 1 and program.job.accumulation_steps == 1:
        raise UserError(
            "This trainer was built without memory for gradient accumulation. Build it again with "
            f"--gradient-accumulation-steps {options.gradient_accumulation_steps}; that takes any number."
        )
    if options.resume and options.overwrite_output_dir:
        raise UserError(
            "--resume keeps the earlier run and --overwrite-output-dir deletes it. Pass only one."
        )
    if options.eval_data and options.eval_fraction:
        raise UserError("--eval-data and --eval-fraction each choose the held-out data. Pass only one.")
    if (options.eval_steps or options.eval_on_start) and not (options.eval_data or options.eval_fraction):
        flag = "--eval-steps" if options.eval_steps else "--eval-on-start"
        raise UserError(f"{flag} has nothing to evaluate. Add --eval-data FILE or --eval-fraction 0.05.")
    reporters.check_installed(options.report_to)


def _check_output(output: OutputFolder, options: TrainingOptions) -> None:
    existing = output.nearest_existing()
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"{existing} is not a folder that can be written to. Choose another --output-dir.")
    resuming.check_folder_is_free(output, options)


def _report_finished(output: OutputFolder) -> int:
    if speaks():
        result = {"step": 0}
        for record in read_records(output.metrics):
            result |= {key: record[key] for key in ("step", "loss", "eval_loss") if key in record}
        click.echo(json.dumps(result | {"model": str(output.final), "curves": str(output.curves)}))
    return 0
