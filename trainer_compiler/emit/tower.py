"""What a Program says of its vision tower."""

from __future__ import annotations

from dataclasses import asdict, fields

from trainer_compiler.emit.model_table import checkpoint_tensors
from trainer_compiler.plan.memory.arena import Memory
from trainer_compiler.plan.schedule import Schedule
from trainer_compiler.plan.tower import TowerPlan
from trainer_compiler.spec.tower import IMPLEMENTED
from trainer_runtime.program import FrozenGroup, Tower, TowerEntry, TowerPass
from trainer_runtime.tensor import Tensor


def tower_table(plan: TowerPlan, memory: Memory) -> Tower:
    def tensor(schedule: Schedule, name: str) -> Tensor:
        return memory.tensor(schedule.storages.of(schedule.graph.inputs[name]))

    def pass_of(entry: TowerEntry, schedule: Schedule) -> TowerPass:
        ports = {field.name for field in fields(TowerPass)} & schedule.graph.inputs.keys()
        return TowerPass(entry, schedule.timeline.end, **{name: tensor(schedule, name) for name in ports})

    passes = [pass_of(entry, schedule) for entry, schedule in plan.schedules.items()]
    largest = plan.schedules[passes[0].entry]
    return Tower(
        patch_size=plan.spec.patch_size,
        merge_size=plan.spec.spatial_merge_size,
        token_id=plan.spec.image_token_id,
        passes=tuple(reversed(passes)),
        groups=tuple(FrozenGroup(it.name, tensor(largest, it.weights_name), False) for it in plan.groups),
        tensors=tuple(it for group in plan.groups for it in checkpoint_tensors(group).values()),
        must_match=IMPLEMENTED | asdict(plan.spec) | {"mrope_section": list(plan.spec.mrope_section)},
    )
