"""What the architectures share: a pre-norm decoder, and rotary attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trainer_compiler.ir import Scope, Value
from trainer_compiler.ir.scope import EMBEDDING, HEAD
from trainer_compiler.models.feed_forward import FeedForward
from trainer_compiler.models.network import Definition, Network, StoredTensor, Tag
from trainer_compiler.models.rotary import rope_table
from trainer_compiler.ops.attention.operators import Attention
from trainer_compiler.ops.bias import AddBias
from trainer_compiler.ops.embedding import Embedding
from trainer_compiler.ops.pointwise import pointwise
from trainer_compiler.ops.rope import Rope
from trainer_compiler.ops.tower.placing import ReplaceRows
from trainer_runtime.program import IMAGE_EMBEDDINGS, IS_IMAGE, Initialiser
from trainer_runtime.weights.adapter_names import EMBEDDING_WEIGHT, HEAD_WEIGHT

# (network, the layer's index, its normalised input, the RoPE table) -> what is added to the residual
Mixer = Callable[[Network, int, Value, Value], Value]


class Trunk(NamedTuple):
    """What a further head may read of the model."""

    embeddings: Value
    rope: Value
    hidden: Value  # after the last norm
    head: Value


def decoder(
    net: Network, mixer: Mixer, norm_offset: float, add_head: Callable[[Trunk], None] | None = None
) -> Definition:
    spec, feed_forward = net.spec, FeedForward(net)
    with net.within(EMBEDDING):
        table = net.weight(net.matrix(EMBEDDING_WEIGHT, spec.vocab_size, spec.hidden_size, tag="vocabulary"))
        with net.whole_documents():
            rope = net(rope_table(spec, net.tower), net.positions)
        h = embeddings = _embed(net, table)
    for index in range(len(spec.layer_types)):
        block, module = Scope.of_layer(index), f"model.layers.{index}"
        mix, add_mlp = partial(mixer, net, index), partial(feed_forward.add_to, index=index)
        h = decoder_layer(net, block, module, h, rope, mix, add_mlp, norm_offset)
    with net.within(HEAD):
        feed_forward.add_balance_loss()
        x = net.norm(h, "model.norm", spec.hidden_size, norm_offset)
        own = net.matrix(HEAD_WEIGHT, *table.shape, tag="vocabulary")
        head = table if spec.tie_word_embeddings else net.weight(own)
        net.score(x, head)
    if add_head:
        add_head(Trunk(embeddings, rope, x, head))
    ties = {HEAD_WEIGHT: EMBEDDING_WEIGHT} if spec.tie_word_embeddings else {}
    return replace(net.definition(), ties=ties, untrained=(r".*\.rotary_emb\.inv_freq",))


def decoder_layer(
    net: Network,
    block: Scope,
    module: str,
    h: Value,
    rope: Value,
    mix: Callable[[Value, Value], Value],
    add_mlp: Callable[[Value, Value], Value],
    norm_offset: float,
) -> Value:
    with net.within(block.at("mixer")):
        x = net.norm(h, f"{module}.input_layernorm", net.spec.hidden_size, norm_offset)
        h = pointwise(net, "add", h, mix(x, rope), name="residual")
        x = net.norm(h, f"{module}.post_attention_layernorm", net.spec.hidden_size, norm_offset)
    return add_mlp(h, x)


def attention_input(net: Network, name: str, width: int) -> StoredTensor:
    return net.matrix(name, width, net.spec.hidden_size, tag="attention")


def key_and_value(net: Network, module: str) -> list[StoredTensor]:
    width = net.spec.num_key_value_heads * net.spec.head_dim
    return [attention_input(net, f"{module}.{name}_proj.weight", width) for name in "kv"]


def project_qkv(net: Network, module: str, x: Value, biased: bool = False) -> tuple[Value, ...]:
    spec = net.spec
    query = attention_input(net, f"{module}.q_proj.weight", spec.num_attention_heads * spec.head_dim)
    parts = [query, *key_and_value(net, module)]
    qkv = net.linear(x, net.weight(*parts), "qkv")
    if biased:
        qkv = net(AddBias(), qkv, net.weight(*map(_bias_of, parts)), name="biased_qkv")
    return net.split(qkv, [part.shape[0] for part in parts])


def attend(net: Network, q: Value, k: Value, v: Value, rope: Value) -> Value:
    head_dim = net.spec.head_dim
    q, k = net(Rope(head_dim), q, rope, name="query"), net(Rope(head_dim), k, rope, name="key")
    with net.whole_documents() as documents:
        return net.apply(Attention(head_dim), q, k, v, documents)[0]


def project_out(net: Network, name: str, y: Value, tag: Tag | None = "attention") -> Value:
    return net.linear(y, net.weight(net.matrix(name, net.spec.hidden_size, y.shape[1], tag=tag)), "out")


def _embed(net: Network, table: Value) -> Value:
    """Each token's row of the table, or at an image's place what the vision tower has left for it."""
    if net.tower is None:
        return net(Embedding(), table, net.tokens, name="residual")
    text = net(Embedding(), table, net.tokens)
    is_image, images = net.input(IS_IMAGE, net.tokens.type), net.input(IMAGE_EMBEDDINGS, text.type)
    return net(ReplaceRows(), text, is_image, images, name="residual")


def _bias_of(weight: StoredTensor) -> StoredTensor:
    name = f"{weight.name.removesuffix('.weight')}.bias"
    return StoredTensor(name, weight.shape[:1], Initialiser("constant", 0.0))
