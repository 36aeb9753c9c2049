"""A tuned layer with a mixture of experts, on PyTorch's grouped matmul. It has no auxiliary loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.pytorch.kernels import compiled_on_gpus
from benchmarks.pytorch.tuned import TunedLayer, centred_norm
from trainer_compiler.spec import ModelSpec

# (x, the router, gate_up, down, the experts chosen for a token) -> the sum of those experts' outputs
Routed = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]


class _SumRows(torch.autograd.Function):
    """Row i of the result sums x's rows at `index[i]`. With its `inverse`, backward needs no atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x[index].sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return gradient[inverse].sum(1), None, None


def _project_groups(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if rows.is_cuda:
        return torch._grouped_mm(rows, weights.transpose(1, 2), offs=ends)
    return torch.cat([*map(F.linear, rows.tensor_split(ends[:-1].tolist()), weights)])


def _weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    """Weighing here, before the down projection, spares backward the experts' outputs."""
    gate, up = gate_up.chunk(2, 1)
    return (weights * up * F.silu(gate)).type_as(gate_up)


@compiled_on_gpus
def with_grouped_matmuls(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, chosen: int) -> Tensor:
    logits, choices = torch.topk((x @ router.T).float(), chosen)
    expert_of_row, choice_of_row = torch.sort(choices.int().view(-1), stable=True)
    numbers = torch.arange(len(choice_of_row), device=x.device)
    ends = torch.searchsorted(expert_of_row, numbers[: len(router)].int() + 1, out_int32=True)
    sources = choice_of_row[:, None] // chosen
    places = numbers.scatter(0, choice_of_row, numbers).view_as(choices)
    rows = _project_groups(_SumRows.apply(x, sources, places), gate_up, ends)
    hidden = _weighted_swiglu(rows, logits.softmax(1).view(-1, 1)[choice_of_row])
    return _SumRows.apply(_project_groups(hidden, down, ends), places, sources)


def with_sonic_moe(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, chosen: int) -> Tensor:
    """For timing only, since SonicMoE reads gate_up's rows in another order."""
    import sonicmoe

    first, second = (weights.movedim(0, 2) for weights in (gate_up, down))
    stream = torch.cuda.current_stream().cuda_stream
    out, *_ = sonicmoe.moe_TC_softmax_topk_layer(x, router, first, None, second, None, chosen, stream)
    return out


@compiled_on_gpus
def _with_shared_expert(
    x: Tensor, norm: Tensor, gate: Tensor, gate_up: Tensor, down: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The experts' input, and the residual with the shared expert's output."""
    normed = centred_norm(x, norm, eps)
    hidden = _weighted_swiglu(normed @ gate_up.T, torch.sigmoid((normed * gate).sum(1, keepdim=True)))
    return normed, x + hidden @ down.T


def routed_shapes(spec: ModelSpec) -> list[tuple[int, ...]]:
    """Of the router, gate_up and down."""
    count, width, hidden = spec.experts.num_experts, spec.experts.moe_intermediate_size, spec.hidden_size
    return [(count, hidden), (count, 2 * width, hidden), (count, hidden, width)]


class MixtureLayer(TunedLayer):
    def declare_feed_forward(self) -> None:
        hidden, width = self.spec.hidden_size, self.spec.experts.shared_expert_intermediate_size
        router, gate_up, down = routed_shapes(self.spec)
        self.declare("router", router, "mlp.gate.weight")
        self.declare("gate_up", gate_up, "mlp.experts.gate_up_proj")
        self.declare("down", down, "mlp.experts.down_proj")
        halves = (f"mlp.shared_expert.{half}_proj.weight" for half in ("gate", "up"))
        self.declare("shared_gate", (hidden,), "mlp.shared_expert_gate.weight")
        self.declare("shared_gate_up", (2 * width, hidden), *halves)
        self.declare("shared_down", (hidden, width), "mlp.shared_expert.down_proj.weight")

    def add_feed_forward(self, x: Tensor) -> Tensor:
        shared = self.shared_gate, self.shared_gate_up, self.shared_down
        normed, x = _with_shared_expert(x, self.mlp_norm, *shared, self.spec.rms_norm_eps)
        chosen = self.spec.experts.num_experts_per_tok
        return x + with_grouped_matmuls(normed, self.router, self.gate_up, self.down, chosen)


def time_block(spec: ModelSpec, routed: Routed, tokens: int) -> float:
    """The seconds that the routed experts of one layer take on a GPU, forward and backward."""
    from triton.testing import do_bench

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, dy = normal(tokens, spec.hidden_size), normal(tokens, spec.hidden_size)
    weights = (spec.initializer_range * normal(*shape) for shape in routed_shapes(spec))
    inputs = [tensor.requires_grad_() for tensor in (x, *weights)]

    def both_ways() -> None:
        torch.autograd.grad(routed(*inputs, spec.experts.num_experts_per_tok), inputs, dy)

    return do_bench(both_ways, warmup=200, rep=1000) / 1e3
