"""The baseline computes what transformers does, on packed rows."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.pytorch import attention, fp8, head, lora
from benchmarks.pytorch.model import load_checkpoint, sharded_network
from benchmarks.pytorch.packed_transformers import PackedTransformers
from benchmarks.pytorch.rehearsal import rehearse
from benchmarks.pytorch.rows import DeviceRow
from harness.compare import relative_error
from tests.support import oracle
from tests.support.adapters import adapted, trained_parameters
from tests.support.models import random_model
from tests.support.updates import random_row
from trainer_compiler.spec import load_model

CPU = torch.device("cpu")
ROW = random_row(np.random.default_rng(0), 48, [1, 2, 23, 15])


@pytest.fixture
def one_rank():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def saved(model, folder):
    model.save_pretrained(folder)
    return load_model(str(folder))


def backward(model, row):
    loss = model(DeviceRow(row, CPU), 1 / row.num_targets)
    loss.backward()
    return loss.item()


def errors(network, gradients):
    """Of each of the network's gradients, against those of its sources."""
    return {
        sources[0]: relative_error(
            parameter.grad.to_local().numpy().ravel(),
            np.concatenate([gradients[name].ravel() for name in sources]),
        )
        for parameter, sources in network.parameters_with_sources()
    }


@pytest.mark.parametrize(("variant", "tied"), [("tuned", False), ("tuned", True), ("eager", False)])
def test_loss_and_gradients(one_rank, tmp_path, monkeypatch, variant, tied):
    monkeypatch.setattr(head, "TOKENS_AT_ONCE", 20)
    model = random_model("qwen3_5", tie_word_embeddings=tied)
    network = sharded_network(saved(model, tmp_path), variant, CPU)
    load_checkpoint(network, tmp_path)

    assert backward(network, ROW) == pytest.approx(oracle.backward(model, [ROW]), rel=1e-5)
    assert max(errors(network, oracle.gradients(model)).values()) < 1e-4
    names = [name for _, sources in network.parameters_with_sources() for name in sources]
    assert sorted(names) == sorted(oracle.gradients(model))


@pytest.mark.parametrize("recomputes", [True, False])
def test_a_mixtures_loss_and_gradients(one_rank, tmp_path, recomputes):
    model = random_model("qwen3_5_moe")
    network, weights = sharded_network(saved(model, tmp_path), "tuned", CPU), model.state_dict()
    for layer in network.layers:
        layer.recomputes = recomputes
    with torch.no_grad():
        for parameter, sources in network.parameters_with_sources():
            parameter.to_local().copy_(torch.cat([weights[name] for name in sources]).view(parameter.shape))

    assert backward(network, ROW) == pytest.approx(oracle.backward(model, [ROW]), rel=1e-5)
    assert max(errors(network, oracle.gradients(model)).values()) < 1e-4


def test_the_lora_baseline_has_pefts_adapters_and_gradients(tmp_path):
    model = random_model("qwen3_5")
    network, base = lora.adapted_network(saved(model, tmp_path), 3, CPU), oracle.weights(model)
    model = adapted(model, 3, 32)
    theirs, pairs = trained_parameters(model), {}
    with torch.no_grad():
        for parameter, sources in network.parameters_with_sources():
            parameter.copy_(torch.tensor(np.concatenate([base[name] for name in sources])).view_as(parameter))
        for index, layer in enumerate(network.layers):
            for part, matrices in (("A", layer.lora_a), ("B", layer.lora_b)):
                for name in matrices:
                    for source, ours in zip(layer.sources[name], matrices[name], strict=True):
                        key = f"model.layers.{index}.{source.removesuffix('weight')}lora_{part}.weight"
                        pairs[key] = ours.copy_(theirs[key])

    assert backward(network, ROW) == pytest.approx(oracle.backward(model, [ROW]), rel=1e-5)
    assert pairs.keys() == theirs.keys()
    assert max(relative_error(pairs[key].grad.numpy(), theirs[key].grad.numpy()) for key in pairs) < 1e-4
    assert lora.rehearse(network.spec, 3, CPU, seq_len=8, steps=1)["step_seconds"] > 0


