"""Tokenizer files for a model that was trained on bytes, so that its export reads text like any other."""

from __future__ import annotations

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BYTE_VALUES = 256


def byte_tokenizer_files() -> dict[str, bytes]:
    # A byte-level tokenizer spells a printable byte as itself, and the others as the characters from 256 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) >= BYTE_VALUES)
    vocabulary = {
        chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(BYTE_VALUES)
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode(),
    }
