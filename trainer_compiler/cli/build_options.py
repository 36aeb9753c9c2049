"""The flags that say what to build, which `build`, `train` and `eval` share."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from trainer_compiler.api import load_model
from trainer_compiler.spec import JobSpec, make_job
from trainer_compiler.spec.job import BASE_PRECISIONS, KERNEL_CHOICES, OBJECTIVES, PRECISIONS
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.data.options import add_tokens_option
from trainer_runtime.system.flags import Decorator, Number, together
from trainer_runtime.training.lora_variants import refusing_lora_variants
from trainer_runtime.weights.adapter_names import HEAD

AUTO = "auto"
PAIR_SHARING = 2  # with which any pair whose prompt is computed once has room


class _OrAuto(click.ParamType):
    name = "number or auto"

    def __init__(self, number: click.ParamType) -> None:
        self._number = number

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return AUTO if str(value).lower() == AUTO else self._number.convert(value, param, ctx)


class _Json(click.ParamType):
    """A JSON object, as PEFT's config has it. Where there `may_be_list`, its brackets are optional."""

    name = "json"

    def __init__(self, example: str, may_be_list: bool = False) -> None:
        self._example, self._may_be_list = example, may_be_list

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, str):
            is_bare = self._may_be_list and not value.lstrip().startswith(("[", "{"))
            with suppress(ValueError, RecursionError):
                value = json.loads(f"[{value}]" if is_bare else value)
        if not isinstance(value, (dict, list) if self._may_be_list else dict):
            self.fail(f"write it as {self._example}.", param, ctx)
        return value


def machine_options(reads_data: bool, host_memory: str) -> Decorator:
    """The flags for where and how a model runs. A command that `reads_data` can fit the row to it."""
    auto = "|auto" if reads_data else ""
    row = "auto, which fits the data" if reads_data else "the model's"
    return together(
        click.option("--gpus", metavar="NxGPU", help="8xB200, cpu, 4xcpu or auto.  [default: auto]"),
        click.option(
            "--seq-len",
            type=_OrAuto(click.INT) if reads_data else int,
            metavar=f"N{auto}",
            help=f"Tokens in a row, which one micro-step takes.  [default: {row}]",
        ),
        click.option(
            "--context-parallel",
            type=int,
            metavar="N",
            help="N GPUs share each row, and --seq-len is the whole of it.  [default: 1]",
        ),
        click.option(
            "--precision",
            type=click.Choice(PRECISIONS, case_sensitive=False),
            help="fp8-backward keeps the forward pass in bf16.  [default: bf16 on GPUs, fp32 on the CPU]",
        ),
        click.option(
            "--base-precision",
            type=click.Choice(BASE_PRECISIONS, case_sensitive=False),
            help="Of an adapter's frozen base. fp8 halves it, at a higher loss.  [default: bf16]",
        ),
        click.option(
            "--memory-budget", metavar="SIZE", help="Per GPU, as 76.9GB.  [default: the GPU's less a reserve]"
        ),
        click.option(
            "--host-memory",
            metavar="SIZE|auto",
            help=f"Pinned host memory per GPU; auto is what can be spared here.  [default: {host_memory}]",
        ),
        click.option(
            "--kernels",
            type=click.Choice(KERNEL_CHOICES, case_sensitive=False),
            help="The tiers that may be chosen.  [default: auto]",
        ),
        click.option(
            "--share-prefixes",
            type=_OrAuto(click.FLOAT) if reads_data else float,
            metavar=f"X{auto}",
            help="Compute common prefixes once, so that a row stands for up to X times its tokens.  "
            f"[default: 1; for DPO {AUTO if reads_data else PAIR_SHARING}]",
        ),
        click.option(
            "--images",
            is_flag=True,
            default=None,
            help="Rows may hold images, which pass through the model's frozen vision tower."
            + "  [default: if the data has any]" * reads_data,
        ),
        click.option("--layers", type=int, metavar="N", help="The first N layers only, for experiments."),
        click.option("--no-fusion", is_flag=True, help="Leave every operator unfused, for comparison."),
    )


targets_option = click.option(
    "--targets-per-token",
    type=int,
    metavar="K",
    help="Room for K weighted targets at each place, such as a teacher's top K.  [default: 1]",
)
objective_options = together(
    click.option(
        "--objective",
        type=click.Choice(OBJECTIVES, case_sensitive=False),
        help="What to train for: next tokens, or the better of two answers.  [default: sft]",
    ),
    targets_option,
)

trained_tensor_options = together(
    click.option(
        "--lora-r", type=int, metavar="N", help="Freeze the model, and train adapters of this rank."
    ),
    click.option(
        "--lora-target-modules",
        metavar="A,B",
        help="PEFT's module names, or its pattern.  [default: every projection but in_proj_a and in_proj_b]",
    ),
    click.option(
        "--lora-dropout",
        type=Number(min=0),
        metavar="P",
        help="Drop this share of the adapters' inputs.  [default: 0]",
    ),
    click.option(
        "--lora-modules-to-save", metavar="A,B", help="Modules to train whole, beside the adapters."
    ),
    click.option(
        "--lora-trainable-token-indices",
        type=_Json("5,6", may_be_list=True),
        metavar="N,M",
        help="Tokens whose rows to train in the embedding and the head. New and end tokens need no flag.",
    ),
    click.option(
        "--lora-rank-pattern",
        type=_Json("""'{"q_proj": 16}'"""),
        help="""Ranks for single modules, as '{"q_proj": 16}'.""",
    ),
    click.option(
        "--lora-alpha-pattern",
        type=_Json("""'{"q_proj": 64}'"""),
        help="Alphas for single modules, likewise.",
    ),
    click.option(
        "--lora-vocab-size",
        type=int,
        metavar="N",
        help="The vocabulary of an adapter whose embedding was resized.  [default: the model's]",
    ),
    click.option(
        "--freeze",
        multiple=True,
        metavar="REGEX",
        help="Do not train tensors whose names it finds; repeatable.",
    ),
    click.option(
        "--train-only",
        multiple=True,
        metavar="REGEX",
        help="Train only tensors whose names it finds; repeatable.",
    ),
    click.option(
        "--train-mtp",
        is_flag=True,
        default=None,
        help="Train the multi-token prediction head too. With --train-only mtp, train nothing else.",
    ),
    refusing_lora_variants,
    add_tokens_option,
)


def given_keywords(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, under the names of `JobSpec.flags`."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    return given | ({"fusion": False} if given.pop("no_fusion", False) else {})


def adapter_keywords(folder: Path) -> dict[str, Any]:
    """The keywords of a build that has exactly the adapters of a PEFT folder or a LoRA checkpoint."""
    return open_adapter(folder, verified=False).build_keywords


def for_evaluation(job: JobSpec) -> JobSpec:
    """The job without the parts of an adapter that are better loaded as the base's own weights.

    Saved modules would need state, and a tied head that has an adapter has no place for trained rows.
    """
    if job.model.tie_word_embeddings and HEAD in job.lora.target_modules:
        return replace(job, lora=replace(job.lora, trainable_token_indices=()))
    if job.model.tie_word_embeddings or job.model.unquantised is not None or job.uses_fp8:
        return job
    return replace(job, lora=replace(job.lora, modules_to_save=()))


def job_from_keywords(model: str, keywords: Mapping[str, Any]) -> JobSpec:
    arguments = dict(keywords)
    if arguments.get("objective") == "dpo":
        arguments.setdefault("share_prefixes", PAIR_SHARING)
    return make_job(load_model(model, arguments.pop("add_tokens", ())), **arguments)
