"""LoRA and --freeze: the numbers against PEFT and transformers in fp32, and the work that a build does."""

import re
from functools import partial

import numpy as np
import pytest

from tests.support import oracle
from tests.support.adapters import DEFAULT_TARGETS, adapted, trained_parameters
from tests.support.models import compile_program, matmuls, random_model
from tests.support.plans import only_tiling
from tests.support.updates import random_row, run_updates
from trainer_compiler import pipeline
from trainer_compiler.spec import load_model, make_job
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.checkpoints.weight_sources import open_weights
from trainer_runtime.errors import UserError
from trainer_runtime.package import program_file
from trainer_runtime.program import Collective, Compute
from trainer_runtime.weights.adapter_fit import check_trains
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices

SEQ_LEN = 72
TOLERANCE = 1e-4
LEARNING_RATE = 1e-3
LENGTHS = ([66, 1, 2], [3, 63, 4], [72])


def check_three_updates(program, start, model):
    rng, parameters = np.random.default_rng(1), trained_parameters(model)
    lengths = LENGTHS[: program.job.ranks * program.job.accumulation_steps]
    updates = [[random_row(rng, SEQ_LEN, row) for row in lengths] for _ in range(3)]
    ours = run_updates(program, start, updates, learning_rate=LEARNING_RATE)
    backward = partial(oracle.backward, model)
    oracle.assert_same_updates(ours, parameters, updates, backward, LEARNING_RATE, TOLERANCE)


def check_against_peft(folder, model, gpus, targets=None, **flags):
    model.save_pretrained(folder / "base")
    model = adapted(model, 3, 5, targets or DEFAULT_TARGETS)
    model.save_pretrained(folder / "adapter")
    names = ",".join(targets) if isinstance(targets, list) else targets
    program = compile_program(
        folder / "base", gpus, seq_len=SEQ_LEN, lora_r=3, lora_target_modules=names, **flags
    )
    base, adapter = open_weights(folder / "base", program.model), open_adapter(folder / "adapter")
    check_trains(adapter, program.model)
    check_three_updates(program, AdaptedWeights(base, program.model, AdapterChoices(5), adapter), model)
    return program


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "architecture", ["qwen3_5", "qwen3", "qwen2", "llama", pytest.param("mistral", marks=pytest.mark.slow)]
)
def test_updates_match_peft(tmp_path, architecture, tied, ranks):
    check_against_peft(tmp_path, random_model(architecture, tie_word_embeddings=tied), f"{ranks}xcpu")


@pytest.mark.parametrize(
    "targets", ["all-linear", ["v_proj", "up_proj", "layers.2.linear_attn.in_proj_z"]], ids=["all", "some"]
)
def test_other_targets_match_when_tiled_and_accumulated(tmp_path, monkeypatch, targets):
    only_tiling(monkeypatch, 32, 32)
    model = random_model("qwen3_5")
    program = check_against_peft(tmp_path, model, "cpu", targets, gradient_accumulation_steps=2)
    assert any("mlp/swiglu_tile" in compute.label for compute in computes(program))


def test_unfused_updates_match_peft(tmp_path):
    check_against_peft(tmp_path, random_model("llama"), "cpu", fusion=False)


def computes(program):
    return [item for item in program.entries["micro_step"] if isinstance(item, Compute)]


def gathers_frozen_weights(program):
    collectives = (item for item in program.entries["micro_step"] if isinstance(item, Collective))
    return any("gather_embedding" in item.label for item in collectives)


def test_the_base_is_sharded_only_where_it_does_not_fit_whole(tmp_path):
    model = random_model("llama", num_hidden_layers=8, hidden_size=192, intermediate_size=400)
    model.save_pretrained(tmp_path / "roomy")
    whole = compile_program(tmp_path / "roomy", "3xcpu", seq_len=SEQ_LEN, lora_r=3)
    assert not gathers_frozen_weights(whole)
    budget = 4 * model.num_parameters()
    assert gathers_frozen_weights(check_against_peft(tmp_path, model, "3xcpu", memory_budget=budget))


def test_adapters_join_the_matmuls_and_their_epilogues_on_hopper():
    program = compile_program("qwen3.8-27b", "1xH200", layers=4, lora_r=32)
    step = computes(program)
    operators = {compute.operator for compute in step}
    assert {"swiglu_matmul", "swiglu_grad_matmul"} <= {
        it.variant for _, it in matmuls(program) if it.low_rank
    }
    assert "embedding_grad" not in operators
    assert not any(c.attributes["steps"][0][0] == "add" for c in step if c.operator == "pointwise")
    weight_gradients = [c.outputs[0] for c in step if c.attributes.get("epilogue") == {"kind": "store_wide"}]
    assert len(weight_gradients) == 4 * 4 * 2 and all(min(t.shape) <= 3 * 32 for t in weight_gradients)
    assert {group.weights.dtype for group in program.frozen} == {"bf16"}


