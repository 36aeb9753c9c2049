"""transformers' whole model as its Trainer runs it with bf16=True, but keeping packed documents apart.

Left alone, it does that only with causal-conv1d and flash-attn, which must be compiled for each PyTorch. So
its three kernels are handed to it here: the delta rule that it would pick itself, flash-linear-attention's
convolution, and the FlashAttention-2 that ships in PyTorch.
"""

from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks.pytorch import kernels
from benchmarks.pytorch.attention import Attention
from benchmarks.pytorch.eager import make_config
from benchmarks.pytorch.rows import DeviceRow
from trainer_compiler.spec import ModelSpec
from trainer_runtime.program import NO_TARGET

ATTENTION_NAME = "within_documents"


class PackedTransformers(nn.Module):
    """Random fp32 weights, autocast on a GPU, and nothing recomputed."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__()
        AttentionInterface.register(ATTENTION_NAME, _attend)
        with device:
            self.model = AutoModelForCausalLM.from_config(
                make_config(spec, ATTENTION_NAME), dtype=torch.float32
            )

    def forward(self, row: DeviceRow, scale: float) -> Tensor:
        """The sum of the row's losses, times `scale`."""
        with (
            mock.patch.multiple(
                modeling_qwen3_5, causal_conv1d_fn=_convolve, torch_chunk_gated_delta_rule=_delta_rule
            ),
            torch.autocast("cuda", torch.bfloat16, enabled=row.tokens.is_cuda),
        ):
            output = self.model(row.tokens[None], position_ids=row.positions[None], use_cache=False, row=row)
        logits = output.logits.squeeze(0).float()
        return scale * nn.functional.cross_entropy(
            logits, row.targets, ignore_index=NO_TARGET, reduction="sum"
        )


def _convolve(x: Tensor, taps: Tensor, bias: None, *, row: DeviceRow, **_: Any) -> Tensor:
    """x is [1, C, T]."""
    return kernels.convolve(x.squeeze(0).T, taps.type_as(x), row).T[None]


def _delta_rule(*qkv: Tensor, g: Tensor, beta: Tensor, row: DeviceRow, **_: Any) -> tuple[Tensor, None]:
    q, k, v, g, beta = (tensor.squeeze(0) for tensor in (*qkv, g, beta))
    return kernels.delta_rule(q, k, v, g, beta, row, normalise=True)[None], None


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, row: DeviceRow, **_: Any
) -> tuple[Tensor, None]:
    """The inputs are [1, heads, T, D]. Under autocast, RoPE has left q and k in fp32."""
    inputs = [tensor.squeeze(0).transpose(0, 1).type_as(v).contiguous() for tensor in (q, k, v)]
    return Attention(row)(*inputs)[None], None
