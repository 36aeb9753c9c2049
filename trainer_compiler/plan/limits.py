"""The largest job that is planned. Beyond these, a build would take minutes and gigabytes."""

from __future__ import annotations

from collections import Counter

from trainer_compiler.ir import Graph
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.streams import stream_of
from trainer_compiler.spec import JobSpec
from trainer_runtime.errors import UserError

MOST_PLANNED_LAYERS = 160
# In the training graph, at its roomiest tiles. Every bundled model is within it, whatever the flags.
MOST_NODES = 10_000
# In a micro-step. Attention's backward pass launches kernels in proportion to the square of the row's length.
MOST_LAUNCHES = 100_000


def require_few_layers(job: JobSpec) -> None:
    if (layers := len(job.model.layer_types)) > MOST_PLANNED_LAYERS:
        raise UserError(
            f"{job.model.name} has {layers:,} layers, and the planner takes at most {MOST_PLANNED_LAYERS}. "
            "Use a model with fewer."
        )


def count_launches(graph: Graph, cost: CostModel) -> int:
    uses = Counter(cost.select(node).implementation for node in graph.nodes if stream_of(node))
    return sum(count * (kernels.launches if kernels else 1) for kernels, count in uses.items())
