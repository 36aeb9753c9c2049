"""The names and the config of a PEFT folder, which is how a LoRA adapter is stored."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trainer_runtime.program import Model
from trainer_runtime.system.json_files import json_file
from trainer_runtime.weights.adapter_names import (
    EMBEDDING,
    HEAD,
    ROWS_SUFFIX,
    adapted_modules,
    is_of_text_model,
    is_router,
    is_within,
    matching_key,
    matrix_names,
    module_of,
    original_of,
    saved_name,
    vocabulary_module,
)
from trainer_runtime.weights.cut_builds import layers_of_cut_build
from trainer_runtime.weights.experts import is_stack, names_in_stack
from trainer_runtime.weights.layout import Layout, WeightFile
from trainer_runtime.weights.model_config import flatten_config
from trainer_runtime.weights.tensor_files import TensorHeader

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
# The base's config.json as the run left it, for a merge. Under its own name, transformers would take the
# adapter's folder for a whole model.
BASE_CONFIG_FILE = "base_model_config.json"
# A hash of the start of each of the base's tensors, and on a second line a checksum of all their bytes.
BASE_FINGERPRINT_FILE = "base_model_fingerprint.txt"
ADAPTER_SIDE_FILES = (ADAPTER_CONFIG_FILE, BASE_CONFIG_FILE, BASE_FINGERPRINT_FILE)

PEFT_PREFIX = "base_model.model."
# A multimodal checkpoint has this in the names of its text model's tensors.
_MULTIMODAL_PART = "language_model."
# What PEFT's wrappers call the module within them. It wraps the experts once for each stack that it adapts,
# with gate_up_proj innermost. A matrix is named for its wrapper, so only the outer one has the module's name.
_INNER_WRAPPER, _WITHIN_ROWS = ".base_layer", ".token_adapter.base_layer"
# Where the vocabulary has grown, PEFT also saves each module of `modules_to_save` under these names.
_REPEATS = (".original_module.", ".modules_to_save.")
PATTERNS = ("rank_pattern", "alpha_pattern")
_NAMING_MODULES = (*PATTERNS, "modules_to_save", "trainable_token_indices")


class Size(NamedTuple):
    """Of one module's adapter, whose scale is alpha over rank."""

    rank: int
    alpha: float


def text_only_name(stored: str) -> str:
    return stored.replace(f".{_MULTIMODAL_PART}", ".", 1)


def adapter_layout(tensors: Mapping[TensorHeader, str]) -> Layout:
    """The layout of an adapter's file, given what Programs call each of its tensors."""
    file = WeightFile(ADAPTER_FILE, {"format": "pt"}, tuple(tensors))
    return Layout((file,), {it.name: name for it, name in tensors.items() if _is_trained(name)})


def _is_trained(name: str) -> bool:
    return is_of_text_model(name) and not _is_the_bases(name) and not is_router(module_of(name) or "")


def _target_path(module: str) -> str:
    """The path by which a config names what is adapted. For a router, that is its weight's."""
    return f"{module}.weight" if is_router(module) else module


def is_parameter(path: str) -> bool:
    """Whether PEFT adapts this through `target_parameters`, as it does experts and routers."""
    return is_stack(path) or is_router(path.removesuffix(".weight"))


def _is_the_bases(name: str) -> bool:
    return not (module_of(name) or original_of(name) or name.endswith(ROWS_SUFFIX))


def program_name(stored: str, config: Mapping[str, Any]) -> str | None:
    """What Programs call a tensor of an adapter's file, in either naming. None if it only repeats another."""
    path, module = stored.removeprefix(PEFT_PREFIX), module_of(stored) or ""
    experts = module.removesuffix(_INNER_WRAPPER)
    if experts.endswith(".experts"):
        targets = tuple(f".{target}" for target in config.get("target_parameters") or ())
        is_down = module == experts and f"{experts}.down_proj".endswith(targets)
        stored = f"{experts}.{'down' if is_down else 'gate_up'}_proj{stored.removeprefix(module)}"
    name = text_only_name(stored).removeprefix(PEFT_PREFIX)
    if any(part in name for part in _REPEATS) or (
        name == HEAD + ROWS_SUFFIX and HEAD not in token_indices(config)
    ):
        return None
    if not _is_the_bases(name):
        return name
    saved = list(config.get("modules_to_save") or ())
    if config.get("ensure_weight_tying") and any(it.endswith("embed_tokens") for it in saved):
        saved.append(HEAD)
    if is_within(path, saved):
        return saved_name(name)
    return name.replace(_WITHIN_ROWS, "").replace(_INNER_WRAPPER, "")


