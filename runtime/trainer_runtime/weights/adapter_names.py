"""What Programs call an adapter's tensors and ports. The tensors' names are those of a live PEFT model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache

from trainer_runtime.program import ADAPTER_SUFFIXES

EMBEDDING, HEAD = VOCABULARY = "model.embed_tokens", "lm_head"
EMBEDDING_WEIGHT, HEAD_WEIGHT = ROW_FOR_EACH_TOKEN = f"{EMBEDDING}.weight", f"{HEAD}.weight"
# What follows a module's name in that of its trained rows, which take the place of the base's.
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_EMBEDDING_SUFFIXES = (".lora_embedding_A", ".lora_embedding_B")
_SAVED = ".modules_to_save"
SCALE_PORT = "adapter_scale"


def is_of_text_model(name: str) -> bool:
    """Whether a tensor or a module is of the text model, and not of a vision tower or another head."""
    return name.startswith(("model.layers.", "model.norm", *VOCABULARY))


def is_router(module: str) -> bool:
    return module.endswith(".mlp.gate")


def is_within(name: str, ends: Sequence[str]) -> bool:
    """Whether a tensor lies in a module whose path has one of these ends, as `modules_to_save` means them."""
    return any(name.rsplit(".", up)[0].endswith(tuple(ends)) for up in range(1, name.count(".") + 1))


def vocabulary_module(name: str) -> str | None:
    """The embedding or the head, if this is a name for one."""
    return next((it for it in VOCABULARY if it.rpartition(".")[2] == name.rpartition(".")[2]), None)


def matching_key(keys: Iterable[str], spellings: Sequence[str]) -> str | None:
    """The first key of a `rank_pattern` or an `alpha_pattern` that matches the end of a module's path."""
    return next((key for key in keys if any(map(_compiled(key).match, spellings))), None)


def is_key(key: object) -> bool:
    """Whether it is a regular expression that `matching_key` can take."""
    try:
        return isinstance(key, str) and bool(_compiled(key))
    except (re.error, OverflowError, RecursionError):
        return False


@cache  # an adapter may have more keys than `re` keeps compiled
def _compiled(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})$")


def matrix_names(module: str) -> tuple[str, str]:
    """The names of a module's A and B."""
    a, b = _EMBEDDING_SUFFIXES if module == EMBEDDING else ADAPTER_SUFFIXES
    return module + a, module + b


def module_of(name: str) -> str | None:
    """The module that an A or B matrix adapts. None for a tensor that is neither."""
    ends = (end for end in (*ADAPTER_SUFFIXES, *_EMBEDDING_SUFFIXES) if name.endswith(end))
    return next(map(name.removesuffix, ends), None)


def adapted_modules(names: Iterable[str]) -> list[str]:
    """The modules that the A and B matrices among these tensors adapt."""
    return list(dict.fromkeys(filter(None, map(module_of, names))))


def saved_name(original: str) -> str:
    """The name of the trained copy of a tensor whose module is saved whole."""
    module, _, leaf = original.rpartition(".")
    return f"{module}{_SAVED}.{leaf}"


def original_of(name: str) -> str | None:
    """The base's tensor of which this is the trained copy, if it is one."""
    return name.replace(_SAVED, "") if f"{_SAVED}." in name else None


def scale_port(alpha: float | None, rank: int) -> str:
    """The row input, f32 [1], that holds `alpha` over `rank`. Without an alpha, it takes the run's."""
    return f"{SCALE_PORT} {alpha or ''}/{rank}"


def scale_of_port(name: str, run_alpha: float) -> float | None:
    """What the row input of this name holds, if `scale_port` named it."""
    kind, _, fraction = name.partition(" ")
    alpha, _, rank = fraction.partition("/")
    return float(alpha or run_alpha) / int(rank) if kind == SCALE_PORT else None


def tokens_port(module: str) -> str:
    """The row input, i32, that holds the tokens whose rows of the module are trained."""
    return f"trained_tokens {module}"
