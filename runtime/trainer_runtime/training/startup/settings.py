"""Checks a run's flags against each other and the build."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from trainer_runtime.checkpoints.weight_sources import side_folder
from trainer_runtime.errors import UserError
from trainer_runtime.program import AUX_WEIGHT, Program
from trainer_runtime.system.flags import flag_for
from trainer_runtime.training.options import DPO_BETA, DPO_LEARNING_RATE, TrainingOptions
from trainer_runtime.training.request import Request, stored_accumulation
from trainer_runtime.weights.layout import CONFIG_FILE
from trainer_runtime.weights.model_config import flatten_config, read_config

_TRANSFORMERS_AUX_LOSS_COEF = 0.001


def check_request(program: Program, request: Request) -> None:
    """Refuses flags that contradict each other or the build."""
    options = request.options
    if not request.data:
        raise UserError("There is no data to train on. Name it with --data FILE.")
    if (options.gradient_accumulation_steps or 1) > 1 and not program.accumulates:
        raise UserError(
            "This trainer was built without memory for gradient accumulation. Build it again with "
            f"--gradient-accumulation-steps {options.gradient_accumulation_steps}; that takes any number."
        )
    if (options.lr_scheduler_type == "cosine_with_min_lr") != bool(options.lr_scheduler_kwargs):
        raise UserError(
            """--lr-scheduler-type cosine_with_min_lr and --lr-scheduler-kwargs '{"min_lr_rate": 0.1}' """
            "go together. Give both, or neither."
        )
    if options.resume and options.overwrite_output_dir:
        raise UserError(
            "--resume keeps the earlier run and --overwrite-output-dir deletes it. Pass only one."
        )
    if options.eval_data and options.eval_fraction:
        raise UserError("--eval-data and --eval-fraction each choose the held-out data. Pass only one.")
    for name in ("eval_steps", "evals_per_epoch", "eval_on_start", "keep_best"):
        if getattr(options, name) and not (options.eval_data or options.eval_fraction):
            flag = flag_for(name)
            raise UserError(f"{flag} has nothing to evaluate. Add --eval-data FILE or --eval-fraction 0.05.")


def with_objective_settings(
    program: Program, options: TrainingOptions, given: Collection[str]
) -> TrainingOptions:
    """Fills in the defaults of DPO for what was not `given`, and refuses its flags for any other run."""
    if program.objective == "dpo":
        rate = options.learning_rate if "learning_rate" in given else DPO_LEARNING_RATE
        return replace(
            options,
            learning_rate=rate,
            beta=options.beta or DPO_BETA,
            loss_type=options.loss_type or "sigmoid",
        )
    if options.beta or options.loss_type:
        raise UserError(
            f"{'--beta' if options.beta else '--loss-type'} is for DPO. Build or train with --objective dpo, "
            "or leave it out."
        )
    return options


def choose_accumulation(program: Program, request: Request) -> int:
    """The accumulation that was given, or else what keeps a resumed run's rows per update, or the build's."""
    job, options = program.job, request.options
    kept = stored_accumulation(request.output, job.data_ranks) if request.stored_run() else None
    return (
        options.gradient_accumulation_steps or (kept if program.accumulates else 1) or job.accumulation_steps
    )


def choose_aux_loss_coef(program: Program, given: float | None, model: Path | None) -> float | None:
    """The given coefficient, or else that of the config of `model` or the build. A dense model has none."""
    if AUX_WEIGHT not in program.ports.row_inputs:
        if given:
            raise UserError(
                f"--router-aux-loss-coef is for mixtures of experts, and {program.model.name} has no router. "
                "Leave it out."
            )
        return None
    if given is not None:
        return given
    config = read_config(side_folder(model) / CONFIG_FILE) if model else program.model.config
    coefficient: float = flatten_config(config).get("router_aux_loss_coef", _TRANSFORMERS_AUX_LOSS_COEF)
    return coefficient
