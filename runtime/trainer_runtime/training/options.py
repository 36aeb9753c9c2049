"""The choices that shape a run, and their flags, which carry the Hugging Face names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

import click

from trainer_runtime.data.options import JsonObject
from trainer_runtime.errors import UserError
from trainer_runtime.system.flags import Decorator, Number, gathered
from trainer_runtime.training.learning_rate import SCHEDULES

REPORTERS = ("tensorboard", "wandb")
ADAPTER_LEARNING_RATE = 2e-4


class DefaultRate(float):
    """The learning rate while nobody has chosen one. A LoRA run takes ADAPTER_LEARNING_RATE in its place."""


class _Rate(Number):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        return value if isinstance(value, DefaultRate) else super().convert(value, param, ctx)


class ScheduleName(click.Choice):
    _OTHER_NAMES = (("constant_with_warmup", "constant"), ("warmup_stable_decay", "wsd"))

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name = str(value).strip().lower()
        return super().convert(dict(self._OTHER_NAMES).get(name, name), param, ctx)


class _CountOrShare(Number):
    """A whole number of updates, or a share of the run's if it is below 1."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if number > 1 and not number.is_integer():
            self.fail(f"{value} is neither a whole number of updates nor a share below 1.", param, ctx)
        return int(number) if number.is_integer() else number


class _ScheduleSettings(JsonObject):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        settings = super().convert(value, param, ctx)
        if len(settings) > 1 or settings.keys() - {"min_lr", "min_lr_rate"}:
            self.fail("""it takes min_lr or min_lr_rate, as in '{"min_lr_rate": 0.1}'.""", param, ctx)
        return {key: Number(min=0, max=1).convert(str(it), param, ctx) for key, it in settings.items()}


def _split_reporters(ctx: object, param: object, values: tuple[str, ...]) -> tuple[str, ...]:
    names = {name for value in values for name in value.lower().replace(",", " ").split()}
    if unknown := names - {*REPORTERS, "none"}:
        raise click.BadParameter(f"{min(unknown)!r} is not one of {', '.join(REPORTERS)} or none.")
    return tuple(name for name in REPORTERS if name in names)


def _flag(default: Any, help: str, type: click.ParamType | None = None, **settings: Any) -> Any:
    return field(default=default, metadata={"help": help, "type": type, **settings})


_NOT_NEGATIVE, _FRACTION = Number(min=0), Number(min=0, max=1, max_open=True)
_COUNT, _POSITIVE = click.IntRange(min=0), click.IntRange(min=1)


