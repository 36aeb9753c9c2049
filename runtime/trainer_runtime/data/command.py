"""The `data` command: shows files as a model will be trained on them."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import click
import numpy as np

from trainer_runtime.data.corpus import Corpus, load_corpus
from trainer_runtime.data.images.placing import Found
from trainer_runtime.data.options import DataOptions, add_tokens_option, with_data_options
from trainer_runtime.data.prefixes.rows import pack_rows
from trainer_runtime.data.prefixes.saving import factor_for_pairs, find_saving
from trainer_runtime.data.tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer, text_settings
from trainer_runtime.data.vocabulary import refuse_garbled_tokens, with_eos, with_tokens
from trainer_runtime.program import NO_TARGET
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.weights.hub import model_folder

_ANY_VOCABULARY = 2**31 - 1
_LONGEST_RUN = 400  # tokens shown of one stretch of targets or of context
_SIDES = (", chosen", ", rejected")
_TARGET_SHADES = ("green", "bright_green")  # in turn, so that each token can be seen


DefaultRow = Callable[[str, tuple[str, ...], tuple[str, ...], DataOptions, str], int]


def make_data_command(
    spec_vocabulary: Callable[[str], int | None] = lambda model: None,
    *,
    default_row: DefaultRow,
    locate: Callable[[str], str] = str,
) -> click.Command:
    """Makes the `data` command.

    `spec_vocabulary` gives the vocabulary size of a MODEL that is a spec, and None for a checkpoint.
    `default_row` gives the row that `train` will use for a model, files, added tokens, options and objective.
    `locate` gives the name under which MODEL's config and tokenizer are found.
    """

    @click.command("data", short_help="Show the tokens, the loss mask and the counts of data files.")
    @click.argument("model", callback=lambda _, __, name: locate(name))
    @click.argument("files", metavar="FILE...", nargs=-1, required=True)
    @click.option("--jsonl", is_flag=True, help="Print every document's input_ids and labels, one a line.")
    @click.option(
        "--seq-len",
        type=click.IntRange(2, 2**31 - 1),
        help="Tokens in a row.  [default: as `train` will have]",
    )
    @click.option(
        "--show", type=click.IntRange(0), default=3, show_default=True, help="Documents to show of each file."
    )
    @click.option(
        "--objective",
        type=click.Choice(["sft", "dpo"]),
        default="sft",
        show_default=True,
        help="dpo reads pairs.",
    )
    @add_tokens_option
    @with_data_options
    def data(model: str, **arguments: Any) -> None:
        """Show FILEs (files, folders, globs or hub data sets) as MODEL will be trained on them.

        MODEL is a Hugging Face folder or hub id; only its tokenizer files are read.
        """
        given = (arguments[name] for name in ("files", "add_tokens", "data_options", "objective"))
        arguments["seq_len"] = arguments["seq_len"] or default_row(model, *given)
        _inspect(model, spec_vocabulary(model), **arguments)

    return data


def _inspect(
    model: str,
    vocab_size: int | None,
    files: tuple[str, ...],
    jsonl: bool,
    seq_len: int,
    show: int,
    objective: str,
    add_tokens: tuple[str, ...],
    data_options: DataOptions,
) -> None:
    folder: Path | None = None
    if vocab_size:
        click.echo(
            f"{printable(model)} has no tokenizer, so text is bytes, as with --from-scratch.", err=True
        )
    else:
        folder = model_folder(model, TOKENIZER_FILES)
    has_tokenizer = folder is None or (folder / "tokenizer.json").exists()
    vocab_size = vocab_size or _vocabulary(folder, has_tokenizer) + len(add_tokens)
    if add_tokens:
        refuse_garbled_tokens(folder, add_tokens)
    folder = with_eos(with_tokens(folder, add_tokens), data_options.eos_token)
    corpus = load_corpus(
        files,
        folder,
        seq_len=seq_len,
        vocab_size=vocab_size,
        options=data_options,
        tokens_needed=0,
        pair_room=2 * seq_len if objective == "dpo" else None,
    )
    if jsonl:
        for document in corpus.index:
            click.echo(json.dumps(_as_record(corpus, document)))
    else:
        _show(corpus, load_tokenizer(folder) if has_tokenizer else None, show)
    factor = factor_for_pairs(corpus, shuffle=True) if corpus.paired else 1
    packing = pack_rows(corpus, True, int(factor * seq_len), even_ends=True)
    click.echo(packing.describe(), err=True)
    if saving := find_saving(packing):
        click.echo(saving.describe(), err=True)


def _as_record(corpus: Corpus, document: np.void) -> dict[str, Any]:
    """The document as a record of token ids, which reads as the same again."""
    tokens, labels, images = corpus.read(document)
    record = {"input_ids": tokens.tolist(), "labels": labels.tolist()}
    if images:
        record["images"] = [image.as_text() for _, image in images]
    if (weighted := corpus.entry.weights_of(document)) is None:
        return record
    if weighted.shape[1] == 1:
        return record | {"weights": weighted["weight"][:, 0].tolist()}
    return record | {"weights": weighted["weight"].tolist(), "target_ids": weighted["id"].tolist()}


def _vocabulary(folder: Path | None, has_tokenizer: bool) -> int:
    if folder and isinstance(size := text_settings(folder).get("vocab_size"), int):
        return size
    return load_tokenizer(folder).size if has_tokenizer else _ANY_VOCABULARY


def _show(corpus: Corpus, tokenizer: Tokenizer | None, per_file: int) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    files = corpus.index["file"]
    rank_in_file = np.arange(len(files)) - np.searchsorted(files, files)
    if per_file:
        click.echo(f"Targets are {'green' if colour else 'between [[ and ]]'}.", err=True)
    for number in np.flatnonzero(rank_in_file < per_file * (1 + corpus.paired)):
        document = corpus.index[number]
        tokens, labels, images = corpus.read(document)
        origin = corpus.origin(document["file"], document["line"]) + _SIDES[number % 2] * corpus.paired
        heading = f"--- {origin}: {document['length']:,} tokens, {document['targets']:,} targets"
        if (weighted := corpus.entry.weights_of(document)) is not None and document["targets"]:
            weights = weighted["weight"][1:][labels[1:] != NO_TARGET]
            heading += f", with weights from {weights.min():g} to {weights.max():g}"
        _echo(click.style(heading, bold=True) if colour else heading)
        for ordinal, (_, image) in enumerate(images, 1):
            _echo(f"image {ordinal}, {image.describe()}")
        _echo("".join(_stretches(tokens, labels, images, tokenizer, colour)) + "\n")


def _stretches(
    tokens: np.ndarray, labels: np.ndarray, images: Found, tokenizer: Tokenizer | None, colour: bool
) -> Iterator[str]:
    pieces = tokenizer.pieces(tokens.tolist()) if tokenizer else [f"{token} " for token in tokens]
    is_target = labels != NO_TARGET
    is_target[0] = False
    shown = list(zip(is_target.tolist(), pieces, strict=True))
    for start, image in reversed(images):
        shown[start : start + image.tokens] = [(False, f"{pieces[start]} x {image.tokens:,} ")]
    for trained, run in groupby(shown, key=lambda pair: pair[0]):
        texts = [printable(piece) for _, piece in run]
        if (hidden := len(texts) - _LONGEST_RUN) > _LONGEST_RUN // 4:
            texts[_LONGEST_RUN // 2 : -_LONGEST_RUN // 2] = [f" [... {hidden:,} tokens ...] "]
        if not colour:
            yield f"[[{''.join(texts)}]]" if trained else "".join(texts)
        elif trained:
            yield from (click.style(text, fg=_TARGET_SHADES[n % 2]) for n, text in enumerate(texts))
        else:
            yield click.style("".join(texts), dim=True)


def _echo(text: str) -> None:
    """Prints text, with an escape for any character that the terminal cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
