"""The least time that a job's work could take, and what stands between it and that."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainer_compiler.ir import Node
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.optimizer import AdamW
from trainer_compiler.plan.plan import Plan
from trainer_compiler.spec import HardwareSpec

NAMED_PARTS = 3
THIN = 512  # a matmul with a side shorter than this is an adapter's, a router's or a gate's


@dataclass(frozen=True)
class Gap:
    """A time, its floor, and the parts of their difference."""

    seconds: float
    floor: float
    parts: Mapping[str, float]

    @property
    def ratio(self) -> float:
        return self.seconds / self.floor

    def measured(self, seconds: float, remainder: str) -> "Gap":
        """The same work at a measured time, with a part for what the others do not explain."""
        return Gap(seconds, self.floor, {**self.parts, remainder: seconds - self.seconds})

    def largest_parts(self) -> list[tuple[str, float]]:
        return sorted(self.parts.items(), key=lambda part: -part[1])[:NAMED_PARTS]


def update_gap(plan: Plan, profiled: Sequence[float] = ()) -> Gap:
    """An update's gap by operator, as predicted or from the seconds of each instruction of a profile."""
    nodes = [node for node in plan.training.graph.nodes if node.operator.stream]
    if profiled:  # a kernel's time includes what other streams took from it
        timed = zip(nodes, profiled, strict=True)
        return _gap(plan, {node: it for node, it in timed if node.operator.stream == "compute"})
    return _gap(plan, _predicted(plan, nodes)).measured(plan.step_seconds, "waiting for other streams")


def evaluation_gap(plan: Plan) -> Gap:
    """The predicted gap of one evaluated row."""
    return _gap(plan, _predicted(plan, plan.lowered.evaluation.nodes))


def start_floor(plan: Plan, parameters: int, first: Gap) -> float:
    """The time in which the bf16 weights could reach the GPUs, and the first update or row be done."""
    return 2 * parameters / plan.job.ranks / plan.cost.host_rate + first.floor


def _predicted(plan: Plan, nodes: Sequence[Node]) -> dict[Node, float]:
    """What each node takes of the compute stream: its own time, or the bandwidth that it uses beside it."""
    shares = {"compute": plan.cost.seconds, "collective": plan.cost.interference}
    return {node: shares[node.operator.stream](node) for node in nodes if node.operator.stream in shares}


def _gap(plan: Plan, seconds: Mapping[Node, float]) -> Gap:
    floors = {node: _floor(plan, node) for node in seconds}
    parts: dict[str, float] = defaultdict(float)
    for node, floor in floors.items():
        parts[_part(plan, node)] += seconds[node] - floor
    return Gap(sum(seconds.values()), sum(floors.values()), dict(parts))


def _floor(plan: Plan, node: Node) -> float:
    operator = node.operator
    if isinstance(operator, AdamW):
        return operator.traffic(node.input_types) / plan.cost.memory_rate
    gain = 2 if plan.job.uses_fp8 and isinstance(operator, Matmul) else 1
    rate = gain * _best_matmul_rate(plan.job.hardware)
    return 0.0 if node.phase == "recompute" else operator.flops(node.input_types) / rate


def _best_matmul_rate(gpu: HardwareSpec) -> float:
    """The most that any bf16 matmul sustains, by the GPU's spec."""
    own = (rate for name, rate in gpu.kernel_rates.items() if "matmul" in name and "scaled" not in name)
    return max(rate.value for rate in (gpu.rates["matmul"], *own))


def _part(plan: Plan, node: Node) -> str:
    operator = node.operator
    if node.phase == "recompute":
        return "recomputation"
    if not isinstance(operator, Matmul):
        return operator.variant
    if min(operator.sizes(node.input_types)) < THIN:
        return "thin matmul"
    return "matmul in bf16" if plan.job.uses_fp8 and not operator.scaling else operator.variant
