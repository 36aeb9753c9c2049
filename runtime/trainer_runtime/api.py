"""Trains, evaluates and exports with a built package, from Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainer_runtime.checking.command import check_on_a_new_gpu
from trainer_runtime.data import DataOptions
from trainer_runtime.engine.client import Engine
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting
from trainer_runtime.package import Package
from trainer_runtime.system.arguments import Location, absolute, checking_types
from trainer_runtime.system.commands import describing_os_errors
from trainer_runtime.system.terminal_text import quoted
from trainer_runtime.training import commands
from trainer_runtime.training.callbacks import Callback, serving
from trainer_runtime.training.commands import Result
from trainer_runtime.training.evaluation import run_evaluation
from trainer_runtime.training.exporting import export_folder
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.output_folder import OutputFolder, trained_weights, weights_name
from trainer_runtime.training.request import Request
from trainer_runtime.training.startup.engine import open_engine
from trainer_runtime.training.startup.sequence import prepare_run
from trainer_runtime.weights.adapters import DEFAULT_ALPHA

Data = Location | Iterable[Location]


@dataclass(frozen=True)
class Trainer:
    """A package that was built for one model on one kind of machine."""

    package: Package
    hosting: Hosting = field(default_factory=Hosting)

    @checking_types
    def train(
        self,
        model: Location | None,
        data: Data,
        output_dir: Location,
        options: TrainingOptions | None = None,
        data_options: DataOptions | None = None,
        *,
        on_update: Callback | None = None,
        on_evaluation: Callback | None = None,
        from_scratch: bool = False,
        skip_check: bool = False,
        new_save_limit: bool = False,
    ) -> Result:
        """Fine-tunes `model`, a Hugging Face folder, a hub id or a checkpoint, into `output_dir`.

        Each callback is given a line of metrics.jsonl, and returns None, "finish" or "pause".
        `new_save_limit` counts `save_total_limit` as given, even if it was left at its default.
        """
        options = options or TrainingOptions()
        if new_save_limit:
            options = options.giving(save_total_limit=options.save_total_limit)
        request = make_request(model, data, output_dir, options, data_options, from_scratch)
        return train_on_request(self, request, skip_check, on_update, on_evaluation)

    @checking_types
    @describing_os_errors()
    def forecast(
        self,
        model: Location | None,
        data: Data,
        output_dir: Location,
        options: TrainingOptions | None = None,
        data_options: DataOptions | None = None,
        *,
        from_scratch: bool = False,
    ) -> str:
        """Checks all that `train` checks, and describes the rows, updates, time and disk it would take."""
        request = make_request(model, data, output_dir, options, data_options, from_scratch)
        return commands.dry_run(self.package.program, prepare_run(self.package.program, request))

    @checking_types
    @describing_os_errors()
    def evaluate(
        self,
        model: Location,
        data: Data,
        data_options: DataOptions | None = None,
        *,
        adapter: Location | None = None,
        per_record: Location | None = None,
    ) -> dict[str, float]:
        """Gives the JSON of `eval` as a dict, and writes each record's figures to the file `per_record`."""
        return run_evaluation(
            self.package,
            weights_name(model),
            _names(data),
            data_options or DataOptions(),
            self.hosting,
            None if adapter is None else weights_name(adapter),
            None if per_record is None else absolute(per_record),
        )

    @checking_types
    @describing_os_errors()
    def engine(
        self,
        model: Location,
        adapter: Location | None = None,
        resume: Location | None = None,
        seed: int | None = None,
        lora_alpha: float | None = None,
        *,
        data_options: DataOptions | None = None,
        router_aux_loss_coef: float | None = None,
        text_only_names: bool | None = None,
        skip_check: bool = False,
    ) -> Engine:
        """Loads `model` onto the ranks, and keeps them alive for the caller's own training loop.

        `seed` is 42 and `lora_alpha` 32, unless the `adapter` or the checkpoint to `resume` has another.
        """
        has_adapters = bool(self.package.program.model.adapters)
        options = TrainingOptions(
            seed=seed,  # type: ignore[arg-type]
            lora_alpha=None if lora_alpha == DEFAULT_ALPHA and not has_adapters else lora_alpha,
            adapter=None if adapter is None else str(absolute(weights_name(adapter))),
            router_aux_loss_coef=router_aux_loss_coef,
            text_only_names=text_only_names,  # type: ignore[arg-type]
        )
        if not skip_check:
            check_on_a_new_gpu(self.package)
        stored = None if resume is None else absolute(resume).resolve()
        return open_engine(
            self.package, self.hosting, weights_name(model), options, data_options or DataOptions(), stored
        )

    def merge(self, adapter: Location, output_dir: Location, model: Location | None = None) -> Path:
        """Writes a whole model: an adapter added into its base, which is by default the one that it names."""
        return export(adapter, output_dir, merge=True, model=model)


def make_request(
    model: Location | None,
    data: Data,
    output_dir: Location,
    options: TrainingOptions | None,
    data_options: DataOptions | None,
    from_scratch: bool,
) -> Request:
    name, output = None if model is None else os.fspath(model), OutputFolder(absolute(output_dir))
    return Request(
        name, _names(data), output, options or TrainingOptions(), data_options or DataOptions(), from_scratch
    )


def train_on_request(
    trainer: Trainer,
    request: Request,
    skip_check: bool,
    on_update: Callback | None = None,
    on_evaluation: Callback | None = None,
) -> Result:
    with describing_os_errors():
        run = prepare_run(trainer.package.program, request)
        if not skip_check:
            check_on_a_new_gpu(trainer.package)
    # What a callback raises is the caller's own, and leaves `serving` as it is.
    with serving(on_update, on_evaluation) as callbacks, describing_os_errors():
        return commands.run_training(trainer.package, replace(run, callbacks=callbacks), trainer.hosting)


@checking_types
@describing_os_errors()
def export(
    checkpoint: Location,
    output_dir: Location,
    *,
    merge: bool = False,
    model: Location | None = None,
    text_only_names: bool = False,
) -> Path:
    """Writes a checkpoint as a model or a PEFT adapter or, with `merge`, an adapter added into its base."""
    source, destination = trained_weights(absolute(checkpoint)), absolute(output_dir)
    base = None if model is None else weights_name(model)
    export_folder(source, destination, merge=merge, base_name=base, text_only_names=text_only_names)
    return destination


def _names(data: Data) -> tuple[str, ...]:
    names = [data] if isinstance(data, str | os.PathLike | Mapping) else data
    return tuple(map(_name, names))


def _name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"`data` names files, folders or data sets on the hub, and {quoted(source)} is no name. "
            "Write records to a .jsonl file, one on each line, and name that."
        )
    return os.fspath(source)
