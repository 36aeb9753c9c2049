"""One build's choices: the model, the GPUs, and the limits that the plan must respect."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal, get_args

from trainer_compiler.spec.hardware import HardwareSpec, parse_gpus
from trainer_compiler.spec.long_rows import check_context_degree
from trainer_compiler.spec.lora import LoraOptions, Names, TokenIndices, read_lora
from trainer_compiler.spec.model import ModelSpec
from trainer_compiler.spec.mtp import check_mtp
from trainer_compiler.spec.tower import TowerSpec, read_tower
from trainer_compiler.spec.training import check_patterns
from trainer_runtime.devices.host_memory import spare_host_memory
from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import format_size
from trainer_runtime.tensor import DType

Precision = Literal["bf16", "fp32", "fp8", "fp8-backward"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
BasePrecision = Literal["bf16", "fp8"]
BASE_PRECISIONS: tuple[BasePrecision, ...] = get_args(BasePrecision)
Objective = Literal["sft", "dpo"]
OBJECTIVES: tuple[Objective, ...] = get_args(Objective)
KERNEL_CHOICES = ("auto", "portable", "emitted", "library")
LONGEST_SEQ_LEN = 2**22
MOST_SHARING = 64
MOST_TARGETS_PER_TOKEN = 256
FIRST_WITH_FP8 = 89  # the compute capability
_FP8_MULTIPLE = 16

_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class JobSpec:
    model: ModelSpec
    source_layers: int  # of the whole model, which --layers may have cut
    hardware: HardwareSpec
    ranks: int
    seq_len: int
    precision: Precision
    memory_budget: int
    host_memory: int
    accumulation_steps: int
    kernels: str
    fusion: bool
    lora_r: int | None  # the adapters' rank, if only adapters are trained
    lora: LoraOptions
    base_precision: BasePrecision  # bf16 stands for fp32 too, in a job of that precision
    freeze: tuple[str, ...]  # regular expressions
    train_only: tuple[str, ...]
    share_prefixes: float
    context_parallel: int  # the ranks that share a row
    objective: Objective
    targets_per_token: int
    tower: TowerSpec | None  # with --images

    @property
    def flags(self) -> dict[str, Any]:
        """The keywords of `make_job` that give this job, and `add_tokens` of `load_model`, as JSON values."""
        layers, usual_budget = len(self.model.layer_types), self.hardware.default_budget(self.ranks)
        plain = "gpus", "seq_len", "precision", "host_memory", "kernels", "fusion", "lora_r", "base_precision"
        of_rows = "share_prefixes", "context_parallel", "objective", "targets_per_token"
        return {
            **{name: getattr(self, name) for name in (*plain, *of_rows)},
            "memory_budget": None if self.memory_budget == usual_budget else self.memory_budget,
            "gradient_accumulation_steps": self.accumulation_steps,
            "layers": layers if layers < self.source_layers else None,
            **self.lora.flags,
            "freeze": list(self.freeze),
            "train_only": list(self.train_only),
            "images": self.tower is not None,
            "train_mtp": self.model.mtp_head,
            "add_tokens": list(self.model.added_tokens),
        }

    @property
    def accumulates(self) -> bool:
        """Whether an update may take any number of micro-steps. Adapters' small gradients always allow it."""
        return self.accumulation_steps > 1 or self.lora_r is not None

    @property
    def applied_dropout(self) -> float:
        """The adapters' dropout. As in TRL, DPO has none, since its reference is scored without."""
        return 0.0 if self.objective == "dpo" else self.lora.dropout

    @property
    def data_ranks(self) -> int:
        """The rows in a micro-step."""
        return self.ranks // self.context_parallel

    @property
    def rank_len(self) -> int:
        """The tokens in one rank's part of a row."""
        return self.seq_len // self.context_parallel

    @property
    def row_multiple(self) -> int:
        """What `seq_len` must be a multiple of."""
        return self.context_parallel * (_FP8_MULTIPLE if self.uses_fp8 and not self.hardware.is_cpu else 1)

    @property
    def expanded_len(self) -> int:
        """The most tokens in a row's documents, which its `seq_len` distinct tokens stand for."""
        return int(round(self.share_prefixes * self.seq_len, 6))

    @property
    def dtype(self) -> DType:
        """Of activations. In fp8 they are bf16, and only the copies that matmuls take are narrower."""
        return "f32" if self.precision == "fp32" else "bf16"

    @property
    def uses_fp8(self) -> bool:
        return self.precision in ("fp8", "fp8-backward")

    @property
    def has_fp8_base(self) -> bool:
        """Whether the layers' frozen matrices are rounded to E4M3 as they are loaded, for evaluation too."""
        is_fp8_checkpoint = self.model.unquantised is not None  # whose matrices stay exact
        return self.base_precision == "fp8" and not is_fp8_checkpoint

    @property
    def gpus(self) -> str:
        return "cpu" if self.hardware.is_cpu and self.ranks == 1 else f"{self.ranks}x{self.hardware.name}"

    @property
    def slug(self) -> str:
        """A name that is safe for a folder, whatever the specs call themselves."""
        return re.sub(r"[^\w.+-]+", "_", f"{self.model.name[:100]}-{self.gpus[:40]}").lstrip(".-")


