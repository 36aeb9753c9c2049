"""The vision tower in bf16: as near to fp32 as transformers' own, and whole steps on its kernels."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from harness.compare import assert_close, relative_error
from tests.support.emulated_programs import KERNEL_SIZES, check_program_on_emulator, compile_for_emulator
from tests.support.models import build_package
from tests.support.updates import random_row, run_updates
from tests.support.vision import KERNEL_TOWER, MROPE, row_with_images, seeing_model
from trainer_compiler.ops import run_reference
from trainer_runtime.checkpoints.weight_sources import load_weights
from trainer_runtime.engine.tower import mark_images, run_tower
from trainer_runtime.hosting import Hosting, host
from trainer_runtime.package import program_file
from trainer_runtime.program import IMAGE_EMBEDDINGS

TEXT = KERNEL_SIZES["qwen3_5"] | {
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "rope_parameters": MROPE,
}
_PATCHES = {"patch_size": 16, "num_position_embeddings": 2304}
OF_THE_27B = _PATCHES | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
OF_THE_SMALLEST = _PATCHES | {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
# In tokens. They fill passes of three sizes, and none of those to its end.
PHOTOGRAPHS = (32, 32), (3, 7), (19, 25), (1, 1), (40, 27), (5, 2)


def our_embeddings(folder, images, rank):
    load_weights(rank, folder)
    run_tower(rank, images)
    return rank.read(rank.program.ports.row_inputs[IMAGE_EMBEDDINGS]).astype(np.float32)


def their_embeddings(tower, images, dtype, device):
    twin, side = copy.deepcopy(tower).to(device), tower.config.patch_size
    for weight in twin.parameters():  # not the RoPE frequencies, which stay fp32 when it is loaded in bf16
        weight.data = weight.data.to(dtype)
    patches = []
    for image in images:
        values = image.levels[np.arange(3), image.pixels()]
        values = values.reshape(image.rows, 2, side, image.columns, 2, side, 3, 1).repeat(2, 7)
        patches.append(values.transpose(0, 3, 1, 4, 6, 7, 2, 5).reshape(-1, 6 * side**2))
    grids = torch.tensor([[1, 2 * image.rows, 2 * image.columns] for image in images], device=device)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pixels = torch.from_numpy(np.concatenate(patches)).to(device, dtype)
        return twin(pixels, grid_thw=grids).pooler_output.float().cpu().numpy()


def check_against_bf16(folder, tower, width, grids, gpus, **flags):
    model = seeing_model(folder / "model", tower=tower, dtype="bfloat16", **TEXT | {"hidden_size": width})
    seq_len, device = 3 * sum(map(np.prod, grids)) // 2, "cpu" if gpus == "cpu" else "cuda"
    images = row_with_images(seq_len, grids, 9, side=2 * model.model.visual.config.patch_size).images
    package = build_package(
        folder / "model", folder / "package", gpus, seq_len=int(seq_len), images=True, **flags
    )
    worker = partial(our_embeddings, folder / "model", images)
    (ours,) = host(package, program_file.load(package), worker, references=run_reference, hosting=Hosting())

    tower = type(model.model.visual)(model.config.vision_config)
    tower.load_state_dict(model.model.visual.state_dict())
    exact, rounded = (their_embeddings(tower, images, it, device) for it in (torch.float32, torch.bfloat16))
    is_image = mark_images(images, seq_len) == 1
    assert not ours[~is_image].any()
    errors = relative_error(ours[is_image], exact), relative_error(rounded, exact)
    print(f"from fp32: ours {errors[0]:.5f}, transformers' bf16 {errors[1]:.5f}")
    assert errors[0] <= 1.05 * errors[1]


def test_the_cpu_device_in_bf16_is_as_near_to_fp32_as_transformers(tmp_path):
    tower = KERNEL_TOWER | {"depth": 4}
    check_against_bf16(tmp_path, tower, 64, [(8, 8), (3, 7), (1, 1)], "cpu", precision="bf16")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tower", "width", "kernels"),
    [(OF_THE_27B, 5120, "auto"), (OF_THE_SMALLEST, 1024, "portable")],
    ids=["27b", "0.8b"],
)
def test_a_true_tower_is_as_near_to_fp32_as_transformers(tmp_path, tower, width, kernels):
    check_against_bf16(tmp_path, tower, width, PHOTOGRAPHS, "auto", kernels=kernels)


def small_update(folder, seq_len, grids):
    """A row with images, and a row with none."""
    model = seeing_model(folder, tower=KERNEL_TOWER, **TEXT)
    vocab_size, rng = model.config.text_config.vocab_size, np.random.default_rng(1)
    return [row_with_images(seq_len, grids, vocab_size), random_row(rng, seq_len, [seq_len], vocab_size)]


@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["2xH100", "2xA100"])
def test_a_step_on_the_emulator_agrees_with_the_cpu_device(tmp_path, gpus):
    rows = small_update(tmp_path, 96, [(3, 5), (7, 6)])
    compiled = compile_for_emulator(tmp_path, gpus, seq_len=96, images=True, kernels="emitted")
    check_program_on_emulator(compiled, tmp_path, [rows])


@pytest.mark.gpu
def test_steps_on_a_gpu_agree_with_the_cpu_device(tmp_path):
    rows = small_update(tmp_path / "model", 640, [(3, 5), (17, 19), (7, 6), (10, 15)])
    flags = {"seq_len": 640, "images": True, "gradient_accumulation_steps": 2, "precision": "bf16"}
    traces = []
    for gpus in ("auto", "cpu"):
        package = build_package(tmp_path / "model", tmp_path / gpus, gpus, **flags)
        traces.append(
            run_updates(program_file.load(package), tmp_path / "model", [rows, rows[::-1]], package)
        )
    ours, expected = traces
    assert_close(np.array(ours.outcomes)[:, 0], np.array(expected.outcomes)[:, 0], 2e-3, "the losses")
    for name, gradient in expected.gradients.items():
        assert_close(ours.gradients[name], gradient, 0.05, f"the gradient of {name}")
