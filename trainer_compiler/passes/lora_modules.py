"""Finds the modules that a LoRA build adapts or saves whole, by PEFT's rules for names."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trainer_compiler.models import Definition
from trainer_compiler.models.network import StoredTensor
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.table import suggestion
from trainer_compiler.spec.training import is_pattern
from trainer_runtime.errors import UserError
from trainer_runtime.weights.adapter_names import EMBEDDING, VOCABULARY, is_of_text_model, matching_key
from trainer_runtime.weights.experts import names_in_stack

_EVERY_PROJECTION = "all-linear"
# One list of targets may serve several families, so a model may lack any of these.
_OF_SOME_MODELS = {f"{name}_proj" for name in ("q", "k", "v", "o", "out")}
_OF_SOME_MODELS |= {f"in_proj_{name}" for name in ("qkv", "z", "a", "b")}


class Size(NamedTuple):
    rank: int
    alpha: float | None  # None stands for the run's


def module_name(tensor: StoredTensor) -> str:
    return tensor.name.removesuffix(".weight")


def size_of(module: str, model: Definition, job: JobSpec) -> Size:
    """The rank and the alpha of a module's adapter."""
    assert job.lora_r
    ranks, alphas, names = (
        dict(job.lora.rank_pattern),
        dict(job.lora.alpha_pattern),
        _spellings(model, module),
    )
    rank = ranks.get(matching_key(ranks, names) or "", job.lora_r)
    return Size(rank, alphas.get(matching_key(alphas, names) or ""))


def saved_tensors(model: Definition, job: JobSpec) -> set[str]:
    """The names of the tensors that are trained whole. As in PEFT, "norm" takes all modules that end so."""
    ours = [it.source.name for parameter in model.parameters for it in parameter.rows] + [*model.ties]
    paths = {
        name: [it.rsplit(".", up)[0] for it in _spellings(model, name) for up in range(1, it.count(".") + 1)]
        for name in ours
        if is_of_text_model(name)
    }
    saved: set[str] = set()
    for end in job.lora.modules_to_save:
        found = [name for name, modules in paths.items() if any(it.endswith(end) for it in modules)]
        if not found:
            leaves = dict.fromkeys(modules[0].rpartition(".")[2] for modules in paths.values())
            raise UserError(
                f"--lora-modules-to-save names {end!r}, which is no module of this model."
                f"{suggestion(end, leaves, repr)} Choose among {', '.join(leaves)}."
            )
        if any(map(names_in_stack, found)):
            raise UserError(
                f"--lora-modules-to-save {end!r} takes in the experts, which can only have adapters. "
                "Name the modules beside them, such as mlp.gate, or train without --lora-r."
            )
        saved.update(found)
    return saved


def choose_modules(
    model: Definition, job: JobSpec, projections: Sequence[StoredTensor], saved: Collection[str]
) -> set[str]:
    """The modules that get adapters. One that is saved whole gets none."""
    if job.lora.target_modules:
        chosen = _targeted(model, projections, job.lora.target_modules)
    else:  # a gate has fewer outputs than most adapters have ranks
        chosen = {module_name(it) for it in projections if it.tag not in ("gate", "router")}
    chosen -= {name.removesuffix(".weight") for name in saved}
    if not chosen:
        raise UserError("--lora-modules-to-save leaves no module for an adapter. Use --train-only instead.")
    for flag, pattern in ("rank", job.lora.rank_pattern), ("alpha", job.lora.alpha_pattern):
        for key, _ in pattern:
            if not any(matching_key([key], _spellings(model, module)) for module in chosen):
                raise UserError(
                    f"--lora-{flag}-pattern has {key!r}, which matches the end of no adapted module's "
                    f"name. Those look like {max(chosen)}."
                )
    _refuse_two_changes(model, job, chosen | {name.removesuffix(".weight") for name in saved})
    return chosen


def _spellings(model: Definition, name: str) -> list[str]:
    others = ((theirs, ours) for theirs, ours in model.prefixes.items() if name.startswith(ours))
    return [name, *(theirs + name.removeprefix(ours) for theirs, ours in others)]


def _targeted(model: Definition, projections: Sequence[StoredTensor], targets: Sequence[str]) -> set[str]:
    """The modules that `targets` name. As in PEFT, each is the end of a name, or a pattern for all of it."""
    routers = {module_name(it) for it in projections if it.tag == "router" and it.shape[0] > 1}
    adaptable = [it for it in (*map(module_name, projections), *VOCABULARY) if it not in routers]
    leaves = list(dict.fromkeys(module.rpartition(".")[2] for module in adaptable))
    absent = _OF_SOME_MODELS.difference(leaves)
    modules = {name: module for module in (*adaptable, *routers) for name in _spellings(model, module)}
    modules |= {part: module for name, module in modules.items() for part in names_in_stack(name)}
    chosen: dict[str, str] = {}
    for target in [target for target in targets if target.rpartition(".")[2] not in absent] or targets:
        pattern = target if is_pattern(target) else rf"(.*\.)?{re.escape(target)}"
        pattern = r".*\.layers\..*" if target == _EVERY_PROJECTION else pattern
        matching = {name: module for name, module in modules.items() if re.fullmatch(pattern, name)}
        found = {name: module for name, module in matching.items() if module not in routers}
        if matching and not found:
            raise UserError(
                f"--lora-target-modules {target!r} is the router, which takes no adapter. Leave it out, or "
                "train it whole with --lora-modules-to-save mlp.gate."
            )
        if not found:
            raise UserError(
                f"--lora-target-modules names {target!r}, which is no projection of this model."
                f"{suggestion(target, leaves, repr)} Choose among {', '.join(leaves)}."
            )
        chosen |= found
    _refuse_half_a_stack(modules, chosen)
    return set(chosen.values())


def _refuse_half_a_stack(modules: Collection[str], chosen: Collection[str]) -> None:
    for stack in (name for name in modules if name not in chosen):
        named = [part for part in names_in_stack(stack) if part in chosen]
        if 0 < len(named) < len(names_in_stack(stack)):
            raise UserError(
                f"--lora-target-modules takes in {named[0]}, which is only half of the experts' "
                "gate_up_proj. Name both gate_proj and up_proj, or use a longer name, such as "
                "shared_expert.up_proj, to leave the experts out."
            )


def _refuse_two_changes(model: Definition, job: JobSpec, changed: Collection[str]) -> None:
    """Refuses trained rows in a module that has an adapter or is saved whole."""
    with_rows = VOCABULARY if model.ties and EMBEDDING in job.lora.tokens else job.lora.tokens
    for module in (it for it in with_rows if it in changed):
        cause = "--add-tokens" if job.model.added_tokens else "--lora-trainable-token-indices"
        raise UserError(
            f"{cause} trains single rows of {module}, which cannot be trained beside another change to it. "
            "Train both modules whole, with --lora-modules-to-save embed_tokens,lm_head, or name neither. "
            "If --adapter brings both, merge it with `export --merge`, and give the result as the model."
        )
