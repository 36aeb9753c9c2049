"""Qwen3: Llama with a norm on each query and key head."""

from trainer_compiler.ir import Value
from trainer_compiler.models.decoder import attend, decoder, project_out, project_qkv
from trainer_compiler.models.network import Definition, Network


def define(net: Network) -> Definition:
    return decoder(net, _attention, norm_offset=0.0)


def _attention(net: Network, index: int, x: Value, rope: Value) -> Value:
    module = f"model.layers.{index}.self_attn"
    q, k, v = project_qkv(net, module, x)
    q = net.norm(q, f"{module}.q_norm", net.spec.head_dim, offset=0.0)
    k = net.norm(k, f"{module}.k_norm", net.spec.head_dim, offset=0.0)
    return project_out(net, f"{module}.o_proj.weight", attend(net, q, k, v, rope))
