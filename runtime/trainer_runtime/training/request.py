"""What the user asks of `train`, and how a resumed run fills in what was left out."""

from __future__ import annotations

import glob
import json
import os
import shlex
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any, TypeVar

from trainer_runtime.checkpoints.manifest import SIDE_FOLDER
from trainer_runtime.data import DataOptions
from trainer_runtime.system.flags import flag_for
from trainer_runtime.system.json_files import Json
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.training.config_file import replacement
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.output_folder import OutputFolder, weights_name
from trainer_runtime.training.recipe import RECIPE_OPTIONS

_Options = TypeVar("_Options", TrainingOptions, DataOptions)

# These belong to one start of a run. Accumulation follows from the rows per update, which the recipe has.
_NOT_REMEMBERED = ("resume", "overwrite_output_dir", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Request:
    model: str | None
    data: tuple[str, ...]
    output: OutputFolder
    options: TrainingOptions
    data_options: DataOptions
    from_scratch: bool = False
    inherited: dict[str, Any] = field(default_factory=dict)  # what `with_stored` changed, by name

    def stored_run(self) -> Json:
        """The description of the run that this request goes on with, or an empty one.

        A run that has saved nothing gives way to a request for another model or other data.
        """
        description = self.output.read_description() if self.options.resume else {}
        if not description or self.output.has_results():
            return description
        model, data = _stored_inputs(description["remembered"])
        return description if self.model in (None, model) and self.data in ((), data) else {}

    def remembered(self) -> dict[str, Any]:
        """What a run stores for `with_stored`, beside its recipe."""
        left_out = (*_NOT_REMEMBERED, *RECIPE_OPTIONS)
        return {
            "inputs": {"model": self.model, "data": self.data, "from_scratch": self.from_scratch},
            "directory": os.getcwd(),
            "template_is_file": os.path.exists(os.path.expanduser(self.data_options.chat_template or "")),
            "options": {name: it for name, it in asdict(self.options).items() if name not in left_out},
            "data_options": asdict(self.data_options),
        }


def with_stored(request: Request) -> Request:
    """Finds the weights in runs that it names, and takes what a `--resume` was not given from its own run."""
    request = replace(request, model=request.model and weights_name(request.model))
    if adapter := request.options.adapter:
        request = replace(request, options=request.options.giving(adapter=weights_name(adapter)))
    if not (description := request.stored_run()):
        return request
    stored, recipe = description["remembered"], description["recipe"]
    (model, data), checkpoint = _stored_inputs(stored), request.output.newest_checkpoint()
    located = partial(_located, stored)

    options = {name: recipe.get(name) for name in RECIPE_OPTIONS} | stored["options"]
    if not request.output.has_results():  # the build may yet change, and with it the defaults
        options |= dict.fromkeys(stored.get("defaulted", ()))
    options["eval_data"] = tuple(map(located, options.get("eval_data", ())))
    # A checkpoint holds what the run took from its adapter and its template, which may have changed since.
    options["adapter"] = None if checkpoint else located(options.get("adapter"))
    data_options = dict(stored["data_options"])
    if stored.get("template_is_file"):
        template = checkpoint / SIDE_FOLDER if checkpoint else located(data_options["chat_template"])
        data_options["chat_template"] = str(template)
    asked = request.options
    if "lr_scheduler_type" in asked.given and asked.lr_scheduler_type != "cosine_with_min_lr":
        options["lr_scheduler_kwargs"] = None

    filled = replace(
        request,
        model=request.model or model,
        data=request.data or data,
        from_scratch=request.from_scratch or stored.get("inputs", {}).get("from_scratch", False),
        options=_filled(request.options, options),
        data_options=_filled(request.data_options, data_options),
    )
    before, after = _settings(request), _settings(filled)
    changes = {name: value for name, value in after.items() if value != before[name]}
    return replace(filled, inherited=request.inherited | changes)


def as_flags(settings: dict[str, Any]) -> str:
    """Settings as they would be typed."""
    words = []
    for name, value in settings.items():
        for item in value if isinstance(value, tuple) else [value]:
            words.append(flag_for(name))
            if item is not True:
                words.append(shlex.quote(item if isinstance(item, str) else json.dumps(item)))
    return printable(" ".join(words))


def stored_build(output: OutputFolder) -> dict[str, Any]:
    """The keywords of `make_job` that the run in a folder was built with, as far as it recorded them."""
    return dict(output.remembered().get("build", {}))


def stored_accumulation(output: OutputFolder, data_ranks: int) -> int | None:
    """The accumulation that keeps the rows per update of the run in a folder, if any does on these ranks."""
    rows: int = output.read_description().get("recipe", {}).get("rows_per_update", 0)
    return rows // data_ranks if rows and rows % data_ranks == 0 else None


def _filled(options: _Options, stored: dict[str, Any]) -> _Options:
    missing = [
        it.name for it in fields(options) if it.name in stored and not replacement(it.name, options.given)
    ]
    return options.giving(**{name: stored[name] for name in missing})


def _settings(request: Request) -> dict[str, Any]:
    inputs = {"model": request.model, "data": request.data, "from_scratch": request.from_scratch}
    return inputs | asdict(request.options) | asdict(request.data_options)


def _stored_inputs(stored: Json) -> tuple[str | None, tuple[str, ...]]:
    inputs = stored.get("inputs", {})
    return _located(stored, inputs.get("model")), tuple(_located(stored, it) for it in inputs.get("data", ()))


def _located(stored: Json, name: str | None) -> Any:
    """The name as it was typed or, if it is only found where the run was started, its path there."""

    def exists(text: str) -> bool:
        return os.path.exists(text) or any(glob.iglob(text.partition(",")[0], recursive=True))

    there = os.path.join(stored.get("directory", ""), name or "")
    return there if name and not exists(name) and exists(there) else name
