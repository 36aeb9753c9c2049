"""A decoder layer made for speed: stacked projections, compiled regions and the fastest kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.pytorch import fp8, kernels
from benchmarks.pytorch.attention import Attention
from benchmarks.pytorch.kernels import compiled_on_gpus
from benchmarks.pytorch.rows import DeviceRow
from trainer_compiler.spec import ModelSpec

# A projection's matrix, one marked for fp8, or a frozen one with its adapter's A and scaled B.
Weight = Tensor | fp8.Matrix | tuple[Tensor, Tensor, Tensor]


def project(x: Tensor, weight: Weight, residual: Tensor | None = None) -> Tensor:
    """Applies a projection. The large matmul comes last, so that recomputation can end before it."""
    if isinstance(weight, fp8.Matrix):
        return fp8.project(x, weight) if residual is None else residual + fp8.project(x, weight)
    if isinstance(weight, tuple):
        weight, a, b = weight
        thin = x @ a.T
        return torch.addmm(thin @ b.T if residual is None else torch.addmm(residual, thin, b.T), x, weight.T)
    return x @ weight.T if residual is None else residual + x @ weight.T


def normalise(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    exact = x.float()
    return (exact * (exact.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * gain).type_as(x)


def centred_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normalise(x, weight.float() + 1, eps)


class Stacked(nn.Module):
    """Each parameter is one or more of a checkpoint's tensors, one below the other."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, tuple[str, ...]] = {}

    def declare(self, name: str, shape: tuple[int, ...], *sources: str) -> None:
        self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.sources[name] = sources


