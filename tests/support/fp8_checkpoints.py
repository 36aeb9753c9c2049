"""Rewrites a saved model as Qwen publishes its FP8 releases."""

import json
import re

import safetensors.torch
import torch

QUANTIZATION_CONFIG = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
PROJECTIONS = r".*layers.*(_proj|in_proj_qkv|in_proj_z)(\.weight)?"


def quantise_folder(folder, pattern=PROJECTIONS, scale_dtype=torch.float32, **settings):
    """Quantises the tensors that match, in place. Gives every tensor's dequantised values, in fp32."""
    exact, places = {}, {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors = safetensors.torch.load_file(path)
        for name, weight in list(tensors.items()):
            exact[name] = weight.float()
            if re.fullmatch(pattern, name):
                tensors[name], tensors[f"{name}_scale_inv"], exact[name] = _quantised(
                    exact[name], scale_dtype
                )
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
        places |= dict.fromkeys(tensors, path.name)
    if (index := folder / "model.safetensors.index.json").exists():
        index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = QUANTIZATION_CONFIG | settings
    (folder / "config.json").write_text(json.dumps(config))
    return exact


def _quantised(weight, scale_dtype):
    rows, columns = weight.shape[-2:]
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    scales = (largest / 448 * (1.01 + torch.rand_like(largest))).to(scale_dtype)
    factors = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    values = (weight / factors).to(torch.float8_e4m3fn)
    return values, scales, values.float() * factors
