"""Checks that a model's config and tensors are the ones that a Program was built for."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from trainer_runtime.errors import UserError
from trainer_runtime.program import MTP_PREFIX, Model
from trainer_runtime.system.terminal_text import listed
from trainer_runtime.weights.experts import is_separate, place_in_stack, separated
from trainer_runtime.weights.fp8_checkpoints import SCALE_SUFFIX
from trainer_runtime.weights.layout import CONFIG_FILE, Layout
from trainer_runtime.weights.model_config import flatten_config, read_config
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorHeader

REMEDY = "Give the model that this trainer was built for, or build one for it with `trainer-compiler build`."
_NAMES_SHOWN = 3


def check_config(model: Model, folder: Path) -> None:
    config = flatten_config(read_config(folder / CONFIG_FILE))
    differences = [
        f"{key} is {json.dumps(config[key])}, not {json.dumps(value)}"
        for key, value in json.loads(json.dumps(model.must_match)).items()
        if config.get(key, value) != value
    ]
    if differences:
        raise UserError(f"{folder} is not {model.name}: its {_some(differences, '; ')}. {REMEDY}")


def match_names(model: Model, tensors: Iterable[TensorHeader], folder: Path) -> dict[str, str]:
    """Maps the names of the trained ones among `tensors` to the Program's."""
    names = [tensor.name for tensor in model.tensors if not tensor.name.endswith(SCALE_SUFFIX)]
    ours = {name: name for name in names} | model.ties
    trained: dict[str, str] = {}
    unknown = []
    for tensor in tensors:
        spellings = _spellings(model, place_in_stack(tensor.name)[0])
        known = [ours[name] for name in spellings if name in ours]
        if known and tensor.dtype not in FLOAT_DTYPES:
            raise UserError(
                f"{folder} stores {tensor.name} as {tensor.dtype}. "
                f"Give a model in {', '.join(FLOAT_DTYPES)}, or an FP8 release with its own config.json."
            )
        if known:
            trained[tensor.name] = known[0]
        elif not any(re.fullmatch(pattern, name) for pattern in model.untrained for name in spellings):
            unknown.append(tensor.name)
    if unknown:
        missing = [name for name in names if name not in trained.values()]
        lacks = f", and lacks {_some(missing)}" if missing else ""
        raise UserError(f"{folder} holds {_some(unknown)}, unknown to {model.name}{lacks}. {REMEDY}")
    return trained


def check_shapes(model: Model, layout: Layout, folder: Path, in_fp8: Collection[str] = ()) -> None:
    """Checks that the stored tensors are the Program's, each whole or in all its parts.

    Those that the Program keeps in fp8 must be among the stored ones `in_fp8`.
    """
    shapes = {it.name: tuple(it.shape) for it in model.tensors if not it.name.endswith(SCALE_SUFFIX)}
    scaled = {it.name.removesuffix(SCALE_SUFFIX) for it in model.tensors if it.name not in shapes}
    if missing := [name for name in shapes if name not in layout.parts]:
        raise _lacks(model, missing, folder)
    for name, parts in layout.parts.items():
        if name not in shapes:
            raise UserError(f"{folder} trains {name}, and this build of {model.name} does not. {REMEDY}")
        stored = [(number, tensor) for number, copies in parts.items() for tensor in copies]
        ways = {is_separate(tensor.name) for _, tensor in stored}
        if len(ways) > 1:
            raise UserError(f"{folder} holds {name} both whole and for single experts. Save the model again.")
        needed = list(separated(name, shapes[name]).items()) if ways.pop() else [(name, shapes[name])]
        if missing := [part for number, (part, _) in enumerate(needed) if number not in parts]:
            raise _lacks(model, missing, folder)
        for number, tensor in stored:
            if number >= len(needed):
                raise UserError(f"{folder} holds {tensor.name}, unknown to {model.name}. {REMEDY}")
            if name in scaled and tensor.name not in in_fp8:
                raise UserError(
                    f"{folder} stores {tensor.name} as {tensor.dtype}, and this trainer was built for an FP8 "
                    f"checkpoint that quantises it. {REMEDY}"
                )
            if tensor.shape != (shape := needed[number][1]):
                raise UserError(
                    f"{folder} holds {tensor.name} with shape {list(tensor.shape)}, "
                    f"and {model.name} needs {list(shape)}. {REMEDY}"
                )


def _lacks(model: Model, missing: list[str], folder: Path) -> UserError:
    if set(missing) == {tensor.name for tensor in model.tensors if tensor.name.startswith(MTP_PREFIX)}:
        return UserError(
            f"{folder} has no multi-token prediction head: it holds no {MTP_PREFIX}* tensors, which "
            "transformers leaves out when it saves a model. Drop --train-mtp, or give a model that has them."
        )
    return UserError(f"{folder} lacks {_some(missing)}, which {model.name} needs. {REMEDY}")


def _spellings(model: Model, name: str) -> list[str]:
    prefixes = sorted((prefix for prefix in model.prefixes if name.startswith(prefix)), key=len, reverse=True)
    return [name, *(model.prefixes[prefix] + name.removeprefix(prefix) for prefix in prefixes)]


def _some(items: list[str], separator: str = ", ") -> str:
    return listed(items, _NAMES_SHOWN, separator)
