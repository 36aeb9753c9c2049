"""A model's architecture and sizes, under Hugging Face's names."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from trainer_compiler.spec.experts import Experts, read_experts
from trainer_compiler.spec.rope_scaling import RopeScaling, read_rope_scaling
from trainer_compiler.spec.table import Table
from trainer_runtime.errors import UserError

MODEL_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3", "qwen3_moe", "qwen2", "llama", "mistral")
LAYER_TYPES = ("full_attention", "linear_attention")
DEFAULT_SEQ_LEN = 2048
MOST_LAYERS = 4096
_DEFAULT_POSITIONS = {"llama": 2048, "mistral": 131072}


@dataclass(frozen=True)
class DeltaNetSizes:
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int


@dataclass(frozen=True)
class ModelSpec:
    name: str
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # 0 where every layer has experts
    layer_types: tuple[str, ...]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    initializer_range: float
    max_position_embeddings: int
    rope_theta: float
    partial_rotary_factor: float
    rope_scaling: RopeScaling | None
    delta_net: DeltaNetSizes | None
    experts: Experts | None
    seq_len: int  # the default of --seq-len
    sliding_window: int | None = None  # Mistral's; rows may be no longer
    added_tokens: tuple[str, ...] = ()  # for the tokenizer; `vocab_size` has room for them
    mtp_head: bool = False  # the job computes the multi-token prediction head
    added_ids: tuple[int, ...] = ()  # of those that are new, if the model has a tokenizer to tell
    padding_rows: int = 0  # of `vocab_size`, which only round a grown vocabulary up
    # Set for an FP8 checkpoint: the modules and tensors that it leaves unquantised.
    unquantised: tuple[str, ...] | None = None
    # The settings of a model that has a vision tower. Only --images reads them, so no other build minds them.
    vision: Table | None = field(default=None, compare=False, repr=False)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def first_layers(self, count: int) -> ModelSpec:
        if not 0 < count <= len(self.layer_types):
            raise UserError(f"{self.name} has {len(self.layer_types)} layers; --layers takes 1 to that many.")
        return replace(self, layer_types=self.layer_types[:count])

    def to_config(self) -> dict[str, Any]:
        """The config.json from which transformers builds this model."""
        config = asdict(self)
        rope_type = self.rope_scaling.rope_type if self.rope_scaling else "default"
        rope = {"rope_type": rope_type, "rope_theta": self.rope_theta} | (config["rope_scaling"] or {})
        if self.model_type != "mistral":
            del config["sliding_window"]
        config["num_hidden_layers"] = len(self.layer_types)
        if self.delta_net:
            rope["partial_rotary_factor"] = self.partial_rotary_factor
            config |= config["delta_net"] | {
                "model_type": f"{self.model_type}_text",
                "layer_types": [*self.layer_types],
            }
        else:
            del config["layer_types"]
        for key in ("name", "seq_len", "delta_net", "rope_scaling", "rope_theta", "partial_rotary_factor"):
            del config[key]
        del config["added_tokens"], config["experts"], config["vision"], config["unquantised"]
        if config.pop("mtp_head"):
            config["mtp_num_hidden_layers"] = 1
        del config["added_ids"], config["padding_rows"]
        config |= self.experts.to_config() if self.experts else {}
        if not self.intermediate_size:
            del config["intermediate_size"]
        architecture = f"{self.model_type.capitalize().replace('_moe', 'Moe')}ForCausalLM"
        return config | {"architectures": [architecture], "rope_parameters": rope}


def read_model(table: Table, name: str) -> ModelSpec:
    """Reads a spec file or a flattened config. What is left out defaults as it does in transformers."""
    model_type = table.text("model_type", among=MODEL_TYPES)
    hybrid, is_mixture = model_type in ("qwen3_5", "qwen3_5_moe"), model_type.endswith("_moe")
    hidden, heads = table.count("hidden_size"), table.count("num_attention_heads")
    longest = table.count("max_position_embeddings", _DEFAULT_POSITIONS.get(model_type, 32768))
    window = _sliding_window(table, model_type)
    spec = ModelSpec(
        name=name,
        model_type=model_type,
        vocab_size=table.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=0 if hybrid and is_mixture else table.count("intermediate_size"),
        layer_types=_layer_types(table, hybrid),
        num_attention_heads=heads,
        num_key_value_heads=table.count("num_key_value_heads", heads if model_type == "llama" else None),
        head_dim=table.count(
            "head_dim", 256 if hybrid else 128 if model_type == "qwen3" else hidden // heads
        ),
        rms_norm_eps=table.number("rms_norm_eps", 1e-6),
        tie_word_embeddings=table.flag("tie_word_embeddings", False),
        initializer_range=table.number("initializer_range", 0.02),
        max_position_embeddings=longest,
        rope_theta=table.number("rope_theta", 10000.0),
        partial_rotary_factor=table.number("partial_rotary_factor", 0.25 if hybrid else 1.0),
        rope_scaling=read_rope_scaling(table, longest),
        delta_net=_delta_net(table) if hybrid else None,
        experts=read_experts(table, hybrid) if is_mixture else None,
        seq_len=table.count("seq_len", min(DEFAULT_SEQ_LEN, longest, window or longest)),
        sliding_window=window,
        vision=table if hybrid and _has_tower(table) else None,
    )
    if heads % spec.num_key_value_heads:
        table.refuse("num_attention_heads must be a multiple of num_key_value_heads.")
    if not 2 <= spec.head_dim * spec.partial_rotary_factor < spec.head_dim + 1 or spec.rotary_dim % 2:
        table.refuse("head_dim times partial_rotary_factor must be an even number from 2 to head_dim.")
    if not hybrid and spec.rotary_dim != spec.head_dim:
        table.refuse(f"{model_type} rotates whole heads. Remove partial_rotary_factor.")
    return spec


def _has_tower(table: Table) -> bool:
    for key in ("mrope_section", "image_token_id"):
        table.get(key, ())  # so that it counts as a known one
    return bool(table.get("vision_config", {}))


def _layer_types(table: Table, hybrid: bool) -> tuple[str, ...]:
    layers = table.count("num_hidden_layers", most=MOST_LAYERS)
    interval = table.count("full_attention_interval", 4) if hybrid else 1
    kinds = table.get("layer_types", [LAYER_TYPES[bool((i + 1) % interval)] for i in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers:
        table.refuse(f"layer_types must list num_hidden_layers = {layers} layers.")
    supported = LAYER_TYPES if hybrid else LAYER_TYPES[:1]
    for kind in kinds:
        if kind not in supported:
            table.refuse(
                f"the layer type {kind!r} is not supported. Use a model of {' and '.join(supported)}."
            )
    return tuple(kinds)


def _sliding_window(table: Table, model_type: str) -> int | None:
    has_window = model_type == "mistral" and table.get("sliding_window", 0) != 0
    return table.count("sliding_window") if has_window else None


def _delta_net(table: Table) -> DeltaNetSizes:
    sizes = DeltaNetSizes(
        table.count("linear_num_key_heads", 16),
        table.count("linear_num_value_heads", 32),
        table.count("linear_key_head_dim", 128),
        table.count("linear_value_head_dim", 128),
        table.count("linear_conv_kernel_dim", 4),
    )
    if sizes.linear_num_value_heads % sizes.linear_num_key_heads:
        table.refuse("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return sizes
