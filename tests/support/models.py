"""Small random checkpoints that transformers writes, and Programs and packages for them."""

import subprocess
import sys

from trainer_compiler import pipeline
from trainer_compiler.ir import Operator
from trainer_compiler.spec import load_model, make_job

# Awkward on purpose: nothing is a power of two, and value heads outnumber key heads.
AWKWARD = {
    "vocab_size": 101,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "llama": AWKWARD | {"num_hidden_layers": 2},
    "mistral": AWKWARD | {"num_hidden_layers": 2, "head_dim": 10, "sliding_window": None},
    "qwen2": AWKWARD | {"num_hidden_layers": 2},
    "qwen3": AWKWARD | {"num_hidden_layers": 2, "head_dim": 10},
    "qwen3_5": AWKWARD
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 18,
        # Much narrower, and the norm of a head magnifies rounding on both sides of a comparison.
        "linear_value_head_dim": 14,
    },
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
MIXTURES = {
    "qwen3_moe": CONFIGS["qwen3"] | EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_moe": CONFIGS["qwen3_5"] | EXPERTS | {"shared_expert_intermediate_size": 10},
}
# The fewest layers of which `--precision fp8` leaves the first and the last in bf16.
SEVEN_LAYERS = {
    "num_hidden_layers": 7,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"] + ["linear_attention"] * 3,
}


def random_model(architecture, seed=0, device="cpu", **changes):
    import torch
    import transformers

    kind = f"{architecture}_text" if architecture.startswith("qwen3_5") else architecture
    config = transformers.AutoConfig.for_model(kind, **(CONFIGS | MIXTURES)[architecture] | changes)
    torch.manual_seed(seed)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return randomise(model)


def randomise(model):
    """Every tensor is random, norms too, and the delta rule forgets slowly, so that a lost state shows."""
    import torch

    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.normal_(-3, 0.3)
            elif weight.dim() == 1:
                weight.add_(torch.randn_like(weight), alpha=0.3)
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
    return model


def save_with_stacked_experts(model, folder):
    """As Qwen3.5's are published: one tensor for all of a layer's experts."""
    model.save_pretrained(folder, save_original_format=False)


def compile_program(model, gpus="cpu", **flags):
    """`model` is what the command line takes, and `flags` are `make_job`'s."""
    return pipeline.compile_job(make_job(load_model(str(model)), gpus, **flags)).program


def build_package(model, folder, gpus="cpu", **flags):
    pipeline.build(make_job(load_model(str(model)), gpus, **flags), folder)
    return folder


def run_python(*arguments, check=True, **options):
    """Runs `python ARGUMENTS`, such as a package and its command, and captures what it says."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def matmuls(program, entry="micro_step"):
    """Each matmul instruction, with its operator."""
    found = (it for it in program.entries[entry] if getattr(it, "operator", "") == "matmul")
    return [(compute, Operator.stored(compute.operator, compute.attributes)) for compute in found]
