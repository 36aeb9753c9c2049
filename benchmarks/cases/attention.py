"""Attention with 24 query and 4 key heads, for a row that is one document and for a packed one."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.cases import PACKED_LENGTH, Case, Output, Peer, Random, equal_documents
from trainer_compiler.ops.attention.fp8 import HEAD_DIM, Fp8AttentionGrad
from trainer_compiler.ops.attention.operators import Attention, AttentionGrad

QUERY_HEADS, KEY_HEADS = 24, 4
BACKENDS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}


def cases(tokens: int) -> Iterator[Case]:
    yield from _both_passes("attention/256", tokens, 256, tokens)
    packed_length = PACKED_LENGTH if tokens > PACKED_LENGTH else max(tokens // 3, 1)
    yield from _both_passes("attention/packed", tokens, 256, packed_length)
    for head_dim in (128, 64):
        yield from _both_passes(f"attention/{head_dim}", tokens, head_dim, tokens)


def _both_passes(name: str, tokens: int, head_dim: int, length: int) -> Iterator[Case]:
    documents = equal_documents(tokens, length)
    q, k = Random((tokens, QUERY_HEADS * head_dim)), Random((tokens, KEY_HEADS * head_dim))
    flops = 2 * QUERY_HEADS * head_dim * int(np.diff(documents, axis=0).sum(dtype=np.int64))

    def peers(backward: bool) -> dict[str, Peer]:
        shape = tokens // length, length, head_dim
        return {label: partial(_pytorch, backend, backward, *shape) for label, backend in BACKENDS.items()}

    inputs = [q, k, k, documents]
    forward = Case(f"{name}/forward", Attention(head_dim), inputs, peers=peers(False), flops=flops)
    yield forward
    inputs = [*inputs, Output(forward, 0), Output(forward, 1), q]
    yield Case(f"{name}/backward", AttentionGrad(head_dim), inputs, peers=peers(True), flops=2 * flops)
    if head_dim == HEAD_DIM:
        yield Case(f"{name}/fp8_backward", Fp8AttentionGrad(head_dim), inputs, flops=2 * flops)


def _pytorch(backend: str, backward: bool, batch: int, length: int, head_dim: int) -> Callable[[], object]:
    """PyTorch's attention over a batch of documents of equal length, as a call to time."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    leaves = [
        torch.randn(batch, length, heads, head_dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (QUERY_HEADS, KEY_HEADS, KEY_HEADS)
    ]

    def forward() -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            heads_first = (leaf.transpose(1, 2) for leaf in leaves)
            return torch.nn.functional.scaled_dot_product_attention(
                *heads_first, is_causal=True, enable_gqa=True
            )

    if not backward:
        return forward
    out = forward()
    return partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)