@pytest.mark.parametrize("flags", [{}, {"precision": "fp8"}, {"fusion": False}], ids=str)
def test_no_kernel_sums_the_gradient_of_a_frozen_weight(flags):
    step = computes(compile_program("qwen3.8-27b", "1xH200", layers=4, seq_len=1024, lora_r=32, **flags))
    summing = [compute for compute in step if "frozen" in compute.attributes]
    plain_gates = [c for c in summing if c.operator == "delta_rule_backward" and len(c.inputs) == 7]
    assert len({compute.operator for compute in summing}) >= 4
    assert all(compute.attributes["frozen"] for compute in summing if compute not in plain_gates)


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        ("q_proj,up_prj", "Did you mean 'up_proj'"),
        ("input_layernorm", "no projection"),
        ("(q|v)_proj", "no projection"),  # as in PEFT, a pattern must match the whole name
    ],
)
def test_a_target_that_names_no_projection_is_refused(targets, words):
    with pytest.raises(UserError, match=words):
        compile_program("tiny-hybrid", lora_r=4, lora_target_modules=targets)


@pytest.mark.parametrize(
    ("patterns", "gpus"),
    [(["k_proj", r"layers\.0\.mlp\.gate", "in_proj_b", "norm"], "3xcpu"), ([r"embed|layers\.[01]\."], "cpu")],
    ids=["parts of stacked weights", "the lower layers"],
)
def test_updates_with_frozen_tensors_match_transformers(tmp_path, patterns, gpus):
    model = random_model("qwen3_5")
    model.save_pretrained(tmp_path)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not re.search("|".join(patterns), name))
    check_three_updates(compile_program(tmp_path, gpus, seq_len=SEQ_LEN, freeze=patterns), tmp_path, model)


@pytest.mark.parametrize("prefix", ["model", "model.language_model"])
def test_a_pattern_of_targets_matches_whole_module_names_in_either_spelling(prefix):
    program = compile_program(
        "tiny-hybrid", lora_r=4, lora_target_modules=prefix + r"\..*\.\d{1,2}\.mlp\.up_proj"
    )
    modules = {tensor.name.partition(".lora_")[0] for tensor in program.model.adapters}
    assert modules == {"model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"}


@pytest.mark.parametrize("name", ["lm_head", "embed_tokens"])
def test_either_name_of_a_tied_embedding_trains_it(name):
    program = compile_program("tiny-hybrid", train_only=[name, r"1\.mlp"], freeze="gate|up")
    trained = {tensor.name for tensor in program.trained_tensors}
    assert trained == {"model.embed_tokens.weight", "model.layers.1.mlp.down_proj.weight"}


def test_a_program_records_the_flags_that_give_its_job():
    model = load_model("tiny-hybrid")
    job = make_job(model, "2xcpu", layers=1, lora_r=2, lora_target_modules=r".*\.(up|down){1,1}_proj")
    flags = program_file.loads(program_file.dumps(pipeline.compile_job(job).program)).job.build_flags
    assert flags.pop("add_tokens") == [] and make_job(model, **flags) == job


def test_freezing_saves_memory_and_ends_the_backward_pass_early():
    sizes = {"gpus": "1xH200", "layers": 4, "seq_len": 2048}
    whole = compile_program("qwen3-8b", **sizes)
    program = compile_program("qwen3-8b", **sizes, freeze=[r"embed|layers\.[01]\.", "k_proj"])
    later = [compute.label for compute in computes(program) if not compute.label.startswith("forward")]
    assert not any(re.search(r"layers\.[01]/|embedding", label) for label in later)
    frozen = sum(group.weights.size for group in program.frozen)
    # Two bytes take the place of twelve. What its gradient saves depends on what shared those bytes.
    assert program.arena_bytes["device"] < whole.arena_bytes["device"] - 10 * frozen


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"freeze": ["mlp", "visual"]}, "'visual' is found in the name of no trained tensor"),
        ({"freeze": ["."]}, "nothing to train"),
        ({"freeze": ["mlp("]}, "not a regular expression"),
        ({"freeze": ["mlp"], "lora_r": 4}, "already freezes"),
        ({"lora_target_modules": "q_proj"}, "Add --lora-r"),
        ({"lora_r": 0}, "--lora-r must be"),
    ],
)
def test_mistakes_are_refused(flags, words):
    with pytest.raises(UserError, match=words):
        compile_program("tiny-hybrid", **flags)
