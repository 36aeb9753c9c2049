"""Which weights are trained, frozen or adapted, and which matmuls run in fp8."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from trainer_compiler.report import Row
from trainer_compiler.report.step import TimedNode
from trainer_runtime.program import Program
from trainer_runtime.weights.adapter_names import original_of

_TENSOR_NAME = re.compile(
    r"(?:.*?\blayers\.(?P<layer>\d+)\.)?(?P<module>.*?)(\.lora_\w+|\.token_adapter.*)?(\.weight)?"
)


def weight_rows(program: Program) -> list[Row]:
    """A row for each module of the checkpoint and role, with the layers in which the module has that role."""
    trained = {tensor.name for tensor in program.trained_tensors}
    roles = {it.name: "trained" if it.name in trained else "frozen" for it in program.model.tensors}
    for name in (tensor.name for tensor in program.model.adapters):
        roles[original_of(name) or name] = "trained" if original_of(name) else "adapter"
    layers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for name, role in roles.items():
        match = _TENSOR_NAME.fullmatch(name)
        assert match is not None
        layers[match["module"], role] |= {int(match["layer"])} if match["layer"] else set()
    return [{"name": name, "role": role, "layers": sorted(found)} for (name, role), found in layers.items()]


def fp8_rows(spans: Sequence[TimedNode]) -> list[Row]:
    """A row for each pass and part of a layer that has matmuls in fp8, with the layers in which it has."""
    layers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for span in spans:
        if span.is_fp8 and span.node.phase != "recompute" and (scope := span.node.scope).layer is not None:
            layers[str(scope.part), span.node.phase].add(scope.layer)
    return [
        {"name": name, "phase": phase, "layers": sorted(layers[name, phase])}
        for name, phase in sorted(layers)
    ]
