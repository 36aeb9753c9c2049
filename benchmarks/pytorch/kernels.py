"""The fast kernels on a GPU, and their plain equivalents on the CPU, where the tests run.

Tokens run down the first axis of every tensor.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.pytorch.rows import DeviceRow
from trainer_runtime.errors import UserError

UNIT_EPSILON = 1e-6


def open_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("PyTorch sees no GPU. Install its CUDA build, or try a tiny model on the CPU.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def name_kernels(device: torch.device) -> dict[str, str]:
    """Refuses a GPU without the libraries, where a comparison would flatter us."""
    if device.type == "cpu":
        return dict.fromkeys(("delta_rule", "convolution", "attention"), "plain PyTorch")
    if missing := [name for name in ("fla", "flash_qla") if not importlib.util.find_spec(name)]:
        raise UserError(f"The baseline needs {' and '.join(missing)}. Run `pip install -e '.[benchmarks]'`.")
    return {
        "delta_rule": "flash-linear-attention, which calls FlashQLA on Hopper and Blackwell",
        "convolution": "flash-linear-attention",
        "attention": "PyTorch's FlashAttention-2 on packed rows, cuDNN on rows of one document",
    }


def compiled_on_gpus(function: Callable[..., Any]) -> Callable[..., Any]:
    compile_once = functools.cache(lambda: torch.compile(function, dynamic=False))

    @functools.wraps(function)
    def call(first: Tensor, *rest: Any) -> Any:
        return (compile_once() if first.is_cuda else function)(first, *rest)

    return call


def unit_length(x: Tensor) -> Tensor:
    exact = x.float()
    return (exact * (exact.pow(2).sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()).type_as(x)


def convolve(x: Tensor, taps: Tensor, row: DeviceRow) -> Tensor:
    """The causal depthwise convolution of x [T, C] with taps [C, W], and then SiLU."""
    if x.is_cuda:
        from fla.modules.causal_conv1d import causal_conv1d

        return causal_conv1d(x[None], taps, activation="silu", cu_seqlens=row.bounds)[0].squeeze(0)
    channels, width = taps.shape
    padded = [F.pad(document.T, (width - 1, 0)) for document in x.split(row.lengths)]
    return F.silu(torch.cat([F.conv1d(part, taps[:, None], groups=channels).T for part in padded]))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, row: DeviceRow, normalise: bool = False
) -> Tensor:
    """q and k are [T, key heads, K], of unit length unless `normalise`; v is [T, value heads, V]."""
    if q.is_cuda:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        batch = [tensor[None] for tensor in (q, k, v, log_decay, beta)]
        out, _ = chunk_gated_delta_rule(*batch, use_qk_l2norm_in_kernel=normalise, cu_seqlens=row.bounds)
        return out.squeeze(0)
    if normalise:
        q, k = unit_length(q), unit_length(k)
    q, k = (tensor.repeat_interleave(v.shape[1] // k.shape[1], 1) for tensor in (q, k))
    return torch.cat([_recurrence(*document) for document in row.documents(q, k, v, log_decay, beta)])


def _recurrence(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    state, outputs = v.new_zeros(*k.shape[1:], v.shape[-1]), []
    for query, key, value, decay, rate in zip(q, k, v, log_decay.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        correction = rate[:, None] * (value - (key[:, :, None] * state).sum(1))
        state = state + key[:, :, None] * correction[:, None]
        outputs.append((query[:, :, None] * state).sum(1))
    return torch.stack(outputs) * q.shape[-1] ** -0.5
