"""Gives a LoRA job trained rows for the tokens that end its answers, if the base never stops at them."""

from __future__ import annotations

from dataclasses import replace

from trainer_compiler.cli.auto_row import RunData
from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.job import LONGEST_SEQ_LEN
from trainer_runtime.data.vocabulary import with_tokens
from trainer_runtime.hosting import is_main_process
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.startup.end_tokens import (
    base_folder,
    find_end_tokens,
    new_to_the_model,
    rows_for,
)


def with_end_rows(job: JobSpec, data: RunData) -> JobSpec:
    """The job, with whatever rows it lacks for learning to stop."""
    if not (job.lora_r and data.model and data.tokenizer):
        return job
    folder = with_tokens(data.tokenizer, job.model.added_tokens)
    labels = data.read(job, data.names, LONGEST_SEQ_LEN, held_out=False).entry.labels
    tokens = find_end_tokens(labels, folder, data.data_options)
    if not (new := new_to_the_model(tokens, folder, base_folder(data.model), with_adapter=True)):
        return job
    weights = (weight for weight in define_trainable(job).parameters if weight.policy.trained)
    trained = {rows.source.name for weight in weights for rows in weight.rows}
    if not (rows := rows_for(new, trained, job.lora.tokens)):
        return job
    said = f"The base has never stopped at {new[0].text}, so the adapter also trains that token's rows"
    follows = ", and learns to write the base's own eos after it" if job.objective == "sft" else ""
    Console(is_main_process()).say(printable(f"{said}{follows}."))
    return replace(job, lora=replace(job.lora, trainable_token_indices=tuple(rows.items())))