def test_the_fp8_baseline_runs_the_right_matmuls_and_no_others(one_rank, tmp_path, monkeypatch):
    """With fp16 in place of fp8, whose rounding would hide a mistake in so small a model."""
    model = random_model("qwen3_5")
    network = sharded_network(saved(model, tmp_path), "tuned", CPU, "fp8")
    load_checkpoint(network, tmp_path)
    fast = []

    def scaled_mm(left, right, left_scale, right_scale, out_dtype, use_fast_accum):
        assert left.is_contiguous() and right.T.is_contiguous()
        fast.append(use_fast_accum)
        return ((left.float() * left_scale) @ (right.float() * right_scale)).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(fp8, "VALUES", torch.float16)
    monkeypatch.setattr(fp8, "GRADIENTS", torch.float16)
    assert backward(network, ROW) == pytest.approx(oracle.backward(model, [ROW]), rel=1e-3)
    assert max(errors(network, oracle.gradients(model)).values()) < 0.02
    projections = sum(4 if layer.attends else 5 for layer in network.layers)
    assert fast.count(False) == 2 * projections
    assert fast.count(True) == 2 * projections - len(network.layers)  # all but `down` are recomputed


@pytest.mark.parametrize("last", [False, True])
def test_an_fp8_projection_is_exact_on_values_that_fp8_holds(last):
    torch.manual_seed(0)
    x, weight, residual, dy = (
        torch.randint(-7, 8, shape).float().mul(size).requires_grad_()
        for shape, size in [((16, 32), 4), ((48, 32), 2**-9), ((16, 48), 1), ((16, 48), 2**-20)]
    )
    matrix = fp8.Matrix(weight)
    ours = fp8.project_last(x, matrix, residual) if last else residual + fp8.project(x, matrix)
    exact = residual + x @ weight.T
    assert torch.equal(ours, exact)
    inputs = x, weight, residual
    assert all(
        map(torch.equal, torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(exact, inputs, dy))
    )


def test_packed_transformers_keeps_documents_apart(tmp_path):
    model = random_model("qwen3_5")
    packed = PackedTransformers(saved(model, tmp_path), CPU)
    packed.model.load_state_dict(model.state_dict())

    assert backward(packed, ROW) == pytest.approx(oracle.backward(model, [ROW]), rel=1e-5)
    ours = oracle.gradients(packed.model)
    assert max(relative_error(ours[name], exact) for name, exact in oracle.gradients(model).items()) < 1e-4


def test_recomputation_does_not_repeat_attention(monkeypatch):
    calls, kernel = [], attention._plain
    monkeypatch.setattr(attention, "_plain", lambda *inputs: calls.append(1) or kernel(*inputs))
    rehearse(load_model("tiny-hybrid"), "tuned", CPU, seq_len=8, ranks=2, steps=1)
    assert len(calls) == 2  # one attention layer, in the warm-up and in one step


def test_rehearsal_moves_a_real_ranks_bytes(tmp_path):
    model = random_model("qwen3_5", vocab_size=100)  # every tensor's rows are even, so no shard is padded
    result = rehearse(saved(model, tmp_path), "tuned", CPU, seq_len=8, ranks=2, steps=1)
    weights = 4 * model.num_parameters()
    assert result["reduced_bytes_per_step"] == weights
    assert result["gathered_bytes_per_step"] == 2 * weights  # for the forward and the backward pass


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[512], [1, 130, 300]], ids=["cudnn", "flash"])
def test_attention_kernels_match_the_plain_one(lengths):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    row = random_row(np.random.default_rng(0), 512, lengths)
    torch.manual_seed(0)
    tensors = [torch.randn(512, heads, 256).bfloat16() for heads in (8, 8, 2, 2)]

    def run(device, dtype):
        gradient, *inputs = (tensor.to(device, dtype).requires_grad_() for tensor in tensors)
        out = attention.Attention(DeviceRow(row, device))(*inputs)
        return [x.detach().float().cpu().numpy() for x in (out, *torch.autograd.grad(out, inputs, gradient))]

    for fast, plain in zip(run("cuda", torch.bfloat16), run("cpu", torch.float32), strict=True):
        assert relative_error(fast, plain) < 1e-2
