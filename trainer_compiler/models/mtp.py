"""The multi-token prediction head: one more layer, which drafts the token after next."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from trainer_compiler.ir import Type, Value
from trainer_compiler.ir.scope import MTP
from trainer_compiler.models.decoder import Trunk, decoder_layer
from trainer_compiler.models.feed_forward import FeedForward
from trainer_compiler.models.network import Network
from trainer_compiler.objectives import Loss, Scores
from trainer_compiler.ops.loss import CrossEntropy
from trainer_compiler.ops.movement.row_copies import SelectRows
from trainer_compiler.ops.movement.views import Concat
from trainer_runtime.engine.mtp import COUNTS, FOLLOWING, HITS, LOSSES, PRECEDING

_LAYER = "mtp.layers.0"

# (network, the module's name, its normalised input, the RoPE table) -> what is added to the residual
Attention = Callable[[Network, str, Value, Value], Value]


def add_mtp_head(net: Network, trunk: Trunk, attention: Attention, norm_offset: float) -> None:
    """Predicts token t + 2 from the model's hidden state at t and the embedding of token t + 1.

    The result moves on to place t + 1, whose target is that very token. So the head needs no targets of its
    own, and a shared prefix's last place may be continued in several ways.
    """
    width = net.spec.hidden_size
    following, preceding = (net.input(name, net.tokens.type) for name in (FOLLOWING, PRECEDING))
    net.mixed |= {following, preceding}
    mix = partial(attention, net, f"{_LAYER}.self_attn")
    # With a FeedForward of its own, its routing stays out of the model's auxiliary loss.
    add_mlp = partial(FeedForward(net).add_in_block, block=MTP, module=f"{_LAYER}.mlp")
    with net.within(MTP):
        with net.whole_documents():
            embeddings = net(SelectRows(), trunk.embeddings, following, preceding, name="next_embeddings")
        embeddings = net.norm(embeddings, "mtp.pre_fc_norm_embedding", width, norm_offset)
        hidden = net.norm(trunk.hidden, "mtp.pre_fc_norm_hidden", width, norm_offset)
        both = net(Concat(1), embeddings, hidden, name="both")
        h = net.linear(both, net.weight(net.matrix("mtp.fc.weight", width, 2 * width)), "fc")
        h = decoder_layer(net, MTP, _LAYER, h, trunk.rope, mix, add_mlp, norm_offset)
        x = net.norm(h, "mtp.norm", width, norm_offset)
        with net.whole_documents():
            x = net(SelectRows(), x, preceding, following, name="drafts")
        net.input(COUNTS, Type("f32", net.targets.shape))
        with net.within(MTP.at("loss")):
            losses, hits = net.apply(
                CrossEntropy(hits=True), net.linear(x, trunk.head, "logits"), net.targets
            )
    net.add(Scores({LOSSES: losses, HITS: hits}, [Loss(LOSSES, COUNTS, own_block=MTP)]))
