"""The sizes of a vision tower, under Hugging Face's names."""

from __future__ import annotations

import math
from dataclasses import dataclass

from trainer_compiler.spec.model import ModelSpec
from trainer_compiler.spec.table import Table
from trainer_runtime.errors import UserError

# Settings that change a tower's mathematics, each with the only value that we implement.
IMPLEMENTED = {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "deepstack_visual_indexes": []}


@dataclass(frozen=True)
class TowerSpec:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    num_position_embeddings: int
    out_hidden_size: int
    rope_theta: float
    mrope_section: tuple[int, ...]  # how many of the language model's frequencies each axis turns
    image_token_id: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def patches_per_token(self) -> int:
        return self.spatial_merge_size**2


def read_tower(model: ModelSpec) -> TowerSpec:
    """Reads the tower of a model, for --images. What is left out defaults as it does in transformers."""
    if model.vision is None:
        raise UserError(
            f"{model.name} has no vision tower, so it cannot take images. Use a model of the Qwen3.5 family "
            "whose config.json has a vision_config, or drop --images and the records that have images."
        )
    table = model.vision.table("vision_config")
    for key, value in IMPLEMENTED.items():
        if (given := table.get(key, value)) != value:
            table.refuse(f"{key} = {given!r} is not supported. Use a model with {key} = {value!r}.")
    tower = TowerSpec(
        depth=table.count("depth", 27),
        hidden_size=table.count("hidden_size", 1152),
        intermediate_size=table.count("intermediate_size", 4304),
        num_heads=table.count("num_heads", 16),
        patch_size=table.count("patch_size", 16),
        temporal_patch_size=table.count("temporal_patch_size", 2),
        spatial_merge_size=table.count("spatial_merge_size", 2),
        num_position_embeddings=table.count("num_position_embeddings", 2304),
        out_hidden_size=table.count("out_hidden_size", model.hidden_size),
        rope_theta=Table(table.values.get("rope_parameters") or {}, table.source).number("rope_theta", 1e4),
        mrope_section=_mrope_section(model.vision),
        image_token_id=model.vision.count("image_token_id", 248056, least=0),
    )
    if tower.hidden_size % (4 * tower.num_heads):
        table.refuse("hidden_size must give each of num_heads a multiple of 4 features.")
    if math.isqrt(tower.num_position_embeddings) ** 2 != tower.num_position_embeddings:
        table.refuse("num_position_embeddings must be a square number.")
    if tower.out_hidden_size != model.hidden_size:
        table.refuse(f"out_hidden_size must be the language model's hidden_size, {model.hidden_size}.")
    return tower


def _mrope_section(table: Table) -> tuple[int, ...]:
    sizes = table.get("mrope_section", [11, 11, 10])
    if not isinstance(sizes, list) or len(sizes) != 3 or not all(type(n) is int and n >= 0 for n in sizes):
        table.refuse(f"mrope_section must be a list of three whole numbers, not {sizes!r}.")
    return tuple(sizes)
