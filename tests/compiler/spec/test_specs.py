import json
import math
from dataclasses import replace

import pytest

from tests.support.models import CONFIGS, compile_program
from tests.support.shared import published_config
from trainer_compiler.assets import HARDWARE_SPECS, MODEL_SPECS
from trainer_compiler.models import define
from trainer_compiler.spec import bundled_models, load_model, make_job, parse_gpus
from trainer_compiler.spec.job import parse_size
from trainer_compiler.spec.model_sources import model_from_config, names_checkpoint
from trainer_runtime.errors import UserError
from trainer_runtime.weights.matching import check_config

TINY = (MODEL_SPECS / "tiny-hybrid.toml").read_text()
PARAMETERS = {
    "qwen3-0.6b": 596_049_920,
    "qwen3-8b": 8_190_735_360,
    "qwen3-32b": 32_762_123_264,
    "qwen3.5-0.8b": 752_393_024,
    "qwen3.5-2b": 1_881_825_088,
    "qwen3.5-4b": 4_205_751_296,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.8-27b": 26_895_998_464,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.3-70b-instruct": 70_553_706_496,
    "mistral-7b-instruct-v0.3": 7_248_023_552,
    "qwen2.5-7b": 7_615_616_512,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(name):
    parameters = define(load_model(name), 128, "bf16").parameters
    assert sum(math.prod(parameter.value.shape) for parameter in parameters) == PARAMETERS[name]


@pytest.mark.parametrize("name", [name for name in bundled_models() if "hybrid" not in name])
def test_bundled_specs_are_the_published_configs(name, pytestconfig):
    config = published_config(name, may_download=pytestconfig.getoption("--slow"))
    assert replace(load_model(str(config)), name=name) == load_model(name)


@pytest.mark.parametrize("name", bundled_models())
def test_a_spec_survives_its_own_config(name):
    spec = load_model(name)
    assert model_from_config(json.loads(json.dumps(spec.to_config())), name) == spec


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    spec = load_model("tiny-hybrid")
    (tmp_path / "a.toml").write_text(TINY, encoding, newline="\r\n")
    (tmp_path / "config.json").write_text(json.dumps(spec.to_config(), indent=1), encoding, newline="\r\n")
    assert load_model(str(tmp_path / "a.toml")) == replace(spec, name="a")
    assert load_model(str(tmp_path)) == replace(spec, name=tmp_path.name)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden_size = 128", "", "hidden_size is missing"),
        ("hidden_size = 128", "hiden_size = 128", "Is hiden_size a misspelling"),
        ("head_dim", "head_dims", "'head_dims' is not a key here. Did you mean head_dim"),
        ("= 256", "= -1", "intermediate_size must be a whole number"),
        ("= 256", '= "256"', "intermediate_size must be a whole number"),
        ("= 256", "= true", "intermediate_size must be a whole number"),
        ("= 256", "=", "not valid TOML.*line 7"),
        ("= true", "= 1", "must be true or false"),
        ("seq_len", "rope_theta = nan\nseq_len", "rope_theta must be a positive number"),
        pytest.param("seq_len", f"rope_theta = {10**400}\nseq_len", "must be a positive number", id="huge"),
        ("seq_len", "partial_rotary_factor = 1e308\nseq_len", "an even number"),
        ("seq_len", "format = 2\nseq_len", "Upgrade"),
        ("num_key_value_heads = 1", "num_key_value_heads = 3", "a multiple of num_key_value_heads"),
        ("linear_num_key_heads = 1", "linear_num_key_heads = 4", "a multiple of linear_num_key_heads"),
        ("head_dim = 64", "head_dim = 12", "an even number"),
    ],
)
def test_a_bad_spec_is_named(tmp_path, old, new, message):
    (tmp_path / "bad.toml").write_text(TINY.replace(old, new, 1))
    with pytest.raises(UserError, match=rf"bad\.toml.*{message}"):
        load_model(str(tmp_path / "bad.toml"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2_moe", "num_experts": 60}, "MoE"),
        ({"num_local_experts": 8}, "MoE"),
        ({"sliding_window": 4096}, "sliding-window"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"layer_types": ["sliding_attention"] * 32}, "'sliding_attention' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "Use one of: default, linear, llama3, yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor is missing"),
        ({"rope_parameters": {"rope_type": "yarn", "beta_fast": 1, "beta_slow": 2}}, "at least beta_slow"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "rope_theta greater than 1"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window = True asks for"),
        ({"model_type": "gpt2"}, "'gpt2' is not supported. Use one of"),
        ({"attention_bias": True}, "attention_bias = True is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"quantization_config": {"bits": 4}}, "bf16 release"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        model_from_config(load_model("llama-3.1-8b").to_config() | changes, "other")


def test_a_window_that_is_switched_off_is_no_obstacle():
    config = load_model("qwen3-8b").to_config() | {"sliding_window": 4096, "use_sliding_window": False}
    assert model_from_config(config, "qwen3-8b") == load_model("qwen3-8b")


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


def test_mistrals_window_is_refused_only_where_it_would_hide_tokens():
    config = load_model("mistral-7b-instruct-v0.3").first_layers(1).to_config()
    assert make_job(model_from_config(config, "v0.3"), "cpu", seq_len=32768)
    assert model_from_config(config | {"sliding_window": 512}, "short").seq_len == 512
    # A config that does not mention the window has transformers' default.
    for windowed in (config | {"sliding_window": 4096}, without(config, "sliding_window")):
        spec = model_from_config(windowed, "v0.1")
        assert make_job(spec, "cpu", seq_len=4096)
        for flags in ({"seq_len": 4097}, {"seq_len": 8192, "context_parallel": 2}):
            with pytest.raises(UserError, match=r"sliding_window = 4096.* --seq-len 4096 or less"):
                make_job(spec, "2xcpu", **flags)


MISTRAL = CONFIGS["mistral"] | {"model_type": "mistral"}
WITH_YARN = MISTRAL | {"rope_scaling": {"type": "yarn", "factor": 4.0}}


@pytest.mark.parametrize(
    ("built", "given", "message"),
    [
        (MISTRAL, MISTRAL | {"sliding_window": 16}, "sliding_window is 16"),
        (MISTRAL, without(MISTRAL, "sliding_window"), "sliding_window is 4096"),
        (MISTRAL, WITH_YARN, 'rope_type is "yarn", not "default"'),
        (WITH_YARN, MISTRAL, 'rope_type is "default", not "yarn"'),
    ],
)
def test_a_checkpoint_with_another_window_or_rope_is_refused(tmp_path, built, given, message):
    (tmp_path / "config.json").write_text(json.dumps(built))
    model = compile_program(tmp_path, seq_len=32).model
    check_config(model, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given))
    with pytest.raises(UserError, match=message):
        check_config(model, tmp_path)


@pytest.mark.parametrize(
    ("text", "ranks", "card"),
    [("8xB200", 8, "B200"), ("16Xh200", 16, "H200"), ("CPU", 1, "cpu"), ("7xcpu", 7, "cpu")],
)
def test_gpus(text, ranks, card):
    count, hardware = parse_gpus(text)
    assert (count, hardware.name) == (ranks, card)


def test_a_gpu_of_ones_own(tmp_path):
    spec = (HARDWARE_SPECS / "h100.toml").read_text()
    (tmp_path / "mine.toml").write_text(spec.replace('"H100"', '"GH200"'))
    assert parse_gpus(f"2x{tmp_path}/mine.toml")[1].name == "GH200"
    (tmp_path / "mine.toml").write_text(spec.replace("matmul = { measured", "matmul = { guessed"))
    with pytest.raises(UserError, match="matmul: give a rate as"):
        parse_gpus(f"2x{tmp_path}/mine.toml")


def test_a_tilde_that_names_no_user_is_part_of_the_path():
    assert names_checkpoint("~models/mine")
    with pytest.raises(UserError, match="no folder '~models/mine'"):
        load_model("~models/mine")
    with pytest.raises(UserError, match="Cannot read ~cards/mine"):
        parse_gpus("2x~cards/mine.toml")


def test_sizes():
    sizes = [parse_size(text, "--flag") for text in ("76.9GB", "2 gib", "0", "512MB")]
    assert sizes == [76_900_000_000, 2 << 30, 0, 512_000_000]


@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        ("8xV100", {}, "no GPU called 'V100'. Use one of A100, .*B200"),
        ("0xH200", {}, "a count from 1"),
        ("8xH200", {"precision": "fp32"}, "compute in bf16"),
        ("8xH100", {"memory_budget": "100GB"}, "more than the 85.00 GB that H100 has"),
        ("8xH100", {"memory_budget": "80"}, "not a size with a unit"),
        ("8xH100", {"host_memory": "-1GB"}, "not a size with a unit"),
        ("cpu", {"seq_len": 0}, "--seq-len must be"),
        ("cpu", {"layers": 3}, "has 2 layers"),
        ("cpu", {"gradient_accumulation_steps": 0}, "1 or more"),
    ],
)
def test_a_bad_job_is_refused(gpus, flags, message):
    with pytest.raises(UserError, match=message):
        make_job(load_model("tiny-hybrid"), gpus, **flags)
