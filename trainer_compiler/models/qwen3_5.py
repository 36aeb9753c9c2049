"""Qwen3.5 to 3.8: Gated DeltaNet layers, with gated attention every few."""

from dataclasses import replace
from functools import partial

from trainer_compiler.ir import Value
from trainer_compiler.models.decoder import attend, attention_input, decoder, key_and_value, project_out
from trainer_compiler.models.mtp import add_mtp_head
from trainer_compiler.models.network import Definition, Network, StoredTensor
from trainer_compiler.ops.delta.convolution import ConvSilu
from trainer_compiler.ops.delta.gates import DeltaGates
from trainer_compiler.ops.delta.rule import DeltaRule
from trainer_compiler.ops.pointwise import pointwise
from trainer_runtime.program import Initialiser


def define(net: Network) -> Definition:
    mtp = partial(add_mtp_head, net, attention=_gated_attention, norm_offset=1.0)
    text = decoder(net, _mixer, norm_offset=1.0, add_head=mtp if net.spec.mtp_head else None)
    return replace(
        text,
        prefixes={"model.language_model.": "model."},
        untrained=(*text.untrained, r"mtp\..*", r"model\.visual\..*"),
    )


def _mixer(net: Network, index: int, x: Value, rope: Value) -> Value:
    if net.spec.layer_types[index] == "full_attention":
        return _gated_attention(net, f"model.layers.{index}.self_attn", x, rope)
    return _gated_delta_net(net, f"model.layers.{index}.linear_attn", x)


def _gated_attention(net: Network, module: str, x: Value, rope: Value) -> Value:
    heads, head_dim = net.spec.num_attention_heads, net.spec.head_dim
    # Checkpoints alternate each head's queries and gates. We store all the queries, then all the gates.
    both = attention_input(net, f"{module}.q_proj.weight", 2 * heads * head_dim)
    runs = [both.rows((2 * head + half) * head_dim, head_dim) for half in (0, 1) for head in range(heads)]
    key, value = key_and_value(net, module)
    projected = net.linear(x, net.weight(*runs, key, value), "qkv")
    q, gate, k, v = net.split(projected, [heads * head_dim] * 2 + [key.shape[0]] * 2)
    q = net.norm(q, f"{module}.q_norm", head_dim, offset=1.0)
    k = net.norm(k, f"{module}.k_norm", head_dim, offset=1.0)
    out = attend(net, q, k, v, rope)
    gated = pointwise(net, "mul", out, pointwise(net, "sigmoid", gate), name="gated")
    return project_out(net, f"{module}.o_proj.weight", gated)


def _gated_delta_net(net: Network, module: str, x: Value) -> Value:
    sizes = net.spec.delta_net
    assert sizes is not None
    heads = sizes.linear_num_value_heads
    key_dim = sizes.linear_key_head_dim
    value_dim = sizes.linear_value_head_dim
    hidden, keys, values = net.spec.hidden_size, sizes.linear_num_key_heads * key_dim, heads * value_dim
    widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    parts = (
        net.matrix(f"{module}.in_proj_{n}.weight", rows, hidden, tag="gate" if n in ("a", "b") else None)
        for n, rows in widths.items()
    )
    u, z, ba = net.split(net.linear(x, net.weight(*parts), "in_proj"), [widths["qkv"], values, 2 * heads])

    taps = net.weight(net.matrix(f"{module}.conv1d.weight", widths["qkv"], 1, sizes.linear_conv_kernel_dim))
    a_log = net.weight(StoredTensor(f"{module}.A_log", (heads,), Initialiser("log_of_uniform", 0.01, 16.0)))
    dt_bias = net.weight(StoredTensor(f"{module}.dt_bias", (heads,), Initialiser("constant", 1.0)))
    with net.whole_documents() as documents:
        q, k, v = net.split(net(ConvSilu(), u, taps, documents), [keys, keys, values])
        beta, g = net.apply(DeltaGates(), ba, a_log, dt_bias)
        out = net.apply(DeltaRule(key_dim, value_dim), q, k, v, beta, g, documents)[0]

    normed = net.norm(out, f"{module}.norm", value_dim, offset=0.0)
    gated = pointwise(net, "mul", normed, pointwise(net, "silu", z), name="gated")
    return project_out(net, f"{module}.out_proj.weight", gated, tag=None)
