"""Reads the documents that a run trains on, and those that it holds out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer_runtime.data import Corpus, DataOptions, load_corpus
from trainer_runtime.data.vocabulary import with_eos, with_tokens
from trainer_runtime.program import Program
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.output_folder import OutputFolder


def read_training_data(
    program: Program,
    data: tuple[str, ...],
    tokenizer: Path | None,
    output: OutputFolder,
    options: TrainingOptions,
    data_options: DataOptions,
) -> tuple[Corpus, Corpus | None]:
    """The corpus to train on, and the one to evaluate on. The output folder is part of neither."""
    commits = _earlier_commits(output, options)
    corpus = read_corpus(program, data, tokenizer, data_options, [output.path], commits)
    if options.eval_fraction:
        return corpus.split(options.eval_fraction)
    if options.eval_data:
        commits |= corpus.commits  # two splits of one data set come from one commit
        return corpus, read_corpus(
            program, options.eval_data, tokenizer, data_options, [output.path], commits
        )
    return corpus, None


def _earlier_commits(output: OutputFolder, options: TrainingOptions) -> dict[str, str]:
    """A resumed run reads its data sets from the hub at the commits that it began with."""
    return dict(output.remembered().get("data_commits", {})) if options.resume else {}


def read_corpus(
    program: Program,
    data: tuple[str, ...],
    tokenizer: Path | None,
    options: DataOptions,
    leave_out: Sequence[Path] = (),
    commits: Mapping[str, str] | None = None,
) -> Corpus:
    """Tokenizes files for this Program's row length and vocabulary."""
    seq_len, vocab_size = program.job.seq_len, program.model.vocab_size
    tokenizer = with_eos(with_tokens(tokenizer, program.model.added_tokens), options.eos_token)
    return load_corpus(
        data,
        tokenizer,
        seq_len=seq_len,
        vocab_size=vocab_size,
        options=options,
        leave_out=leave_out,
        commits=commits,
    )
