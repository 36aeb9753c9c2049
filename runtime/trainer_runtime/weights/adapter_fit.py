"""Whether a build can train, or at least evaluate, a stored adapter."""

from __future__ import annotations

import json
import shlex
import zlib
from collections.abc import Collection

from trainer_runtime.errors import UserError
from trainer_runtime.program import Model, Program
from trainer_runtime.system.flags import flag_for
from trainer_runtime.weights import peft_format
from trainer_runtime.weights.adapter_changes import AdapterChanges
from trainer_runtime.weights.adapter_names import (
    ROWS_SUFFIX,
    adapted_modules,
    matrix_names,
    module_of,
    original_of,
)
from trainer_runtime.weights.fp8_checkpoints import SCALE_SUFFIX
from trainer_runtime.weights.stored_adapter import StoredAdapter


def held_tensors(adapter: StoredAdapter, model: Model) -> set[str]:
    """The adapter's tensors for which the build has a place."""
    built, sizes = {tensor.name for tensor in model.adapters}, peft_format.built_sizes(model, adapter.alpha)
    tokens = model.lora.tokens if model.lora else {}
    return {
        *(name for it, size in adapter.sizes.items() if sizes.get(it) == size for name in matrix_names(it)),
        *(it + ROWS_SUFFIX for it, ids in adapter.tokens.items() if {*ids} <= {*tokens.get(it, ())}),
        *(name for name in adapter.shapes if original_of(name) and name in built),
    }


def describe_lora(model: Model) -> dict[str, float]:
    """The part of a recipe that tells LoRA builds of the same rank and modules apart."""
    if not (lora := model.lora):
        return {}
    own = {
        module: size for module, size in peft_format.built_sizes(model, 0).items() if size != (lora.rank, 0)
    }
    modules = json.dumps([own, lora.tokens], sort_keys=True)
    return {"lora_dropout": lora.dropout, "lora_modules": zlib.crc32(modules.encode())}


def check_trains(adapter: StoredAdapter, model: Model) -> None:
    """Checks that the build trains all of the adapter, and no other LoRA matrices."""
    if not adapted_modules(adapter.layout.parts):
        raise UserError(
            f"{adapter.folder} adapts only routers or a vision tower, which stay frozen. Merge it with "
            "`export --merge`, and give the result as the model, without --adapter."
        )
    _check_base(adapter, model)
    matrices = {tensor.name for tensor in model.adapters if module_of(tensor.name)}
    if held_tensors(adapter, model) != {*adapter.layout.parts, *matrices}:
        raise _other_build(adapter, model)


def check_evaluates(adapter: StoredAdapter, model: Model) -> None:
    """Checks that what the build has no place for can be merged into its base."""
    _check_base(adapter, model)
    merged = adapter.layout.parts.keys() - held_tensors(adapter, model)
    if AdapterChanges(adapter, merged, bool(model.ties)).unties or _changes_fp8(adapter, merged, model):
        raise _other_build(adapter, model)


def _check_base(adapter: StoredAdapter, model: Model) -> None:
    highest = max((max(ids) for ids in adapter.tokens.values()), default=0)
    if adapter.vocab_size not in (None, model.vocab_size) or highest >= model.vocab_size:
        raise _other_build(adapter, model)
    adapter.check_adapts(_shapes(model), model.name, whole=False)
    if _changes_fp8(adapter, adapter.carried, model):
        raise UserError(
            f"{adapter.folder} replaces matrices that this build keeps as an FP8 checkpoint stores them. "
            "Give the unquantised model as the base."
        )


def _changes_fp8(adapter: StoredAdapter, names: Collection[str], model: Model) -> bool:
    """Whether these tensors change any that the build keeps in an FP8 checkpoint's own values."""
    changes, scales = AdapterChanges(adapter, names, tied=False), (it.name for it in model.tensors)
    return any(changes.touches(it.removesuffix(SCALE_SUFFIX)) for it in scales if it.endswith(SCALE_SUFFIX))


def check_adapts_tower(adapter: StoredAdapter, program: Program) -> None:
    """Checks the tensors that the adapter has for the vision tower, if the build runs that."""
    if program.tower:
        adapter.check_adapts(
            _shapes(program.model) | {it.name: it.shape for it in program.tower.tensors}, program.model.name
        )


def _shapes(model: Model) -> dict[str, tuple[int, ...]]:
    shapes = {tensor.name: tensor.shape for tensor in model.tensors}
    return shapes | {name: shapes[repeated] for name, repeated in model.ties.items()}


def _other_build(adapter: StoredAdapter, model: Model) -> UserError:
    keywords = adapter.build_keywords
    targets = peft_format.target_modules(model, adapted_modules(adapter.layout.parts))
    flags = [f"--lora-r {keywords.pop('lora_r')}", f"--lora-target-modules {','.join(targets)}"]
    for name, value in keywords.items():
        if name != "lora_target_modules" and (name, value) != ("lora_vocab_size", model.vocab_size):
            text = ",".join(value) if isinstance(value, list) else json.dumps(value)
            flags.append(f"{flag_for(name)} {shlex.quote(text)}")
    built = "for other adapters" if model.adapters else "without LoRA"
    return UserError(
        f"This trainer was built {built}. For {adapter.folder}, build it again with {' '.join(flags)}."
    )
