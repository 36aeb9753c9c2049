"""PEFT, run live, as the oracle for LoRA."""

import json

import safetensors.numpy
import torch

from tests.support.trainers import stored_tensors

PREFIX = "base_model.model."
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DEFAULT_TARGETS = [*PROJECTIONS, "in_proj_qkv", "in_proj_z", "out_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def adapted(model, rank, alpha, targets=DEFAULT_TARGETS, **settings):
    """What starts as zeros or as the base's is moved, or it would show no mistake."""
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, **settings)
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                weight.normal_(0, 0.05)
            elif weight.requires_grad and "lora_" not in name:
                weight.add_(0.05 * torch.randn_like(weight))
    return model


def with_adapted_experts(model, rank, alpha, targets=DEFAULT_TARGETS, **settings):
    """A mixture's default targets. For a bare `gate_proj`, PEFT would double Qwen3's experts' rank."""
    modules = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in targets]
    return adapted(model, rank, alpha, modules, target_parameters=STACKS, **settings)


def trained_parameters(model):
    """By the names that Programs give them, in which a stack of experts stands for PEFT's wrapper of it."""
    found = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            module, lora, matrix = name.partition(".lora_")
            if stack := lora and getattr(model.get_submodule(module), "parameter_name", None):
                module = f"{module.removesuffix('.base_layer')}.{stack}"
            found[(module.removeprefix(PREFIX) + lora + matrix).replace(".default", "")] = weight
    return found


def load_strictly(base, folder):
    """PEFT only warns of a missing key and ignores an unused one, so both are looked for here."""
    import peft
    import safetensors.torch

    model = peft.PeftModel.from_pretrained(base, folder)
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    stored = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    assert loaded.keys() == stored.keys()
    assert all(torch.equal(loaded[name], values) for name, values in stored.items())
    return model


def loss_of(model, data):
    documents = [torch.tensor([json.loads(line)["input_ids"]]) for line in data.read_text().splitlines()]
    with torch.no_grad():
        total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    return total / sum(ids.numel() - 1 for ids in documents)


def causal_lm(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_merged(merged, base, adapter, scale):
    matrices = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    expected = safetensors.numpy.load_file(base / "model.safetensors")
    for name in (name for name in matrices if "lora_A" in name):
        change = scale * (matrices[name.replace("lora_A", "lora_B")] @ matrices[name])
        weight = expected[key := name.removeprefix("base_model.model.").replace(".lora_A", "")]
        expected[key] = (weight.astype("f4") + change).astype(weight.dtype)
    assert stored_tensors(merged) != stored_tensors(base)
    assert {name: it[3] for name, it in stored_tensors(merged).items()} == {
        name: it.tobytes() for name, it in expected.items()
    }
