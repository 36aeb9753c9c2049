"""Chooses the weights whose matmuls run in fp8, and in which passes."""

from __future__ import annotations

from dataclasses import replace

from trainer_compiler.models import Definition, Parameter
from trainer_compiler.models.network import StoredTensor
from trainer_compiler.models.policy import Policy
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.passes.stacked_weights import assign_policies
from trainer_compiler.spec import JobSpec

# As in Qwen's own fp8 checkpoints, the head, the routers and the delta rule's gates stay in bf16.
_STAYS_BF16 = ("vocabulary", "router", "gate")
_MOST_END_LAYERS, _LAYERS_PER_END_LAYER = 4, 7


def choose_fp8_weights(model: Definition, job: JobSpec) -> Definition:
    """Marks the weights that only matmuls read as fp8, but for the tensors that stay in bf16."""

    def choose(parameter: Parameter, tensor: StoredTensor) -> Policy:
        readers = model.graph.consumers[parameter.value]
        if tensor.tag in _STAYS_BF16 or not all(isinstance(reader.operator, Matmul) for reader in readers):
            return parameter.policy
        return replace(parameter.policy, fp8=True, fp8_forward=_is_forward_in_fp8(parameter, job))

    return assign_policies(model, choose)


def _is_forward_in_fp8(parameter: Parameter, job: JobSpec) -> bool:
    """Whether a weight's forward matmul runs in fp8.

    Attention and the layers at either end magnify rounding the most, and are little of the work.
    """
    layer, layers = parameter.scope.layer, len(job.model.layer_types)
    if job.precision != "fp8" or layer is None:
        return False
    first = min(_MOST_END_LAYERS, layers // _LAYERS_PER_END_LAYER)
    last = (first + 1) // 2
    is_sensitive = parameter.rows[0].source.tag == "attention" or not first <= layer < layers - last
    return job.has_fp8_base or not is_sensitive
