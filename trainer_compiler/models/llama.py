"""Llama, and the models that share its layout, such as Mistral and SmolLM2."""

from trainer_compiler.ir import Value
from trainer_compiler.models.decoder import attend, decoder, project_out, project_qkv
from trainer_compiler.models.network import Definition, Network


def define(net: Network) -> Definition:
    return decoder(net, _attention, norm_offset=0.0)


def _attention(net: Network, index: int, x: Value, rope: Value) -> Value:
    module = f"model.layers.{index}.self_attn"
    q, k, v = project_qkv(net, module, x)
    return project_out(net, f"{module}.o_proj.weight", attend(net, q, k, v, rope))
