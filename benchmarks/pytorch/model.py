"""The whole network, sharded by FSDP2, and its weights."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.pytorch.experts import MixtureLayer
from benchmarks.pytorch.head import Head
from benchmarks.pytorch.rows import DeviceRow
from benchmarks.pytorch.tuned import Fp8Layer, TunedLayer
from trainer_compiler.spec import ModelSpec
from trainer_runtime.errors import UserError


class Network(nn.Module):
    def __init__(self, spec: ModelSpec, variant: str, layer: type[nn.Module] = TunedLayer) -> None:
        super().__init__()
        if variant == "eager":
            from benchmarks.pytorch.eager import EagerLayer as layer  # transformers is slow to import

        self.spec = spec
        self.embedding = nn.Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = nn.ModuleList(layer(spec, index) for index in range(len(spec.layer_types)))
        self.head = Head(spec)

    def forward(self, row: DeviceRow, scale: float) -> Tensor:
        """The sum of the row's losses, times `scale`."""
        spec, x = self.spec, self.embedding(row.tokens)
        exponents = torch.arange(0, spec.rotary_dim, 2, device=x.device) / spec.rotary_dim
        angles = row.positions[:, None] * (1 / spec.rope_theta**exponents)
        cos, sin = angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin, row)
        tied = self.embedding.weight if spec.tie_word_embeddings else None
        return self.head(x, row.targets, torch.full((), scale, device=x.device), tied)

    def parameters_with_sources(self) -> Iterator[tuple[Tensor, list[str]]]:
        """Each parameter, and the names of the checkpoint's tensors that are stacked in it."""
        yield self.embedding.weight, ["model.embed_tokens.weight"]
        owners = {f"model.layers.{index}.": layer for index, layer in enumerate(self.layers)}
        for prefix, owner in (owners | {"": self.head}).items():
            for name, sources in owner.sources.items():
                yield owner.get_parameter(name), [prefix + source for source in sources]


def sharded_network(spec: ModelSpec, variant: str, device: torch.device, precision: str = "bf16") -> Network:
    """Uninitialised fp32 shards. A GPU gathers weights in bf16, and reduces gradients in fp32."""
    with torch.device("meta"):
        dense = Fp8Layer if precision == "fp8" else TunedLayer
        network = Network(spec, variant, MixtureLayer if spec.experts else dense)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if device.type == "cuda" else torch.float32,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,
    )
    # A tied embedding is needed at both ends, so it is left to the root.
    ends = [] if spec.tie_word_embeddings else [network.embedding]
    for unit in [*ends, *network.layers, network.head, network]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return network.to_empty(device=device)


@torch.no_grad()
def randomise(network: Network) -> None:
    for parameter in network.parameters():
        nn.init.normal_(parameter.to_local(), std=network.spec.initializer_range)


@torch.no_grad()
def load_checkpoint(network: Network, folder: Path) -> None:
    """Each rank reads only its own rows."""
    with ExitStack() as stack:
        stored = {}
        for path in sorted(folder.glob("model*.safetensors")):
            file = stack.enter_context(safe_open(path, "pt"))
            for name in file.keys():  # noqa: SIM118 (not a dict)
                stored[name.replace("model.language_model.", "model.")] = file.get_slice(name)
        for parameter, sources in network.parameters_with_sources():
            if missing := [name for name in sources if name not in stored]:
                raise UserError(f"{folder} lacks {missing[0]}. Give a Hugging Face folder with safetensors.")
            shard = parameter.to_local()
            first = dist.get_rank() * -(-len(parameter) // dist.get_world_size())
            for name in sources:  # `first` is the shard's first row, counted from this source's
                rows = stored[name].get_shape()[0]
                start, stop = max(first, 0), min(first + len(shard), rows)
                if start < stop:
                    part = shard[start - first : stop - first]
                    part.copy_(stored[name][start:stop].reshape(part.shape))
                first -= rows
