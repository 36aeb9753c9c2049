"""Source models that must be refused by name, before anything is trained or written."""

import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from tests.support.trainers import LLAMA, random_tensors, small_job, trainer, write_source
from trainer_runtime.errors import UserError
from trainer_runtime.weights.pretrained import PretrainedWeights

UP = "model.layers.0.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def assert_refused(job, *words):
    for command, flags in [("train", job), ("eval", {"model": job["model"], "data": job["data"]})]:
        trainer().run(command, **flags).refused(*words)
    assert not (job["output_dir"] / "metrics.jsonl").exists()


def with_infinity(values):
    values = values.copy()
    values[-1, -1] = np.inf
    return values


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {n: v for n, v in t.items() if n != UP}, ["lacks", UP]),
        (lambda t: t | {"model.layers.0.mlp.up_proj.bias": t[UP][0]}, ["unknown", "up_proj.bias"]),
        (lambda t: t | {"model.layers.1.mlp.up_proj.weight": t[UP]}, ["unknown", "layers.1.mlp"]),
        (lambda t: {f"base_model.{n}": v for n, v in t.items()}, ["unknown", "base_model.", "lacks"]),
        (lambda t: t | {UP: t[UP].T.copy()}, [UP, "[12, 10]", "[10, 12]"]),
        (lambda t: t | {UP: t[UP].astype(np.int8)}, [UP, "I8"]),
        (lambda t: t | {UP: with_infinity(t[UP])}, [UP, "infinity"]),
        (lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] * 2}, ["lm_head.weight", "ties"]),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, words):
    job = small_job(tmp_path)
    write_source(job["model"], LLAMA, change(random_tensors()))
    assert_refused(job, *words)


@pytest.mark.parametrize(
    "setting", [{"rope_theta": 5e5}, {"rms_norm_eps": 1e-3}, {"hidden_act": "gelu"}, {"vocab_size": 64}]
)
def test_a_config_that_computes_something_else_is_refused(tmp_path, setting):
    job = small_job(tmp_path)
    write_source(job["model"], LLAMA | setting, random_tensors())
    assert_refused(job, *setting, "trainer-compiler build")


def place_up(folder, file):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][UP] = file
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), ["up.safetensors", "truncated"]),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:20]), ["up.safetensors", "truncated"]),
        (lambda shard: shard.write_bytes(shard.read_bytes() * 2), ["up.safetensors", "damaged"]),
        (lambda shard: shard.write_bytes(b""), ["up.safetensors", "truncated"]),
        (lambda shard: shard.write_text("<html>Not found</html>"), ["up.safetensors", "not a safetensors"]),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1"), ["git lfs pull"]),
        (lambda shard: shard.unlink(), ["up.safetensors", "No such file"]),
        (lambda shard: place_up(shard.parent, "rest.safetensors"), [UP, "rest.safetensors"]),
        (lambda shard: place_up(shard.parent, "../sharded/up.safetensors"), ["its own folder"]),
        (lambda shard: (shard.parent / INDEX).write_text("{"), [INDEX, "JSON"]),
        (lambda shard: (shard.parent / INDEX).unlink(), ["model.safetensors", "--from-scratch"]),
        (lambda shard: (shard.parent / "config.json").unlink(), ["config.json"]),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, words):
    folder = write_source(
        tmp_path / "sharded", shard_of=lambda n: f"{'up' if n == UP else 'rest'}.safetensors"
    )
    damage(folder / "up.safetensors")
    assert_refused(small_job(tmp_path, model=folder), *words)


def test_any_damage_to_a_header_is_harmless_or_a_message(tmp_path):
    path, model = write_source(tmp_path) / "model.safetensors", trainer().program.model
    whole = path.read_bytes()

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(
        strategies.integers(0, 8 + int.from_bytes(whole[:8], "little") - 1),
        strategies.sampled_from(b'019-.e"[{, \0'),
    )
    def check(position, byte):
        path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            weights = PretrainedWeights(tmp_path, model)
        except UserError:
            return
        for name, values in random_tensors().items():
            assert np.array_equal(weights.read(name, 0, values.size), values.astype(np.float32).ravel())

    check()


def test_a_rank_reads_only_its_own_slices(tmp_path, monkeypatch):
    job, read, sizes = small_job(tmp_path), PretrainedWeights.read_into, []
    monkeypatch.setattr(
        PretrainedWeights, "read_into", lambda *call: sizes.append(call[-1].size) or read(*call)
    )
    trainer(gpus="4xcpu").run("eval", model=job["model"], data=job["data"]).succeeded()
    assert sum(sizes) == sum(v.size for v in random_tensors().values())
