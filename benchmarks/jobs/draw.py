"""Draws jobs at random."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

from trainer_compiler.models import define
from trainer_compiler.spec import load_model, parse_gpus

MODELS = (
    "qwen3-0.6b",
    "qwen3.5-0.8b",
    "qwen3.5-2b",
    "qwen3.5-4b",
    "mistral-7b-instruct-v0.3",
    "qwen2.5-7b",
    "llama-3.1-8b",
    "qwen3-8b",
    "qwen3.5-9b",
    "qwen3.8-27b",
    "qwen3-30b-a3b",
    "qwen3-32b",
)
LORA_RANKS = (8, 16, 32, 64, 128)
ROW_MULTIPLES = {"bf16": 1, "fp8": 16}
# Bytes for each parameter: fp32 weights, gradients and two moments, or frozen bf16 weights.
TRAINED_BYTES, FROZEN_BYTES = 16, 2
MOST_STATE = 0.8  # of a GPU's memory


@dataclass(frozen=True)
class Drawn:
    model: str
    ranks: int
    gpu: str
    seq_len: int
    precision: str
    lora_r: int | None

    def __str__(self) -> str:
        trained = f"LoRA {self.lora_r}" if self.lora_r else "full"
        return f"{self.model}, {trained}, {self.precision}, {self.seq_len:,} tokens, {self.ranks}x{self.gpu}"

    @property
    def keywords(self) -> dict[str, Any]:
        """The job, as `make_job` takes it."""
        sizes = {"gpus": f"{self.ranks}x{self.gpu}", "seq_len": self.seq_len, "host_memory": 0}
        return sizes | {"precision": self.precision, "lora_r": self.lora_r}

    @property
    def evaluated(self) -> dict[str, Any]:
        """The job that `eval` builds for the same model and rows."""
        return self.keywords | {"precision": "bf16", "lora_r": None, "train_only": r"model\.norm\."}


@cache
def count_parameters(model: str) -> int:
    return sum(it.value.type.size for it in define(load_model(model), 16, "bf16").parameters)


def draw_jobs(seed: int, models: Sequence[str], gpu: str, rows: tuple[int, int]) -> Iterator[Drawn]:
    """Yields jobs without end. Half use LoRA, half fp8, and a row's length is even in its logarithm.

    Each has the least power of two of GPUs that holds its weights and optimizer state.
    """
    rng, room = random.Random(seed), MOST_STATE * parse_gpus(f"1x{gpu}")[1].memory_bytes
    while True:
        model, precision = rng.choice(models), rng.choice(list(ROW_MULTIPLES))
        lora_r = rng.choice(LORA_RANKS) if rng.random() < 0.5 else None
        tokens = round(math.exp(rng.uniform(*map(math.log, rows))))
        state = count_parameters(model) * (FROZEN_BYTES if lora_r else TRAINED_BYTES)
        ranks = next(2**power for power in count() if state <= 2**power * room)
        yield Drawn(model, ranks, gpu, tokens + -tokens % ROW_MULTIPLES[precision], precision, lora_r)
