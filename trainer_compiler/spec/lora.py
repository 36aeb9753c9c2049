"""What a LoRA build trains, under the names of PEFT's LoraConfig."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainer_compiler.spec.model import ModelSpec
from trainer_compiler.spec.training import is_pattern, valid_pattern
from trainer_runtime.errors import UserError
from trainer_runtime.system.flags import flag_for
from trainer_runtime.weights.adapter_names import EMBEDDING, HEAD, VOCABULARY, is_key, vocabulary_module

Names = str | Sequence[str]
TokenIndices = Sequence[int] | Mapping[str, Sequence[int]]
MOST_DROPOUT = 0.99
MOST_TRAINED_ROWS = 4096
_MOST_GROWTH = 4


@dataclass(frozen=True)
class LoraOptions:
    """An adapter's settings but for its rank. Each is a keyword of `make_job`, with `lora_` before it."""

    target_modules: tuple[str, ...] = ()  # none stands for the default ones
    dropout: float = 0.0
    modules_to_save: tuple[str, ...] = ()
    rank_pattern: tuple[tuple[str, int], ...] = ()
    alpha_pattern: tuple[tuple[str, float], ...] = ()
    trainable_token_indices: tuple[tuple[str, tuple[int, ...]], ...] = ()  # for each of VOCABULARY with any
    vocab_size: int | None = None  # where it is not the base's

    @property
    def flags(self) -> dict[str, Any]:
        return {
            "lora_target_modules": list(self.target_modules) or None,
            "lora_dropout": self.dropout,
            "lora_modules_to_save": list(self.modules_to_save) or None,
            "lora_rank_pattern": dict(self.rank_pattern) or None,
            "lora_alpha_pattern": dict(self.alpha_pattern) or None,
            "lora_trainable_token_indices": self.tokens or None,
            "lora_vocab_size": self.vocab_size,
        }

    @property
    def tokens(self) -> dict[str, list[int]]:
        return {module: list(ids) for module, ids in self.trainable_token_indices}

    def saves(self, module: str) -> bool:
        """Whether the embedding or the head is trained whole."""
        return module.endswith(tuple(name.replace("language_model.", "") for name in self.modules_to_save))

    def with_rows(self, tokens: Sequence[int]) -> LoraOptions:
        """The options with these tokens' rows trained too, in the modules that are not trained whole."""
        rows = {it: [*self.tokens.get(it, ()), *tokens] for it in VOCABULARY if not self.saves(it)}
        distinct = ((module, tuple(dict.fromkeys(ids))) for module, ids in rows.items() if ids)
        return replace(self, trainable_token_indices=tuple(distinct))


def read_lora(model: ModelSpec, rank: int | None, **given: Any) -> tuple[ModelSpec, LoraOptions]:
    """Checks the keywords for LoraOptions' fields. It also gives the model, with the adapter's vocabulary."""
    given = {name: value for name, value in given.items() if value or value == ""}
    if rank is None:
        for name in given:
            raise UserError(f"{_flag(name)} is for adapters, and there are none. Add --lora-r 32.")
        return model, LoraOptions()
    _check_rank("--lora-r", rank, model)
    if not 0 <= (dropout := given.get("dropout", 0.0)) <= MOST_DROPOUT:
        raise UserError(f"--lora-dropout must be from 0 to {MOST_DROPOUT}, not {dropout:g}.")
    ranks, alphas = given.get("rank_pattern", {}), given.get("alpha_pattern", {})
    for key in (key for key in (*ranks, *alphas) if not is_key(key)):
        raise UserError(f"{key!r}, in a pattern of ranks or alphas, is not a regular expression. Correct it.")
    for key, own_rank in ranks.items():
        _check_rank(f"The rank of {key!r}", own_rank, model)
    for key, alpha in alphas.items():
        if type(alpha) not in (int, float) or not 0 < alpha < math.inf:
            raise UserError(f"--lora-alpha-pattern must give {key!r} a number above 0, not {alpha!r}.")
    options = LoraOptions(
        _names("target_modules", given.get("target_modules")),
        float(dropout),
        _names("modules_to_save", given.get("modules_to_save")),
        tuple(ranks.items()),
        tuple((key, float(alpha)) for key, alpha in alphas.items()),
        _token_rows(given.get("trainable_token_indices", ()), model),
    )
    if model.added_tokens:
        guessed = range(model.vocab_size - model.padding_rows)[-len(model.added_tokens) :]
        options = options.with_rows(model.added_ids or guessed)
    size = _vocab_size(given.get("vocab_size"), options, model)
    if size == model.vocab_size:
        return model, options
    return replace(model, vocab_size=size, padding_rows=0), replace(options, vocab_size=size)


def _flag(name: str) -> str:
    return flag_for(f"lora_{name}")


def _check_rank(what: str, rank: object, model: ModelSpec) -> None:
    if isinstance(rank, bool) or rank not in range(1, model.hidden_size + 1) or isinstance(rank, float):
        raise UserError(f"{what} must be from 1 to the hidden size, {model.hidden_size:,}, not {rank!r}.")


def _names(field: str, given: Names | None) -> tuple[str, ...]:
    """Reads names of modules, with commas between them, or regular expressions."""
    if given is None:
        return ()
    names: list[str] = []
    for text in [given] if isinstance(given, str) else given:
        names += [valid_pattern(_flag(field), text)] if is_pattern(text) else text.replace(",", " ").split()
    if not names:
        raise UserError(f"{_flag(field)} names nothing. Write it as q_proj,lm_head, or leave it out.")
    return tuple(names)


def _token_rows(given: TokenIndices, model: ModelSpec) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Reads token ids for both modules, or by module. As in PEFT, a tied head follows the embedding."""
    flag, rows = _flag("trainable_token_indices"), {}
    for name, ids in (given if isinstance(given, Mapping) else dict.fromkeys(VOCABULARY, given)).items():
        module = vocabulary_module(str(name))
        if not module or not isinstance(ids, Sequence) or any(type(it) is not int or it < 0 for it in ids):
            raise UserError(f'{flag} takes token ids, as in 5,6 or {{"embed_tokens": [5], "lm_head": [6]}}.')
        if len(ids) > MOST_TRAINED_ROWS:
            raise UserError(
                f"{flag} takes at most {MOST_TRAINED_ROWS:,} tokens. For more, train the modules whole, "
                "with --lora-modules-to-save embed_tokens,lm_head."
            )
        rows[module] = tuple(dict.fromkeys(ids))
    if model.tie_word_embeddings and EMBEDDING in rows:
        rows.setdefault(HEAD, rows[EMBEDDING])
    return tuple((module, rows[module]) for module in VOCABULARY if rows.get(module))


def _vocab_size(asked: int | None, options: LoraOptions, model: ModelSpec) -> int:
    """The vocabulary as PEFT will have it: unpadded, and grown by trained rows that directly follow it."""
    size = asked or model.vocab_size - model.padding_rows
    if not 1 < size <= _MOST_GROWTH * model.vocab_size:
        raise UserError(
            f"--lora-vocab-size must be from 2 to {_MOST_GROWTH * model.vocab_size:,}, not {size}."
        )
    tokens = {token for ids in options.tokens.values() for token in ids}
    while size in tokens:
        size += 1
    if max(tokens, default=0) >= size:
        raise UserError(
            f"--lora-trainable-token-indices has {max(tokens):,}, and {model.name} has {size:,} tokens."
        )
    return size
