"""Reads the documents that a run trains on, and those that it holds out."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from trainer_runtime.data import Corpus, DataOptions, load_corpus
from trainer_runtime.data.images.processor import check_fits_tower
from trainer_runtime.data.vocabulary import with_eos, with_tokens
from trainer_runtime.errors import UserError
from trainer_runtime.program import WEIGHTED_LOSS_SUM, Program
from trainer_runtime.system.json_files import Json
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.recipe import other_reading
from trainer_runtime.training.request import Request
from trainer_runtime.training.startup.end_tokens import closing_stop


def read_training_data(
    program: Program, request: Request, tokenizer: Path | None, rows_per_update: int
) -> tuple[Corpus, Corpus | None, Json]:
    """The corpus to train on, the one to evaluate on, and what a resumed run needs to read the same."""
    options, output = request.options, request.output
    earlier = request.stored_run().get("remembered", {})
    checkpoint, manifest = next(output.manifests(), (None, None)) if options.resume else (None, None)
    needed = _tokens_needed(program, options, rows_per_update)
    to_read = earlier.get("tokens_needed") if checkpoint else needed
    commits = dict(earlier.get("data_commits", {}))  # data sets on the hub stay at the run's commits
    started_in = earlier.get("images_from", os.getcwd())
    stop = earlier.get("closing_stop", [])
    if program.model.lora and not (earlier and output.has_results()):
        stop = closing_stop(tokenizer, request.data_options, request.model)

    def read(names: tuple[str, ...], **choices: Any) -> Corpus:
        try:
            corpus = read_corpus(
                program,
                names,
                tokenizer,
                request.data_options,
                leave_out=[output.path],
                commits=commits,
                started_in=Path(started_in),
                **choices,
            )
        except UserError as error:
            if checkpoint and manifest and "inputs" not in earlier:  # an earlier release read this data
                raise UserError(f"{error}\n{other_reading(checkpoint, manifest.recipe)}") from error
            raise
        commits.update(corpus.commits)  # two splits of one data set come from one commit
        return corpus

    corpus, held_out = read(request.data, tokens_needed=to_read, closing_stop=stop), None
    outgrown = to_read is not None and (needed is None or needed > max(to_read, corpus.index["length"].sum()))
    if corpus.streamed and outgrown:
        raise UserError(
            f"The run streamed {corpus.streamed:,} records, too few for so many updates. Start a new "
            f"run from {checkpoint}, with a slice of the split that begins {corpus.streamed:,} records later."
        )
    if options.eval_fraction:
        corpus, held_out = corpus.split(options.eval_fraction)
    elif options.eval_data:
        held_out = read(options.eval_data, held_out=True).noting_overlap(corpus)
    reading: Json = {"data_commits": commits, "tokens_needed": to_read, "closing_stop": stop}
    return corpus, held_out, reading | ({"images_from": started_in} if program.tower else {})


def _tokens_needed(program: Program, options: TrainingOptions, rows_per_update: int) -> int | None:
    """The tokens that fill `--max-steps` updates, with those held out. None if the run goes by epochs."""
    if options.max_steps < 0:
        return None
    rows = options.max_steps * rows_per_update
    rows_read = (
        rows / (1 - options.eval_fraction) if options.eval_fraction < 1 else rows + options.eval_fraction
    )
    return math.ceil(rows_read * program.expanded_len)


def read_corpus(
    program: Program, data: tuple[str, ...], tokenizer: Path | None, options: DataOptions, **choices: Any
) -> Corpus:
    """Tokenizes files for this Program's row length and vocabulary. `choices` are `load_corpus`'s."""
    seq_len, vocab_size = program.job.seq_len, program.model.vocab_size
    tokenizer = with_eos(with_tokens(tokenizer, program.model.added_tokens), options.eos_token)
    choices.setdefault("pair_room", program.expanded_len if program.objective == "dpo" else None)
    corpus = load_corpus(
        data,
        tokenizer,
        seq_len=seq_len,
        vocab_size=vocab_size,
        options=options,
        targets_per_token=program.targets_per_token,
        takes_images=program.tower is not None,
        **choices,
    )
    if corpus.index["width"].any() and WEIGHTED_LOSS_SUM not in program.ports.metrics:
        raise UserError(
            "The data has weights, and this trainer was built before those were read. Build it again."
        )
    if corpus.images and program.tower and program.tower.max_tokens < seq_len:  # or the row is the limit
        check_fits_tower(int(corpus.images.tokens.max()), corpus.images.processor, program.tower.max_tokens)
    return corpus
