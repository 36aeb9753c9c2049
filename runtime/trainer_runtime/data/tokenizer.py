"""A checkpoint's tokenizer, with what its side files say about special tokens; or plain bytes."""

import codecs
import copy
import json
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import printable

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")  # which change no text's tokens
# All that this package reads of a checkpoint, as patterns for a download.
TOKENIZER_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *PROCESSOR_FILES,
)
_MATCHING_FIELDS = ("single_word", "lstrip", "rstrip", "normalized")
ADDED_TOKEN_FIELDS = ("content", *_MATCHING_FIELDS, "special")

CharacterRange = tuple[int, int]
ALIAS_MARK = "\ufdd0"  # Unicode keeps this for a program's own use, so no text holds it


def alias_of(special_token: str) -> str:
    """A spelling of the same length, which gives the token under `Tokenizer.reading_as_text`."""
    return ALIAS_MARK + special_token[1:]


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """A JSON side file. Most are optional."""
    try:
        settings = json.loads((folder / name).read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it is not a JSON object")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {folder / name}: {error}. Copy or download it again.") from error
    return settings


def text_settings(folder: Path) -> dict[str, Any]:
    """config.json, with the language model's part of a multimodal one at the top."""
    config = read_settings(folder, "config.json")
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    return config | {key: value for key, value in nested.items() if value is not None}


class Tokenizer:
    """Text as its UTF-8 bytes, for a model that has no tokenizer."""

    def __init__(self) -> None:
        self.size = 256
        self.special_tokens: dict[str, Any] = {}  # variables of a chat template
        self.opening: list[int] = []  # what a text starts with
        self.document_end: list[int] = []
        self.answer_end: list[int] = []
        self.stops: dict[int, str] = {}  # the tokens at which generation stops
        self.added_tokens: dict[int, tokenizers.AddedToken] = {}  # which are matched whole, before all others
        self.image_ids: tuple[int, ...] = ()  # with a vision tower: an image's opening, placeholder and end

    @cached_property
    def special_spellings(self) -> frozenset[str]:
        return frozenset(token.content for token in self.added_tokens.values() if token.special)

    @cached_property
    def named_spellings(self) -> frozenset[str]:
        """Those of the added tokens that have a role, such as bos, eos or pad."""
        named = frozenset([*self.special_tokens.values(), *self.stops.values()])
        return named.intersection(token.content for token in self.added_tokens.values())

    @cached_property
    def image_spellings(self) -> tuple[str, ...]:
        return tuple(self.added_tokens[it].content for it in self.image_ids)

    def reading_as_text(self, spellings: Collection[str]) -> Self:
        """A tokenizer that reads the special tokens and these others as text, and their aliases as them."""
        return self

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def encode_with_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[CharacterRange]]
    ) -> list[tuple[np.ndarray, list[CharacterRange]]]:
        """Encodes texts, and turns their spans of characters into those of the tokens that overlap them."""
        return [
            (ids, [(len(text[:start].encode()), len(text[:end].encode())) for start, end in its_spans])
            for text, ids, its_spans in zip(texts, self.encode(texts), spans, strict=True)
        ]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. A character of several tokens belongs to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(bytes([it])) if it < self.size else f"<{it}>" for it in ids]


