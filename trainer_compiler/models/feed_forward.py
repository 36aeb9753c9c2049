"""The feed-forward half of a layer: a SwiGLU MLP, or a mixture of such experts."""

from __future__ import annotations

from trainer_compiler.ir import Builder, Scope, Type, Value
from trainer_compiler.models.network import Network
from trainer_compiler.objectives import Loss, Scores
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE
from trainer_compiler.ops.matmul.grouping import Grouping
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.pointwise import pointwise
from trainer_compiler.ops.routing.balance import BalanceLoss, RoutingStatistics
from trainer_compiler.ops.routing.dispatch import Combine, Dispatch
from trainer_compiler.ops.routing.route import ROW_MULTIPLE, Route
from trainer_compiler.ops.routing.weighted_swiglu import SharedGate, WeightedSwiglu
from trainer_compiler.spec.experts import Experts
from trainer_runtime.program import AUX_LOSS, AUX_WEIGHT, PEAK_LOAD, TOKEN_COUNTS


def routed_experts(
    builder: Builder, experts: Experts, x: Value, logits: Value, gate_up: Value, down: Value
) -> Value:
    """Sends each token through the experts that its logits choose, and sums their weighted outputs."""
    chosen = experts.num_experts_per_tok
    grouped = Matmul(grouping=Grouping(experts.num_experts, ROW_MULTIPLE))
    row_weights, sources, places, offsets = builder.apply(Route(chosen, experts.norm_topk_prob), logits)
    rows = builder(grouped, builder(Dispatch(), x, sources, places), gate_up, offsets, name="gate_up")
    hidden = builder(WeightedSwiglu(), rows, row_weights, name="swiglu")
    return builder(Combine(chosen), builder(grouped, hidden, down, offsets, name="down"), sources, places)


class FeedForward:
    """Builds each layer's feed-forward block, and pools the routing's statistics over them."""

    def __init__(self, net: Network) -> None:
        self._net = net
        self._statistics: list[Value] = []  # those so far, once a layer has had experts

    def add_to(self, residual: Value, x: Value, index: int) -> Value:
        return self.add_in_block(residual, x, Scope.of_layer(index), f"model.layers.{index}.mlp")

    def add_in_block(self, residual: Value, x: Value, block: Scope, module: str) -> Value:
        net, experts = self._net, self._net.spec.experts
        if not experts or (block.layer is not None and not experts.are_in_layer(block.layer)):
            with net.within(block.at("mlp")):
                return pointwise(net, "add", residual, self._mlp(module, x), name="residual")
        with net.within(block.at("experts")):
            return self._mixture(experts, module, residual, x)

    def add_balance_loss(self) -> None:
        net, experts = self._net, self._net.spec.experts
        if experts and self._statistics:
            operator = BalanceLoss(experts.num_experts_per_tok, experts.num_experts)
            loss, peak_load = net.apply(operator, *self._statistics)
            net.add(Scores({AUX_LOSS: loss, PEAK_LOAD: peak_load}, [Loss(AUX_LOSS, AUX_WEIGHT)]))

    def _mlp(self, module: str, x: Value) -> Value:
        net, inner = self._net, self._net.spec.intermediate_size
        gate, up = net.split(self._gate_up(module, x, inner, "gate_up"), [inner, inner])
        hidden = pointwise(net, "mul", pointwise(net, "silu", gate), up, name="swiglu")
        return self._down(module, hidden, "down")

    def _mixture(self, experts: Experts, module: str, residual: Value, x: Value) -> Value:
        net, count, chosen = self._net, experts.num_experts, experts.num_experts_per_tok
        router = net.matrix(f"{module}.gate.weight", count, x.shape[1], tag="router")
        if width := experts.shared_expert_intermediate_size:
            gate = net.matrix(f"{module}.shared_expert_gate.weight", 1, x.shape[1], tag="router")
            # A matmul of one column more than the experts would be ten times slower than an aligned one.
            both = net.linear(x, net.weight(router, gate, multiple=VECTOR_SIZE), "router")
            logits, gate_logits = net.split(both, [count, both.shape[1] - count])
            shared = self._shared_expert(f"{module}.shared_expert", x, net(SharedGate(), gate_logits), width)
            residual = pointwise(net, "add", residual, shared, name="with_shared")
        else:
            logits = net.linear(x, net.weight(router), "router")
        token_counts = net.port(TOKEN_COUNTS, Type("f32", x.shape[:1]))
        pooled = net(RoutingStatistics(chosen), logits, token_counts, *self._statistics, roles=["scale"])
        self._statistics = [pooled]
        routed = self._routed(experts, f"{module}.experts", x, logits)
        return pointwise(net, "add", residual, routed, name="residual")

    def _routed(self, experts: Experts, module: str, x: Value, logits: Value) -> Value:
        net, count = self._net, experts.num_experts
        hidden_size, width = x.shape[1], experts.moe_intermediate_size
        gate_up = net.weight(
            net.matrix(f"{module}.gate_up_proj", count, 2 * width, hidden_size, tag="experts")
        )
        down = net.weight(net.matrix(f"{module}.down_proj", count, hidden_size, width, tag="experts"))
        return routed_experts(net, experts, x, logits, gate_up, down)

    def _shared_expert(self, module: str, x: Value, gate: Value, width: int) -> Value:
        gate_up = self._gate_up(module, x, width, "shared_gate_up")
        return self._down(
            module, self._net(WeightedSwiglu(), gate_up, gate, name="shared_swiglu"), "shared_down"
        )

    def _gate_up(self, module: str, x: Value, width: int, name: str) -> Value:
        halves = [
            self._net.matrix(f"{module}.{half}_proj.weight", width, x.shape[1]) for half in ("gate", "up")
        ]
        return self._net.linear(x, self._net.weight(*halves), name)

    def _down(self, module: str, hidden: Value, name: str) -> Value:
        down = self._net.matrix(f"{module}.down_proj.weight", self._net.spec.hidden_size, hidden.shape[1])
        return self._net.linear(hidden, self._net.weight(down), name)