class TunedLayer(Stacked):
    """A layer that keeps its input and attention's result, and recomputes up to the down projection."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.spec, self.attends = spec, spec.layer_types[index] == "full_attention"
        self.recomputes, hidden = True, spec.hidden_size
        self.declare("mixer_norm", (hidden,), "input_layernorm.weight")
        if self.attends:
            self._declare_attention()
        else:
            self._declare_delta_net()
        self.declare("mlp_norm", (hidden,), "post_attention_layernorm.weight")
        self.declare_feed_forward()

    def declare_feed_forward(self) -> None:
        hidden, inner = self.spec.hidden_size, self.spec.intermediate_size
        self.declare("gate_up", (2 * inner, hidden), "mlp.gate_proj.weight", "mlp.up_proj.weight")
        self.declare("down", (hidden, inner), "mlp.down_proj.weight")

    def _declare_attention(self) -> None:
        spec = self.spec
        hidden, width = spec.hidden_size, spec.num_attention_heads * spec.head_dim
        rows = 2 * width + 2 * spec.num_key_value_heads * spec.head_dim
        self.declare("qkv", (rows, hidden), *(f"self_attn.{part}_proj.weight" for part in "qkv"))
        self.declare("q_norm", (spec.head_dim,), "self_attn.q_norm.weight")
        self.declare("k_norm", (spec.head_dim,), "self_attn.k_norm.weight")
        self.declare("out", (hidden, width), "self_attn.o_proj.weight")

    def _declare_delta_net(self) -> None:
        hidden, sizes = self.spec.hidden_size, self.spec.delta_net
        heads, width = (
            sizes.linear_num_value_heads,
            sizes.linear_num_value_heads * sizes.linear_value_head_dim,
        )
        channels = 2 * sizes.linear_num_key_heads * sizes.linear_key_head_dim + width
        self.declare("qkv", (channels, hidden), "linear_attn.in_proj_qkv.weight")
        self.declare("gate", (width, hidden), "linear_attn.in_proj_z.weight")
        self.declare("rates", (2 * heads, hidden), *(f"linear_attn.in_proj_{part}.weight" for part in "ba"))
        self.declare("taps", (channels, sizes.linear_conv_kernel_dim), "linear_attn.conv1d.weight")
        self.declare("a_log", (heads,), "linear_attn.A_log")
        self.declare("dt_bias", (heads,), "linear_attn.dt_bias")
        self.declare("head_norm", (sizes.linear_value_head_dim,), "linear_attn.norm.weight")
        self.declare("out", (hidden, width), "linear_attn.out_proj.weight")

    def projection(self, name: str) -> Weight:
        return getattr(self, name)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, row: DeviceRow) -> Tensor:
        attention = Attention(row)

        def layer(x: Tensor) -> Tensor:
            x = self._attention(x, cos, sin, attention) if self.attends else self._delta_net(x, row)
            return self.add_feed_forward(x)

        return (
            checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
            if self.recomputes
            else layer(x)
        )

    def add_feed_forward(self, x: Tensor) -> Tensor:
        hidden = _swiglu(x, self.mlp_norm, self.projection("gate_up"), self.spec.rms_norm_eps)
        # Recomputation ends at the last tensor saved. Uncompiled, that is before this matmul runs.
        down = self.projection("down")
        return (fp8.project_last if isinstance(down, fp8.Matrix) else project)(hidden, down, x)

    def _attention(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        weights = self.mixer_norm, self.projection("qkv"), self.q_norm, self.k_norm
        q, k, v, gate = _before_attention(x, *weights, cos, sin, self.out.shape[1], self.spec.rms_norm_eps)
        return _after_attention(x, attention(q, k, v), gate, self.projection("out"))

    def _delta_net(self, x: Tensor, row: DeviceRow) -> Tensor:
        sizes, eps = self.spec.delta_net, self.spec.rms_norm_eps
        projections = self.projection("qkv"), self.projection("gate")
        weights = self.mixer_norm, *projections, self.rates, self.a_log, self.dt_bias
        qkv, gate, log_decay, beta = _before_convolution(x, *weights, eps)
        q, k, v = _before_delta_rule(
            kernels.convolve(qkv, self.taps, row),
            (sizes.linear_num_key_heads, sizes.linear_key_head_dim),
            (sizes.linear_num_value_heads, sizes.linear_value_head_dim),
        )
        mixed = kernels.delta_rule(q, k, v, log_decay, beta, row)
        return _after_delta_rule(x, mixed, gate, self.head_norm, self.projection("out"), eps)


class Fp8Layer(TunedLayer):
    """A tuned layer whose projections run in fp8, but for `in_proj_a` and `in_proj_b`."""

    def projection(self, name: str) -> Weight:
        return fp8.Matrix(getattr(self, name))


@compiled_on_gpus
def _swiglu(x: Tensor, norm: Tensor, gate_up: Weight, eps: float) -> Tensor:
    gate, up = project(centred_norm(x, norm, eps), gate_up).chunk(2, 1)
    return up * F.silu(gate)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    first, second, unturned = x.split([half, half, x.shape[2] - 2 * half], 2)
    turned = first * cos - second * sin, first * sin + second * cos
    return torch.cat([*(part.type_as(x) for part in turned), unturned], 2)


@compiled_on_gpus
def _before_attention(
    x: Tensor,
    norm: Tensor,
    qkv: Weight,
    q_norm: Tensor,
    k_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    width: int,
    eps: float,
) -> tuple[Tensor, ...]:
    projected = project(centred_norm(x, norm, eps), qkv)
    head_dim, key_width = len(q_norm), projected.shape[1] // 2 - width
    gated_q, k, v = projected.split([2 * width, key_width, key_width], 1)
    q, gate = gated_q.unflatten(1, (-1, 2 * head_dim)).chunk(2, 2)
    q = _rope(centred_norm(q, q_norm, eps), cos, sin)
    k = _rope(centred_norm(k.unflatten(1, (-1, head_dim)), k_norm, eps), cos, sin)
    return q, k, v.unflatten(1, (-1, head_dim)).contiguous(), gate.contiguous()


@compiled_on_gpus
def _after_attention(x: Tensor, mixed: Tensor, gate: Tensor, out: Weight) -> Tensor:
    return project((torch.sigmoid(gate) * mixed).flatten(1), out, x)


@compiled_on_gpus
def _before_convolution(
    x: Tensor,
    norm: Tensor,
    qkv: Weight,
    gate: Weight,
    rates: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    eps: float,
) -> tuple[Tensor, ...]:
    x = centred_norm(x, norm, eps)
    writing, forgetting = (x @ rates.T).chunk(2, 1)
    log_decay = F.softplus(forgetting.float() + dt_bias) * -torch.exp(a_log.float())
    return project(x, qkv), project(x, gate), log_decay, torch.sigmoid(writing)


@compiled_on_gpus
def _before_delta_rule(qkv: Tensor, keys: tuple[int, int], values: tuple[int, int]) -> tuple[Tensor, ...]:
    """Splits `qkv` into heads, and normalises q and k. `keys` and `values` are each (heads, their size)."""
    q, k, v = qkv.split([keys[0] * keys[1], keys[0] * keys[1], values[0] * values[1]], 1)
    q, k = kernels.unit_length(q.unflatten(1, keys)), kernels.unit_length(k.unflatten(1, keys))
    return q, k, v.unflatten(1, values).contiguous()


@compiled_on_gpus
def _after_delta_rule(
    x: Tensor, mixed: Tensor, gate: Tensor, norm: Tensor, out: Weight, eps: float
) -> Tensor:
    return project(F.silu(gate) * normalise(mixed, norm, eps).flatten(1), out, x)
