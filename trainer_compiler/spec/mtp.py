"""Checks that --train-mtp suits a job."""

from __future__ import annotations

from trainer_compiler.spec.model import ModelSpec
from trainer_runtime.errors import UserError

_FAMILIES = ("qwen3_5", "qwen3_5_moe")
_REFRESH = "and then refresh the head by itself, with --train-mtp --train-only mtp"


def check_mtp(model: ModelSpec, lora_r: int | None, objective: str, context_parallel: int) -> None:
    if model.model_type not in _FAMILIES:
        raise UserError(
            f"{model.name} is a {model.model_type} model, and has no multi-token prediction head. "
            "Drop --train-mtp, which is for Qwen3.5 and its successors."
        )
    if lora_r:
        raise UserError(
            "--train-mtp does not go with --lora-r, since an adapter's folder cannot hold the head. "
            f"Train the adapter without it, merge it with `export --merge`, {_REFRESH}."
        )
    if objective == "dpo":
        raise UserError(
            "--train-mtp does not go with --objective dpo, since the head would learn to draft the rejected "
            f"answers. Train without it, {_REFRESH}."
        )
    for what, count in (("hidden size", model.hidden_size), ("query heads", model.num_attention_heads)):
        if count % context_parallel:
            raise UserError(
                f"With --train-mtp, --context-parallel must also divide the {what} ({count}), and "
                f"{context_parallel} does not. Choose another, or drop --train-mtp."
            )