def stored_names(names: Collection[str], model: Model, base: Layout) -> dict[str, str]:
    """What PEFT calls each of an adapter's tensors, in the naming of the `base`."""
    adapted, is_multimodal = adapted_modules(names), any(_MULTIMODAL_PART in it for it in base.trained)
    wrappers = dict.fromkeys(adapted, _INNER_WRAPPER)
    wrappers |= dict.fromkeys(model.lora.tokens if model.lora else (), _WITHIN_ROWS)

    def stored(name: str) -> str:
        path, module = original_of(name) or name, module_of(name) or ""
        if is_stack(module):
            outer = f"{(experts := module.rpartition('.')[0])}.down_proj"
            path = (
                experts + _INNER_WRAPPER * (module != outer and outer in adapted) + name.removeprefix(module)
            )
        elif _is_the_bases(name):
            module, _, leaf = name.rpartition(".")
            path = f"{module}{wrappers.get(module, '')}.{leaf}"
        if is_multimodal and is_of_text_model(name):
            path = re.sub(r"^model\.", f"model.{_MULTIMODAL_PART}", path)
        return PEFT_PREFIX + path

    return {name: stored(name) for name in names}


def built_sizes(model: Model, alpha: float) -> dict[str, Size]:
    """The size of each of a build's adapters, in a run with this alpha."""
    rows = {tensor.name: tensor.shape[0] for tensor in model.adapters}
    alphas, experts = model.lora.alphas if model.lora else {}, model.config.get("num_experts", 1)
    return {
        it: Size(rows[matrix_names(it)[0]] // (experts if is_stack(it) else 1), alphas.get(it, alpha))
        for it in adapted_modules(rows)
    }


def target_modules(model: Model, modules: Iterable[str]) -> list[str]:
    """The shortest `target_modules` that give exactly these modules, in either naming."""
    adapted = dict.fromkeys(modules)
    every = [tensor.name.removesuffix(".weight") for tensor in model.tensors]
    others = [name for it in every if it not in adapted for name in (it, *names_in_stack(it))]
    # Only a whole path is exempt from `layers_to_transform`.
    return [EMBEDDING if EMBEDDING.endswith(it) else it for it in _shortest_names(adapted, others)]


def _shortest_names(modules: Collection[str], others: Iterable[str]) -> list[str]:
    """Ends of names that match all of these modules and none of the others."""
    leaves = dict.fromkeys(module.rpartition(".")[2] for module in modules)
    partly = leaves.keys() & {name.rpartition(".")[2] for name in others}
    singly = [module.removeprefix("model.") for module in modules if module.rpartition(".")[2] in partly]
    return [*(leaf for leaf in leaves if leaf not in partly), *singly]


def module_settings(usual: Size, sizes: Mapping[str, Size], names: Iterable[str]) -> dict[str, Any]:
    """The `rank_pattern`, `alpha_pattern` and `modules_to_save` of an adapter with these tensors."""
    settings: dict[str, Any] = {key: {} for key in PATTERNS}
    sizes = {_target_path(module): size for module, size in sizes.items()}
    for index, key in enumerate(PATTERNS):
        for value in sorted({size[index] for size in sizes.values()} - {usual[index]}):
            alike = dict.fromkeys(module for module, size in sizes.items() if size[index] == value)
            settings[key] |= dict.fromkeys(_shortest_names(alike, sizes.keys() - alike), _plain(value))
    saved = dict.fromkeys(it.rpartition(".")[0] for it in map(original_of, names) if it)
    outermost = [it for it in saved if not it.startswith(tuple(f"{other}." for other in saved))]
    # Any module whose name ends with one of these is saved, so the last norm needs its whole path.
    settings["modules_to_save"] = [
        it if it == "model.norm" else it.removeprefix("model.") for it in outermost
    ]
    return {key: value for key, value in settings.items() if value}


def new_config(model: Model, alpha: float, sizes: Mapping[str, Size], names: Iterable[str]) -> dict[str, Any]:
    """An adapter_config.json. For plain LoRA it has only keys that every release of PEFT knows."""
    layers, lora = layers_of_cut_build(model), model.lora
    assert lora
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None,
        "revision": None,
        "r": lora.rank,
        "lora_alpha": _plain(alpha),
        "lora_dropout": 0.0 if any(map(is_parameter, sizes)) else lora.dropout,  # PEFT refuses it for those
        "bias": "none",
        "target_modules": target_modules(model, sizes),
        "layers_to_transform": list(range(layers)) if layers else None,
        "inference_mode": True,
        **module_settings(Size(lora.rank, alpha), sizes, names),
    }
    if model.ties and lora.tokens and lora.tokens.get(EMBEDDING) == lora.tokens.get(HEAD):
        config["trainable_token_indices"] = lora.tokens[EMBEDDING]
    elif lora.tokens:
        config["trainable_token_indices"] = {
            it.removeprefix("model."): ids for it, ids in lora.tokens.items()
        }
    return config


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number


