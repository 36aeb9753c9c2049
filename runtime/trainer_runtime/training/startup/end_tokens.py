"""Decides at which tokens the trained model must stop, and what a run needs to teach it that."""

from __future__ import annotations

import json
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from trainer_runtime.checkpoints.weight_sources import side_folder
from trainer_runtime.data import DataOptions, find_templates
from trainer_runtime.data.chat.renderer import ChatRenderer
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.tokenizer import load_tokenizer, read_settings, text_settings
from trainer_runtime.data.vocabulary import (
    EndToken,
    find_end_token,
    read_tokenizer_files,
    with_eos,
)
from trainer_runtime.errors import UserError
from trainer_runtime.program import Program
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.weights.adapter_names import (
    EMBEDDING,
    HEAD,
    HEAD_WEIGHT,
    VOCABULARY,
    matrix_names,
    saved_name,
)
from trainer_runtime.weights.hub import SIDE_FILES, model_folder

_LABELS_AT_ONCE = 1 << 22
_GENERATION_CONFIG = "generation_config.json"


def find_end_tokens(labels: np.ndarray, folder: Path | None, options: DataOptions) -> tuple[EndToken, ...]:
    """The token that ends the trained turns, and then `--eos-token`, which the tokenizer is left with."""
    chosen = [] if options.eos_token is None else [find_end_token(folder, options.eos_token)]
    if folder is None or not (folder / "tokenizer.json").exists():
        return ()
    learnt = _trained_ending(labels, with_eos(folder, options.eos_token), options)
    tokens = [learnt] if learnt and learnt.text != options.eos_token else []
    before = after = read_tokenizer_files(folder)
    for token in tokens + chosen:
        after = token.applied_to(after)
    return () if after == before else (*tokens, *chosen)


def base_folder(model: str) -> Path:
    """A folder with the tokenizer and the configs of the model that `--model` names."""
    return side_folder(model_folder(model, SIDE_FILES))


def new_to_the_model(
    tokens: Sequence[EndToken], folder: Path | None, base: Path, with_adapter: bool
) -> list[EndToken]:
    """The tokens at which the model has never learnt to stop. Its head cannot tell them from unused ones.

    `folder` has the run's tokenizer, which may be that of an adapter that it starts from.
    """
    stops = _known_stops(folder, base, with_adapter) if tokens and folder else []
    return [token for token in tokens if stops and token.id not in stops]


def rows_for(
    new: Sequence[EndToken], trained: Collection[str], rows: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]] | None:
    """The rows with which an adapter could learn the `new` tokens, by module. None if it needs no more.

    It already trains these `rows`, and the tensors that `trained` names.
    """
    embedding, head = (
        not {matrix_names(it)[0], saved_name(f"{it}.weight")}.isdisjoint(trained) for it in VOCABULARY
    )
    ids = [token.id for token in new]
    if head or {*ids} <= {*rows.get(HEAD, ())}:
        return None
    return {it: tuple(dict.fromkeys([*rows.get(it, ()), *ids])) for it in VOCABULARY[embedding:]}


def closing_stop(folder: Path | None, options: DataOptions, model: str | Path | None) -> list[int]:
    """The base's own eos, and then the tokens that end the answers in its place. Empty if there are none.

    PEFT and the servers stop only where the base's settings say. So an adapter learns to write that eos next.
    """
    if not (folder and model and (folder / "tokenizer.json").exists()):
        return []
    base = base_folder(str(model))
    own = base if (base / "tokenizer.json").exists() else folder
    stops = _known_stops(own, base, with_adapter=True)
    endings = _endings(with_eos(folder, options.eos_token), options)
    new = [number for number in dict.fromkeys(endings) if number not in stops]
    return [(_stops_in_peft(own, base) or stops)[0], *new] if new and stops else []


def check_can_learn_to_stop(
    program: Program, tokens: Sequence[EndToken], folder: Path | None, base: Path | None
) -> None:
    """Refuses to teach a new end token to a build that leaves that token's row of the head frozen."""
    model, trained = program.model, {tensor.name for tensor in program.trained_tensors}
    if not (tokens and folder and base) or model.ties.get(HEAD_WEIGHT, HEAD_WEIGHT) in trained:
        return
    new = new_to_the_model(tokens, folder, side_folder(base), with_adapter=bool(model.lora))
    if not model.lora and new:
        raise _refusal(new[0], "leaves the head frozen", "Build it without freezing the head.")
    if model.lora and (rows := rows_for(new, trained, model.lora.tokens)):
        is_alike = rows.get(EMBEDDING) == rows[HEAD]
        flag = ",".join(map(str, rows[HEAD])) if is_alike else shlex.quote(json.dumps(rows))
        remedy = f"Build it with --lora-trainable-token-indices {flag}, as `trainer-compiler train` does."
        raise _refusal(new[0], "leaves its row of the head frozen", remedy)


def _refusal(token: EndToken, cause: str, remedy: str) -> UserError:
    return UserError(
        printable(
            f"The answers end with {token.text}, at which this model has never learnt to stop, and this "
            f"trainer {cause}. {remedy}"
        )
    )


def _stops_in_peft(folder: Path, base: Path) -> list[int]:
    """The tokens at which the base's settings end generation."""
    named = (read_settings(base, _GENERATION_CONFIG) or text_settings(base)).get("eos_token_id")
    return [
        it for it in (named if isinstance(named, list) else [named]) if it in load_tokenizer(folder).stops
    ]


def _known_stops(folder: Path, base: Path, with_adapter: bool) -> list[int]:
    tokenizer, in_peft = load_tokenizer(folder), _stops_in_peft(folder, base)
    generation = read_settings(base, _GENERATION_CONFIG)
    # A generation config that its publisher wrote outweighs the base's tokenizer. Without one, as in some of
    # Qwen's chat models, only the tokenizer knows how a turn ends. An adapter's own eos has been trained.
    is_written = bool(generation and in_peft) and not generation.get("_from_model_config")
    goes_by_generation = with_adapter and is_written and _has_eos(base, tokenizer.answer_end)
    return in_peft if goes_by_generation else [*tokenizer.answer_end, *tokenizer.stops]


def _has_eos(folder: Path, answer_end: list[int]) -> bool:
    return (folder / "tokenizer.json").exists() and load_tokenizer(folder).answer_end == answer_end


def _endings(folder: Path | None, options: DataOptions) -> list[int]:
    """What the template ends a turn with, and then what ends a completion."""
    tokenizer, closing = load_tokenizer(folder), None
    with suppress(UserError, BadRecord):  # a template that the data has not used
        templates = find_templates(folder, options.chat_template)
        closing = ChatRenderer(templates, tokenizer, options).closing_token()
    return [
        it for it, token in tokenizer.added_tokens.items() if token.content == closing
    ] + tokenizer.answer_end


def _trained_ending(labels: np.ndarray, folder: Path | None, options: DataOptions) -> EndToken | None:
    """The first of the endings that the data trains. Plain text has no labels, and so none."""
    for number in _endings(folder, options) if len(labels) else ():
        starts = range(0, len(labels), _LABELS_AT_ONCE)
        if any(number in labels[start : start + _LABELS_AT_ONCE] for start in starts):
            return EndToken(load_tokenizer(folder).added_tokens[number].content, number, ends_documents=False)
    return None
