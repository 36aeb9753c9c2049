"""One rank of many on one device, as our own `rehearse` runs it: the same bytes move, but only locally."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import click
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.pytorch.model import randomise, sharded_network
from benchmarks.pytorch.updates import Trainer
from trainer_compiler.spec import ModelSpec
from trainer_runtime.data import Row
from trainer_runtime.program import NO_TARGET
from trainer_runtime.training.options import TrainingOptions

OPTIONS = TrainingOptions()


class _LocalCollective:
    """What FSDP asks of a custom collective. `moved_bytes` is the size of its whole buffers so far."""

    moved_bytes = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_LocalCollective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        self.moved_bytes += output_tensor.nbytes
        # FSDP gathers in place, so the first slot is the input. One copy each runs at the full bandwidth.
        for slot in output_tensor.chunk(group.size())[1:]:
            slot.copy_(input_tensor)


class _ReduceScatter(_LocalCollective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        self.moved_bytes += input_tensor.nbytes
        torch.mean(input_tensor.view(group.size(), -1), dim=0, out=output_tensor)


def rehearse(
    spec: ModelSpec,
    variant: str,
    device: torch.device,
    *,
    seq_len: int,
    ranks: int,
    steps: int,
    precision: str = "bf16",
    keep_layers: int = 0,
) -> dict[str, Any]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        network = sharded_network(spec, variant, device, precision)
        for layer in network.layers[::-1][:keep_layers]:
            layer.recomputes = False
        all_gather, reduce_scatter = _AllGather(), _ReduceScatter()
        for module in network.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_all_gather(all_gather)
                module.set_custom_reduce_scatter(reduce_scatter)
        torch.manual_seed(OPTIONS.seed)
        randomise(network)
        _, *seconds = time_steps(Trainer(network, OPTIONS, device), spec.vocab_size, seq_len, steps)
    finally:
        dist.destroy_process_group()
    return summarise_steps(seconds, seq_len, device) | {
        "gathered_bytes_per_step": all_gather.moved_bytes // (steps + 1),
        "reduced_bytes_per_step": reduce_scatter.moved_bytes // (steps + 1),
    }


def summarise_steps(seconds: list[float], seq_len: int, device: torch.device) -> dict[str, Any]:
    on_gpu, median = device.type == "cuda", statistics.median(seconds)
    return {
        "card": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "step_seconds": median,
        "tokens_per_second_per_gpu": seq_len / median,
        "peak_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else None,
        "each_step_seconds": seconds,
    }


def time_steps(trainer: Trainer, vocab_size: int, seq_len: int, steps: int) -> list[float]:
    """Times updates on rows that are one document of random tokens. The first update is the warm-up."""
    random, seconds = np.random.default_rng(OPTIONS.seed), []
    whole = np.stack([np.zeros(seq_len, np.int32), np.full(seq_len, seq_len, np.int32)])
    for step in range(steps + 1):
        tokens = random.integers(vocab_size, size=seq_len)
        row = Row(tokens, np.append(tokens[1:], NO_TARGET), whole, seq_len, seq_len - 1, ())
        started = time.perf_counter()
        loss = trainer.update([row], row.num_targets, OPTIONS.learning_rate)
        seconds.append(time.perf_counter() - started)
        click.echo(f"{f'step {step}' if step else 'warm-up'}: {seconds[-1]:.4f} s, loss {loss:.4f}", err=True)
    return seconds
