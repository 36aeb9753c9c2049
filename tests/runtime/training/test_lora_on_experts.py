"""An adapter of a mixture of experts: PEFT loads it, and --adapter and --merge take it back."""

import json

import pytest
import torch

from tests.runtime.weights.test_published_layout import NARROW_VISION
from tests.support.adapters import adapted, causal_lm, load_strictly, loss_of
from tests.support.trainers import HYBRID_MIXTURE, MIXTURE, stored_tensors, trainer, write_rows
from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.spec import make_job
from trainer_compiler.spec.model_sources import model_from_config
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.errors import UserError

WITH_A_DENSE_LAYER = MIXTURE | {"mlp_only_layers": [0], "num_hidden_layers": 5}  # PEFT shortens 20 targets
MULTIMODAL = {
    "model_type": "qwen3_5_moe",
    "text_config": HYBRID_MIXTURE,
    "vision_config": NARROW_VISION | {"depth": 1},
    "tie_word_embeddings": False,
}


def auto_class(config):
    import transformers

    return (
        transformers.AutoModelForImageTextToText
        if config is MULTIMODAL
        else transformers.AutoModelForCausalLM
    )


def save_base(folder, config, stacked=False):
    import transformers

    torch.manual_seed(0)
    model = auto_class(config).from_config(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.3)
    model.save_pretrained(folder, save_original_format=not stacked)
    return folder


@pytest.mark.parametrize(
    ("config", "stacked", "flags"),
    [
        (WITH_A_DENSE_LAYER, False, {"gpus": "3xcpu"}),
        (MIXTURE, True, {"lora_target_modules": "gate_proj,up_proj", "layers": 1}),
        (HYBRID_MIXTURE, True, {}),
        (MULTIMODAL, False, {}),
    ],
    ids=["qwen3", "experts of one layer", "qwen3.5", "multimodal"],
)
def test_peft_and_a_merge_give_the_adapters_loss(tmp_path, config, stacked, flags):
    base, data = save_base(tmp_path / "base", config, stacked), write_rows(tmp_path / "rows.jsonl", 6)
    built, out = trainer(config, lora_r=2, **flags), tmp_path / "out"
    built.run("train", model=base, data=data, output_dir=out, learning_rate=0.05, lora_alpha=3).succeeded()
    assert open_adapter(out / "final").rank == 2

    def load(folder):
        return auto_class(config).from_pretrained(folder, dtype=torch.float32)

    served = loss_of(load_strictly(load(base), out / "final"), data)
    assert abs(served - loss_of(load(base), data)) > 0.002
    assert loss_of(load(out / "final"), data) == pytest.approx(served, rel=1e-5)  # transformers' own loader
    if "layers" not in flags:
        ours = built.run("eval", model=base, adapter=out / "final", data=data).succeeded().json["eval_loss"]
        assert ours == pytest.approx(served, rel=1e-5)

    built.run("export", out / "final", output_dir=tmp_path / "merged", merge=True).succeeded()
    assert loss_of(load(tmp_path / "merged"), data) == pytest.approx(served, rel=1e-5)
    before, after = stored_tensors(base), stored_tensors(tmp_path / "merged")
    changed = [name for name in before if before[name] != after[name]]
    assert before.keys() == after.keys() and any(".experts." in name for name in changed)
    assert not any(name.endswith("gate.weight") for name in changed)

    if config is MULTIMODAL:
        built.run("export", out / "final", output_dir=tmp_path / "text", text_only_names=True).succeeded()
        text = load_strictly(causal_lm(base), tmp_path / "text")
        assert loss_of(text, data) == pytest.approx(served, rel=1e-5)


def test_an_adapter_merges_into_a_checkpoint_of_experts_that_came_one_by_one(tmp_path):
    base, data = save_base(tmp_path / "base", MIXTURE), write_rows(tmp_path / "rows.jsonl", 1)
    built, adapter, merged = trainer(MIXTURE), tmp_path / "adapter", tmp_path / "merged"
    built.run("train", model=base, data=data, output_dir=tmp_path / "out", learning_rate=0.01).succeeded()
    model = adapted(causal_lm(tmp_path / "out/final"), 2, 30, ["q_proj", "down_proj"])
    model.save_pretrained(adapter)
    built.run(
        "export", adapter, output_dir=merged, merge=True, model=tmp_path / "out/checkpoint-1"
    ).succeeded()
    assert loss_of(causal_lm(merged), data) == pytest.approx(loss_of(model, data), rel=1e-5)


def adapted_in_last_mlp(config, targets):
    job = make_job(model_from_config(config, "mixture"), "cpu", lora_r=2, lora_target_modules=targets)
    names = (rows.source.name for it in define_trainable(job).parameters for rows in it.rows)
    start, end = "model.layers.1.mlp.", ".lora_A.weight"
    return {name[len(start) : -len(end)] for name in names if name.startswith(start) and name.endswith(end)}


def test_which_targets_reach_the_experts():
    shared = {f"shared_expert.{name}_proj" for name in ("gate", "up", "down")}
    usual = shared | {"experts.gate_up_proj", "experts.down_proj"}
    assert adapted_in_last_mlp(HYBRID_MIXTURE, None) == usual
    assert adapted_in_last_mlp(HYBRID_MIXTURE, "gate_proj,up_proj,down_proj") == usual
    assert adapted_in_last_mlp(HYBRID_MIXTURE, "all-linear") == usual | {"shared_expert_gate"}
    assert adapted_in_last_mlp(HYBRID_MIXTURE, r".*\.shared_expert\..*") == shared
    with pytest.raises(UserError, match="router, which takes no adapter"):
        adapted_in_last_mlp(HYBRID_MIXTURE, "q_proj,gate")
    with pytest.raises(UserError, match="only half of the experts' gate_up_proj"):
        adapted_in_last_mlp(HYBRID_MIXTURE, "up_proj")
    assert adapted_in_last_mlp(HYBRID_MIXTURE, "shared_expert.up_proj") == {"shared_expert.up_proj"}
