"""The engine as a script sees it. docs/engine.md is the guide to it."""

from __future__ import annotations

import gc
import json
import math
import numbers
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial, wraps
from itertools import chain
from operator import methodcaller
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

import numpy as np

from trainer_runtime.checkpoints.manifest import MANIFEST_FILE
from trainer_runtime.data.vocabulary import EndToken
from trainer_runtime.engine.documents import Document, Documents
from trainer_runtime.engine.losses import Loss
from trainer_runtime.engine.options import ADAPTER_LEARNING_RATE, OptimizerOptions
from trainer_runtime.engine.packing import PackedDocuments
from trainer_runtime.engine.publishing import whole_save
from trainer_runtime.engine.worker import Start, Worker
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting
from trainer_runtime.hosting.resident import ResidentRanks
from trainer_runtime.package import Package
from trainer_runtime.program import AUX_WEIGHT, POLICY, Program
from trainer_runtime.rank import Rank
from trainer_runtime.system.arguments import Location, absolute
from trainer_runtime.system.terminal_text import quoted

# Given each document's log-probabilities, it returns the loss and its derivative by each of them.
LossFunction = Callable[[list[np.ndarray]], tuple[float, Sequence[Any]]]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()  # of this process


@dataclass(frozen=True)
class Backward:
    """What `forward_backward` returns."""

    loss: float  # the sum over all scored places
    logprobs: list[np.ndarray]


@dataclass(frozen=True)
class Update:
    """What `optim_step` returns."""

    grad_norm: float  # before clipping
    skipped: bool  # there was no gradient, or it was not finite; weights and moments are then untouched
    step: int  # the updates applied so far
    mtp_loss: float | None = None  # of the multi-token prediction head, if the update has trained it


class Tokenizer(Protocol):
    end_tokens: Sequence[EndToken]  # at which what it has tokenized teaches the model to stop

    def __call__(self, records: Iterable[Mapping[str, Any]]) -> list[dict[str, np.ndarray]]: ...