def named_for_one_class(
    layout: Layout, config: dict[str, Any], base_config: Mapping[str, Any], text_only: bool
) -> tuple[Layout, bytes]:
    """An adapter's layout and config, such that each of transformers' classes applies it or raises.

    A multimodal base loads as two classes, whose modules have different paths. PEFT matches short
    `target_modules` in both, and then skips the tensors that are named for the other. Whole paths match in
    one class only. They are a list because SGLang refuses a pattern. A mixture of experts needs them too,
    because PEFT takes a bare `gate_proj` to mean the experts' as well, at twice the rank.
    """
    is_multimodal = "text_config" in base_config
    has_two_classes = is_multimodal or any(_MULTIMODAL_PART in name for name in layout.trained)
    if text_only or (base_config and not is_multimodal):
        names = {
            it: layout.trained.get(it.name) or program_name(it.name, config) or "" for it in layout.tensors
        }
        layout = adapter_layout(
            {replace(it, name=text_only_name(it.name)): n for it, n in names.items() if is_of_text_model(n)}
        )
        config = config | {
            key: _in_text_only_names(config[key]) for key in _NAMING_MODULES if config.get(key)
        }
    paths = list(whole_paths(layout, config).values())
    if has_two_classes or "num_experts" in flatten_config(dict(base_config)):
        modules = [path for path in paths if not is_parameter(path)]
        config = config | {"target_modules": modules, "layers_to_transform": None, "layers_pattern": None}
        if parameters := list(filter(is_parameter, paths)):
            config["target_parameters"] = parameters
    if has_two_classes:
        config |= {"task_type": "CAUSAL_LM", "auto_mapping": None}
        if any(_MULTIMODAL_PART in it for it in layout.trained) and (
            classes := base_config.get("architectures")
        ):
            # Without a task, even AutoPeftModelForCausalLM loads the class that is named here.
            base_class = {"base_model_class": classes[0], "parent_library": "transformers"}
            config |= {"task_type": None, "auto_mapping": base_class}
    return layout, json_file(config)


def _in_text_only_names(setting: Any) -> Any:
    return json.loads(re.sub(r"language_model\\*\.", "", json.dumps(setting)))


def whole_paths(layout: Layout, config: Mapping[str, Any]) -> dict[str, str]:
    """For each adapted module, router or stack of experts, what the base's class calls it."""
    paths = {}
    for stored in (tensor.name for tensor in layout.tensors):
        if path := module_of(stored.removeprefix(PEFT_PREFIX)):
            module = module_of(layout.trained.get(stored) or program_name(stored, config) or "") or ""
            leaf = module.rpartition(".")[2]
            path = f"{path.removesuffix(_INNER_WRAPPER)}.{leaf}" if is_stack(module) else path
            paths[module] = _target_path(path)
    return paths


def size_in(config: Mapping[str, Any], path: str | None = None) -> Size:
    """The size of the adapter at a module's path, or else the usual one. rsLoRA's scale goes into alpha."""
    rank, alpha = (
        pattern[key] if (key := matching_key(pattern, [path] if path else [])) is not None else usual
        for pattern, usual in zip(
            (config.get(it) or {} for it in PATTERNS), (config["r"], config["lora_alpha"]), strict=True
        )
    )
    return Size(rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha)


def token_indices(config: Mapping[str, Any]) -> dict[str, list[int]]:
    """The tokens whose rows are trained, by module. A tied head that has none takes the embedding's."""
    given = config.get("trainable_token_indices") or {}
    by_name = given if isinstance(given, dict) else {EMBEDDING: given}
    return {vocabulary_module(name) or name: ids for name, ids in by_name.items()}