@dataclass(frozen=True)
class TrainingOptions:
    learning_rate: float = _flag(
        DefaultRate(1e-5),
        f"The peak of the schedule; for adapters the default is {ADAPTER_LEARNING_RATE}.",
        _Rate(min=0),
    )
    adam_beta1: float = _flag(0.9, "AdamW's decay of the first moment.", _FRACTION)
    adam_beta2: float = _flag(0.95, "AdamW's decay of the second moment.", _FRACTION)
    adam_epsilon: float = _flag(1e-8, "Added to AdamW's denominator.", Number(min=0, min_open=True))
    weight_decay: float = _flag(0.1, "For tensors of two or more dimensions.", _NOT_NEGATIVE)
    max_grad_norm: float = _flag(1.0, "Clip the gradient to this norm; 0 never clips.", _NOT_NEGATIVE)
    lr_scheduler_type: str = _flag("cosine", "What follows the warm-up.", ScheduleName(list(SCHEDULES)))
    warmup_ratio: float = _flag(0.05, "The share of the updates that warms up.", Number(min=0, max=1))
    warmup_steps: float | None = _flag(
        None, "Updates of warm-up, or below 1 their share, in place of --warmup-ratio.", _CountOrShare(min=0)
    )
    num_train_epochs: float = _flag(1.0, "Passes over the data.", Number(min=0, max=1e9))
    max_steps: int = _flag(
        -1, "Updates to make, in place of --num-train-epochs.", click.IntRange(min=-1), show_default=False
    )
    gradient_accumulation_steps: int | None = _flag(
        None, "Rows per rank and update.  [default: the build's]", _POSITIVE
    )
    seed: int = _flag(42, "Decides the order of the rows, and weights from scratch.", _COUNT)
    no_shuffle: bool = _flag(False, "Keep the documents in the order of their files.")
    max_skipped_updates: int = _flag(3, "Stop after this many non-finite updates in a row.", _POSITIVE)
    eval_data: tuple[str, ...] = _flag(
        (), "Held-out data, named as for --data.", multiple=True, metavar="FILE"
    )
    eval_fraction: float = _flag(0.0, "Hold out this share of --data's documents instead.", _FRACTION)
    eval_steps: float | None = _flag(
        None, "Evaluate every X updates, as well as at the end.", _CountOrShare(min=0, min_open=True)
    )
    eval_on_start: bool = _flag(False, "Evaluate before the first update too.")
    save_minutes: float = _flag(30.0, "Save a checkpoint this often.", Number(min=0, min_open=True))
    save_steps: float | None = _flag(
        None, "Save every X updates instead; with 0, only when stopped by a signal.", _CountOrShare(min=0)
    )
    save_total_limit: int = _flag(2, "Checkpoints to keep; 0 keeps them all.", _COUNT)
    resume: bool = _flag(False, "Go on from the newest whole checkpoint, or start if there is none.")
    overwrite_output_dir: bool = _flag(False, "Delete the run that the output folder holds.")
    logging_steps: int = _flag(1, "Where stderr is no terminal, print every Nth update.", _POSITIVE)
    report_to: tuple[str, ...] = _flag(
        (), "tensorboard, wandb or none.", multiple=True, metavar="NAME", callback=_split_reporters
    )
    lr_scheduler_kwargs: Mapping[str, float] | None = _flag(
        None, """Where cosine_with_min_lr ends: '{"min_lr_rate": 0.1}', or min_lr.""", _ScheduleSettings()
    )
    evals_per_epoch: int | None = _flag(None, "Evaluate this often, unless --eval-steps is given.", _POSITIVE)
    saves_per_epoch: int | None = _flag(None, "Save this often, unless --save-steps is given.", _POSITIVE)
    keep_best: bool = _flag(False, "Keep the checkpoint of the least held-out loss, and export it as final/.")
    run_name: str | None = _flag(
        None, "For the curves and W&B.  [default: the output folder's]", metavar="NAME"
    )
    lora_alpha: float | None = _flag(
        None, "Over the rank, it scales the adapters.  [default: 32]", Number(min=0, min_open=True, max=1e30)
    )
    adapter: str | None = _flag(
        None, "A PEFT folder or a LoRA checkpoint to train on from.", metavar="FOLDER"
    )
    text_only_names: bool = _flag(False, "Name the adapter's tensors as a text-only model class does.")

    def __post_init__(self) -> None:
        if (self.lr_scheduler_type == "cosine_with_min_lr") != bool(self.lr_scheduler_kwargs):
            raise UserError(
                """--lr-scheduler-type cosine_with_min_lr and --lr-scheduler-kwargs '{"min_lr_rate": 0.1}' """
                "go together. Give both, or neither."
            )

    @property
    def min_learning_rate(self) -> float:
        settings = self.lr_scheduler_kwargs or {}
        return settings.get("min_lr", settings.get("min_lr_rate", 0.0) * self.learning_rate)


def validated(options: TrainingOptions) -> TrainingOptions:
    """Holds options that were made in Python to the limits of the flags."""
    values: dict[str, Any] = {}
    for flag in fields(options):
        value, kind = getattr(options, flag.name), flag.metadata["type"]
        try:
            if flag.metadata.get("multiple"):
                value = tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
            elif kind and value is not None:
                value = kind.convert(
                    value if isinstance(value, Mapping | DefaultRate) else str(value), None, None
                )
            values[flag.name] = _split_reporters(None, None, value) if flag.name == "report_to" else value
        except click.BadParameter as error:
            raise UserError(f"TrainingOptions has an invalid {flag.name}: {error.message}") from error
    return TrainingOptions(**values)


def _option(flag: Field[Any]) -> Decorator:
    settings: dict[str, Any] = {"default": flag.default, "show_default": bool(flag.default)}
    if flag.default is False:
        settings["is_flag"] = True
    elif isinstance(flag.metadata["type"], click.IntRange | Number):
        settings["metavar"] = "X" if isinstance(flag.metadata["type"], Number) else "N"
    return click.option(f"--{flag.name.replace('_', '-')}", **settings | dict(flag.metadata))


with_training_options = gathered("options", TrainingOptions, map(_option, fields(TrainingOptions)))
