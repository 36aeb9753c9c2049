"""A file to an architecture: the forward pass on one device, and the names in its checkpoints."""

from collections.abc import Callable

from trainer_compiler.models import llama, qwen2, qwen3, qwen3_5
from trainer_compiler.models.network import Definition, Network, Parameter
from trainer_compiler.objectives import Objective, next_token_loss
from trainer_compiler.spec import ModelSpec
from trainer_compiler.spec.tower import TowerSpec
from trainer_runtime.tensor import DType

__all__ = ["Definition", "Parameter", "define"]

_ARCHITECTURES: dict[str, Callable[[Network], Definition]] = {
    "llama": llama.define,
    "mistral": llama.define,  # `make_job` keeps rows within its sliding window, which then hides nothing
    "qwen2": qwen2.define,
    "qwen3": qwen3.define,
    "qwen3_5": qwen3_5.define,
    "qwen3_5_moe": qwen3_5.define,
    "qwen3_moe": qwen3.define,
}


def define(
    spec: ModelSpec,
    seq_len: int,
    dtype: DType,
    objective: Objective = next_token_loss,
    tower: TowerSpec | None = None,
) -> Definition:
    """The language model's forward pass. With a `tower` it takes that one's embeddings at images' places."""
    return _ARCHITECTURES[spec.model_type](Network(spec, seq_len, dtype, objective, tower))
