"""`trainer-compiler eval`: builds for this machine, through the cache, and scores a model."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from trainer_compiler import api
from trainer_compiler.cli.auto_host import most_host_memory, with_enough_host_memory
from trainer_compiler.cli.auto_row import RunData, fitted_to_data, unfitted_job
from trainer_compiler.cli.build_options import (
    AUTO,
    adapter_keywords,
    for_evaluation,
    given_keywords,
    machine_options,
    targets_option,
)
from trainer_compiler.cli.run_job import with_tower_if_needed
from trainer_compiler.spec.model_sources import names_checkpoint
from trainer_runtime import cli as runtime
from trainer_runtime.checkpoints.adapter_sources import is_adapter, open_adapter
from trainer_runtime.errors import UserError
from trainer_runtime.training.config_file import ConfiguredCommand
from trainer_runtime.training.exporting import find_base
from trainer_runtime.training.output_folder import trained_weights
from trainer_runtime.weights.hub import is_local

# A build must train something. With only the last norm, it keeps no activations and next to no state.
_ALL_BUT_THE_LAST_NORM = r"\.layers\.|embed_tokens|lm_head"


@click.command("eval", cls=ConfiguredCommand)
@click.argument("model")
@runtime.evaluation_options
@machine_options(reads_data=True, host_memory="what the model needs")
@targets_option
@click.option(
    "--mtp", "train_mtp", is_flag=True, default=None, help="Score the multi-token prediction head too."
)
def evaluate(
    model: str,
    adapter: Path | None,
    data: tuple[str, ...],
    per_record: str | None,
    data_options: api.DataOptions,
    hosting: api.Hosting,
    **flags: Any,
) -> None:
    """Print a model's loss, token accuracy and exact match on some data, as JSON.

    MODEL is a Hugging Face folder, a hub id, a checkpoint-N folder or a run's output folder. An adapter
    is evaluated on the base that it names.
    """
    if not names_checkpoint(model):
        raise UserError(f"{model} gives only a model's sizes. Name a Hugging Face folder or a hub id.")
    adapter = adapter and trained_weights(adapter)
    if is_local(model):
        model = str(trained_weights(Path(model).expanduser()))
        if adapter is None and is_adapter(Path(model)):
            adapter = Path(model)
            remedy = f"Name it as MODEL, with --adapter {adapter}."
            model = str(find_base(open_adapter(adapter, verified=False), remedy)[1])
    if adapter and flags["train_mtp"]:
        raise UserError("--mtp scores a whole model. Merge the adapter first, with `export --merge`.")
    frozen = [_ALL_BUT_THE_LAST_NORM, *([r"^mtp\."] if flags["train_mtp"] else [])]
    trained = adapter_keywords(adapter) if adapter else {"freeze": frozen}
    keywords = {"seq_len": AUTO} | given_keywords(flags) | trained
    options = api.TrainingOptions(adapter=str(adapter) if adapter else None)
    evaluated = RunData(model, data, options, data_options, is_held_out=True)
    job = with_tower_if_needed(for_evaluation(unfitted_job(model, keywords)), evaluated)
    job = fitted_to_data(job, keywords, evaluated)
    if "host_memory" not in keywords:
        job = with_enough_host_memory(replace(job, host_memory=most_host_memory(job)), least=0)
    trainer = api.build(job, hosting=hosting)
    figures = trainer.evaluate(model, data, data_options, adapter=adapter, per_record=per_record)
    runtime.print_once(json.dumps(figures))
