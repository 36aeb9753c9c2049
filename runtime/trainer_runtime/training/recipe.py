"""A run's recipe: the settings that decide its numbers. Checkpoints store it, and resuming compares it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from trainer_runtime.errors import UserError

# The fields of TrainingOptions that are part of it.
NUMERICAL_OPTIONS = (
    "seed",
    "no_shuffle",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_ratio",
    "warmup_steps",
    "num_train_epochs",
    "max_steps",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "max_grad_norm",
)
# With another of these, the stored position or weights would mean something else.
_FIXED = {
    "seq_len": "was built with another --seq-len",
    "share_prefixes": "was built with another --share-prefixes",
    "seed": "had another --seed",
    "lora_alpha": "had another --lora-alpha",
    "no_shuffle": "had another choice of --no-shuffle",
    "model_fingerprint": "started from other weights",
    "model_checksum": "started from other weights",
    "adapter_fingerprint": "started from another --adapter, or from none",
    "data_fingerprint": "read other data (or held out, tokenized or masked it differently)",
    "best_by": "chose its best checkpoint on other held-out data",
}


def describe_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{name} was {json.dumps(before.get(name))} and is now {json.dumps(value)}"
        for name, value in now.items()
        if name not in before or before[name] != value
    ]


def check_same_run(checkpoint: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuses the changes that a run cannot go on with. What only one of the recipes records is let pass."""
    before, now = ({"share_prefixes": 1} | recipe for recipe in (before, now))  # only recorded above 1
    before.setdefault("adapter_fingerprint", None)  # a resumed run needs no --adapter, but takes no other
    flag = "--adapter" if "lora_alpha" in before else "--model"
    for name, difference in _FIXED.items():
        if name in now and before.get(name, now[name]) != now[name]:
            values = "" if isinstance(now[name], str) else f" ({before[name]}, not {now[name]})"
            raise UserError(
                f"Cannot resume {checkpoint}: that run {difference}{values}. Give it the same "
                f"again, or start a new run from its weights: name it as {flag}, with another --output-dir."
            )