def _leaving_no_reference(
    method: Callable[Concatenate[Engine, _Arguments], _Result],
) -> Callable[Concatenate[Engine, _Arguments], _Result]:
    """Keeps the engine out of a call's traceback, which a notebook holds long after the engine's name."""

    @wraps(method)
    def call(engine: Engine, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return method(weakref.proxy(engine), *arguments, **keywords)
        finally:
            del engine

    return call


class Engine:
    """A model on its ranks, whose weights, gradients and moments stay there until `close`."""

    def __init__(
        self,
        package: Package,
        hosting: Hosting,
        load: Callable[[Rank], Start],
        tokenizer: Tokenizer,
        fingerprint: str = "",
        router_aux_loss_coef: float = 0.0,
    ) -> None:
        self._program = program = package.program
        if POLICY not in program.ports.row_inputs:
            raise UserError(f"{package.folder} was built by a release that had no engine. Build it again.")
        self._tokenizer, self._aux_loss_coef = tokenizer, _checked_coefficient(program, router_aux_loss_coef)
        if _ENGINES:
            gc.collect()  # a dropped engine that is part of a cycle still holds its memory
        try:
            self._ranks = ResidentRanks(
                package.folder, program, partial(Worker, load), hosting, package.references, fingerprint
            )
        except UserError as error:
            if not any(engine._ranks.are_open for engine in _ENGINES):
                raise
            raise UserError(
                f"{error}\nAn earlier engine is still open, and holds its memory. If this one is to replace "
                "it, first call its `close()`, or `api.Engine.close_all()`."
            ) from error
        weakref.finalize(self, self._ranks.close)
        _ENGINES.add(self)

    @staticmethod
    def close_all() -> None:
        """Closes every engine of this process, such as one that only a notebook's output still refers to."""
        for engine in list(_ENGINES):
            engine.close()

    @staticmethod
    def can_resume(folder: Location) -> bool:
        """Whether `save_state` has left a checkpoint there, even if a kill cut a later save short."""
        return (whole_save(absolute(folder).resolve()) / MANIFEST_FILE).exists()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ranks.close(failed=kind is not None)

    def close(self) -> None:
        """Ends the ranks and frees their devices. What has not been saved is lost."""
        self._ranks.close()

    @property
    @_leaving_no_reference
    def step(self) -> int:
        """The updates applied so far, with those before a resume."""
        return int(self._call("step"))

    @_leaving_no_reference
    def tokenize(self, records: Iterable[Mapping[str, Any]]) -> list[dict[str, np.ndarray]]:
        """Makes documents of the records of a data file, as `train` would."""
        if isinstance(records, Mapping | str) or not isinstance(records, Iterable):
            raise UserError(f"`records` must be a list of dicts, and is a {type(records).__name__}.")
        return self._tokenizer(records)

    @_leaving_no_reference
    def forward(self, documents: Iterable[Document], reference: bool = False) -> list[np.ndarray]:
        """Gives each document's log-probabilities. With `reference` they are the starting adapter's."""
        if reference and not self._program.model.adapters:
            raise UserError(
                "Full tuning keeps no copy of the starting weights for reference=True. Score the documents "
                "before the first update, or build with --lora-r."
            )
        checked = Documents(documents, self._program)
        return checked.split(self._pass("forward", checked, bool(reference)))

    @_leaving_no_reference
    def forward_backward(
        self,
        documents: Iterable[Document],
        loss: str | LossFunction = "cross_entropy",
        *,
        clip_low: float | None = None,
        clip_high: float | None = None,
        router_aux_loss_coef: float | None = None,
    ) -> Backward:
        """Adds the gradient of `loss`, summed over the documents' scored places, to that of earlier calls."""
        built_in = Loss.named(Loss.name if callable(loss) else loss, clip_low, clip_high)
        coefficient = self._aux_loss_coef
        if router_aux_loss_coef is not None:
            coefficient = _checked_coefficient(self._program, router_aux_loss_coef)
        checked, total = Documents(documents, self._program), None
        if callable(loss):
            total, derivatives = _checked_answer(loss(checked.split(self._pass("forward", checked, False))))
            checked.take_derivatives(derivatives)
        elif built_in.is_policy:
            checked.read_advantages()
        else:
            checked.read_weights()
        logprobs = self._pass("forward_backward", checked, built_in, coefficient)
        if total is None:
            total = built_in.total(logprobs, checked.weights, checked.old_logprobs)
        return Backward(total, checked.split(logprobs))

    @_leaving_no_reference
    def optim_step(self, learning_rate: float | None = None, **settings: Any) -> Update:
        """Makes one AdamW update with the gradients since the last. `settings` are named as in `train`."""
        names = [it.name for it in fields(OptimizerOptions)]
        if unknown := settings.keys() - names:
            raise UserError(f"optim_step takes {', '.join(names)}, and not {min(unknown)}.")
        if learning_rate is None:
            learning_rate = (
                ADAPTER_LEARNING_RATE if self._program.model.adapters else OptimizerOptions.learning_rate
            )
        options = OptimizerOptions(learning_rate, **settings)
        return Update(*json.loads(self._call("optim_step", options)))

    @_leaving_no_reference
    def save_weights(self, folder: Location) -> Path:
        """Writes a Hugging Face folder or, with LoRA, a PEFT folder. It appears whole, or not at all."""
        return self._save("save_weights", folder)

    @_leaving_no_reference
    def save_state(self, folder: Location) -> Path:
        """Writes a checkpoint, from which `resume` goes on to the same bits."""
        return self._save("save_state", folder)

    def _save(self, method: str, folder: Location) -> Path:
        if not isinstance(folder, str | os.PathLike):
            raise UserError(f"{method} takes the name of a folder, and not {quoted(folder)}.")
        path = absolute(folder).resolve()
        work = methodcaller(method, path, self._tokenizer.end_tokens)
        self._ranks.call(lambda _: work, [ascii((method, path)).encode()])
        return path

    def _call(self, method: str, *arguments: object) -> bytes:
        work = methodcaller(method, *arguments)
        return self._ranks.call(lambda _: work, [ascii(work).encode()])[0]

    def _pass(self, method: str, documents: Documents, *arguments: object) -> np.ndarray:
        """Runs the documents' rows on the ranks, and gives their log-probabilities end to end."""
        packed = PackedDocuments(documents, self._program)
        losses = self._ranks.call(
            lambda index: methodcaller(method, packed.share(index), *arguments),
            chain([ascii((method, arguments)).encode()], documents.contents()),
        )
        return packed.logprobs(losses)


def _checked_coefficient(program: Program, coefficient: float) -> float:
    if not (isinstance(coefficient, numbers.Real) and 0 <= coefficient < math.inf):
        raise UserError(f"router_aux_loss_coef must be a number from 0 up, and is {quoted(coefficient)}.")
    if coefficient and AUX_WEIGHT not in program.ports.row_inputs:
        raise UserError(f"{program.model.name} has no router. Leave out router_aux_loss_coef.")
    return float(coefficient)


def _checked_answer(answer: Any) -> tuple[float, list[Any]]:
    try:
        total, derivatives = answer
        total, derivatives = float(total), list(derivatives)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"A loss function returns the loss, and a list of its derivatives by each document: {error}"
        ) from error
    if not math.isfinite(total):
        raise UserError(f"The loss function returned a loss of {total}. No gradient has been added.")
    return total, derivatives