def make_job(
    model: ModelSpec,
    gpus: str = "auto",
    *,
    seq_len: int | None = None,
    precision: Precision | None = None,
    memory_budget: str | int | None = None,
    host_memory: str | int = 0,
    gradient_accumulation_steps: int = 1,
    kernels: str = "auto",
    layers: int | None = None,
    fusion: bool = True,
    lora_r: int | None = None,
    lora_target_modules: Names | None = None,
    lora_dropout: float = 0.0,
    lora_modules_to_save: Names | None = None,
    lora_rank_pattern: Mapping[str, int] | None = None,
    lora_alpha_pattern: Mapping[str, float] | None = None,
    lora_trainable_token_indices: TokenIndices | None = None,
    lora_vocab_size: int | None = None,
    base_precision: BasePrecision = "bf16",
    freeze: str | Sequence[str] = (),
    train_only: str | Sequence[str] = (),
    share_prefixes: float = 1.0,
    context_parallel: int = 1,
    objective: Objective = "sft",
    targets_per_token: int = 1,
    images: bool = False,
    train_mtp: bool = False,
) -> JobSpec:
    """Makes a job from the flags of `trainer-compiler build`. Sizes are bytes, or text such as "76.9GB"."""
    ranks, hardware = parse_gpus(gpus)
    seq_len = _usual_row(model, context_parallel) if seq_len is None else seq_len
    if not 2 <= seq_len <= LONGEST_SEQ_LEN:
        raise UserError(f"--seq-len must be from 2 to {LONGEST_SEQ_LEN:,}, not {seq_len}.")
    _check_window(model, seq_len)
    if gradient_accumulation_steps < 1:
        raise UserError(
            f"--gradient-accumulation-steps must be 1 or more, not {gradient_accumulation_steps}."
        )
    if precision:
        _check_precision(precision, hardware)
    _check_base_precision(base_precision, precision, lora_r, model)
    most = min(MOST_SHARING, LONGEST_SEQ_LEN // seq_len)
    if not 1 <= share_prefixes <= most:
        raise UserError(
            f"--share-prefixes must be from 1 to {most}, not {share_prefixes:g}. "
            "`trainer-compiler data` says which factor suits your data."
        )
    if kernels not in KERNEL_CHOICES:
        raise UserError(f"--kernels takes one of {', '.join(KERNEL_CHOICES)}, not {kernels!r}.")
    _check_objective(objective, targets_per_token, context_parallel)
    model = replace(model, mtp_head=train_mtp)
    model, lora = read_lora(
        model,
        lora_r,
        target_modules=lora_target_modules,
        dropout=lora_dropout,
        modules_to_save=lora_modules_to_save,
        rank_pattern=lora_rank_pattern,
        alpha_pattern=lora_alpha_pattern,
        trainable_token_indices=lora_trainable_token_indices,
        vocab_size=lora_vocab_size,
    )
    job = JobSpec(
        model=model if layers is None else model.first_layers(layers),
        source_layers=len(model.layer_types),
        hardware=hardware,
        ranks=ranks,
        seq_len=seq_len,
        precision=precision or ("fp32" if hardware.is_cpu else "bf16"),
        memory_budget=_budget(memory_budget, hardware, ranks),
        host_memory=_host_memory(host_memory, hardware, ranks),
        accumulation_steps=gradient_accumulation_steps,
        kernels=kernels,
        fusion=fusion,
        share_prefixes=float(share_prefixes),
        lora_r=lora_r,
        lora=lora,
        base_precision=base_precision,
        freeze=check_patterns("--freeze", freeze, lora_r),
        train_only=check_patterns("--train-only", train_only, lora_r),
        context_parallel=context_parallel,
        objective=objective,
        targets_per_token=targets_per_token,
        tower=read_tower(model) if images else None,
    )
    check_context_degree(context_parallel, job.model, ranks)
    if train_mtp:
        check_mtp(model, lora_r, objective, context_parallel)
    _check_row_multiple(job)
    return job


def parse_size(size: str | int, flag: str) -> int:
    if isinstance(size, int) and size >= 0:
        return size
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", str(size).strip().lower())
    if not match or (match[2] not in _UNITS and (match[2] or Decimal(match[1]))):
        raise UserError(f"{flag} {size} is not a size with a unit. Write it as 76.9GB or 72GiB.")
    return int(Decimal(match[1]) * _UNITS.get(match[2], 0))


def _check_window(model: ModelSpec, seq_len: int) -> None:
    if (window := model.sliding_window) is not None and window < seq_len:
        raise UserError(
            f"{model.name} has sliding_window = {window}, and sliding-window attention is not supported. "
            f"Build with --seq-len {window} or less, where the window hides nothing."
        )


def _check_precision(precision: Precision, hardware: HardwareSpec) -> None:
    if precision not in PRECISIONS:
        raise UserError(f"--precision takes one of {', '.join(PRECISIONS)}, not {precision!r}.")
    if hardware.is_cpu or precision == "bf16":
        return
    if precision == "fp32":
        raise UserError("GPU kernels compute in bf16. Drop --precision fp32, or build with --gpus cpu.")
    if hardware.capability < FIRST_WITH_FP8:
        raise UserError(
            f"{hardware.name} ({hardware.architecture}) has no fp8, which came with sm_{FIRST_WITH_FP8}. "
            f"Drop --precision {precision}."
        )


def _check_base_precision(
    base: BasePrecision, precision: Precision | None, lora_r: int | None, model: ModelSpec
) -> None:
    if base not in BASE_PRECISIONS:
        raise UserError(f"--base-precision takes one of {', '.join(BASE_PRECISIONS)}, not {base!r}.")
    if base == "fp8" and lora_r is None:
        raise UserError(
            "--base-precision fp8 is for the frozen base of an adapter. Drop it, or add --lora-r."
        )
    if base == "fp8" and precision != "fp8" and model.unquantised is None:
        raise UserError("--base-precision fp8 leaves no weights in bf16. Drop it, or pass --precision fp8.")


def _check_objective(objective: Objective, targets_per_token: int, context_parallel: int) -> None:
    if objective not in OBJECTIVES:
        raise UserError(f"--objective takes one of {', '.join(OBJECTIVES)}, not {objective!r}.")
    if objective == "dpo" and context_parallel > 1:
        raise UserError("--objective dpo needs each pair on one rank. Drop --context-parallel.")
    if not 1 <= targets_per_token <= MOST_TARGETS_PER_TOKEN:
        raise UserError(
            f"--targets-per-token must be from 1 to {MOST_TARGETS_PER_TOKEN}, not {targets_per_token}."
        )


def _usual_row(model: ModelSpec, degree: int) -> int:
    """The model's default row, less what would keep the ranks' parts from being equal in any precision."""
    multiple = _FP8_MULTIPLE * degree
    return (
        model.seq_len - model.seq_len % multiple
        if degree > 1 and multiple <= model.seq_len
        else model.seq_len
    )


def _check_row_multiple(job: JobSpec) -> None:
    if missing := -job.seq_len % job.row_multiple:
        flags = [f"--precision {job.precision}"] * (job.row_multiple > job.context_parallel)
        flags += [f"--context-parallel {job.context_parallel}"] * (job.context_parallel > 1)
        raise UserError(
            f"{' with '.join(flags)} needs rows of a multiple of {job.row_multiple} tokens. "
            f"Pass --seq-len {job.seq_len + missing}."
        )


def _host_memory(asked: str | int, hardware: HardwareSpec, ranks: int) -> int:
    if str(asked).strip().lower() != "auto":
        return parse_size(asked, "--host-memory")
    return 0 if hardware.is_cpu else spare_host_memory(min(ranks, hardware.gpus_per_node))


def _budget(asked: str | int | None, hardware: HardwareSpec, ranks: int) -> int:
    if asked is None:
        return hardware.default_budget(ranks)
    budget = parse_size(asked, "--memory-budget")
    if budget > hardware.memory_bytes:
        raise UserError(
            f"--memory-budget {asked} is more than the {format_size(hardware.memory_bytes)} that "
            f"{hardware.name} has. Lower it, or leave it out to use the whole GPU."
        )
    return budget
