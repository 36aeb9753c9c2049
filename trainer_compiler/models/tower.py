"""Qwen3.5's vision tower: a vision transformer over patches, and a merger that joins them into tokens."""

from __future__ import annotations

import math

from trainer_compiler.ir import Builder, Scope, Type, Value
from trainer_compiler.models.network import Definition, Parameter, StoredTensor
from trainer_compiler.models.policy import Policy
from trainer_compiler.models.rotary import patch_rope_table
from trainer_compiler.ops.attention.images import ImageAttention
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.tower.layers import BiasGelu, BiasResidual, LayerNorm
from trainer_compiler.ops.tower.patches import CHANNELS, LEVELS, AddPositions, NormalisePixels
from trainer_compiler.ops.tower.placing import BiasScatter
from trainer_compiler.spec.tower import TowerSpec
from trainer_runtime.program import IMAGE_EMBEDDINGS, Initialiser
from trainer_runtime.tensor import DType

_EPS = 1e-6
# For `check` and `rehearse`. A run always loads the tower.
_SMALL, _ONES = Initialiser("normal", 0.0, 0.02), Initialiser("constant", 1.0)


def define_tower(spec: TowerSpec, tokens: int, row_len: int, dtype: DType) -> Definition:
    """The forward pass from the patches of so many tokens to their embeddings, among a row's `row_len`."""
    net, patches, width = _FrozenNetwork(dtype), tokens * spec.patches_per_token, spec.hidden_size
    patch = CHANNELS, spec.temporal_patch_size, spec.patch_size, spec.patch_size
    pixels = net.input("pixels", Type("u8", (patches, CHANNELS * spec.patch_size**2)))
    levels, places = net.input("levels", LEVELS), net.input("places", Type("i32", (tokens,)))
    coordinates, extents, bounds = (
        net.input(name, Type("i32", (2, patches))) for name in ("coordinates", "extents", "bounds")
    )
    embeddings = net.input(IMAGE_EMBEDDINGS, Type(dtype, (row_len, spec.out_hidden_size)))

    with net.within(Scope("tower.patches", "embedding")):
        x = net(NormalisePixels(spec.temporal_patch_size, dtype), pixels, levels)
        table = net.weight("pos_embed.weight", spec.num_position_embeddings, width)
        h = net(AddPositions(), *net.linear(x, "patch_embed.proj", width, patch), table, coordinates, extents)
        rope = net(patch_rope_table(spec), coordinates)
    for index in range(spec.depth):
        block, module = Scope(f"tower.{index}", "layer", index), f"blocks.{index}"
        with net.within(block.at("mixer")):
            qkv = net.linear(net.norm(h, f"{module}.norm1"), f"{module}.attn.qkv", 3 * width)
            x = net(ImageAttention(spec.head_dim), *qkv, rope, bounds)
            h = net(BiasResidual(), *net.linear(x, f"{module}.attn.proj", width), h)
        with net.within(block.at("mlp")):
            up = net.linear(
                net.norm(h, f"{module}.norm2"), f"{module}.mlp.linear_fc1", spec.intermediate_size
            )
            x = net(BiasGelu(by_tanh=True), *up)
            h = net(BiasResidual(), *net.linear(x, f"{module}.mlp.linear_fc2", width), h)
    with net.within(Scope("tower.merger", "head")):
        x = net.norm(h, "merger.norm", joined=spec.patches_per_token)
        x = net(BiasGelu(by_tanh=False), *net.linear(x, "merger.linear_fc1", x.shape[1]))
        out = net.linear(x, "merger.linear_fc2", spec.out_hidden_size)
        embeddings = net(BiasScatter(), *out, places, embeddings)
    return Definition(net.finish({IMAGE_EMBEDDINGS: embeddings}), (), tuple(net.parameters))


class _FrozenNetwork(Builder):
    """A builder whose weights are each one of the tower's tensors, of which every rank holds all."""

    def __init__(self, dtype: DType) -> None:
        super().__init__()
        self.parameters: list[Parameter] = []
        self._policy = Policy(trained=False, dtype=dtype, sharded=False)

    def weight(self, name: str, rows: int, *rest: int, initialiser: Initialiser = _SMALL) -> Value:
        """A vector, or a matrix whose columns are all of the tensor's axes but the first."""
        tensor = StoredTensor(f"model.visual.{name}", (rows, *rest), initialiser)
        shape = (rows, math.prod(rest)) if rest else (rows,)
        value = self.input(tensor.name, Type(self._policy.dtype, shape), "weight")
        self.parameters.append(Parameter(value, self.scope.at(None), (tensor.rows(),), self._policy))
        return value

    def linear(self, x: Value, module: str, width: int, kernel: tuple[int, ...] = ()) -> tuple[Value, Value]:
        """The matmul's result, and the bias that is yet to be added to it."""
        weight = self.weight(f"{module}.weight", width, *(kernel or x.shape[1:]))
        return self(Matmul(), x, weight, name=module.rpartition(".")[2]), self.weight(f"{module}.bias", width)

    def norm(self, x: Value, module: str, joined: int = 1) -> Value:
        weight = self.weight(f"{module}.weight", x.shape[1], initialiser=_ONES)
        return self(LayerNorm(_EPS, joined), x, weight, self.weight(f"{module}.bias", x.shape[1]))
