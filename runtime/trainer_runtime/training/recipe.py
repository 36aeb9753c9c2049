"""A run's recipe: the settings that decide its numbers. Checkpoints store it, and resuming compares it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer_runtime.errors import UserError
from trainer_runtime.program import Program
from trainer_runtime.weights.adapter_fit import describe_lora
from trainer_runtime.weights.cut_builds import layers_of_cut_build
from trainer_runtime.weights.model_config import flatten_config

Recipe = dict[str, Any]

# The settings that a resumed run may change: how long it is, how it updates, and what it exports.
LENGTH = ("num_train_epochs", "max_steps")
_SCHEDULE = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_ratio", "warmup_steps")
_OPTIMIZER = ("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm")
EXPORT = ("text_only_names", "best_by")
_OBJECTIVE = ("router_aux_loss_coef",)
_PRECISIONS = ("precision", "base_precision")
_CHANGEABLE = (*_PRECISIONS, "rows_per_update", *_SCHEDULE, *LENGTH, *_OPTIMIZER, *_OBJECTIVE, *EXPORT)

# The fields of TrainingOptions that are part of a recipe.
RECIPE_OPTIONS = (
    *("seed", "data_seed", "no_shuffle", "lora_alpha", "text_only_names", "beta", "loss_type"),
    *_SCHEDULE,
    *LENGTH,
    *_OPTIMIZER,
    *_OBJECTIVE,
)
# With another of these, the stored position or weights would mean something else.
_FIXED = {
    "cut_to_layers": "was built with another --layers",
    "lora_r": "trains other tensors, with another --lora-r",
    "lora_dropout": "had another --lora-dropout",
    "objective": "had another --objective",
    "beta": "had another --beta",
    "loss_type": "had another --loss-type",
    "seq_len": "was built with another --seq-len",
    "share_prefixes": "was built with another --share-prefixes",
    "seed": "had another --seed",
    "data_seed": "had another --data-seed",
    "lora_alpha": "had another --lora-alpha",
    "no_shuffle": "had another choice of --no-shuffle",
}
_FINGERPRINTS = {
    "trained": "trains other tensors, by its --lora-target-modules, --lora-modules-to-save, --freeze, "
    "--train-only or --train-mtp",
    "lora_modules": "had another --lora-rank-pattern, --lora-alpha-pattern or --lora-trainable-token-indices",
    "model_fingerprint": "started from other weights",
    "model_checksum": "started from other weights",
    "adapter_fingerprint": "started from another --adapter, or from none",
    "data_fingerprint": "read other data or images (or held out, tokenized or masked it differently)",
    "best_by": "chose its best checkpoint on other held-out data",
}


def describe_build(program: Program) -> Recipe:
    """The part of a recipe that the build decides."""
    trained = sorted(tensor.name for tensor in program.trained_tensors)
    return {
        "objective": program.objective,
        "seq_len": program.job.seq_len,
        "share_prefixes": program.expanded_len / program.job.seq_len,
        "precision": program.job.precision,
        "base_precision": "fp8" if any(group.is_in_e4m3 for group in program.frozen) else "bf16",
        "cut_to_layers": layers_of_cut_build(program.model),
        "lora_r": program.model.lora_r,
        **describe_lora(program.model),
        "trained": zlib.crc32(" ".join(trained).encode()),
        "config": json.loads(json.dumps(program.model.must_match)),
    }


def changed_settings(before: Recipe, now: Recipe) -> list[str]:
    return [name for name in _CHANGEABLE if before.get(name) != now[name]]


def describe_changes(names: Iterable[str], before: Recipe, now: Recipe) -> str:
    values = ((name, json.dumps(before.get(name)), json.dumps(now[name])) for name in names)
    return "; ".join(f"{name} was {old} and is now {new}" for name, old, new in values)


def differences(before: Recipe, now: Recipe) -> list[str]:
    """The changes that a run cannot go on with. What only one of the recipes records is let pass."""
    found = [
        *(f"{_FIXED[key]} ({old}, not {new})" for key, old, new in _differing(_FIXED, before, now)),
        *(
            f"trains a model with another {key} ({old}, not {new})"
            for key, old, new in _config_changes(before, now)
        ),
    ]
    for key, _, _ in _differing(_FINGERPRINTS, before, now):
        if key != "best_by" or (before[key] and now[key]):
            found.append(_FINGERPRINTS[key])
    # The same flags as before must not give a stored run another base.
    if (before["base_precision"], now["base_precision"], now["precision"]) == ("fp8", "bf16", "fp8"):
        found.append("was built with --base-precision fp8")
    return found


def check_same_run(stored: Path, before: Recipe, now: Recipe) -> None:
    if not (found := differences(before, now)):
        return
    remedy = f"Give it the same again, or {_new_run(stored, before)}"
    if found[0] == _FINGERPRINTS["data_fingerprint"]:
        remedy = f"Give it the same again. {other_reading(stored, before)}"
    elif _config_changes(before, now) or _differing(("cut_to_layers", "lora_r", "trained"), before, now):
        remedy = "Give it the same again, or choose another --output-dir."
    raise UserError(f"Cannot resume {stored}: that run {found[0]}. {remedy}")


def other_reading(stored: Path, recipe: Recipe) -> str:
    """What to do about a run whose data this release does not read as the one that began it did."""
    return (
        "If the data and its flags are unchanged, this release reads them differently from the one that "
        "began the run. Go on with the run's own package, as in `python PACKAGE train ... --resume`, or "
        f"{_new_run(stored, recipe)}"
    )


def _new_run(stored: Path, recipe: Recipe) -> str:
    flag = "--adapter" if recipe["lora_alpha"] else "--model"
    return f"start a new run from the weights of {stored.name}: name it as {flag}, with another --output-dir."


def _config_changes(before: Recipe, now: Recipe) -> list[tuple[str, str, str]]:
    config = flatten_config(before["config"]) if before["config"] else {}
    return _differing(config, config, now["config"])


def _differing(keys: Iterable[str], before: Recipe, now: Recipe) -> list[tuple[str, str, str]]:
    def shown(value: object) -> str:
        return "none" if value is None else json.dumps(value)

    shared = (key for key in keys if key in before and key in now and before[key] != now[key])
    return [(key, shown(before[key]), shown(now[key])) for key in shared]