class CheckpointTokenizer(Tokenizer):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._backend = _load(folder)
        settings = read_settings(folder, "tokenizer_config.json")
        named = {**settings}
        if "added_tokens_decoder" not in settings:  # the older layout
            named |= read_settings(folder, "special_tokens_map.json")
        if pattern := settings.get("pretokenize_regex"):
            self._backend.pre_tokenizer = _qwen_pre_tokenizer(pattern, bool(settings.get("add_prefix_space")))
        self._ids_of_aliases: np.ndarray | None = None
        self.special_tokens = _special_tokens(named)
        self._add_missing_tokens(settings.get("added_tokens_decoder") or {})
        self.size = self._backend.get_vocab_size()

        sample = self._backend.encode("a")
        is_added = [*sample.special_tokens_mask, 0]
        self.opening = sample.ids[: is_added.index(0)]
        # We add `opening` ourselves, and the post-processor would also trim the white space from offsets.
        self._backend.post_processor = None
        self._find_ends(folder)
        config = read_settings(folder, "config.json")
        image_ids = [config.get(f"{name}_token_id") for name in ("vision_start", "image", "vision_end")]
        if config.get("vision_config") and all(it in self.added_tokens for it in image_ids):
            self.image_ids = tuple(image_ids)  # type: ignore[arg-type]

    def find(self, text: str) -> int | None:
        """The id of the one token that is written so."""
        return self._backend.token_to_id(text)

    def decoded(self, spelling: str) -> str:
        """The text that an added token with this spelling is decoded to, between two words."""
        decoder = self._backend.decoder
        return decoder.decode(["a", spelling, "a"])[1:-1] if decoder else spelling

    def _add_missing_tokens(self, listed: dict[str, Any]) -> None:
        """Adds the tokens that tokenizer_config.json lists and tokenizer.json lacks, as transformers does."""
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
            if token["content"] not in known:
                known.add(token["content"])
                self._backend.add_tokens(
                    [tokenizers.AddedToken(**{f: token[f] for f in ADDED_TOKEN_FIELDS if f in token})]
                )
        for name in self.special_tokens.values():
            if name not in known and self._backend.token_to_id(name) is not None:
                self._backend.add_special_tokens([name])

    def _find_ends(self, folder: Path) -> None:
        self.added_tokens = self._backend.get_added_tokens_decoder()
        added = {number: token.content for number, token in self.added_tokens.items()}

        def named(variable: str) -> list[int]:
            return [number for number, text in added.items() if text == self.special_tokens.get(variable)]

        def numbered(settings: dict[str, Any]) -> list[int]:
            numbers = settings.get("eos_token_id")
            return [it for it in (numbers if isinstance(numbers, list) else [numbers]) if it in added]

        # Chat models call their end of turn "eos". Qwen's keep the end of a pretraining document as "pad".
        end_of_text = [number for number in named("pad_token") if added[number] == "<|endoftext|>"]
        of_model, of_tokenizer = numbered(text_settings(folder)), named("eos_token")
        of_generation = numbered(read_settings(folder, "generation_config.json"))
        self.document_end = (end_of_text + of_model + of_tokenizer)[:1]
        self.answer_end = (of_tokenizer + of_generation + of_model)[:1]
        self.stops = {number: added[number] for number in of_tokenizer + of_generation + of_model}

    def reading_as_text(self, spellings: Collection[str]) -> Self:
        other = copy.copy(self)
        backend = other._backend = copy.deepcopy(self._backend)
        chosen = {at: it for at, it in self.added_tokens.items() if it.special or it.content in spellings}
        flags = {it.content: {name: getattr(it, name) for name in _MATCHING_FIELDS} for it in chosen.values()}
        backend.add_special_tokens([tokenizers.AddedToken(it, special=True, **flags[it]) for it in flags])
        backend.add_tokens([tokenizers.AddedToken(alias_of(it), **flags[it]) for it in flags])
        backend.encode_special_tokens = True
        numbers = {it.content: number for number, it in backend.get_added_tokens_decoder().items()}
        aliases = [numbers[alias_of(token.content)] for token in chosen.values()]
        other._ids_of_aliases = np.arange(max([self.size, *self.added_tokens, *aliases]) + 1, dtype=np.int32)
        other._ids_of_aliases[aliases] = list(chosen)
        return other

    def _ids(self, encoding: Any) -> np.ndarray:
        ids = np.array(encoding.ids, np.int32)
        return ids if self._ids_of_aliases is None else self._ids_of_aliases[ids]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._ids(encoding) for encoding in self._backend.encode_batch_fast(texts)]

    def encode_with_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[CharacterRange]]
    ) -> list[tuple[np.ndarray, list[CharacterRange]]]:
        return [
            (self._ids(encoding), [_overlapping(encoding, span) for span in its_spans])
            for encoding, its_spans in zip(self._backend.encode_batch(texts), spans, strict=True)
        ]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [(stream.step(self._backend, it) or "") if it < self.size else f"<{it}>" for it in ids]


def load_tokenizer(folder: Path | None) -> Tokenizer:
    if folder is None:
        return Tokenizer()
    try:
        return CheckpointTokenizer(folder)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            printable(f"The tokenizer's settings in {folder} are malformed ({error!r}). Download them again.")
        ) from error


def _load(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise UserError(
            f"{folder} has no tokenizer.json, which text needs. Copy the model's own there (transformers' "
            "save_pretrained writes one from older tokenizer files), or give the data as input_ids."
        )
    try:
        backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except Exception as error:  # the library raises no narrower kind
        raise UserError(printable(f"Cannot read {path}: {error}. Copy or download it again.")) from error
    # These are saved along with a tokenizer that was last used with them.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _qwen_pre_tokenizer(pattern: str, add_prefix_space: bool) -> Any:
    """Builds the pre-tokenizer of the pattern in the settings, with which transformers serves the model.

    Saved again by the wrong class, Qwen3.5's tokenizer.json has Qwen2's pattern, which splits Indic words.
    """
    try:
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    except Exception as error:  # the library raises no narrower kind
        raise ValueError(f"pretokenize_regex: {error}") from error
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return tokenizers.pre_tokenizers.Sequence([split, as_bytes])


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    candidates = {name: value for name, value in settings.items() if name.endswith("_token")}
    candidates |= extra if isinstance(extra, dict) else {}
    texts = {name: it.get("content") if isinstance(it, dict) else it for name, it in candidates.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _overlapping(encoding: Any, span: CharacterRange) -> CharacterRange:
    positions = range(len(encoding))
    first = bisect_right(positions, span[0], key=lambda position: encoding.token_to_chars(position)[1])
    return first, bisect_left(positions, span[1], key=lambda position: encoding.token_to_chars(position)[0])
