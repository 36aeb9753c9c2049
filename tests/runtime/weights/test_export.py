import gc
import shutil
import threading
import tracemalloc
import zlib

import ml_dtypes
import numpy as np
import pytest
import safetensors

from tests.support import trainers
from tests.support.trainers import (
    HYBRID,
    LLAMA,
    random_tensors,
    small_job,
    state,
    stored_tensors,
    trainer,
    write_source,
)
from trainer_runtime.checkpoints import rank_export, reader, writer
from trainer_runtime.checkpoints.manifest import read_manifest
from trainer_runtime.checkpoints.rank_export import export_from_ranks
from trainer_runtime.training import saving
from trainer_runtime.training.exporting import export_folder
from trainer_runtime.weights import checksums, export, shards, tensor_files

SIDE_FILES = {
    "tokenizer_config.json": b'\xef\xbb\xbf{ "kept":\r\n"as it is" }',
    "chat_template.jinja": "{{ 'é' }}\n\n".encode(),
    "additional_chat_templates/tools.jinja": b"tools",
    "preprocessor_config.json": b"{}",
    "merges.txt": b"",
    "LICENSE": b"terms",
    ".gitattributes": b"*.safetensors filter=lfs",
}


def files(folder):
    """All but the model card, which is the one file that an export adds."""
    return {name: contents for name, contents in trainers.files(folder).items() if name != "README.md"}


def multimodal_source(folder):
    """Sharded, in mixed dtypes, under the long prefix, and with tensors that are not trained."""
    tensors = {
        name.replace("model.", "model.language_model.", 1): values.astype(
            np.float32 if name.endswith("A_log") else np.float16 if "up_proj" in name else values.dtype
        )
        for name, values in random_tensors(HYBRID, np.float64).items()
    }
    tensors = {n: v.astype(ml_dtypes.bfloat16) if v.dtype == np.float64 else v for n, v in tensors.items()}
    tensors["mtp.fc.weight"] = np.arange(0x7F80, 0x7FA0, dtype=np.uint16).view(ml_dtypes.bfloat16)  # NaNs
    tensors["model.visual.positions"] = np.arange(6).reshape(2, 3)
    tensors["model.visual.nothing"] = np.zeros((0, 4), np.float32)
    config = {"model_type": "qwen3_5", "text_config": HYBRID, "tie_word_embeddings": False}
    write_source(folder, config, tensors, lambda name: f"model-{len(name) % 3 + 1:05}-of-00003.safetensors")
    for name, contents in SIDE_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path, model=multimodal_source(tmp_path / "multimodal"))


@pytest.mark.parametrize(("gpus", "precision"), [("cpu", "fp32"), ("3xcpu", "bf16")])
@pytest.mark.parametrize("save_steps", [None, 0])
def test_no_updates_give_back_every_file_byte_for_byte(job, gpus, precision, save_steps):
    trainer(HYBRID, gpus, precision=precision).run(
        "train", **job, max_steps=0, save_steps=save_steps
    ).succeeded()
    assert files(job["output_dir"] / "final") == files(job["model"])
    assert not list(job["output_dir"].glob(".*.unfinished"))
    assert bool(list(job["output_dir"].glob("checkpoint-*"))) == (save_steps is None)


def test_chunks_may_end_anywhere(job, monkeypatch):
    monkeypatch.setattr(shards, "SPAN_ELEMENTS", 37)
    monkeypatch.setattr(export, "SPAN_ELEMENTS", 23)
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 7)
    trainer(HYBRID, "3xcpu", precision="bf16").run("train", **job, max_steps=0).succeeded()
    assert files(job["output_dir"] / "final") == files(job["model"])


def test_a_trained_export_is_the_rounded_master_weights_in_the_source_layout(job):
    trainer(HYBRID).run("train", **job, max_steps=2).succeeded()
    source, final = stored_tensors(job["model"]), stored_tensors(job["output_dir"] / "final")
    assert {name: it[:3] for name, it in final.items()} == {name: it[:3] for name, it in source.items()}
    master = state(job["output_dir"] / "checkpoint-2")
    for name, (_, dtype, _, data) in final.items():
        if name.startswith(("mtp.", "model.visual.")):
            assert data == source[name][3]
        else:
            trained = master["master", name.replace("language_model.", "")]
            assert data == trained.astype(tensor_files.FLOAT_DTYPES[dtype]).tobytes() != source[name][3]


def test_stale_weights_and_private_files_stay_behind(job):
    expected = files(job["model"])
    private = [
        ".env",
        "private.jsonl",
        "train.json",
        "train.csv",
        "d.jsonl.xz",
        "D.JSONL",
        "notes.md",
        "a.py",
    ]
    for name in ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", *private):
        (job["model"] / name).write_text("stale")
    shutil.copytree(job["model"], job["model"] / "original")
    said = trainer(HYBRID).run("train", **job, max_steps=0).succeeded().stderr
    assert files(job["output_dir"] / "final") == expected
    assert all(name in said for name in private)


def add_side_file(checkpoint, name):
    (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
    (checkpoint / name).write_bytes(b"added")
    manifest = read_manifest(checkpoint)
    manifest.files[name] = {"bytes": 5, "crc32": zlib.crc32(b"added")}
    (checkpoint / "checkpoint.json").write_bytes(manifest.encode())


def test_private_files_that_an_older_checkpoint_took_along_stay_behind(job, tmp_path):
    trainer(HYBRID).run("train", **job, max_steps=0).succeeded()
    add_side_file(checkpoint := job["output_dir"] / "checkpoint-0", "source/train.json")
    assert "train.json" in trainer().run("export", checkpoint, "-o", tmp_path / "x").succeeded().stderr
    assert files(tmp_path / "x") == files(job["model"])


@pytest.mark.parametrize(
    "name", ["source/{}/config.json", "source//{}/config.json", "source/../../../LICENSE"]
)
def test_no_name_in_a_checkpoint_leads_outside_its_folder(job, tmp_path, name):
    trainer(HYBRID).run("train", **job, max_steps=0).succeeded()
    (tmp_path / "config.json").write_text("mine")
    add_side_file(checkpoint := job["output_dir"] / "checkpoint-0", name.format(tmp_path))
    trainer().run("export", checkpoint, "-o", tmp_path / "x").refused("outside the folder")
    again = job | {"model": checkpoint, "output_dir": tmp_path / "y"}
    trainer(HYBRID).run("train", **again).refused()
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize("layers", [1, None])
def test_every_export_of_a_cut_build_warns(job, tmp_path, layers):
    checkpoint = job["output_dir"] / "checkpoint-1"
    results = [trainer(HYBRID, layers=layers).run("train", **job, max_steps=1)]
    results.append(trainer().run("export", checkpoint, "-o", tmp_path / "x"))
    assert ["`--layers 1` build" in result.succeeded().stderr for result in results] == [layers == 1] * 2


def test_a_chosen_chat_template_takes_the_place_of_the_sources(job, tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ messages }}")
    trainer(HYBRID).run("train", **job, max_steps=0, chat_template=tmp_path / "mine.jinja").succeeded()
    expected = files(job["model"]) | {"chat_template.jinja": b"{{ messages }}"}
    del expected["additional_chat_templates/tools.jinja"]
    assert files(job["output_dir"] / "final") == expected


def test_layers_beyond_a_cut_build_are_carried_along(job):
    trainer(HYBRID, layers=1).run("train", **job, max_steps=2).succeeded()
    source, final = stored_tensors(job["model"]), stored_tensors(job["output_dir"] / "final")
    assert final.keys() == source.keys()
    for name in (name for name in source if ".layers." in name):
        assert (final[name] == source[name]) == (".layers.1." in name), name


@pytest.mark.parametrize("names", [["model.embed_tokens.weight"], ["lm_head.weight"], None])
def test_a_tied_tensor_is_exported_under_the_names_that_the_source_has(tmp_path, names):
    job, tensors = small_job(tmp_path), random_tensors()
    names = names or ["model.embed_tokens.weight", "lm_head.weight"]
    embedding = tensors.pop("model.embed_tokens.weight")
    write_source(job["model"], LLAMA, tensors | {name: embedding.copy() for name in names})
    trainer().run("train", **job, max_steps=2).succeeded()
    final = stored_tensors(job["output_dir"] / "final")
    assert final.keys() == {*tensors, *names}
    assert final[names[0]][3] == final[names[-1]][3] != embedding.tobytes()


def test_export_needs_neither_the_source_nor_the_trainer_that_saved(job, tmp_path):
    trainer(HYBRID, "3xcpu", precision="bf16").run("train", **job, max_steps=2).succeeded()
    shutil.rmtree(job["model"])
    moved = shutil.move(job["output_dir"] / "checkpoint-2", tmp_path / "moved")
    (tmp_path / "empty").mkdir()
    for folder in (tmp_path / "new" / "nested", tmp_path / "empty"):
        result = trainer().run("export", moved, "-o", folder).succeeded()
        assert result.stdout == f"{folder}\n"
        assert files(folder) == files(job["output_dir"] / "final")


def test_export_refuses_rather_than_overwrite_or_guess(job, tmp_path):
    trainer(HYBRID).run("train", **job, max_steps=1).succeeded()
    checkpoint, before = job["output_dir"] / "checkpoint-1", files(job["model"])
    trainer().run("export", checkpoint, "-o", job["model"]).refused(job["model"], "not an empty folder")
    trainer().run("export", checkpoint, "-o", job["data"]).refused(job["data"], "not an empty folder")
    trainer().run("export", job["model"], "-o", tmp_path / "x").refused("checkpoint-N")
    shard = checkpoint / "shard-00000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    trainer().run("export", checkpoint, "-o", tmp_path / "x").refused(shard.name, "checksum")
    assert files(job["model"]) == before and not (tmp_path / "x").exists()


def test_weights_that_overflow_their_dtype_are_not_exported(job):
    result = trainer(HYBRID).run("train", **job | {"learning_rate": 1e6}, max_steps=1, weight_decay=0)
    result.refused("up_proj.weight is not finite as F16", "checkpoint-1")
    assert not (job["output_dir"] / "final").exists()


def test_a_checkpoint_serves_as_a_model(job, tmp_path):
    run = trainer(HYBRID).run
    trained = run("train", **job, max_steps=2, eval_data=job["data"]).succeeded().json
    checkpoint = job["output_dir"] / "checkpoint-2"
    assert (
        run("eval", model=checkpoint, data=job["data"]).succeeded().json["eval_loss"] == trained["eval_loss"]
    )
    run("train", **job | {"model": checkpoint, "output_dir": tmp_path / "next"}, max_steps=0).succeeded()
    assert files(tmp_path / "next" / "final") == files(job["output_dir"] / "final")
    trainer(HYBRID, layers=1).run("eval", model=checkpoint, data=job["data"]).refused("model.layers.1.")


def test_saving_and_resuming_hold_a_few_small_files_and_an_export_holds_one(tmp_path, monkeypatch):
    config = LLAMA | {"vocab_size": 400_000}
    job, built = small_job(tmp_path, config), trainer(config)
    chunk, peaks = 1 << 16, []

    def measuring_export(*arguments):
        arenas = sum(built.program.arena_bytes.values())
        peaks.append(tracemalloc.get_traced_memory()[1] - arenas)
        export_from_ranks(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1] - arenas)

    for module in (shards, export):
        monkeypatch.setattr(module, "SPAN_ELEMENTS", chunk // 4)
    for module in (shards, checksums):
        monkeypatch.setattr(module, "FILL_BYTES", chunk)
    monkeypatch.setattr(reader, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(writer, "FILE_BYTES", 4 * chunk)
    monkeypatch.setattr(writer, "free_host_bytes", lambda: 4 * chunk)
    file_bytes = (job["model"] / "model.safetensors").stat().st_size
    monkeypatch.setattr(saving, "export_from_ranks", measuring_export)

    built.run("train", **job, max_steps=0).succeeded()  # imports are not what is measured
    tracemalloc.start()
    try:
        built.run("train", **job, max_steps=0, overwrite_output_dir=True).succeeded()
        shutil.rmtree(job["output_dir"] / "final")
        gc.collect()
        tracemalloc.clear_traces()
        built.run("train", **job, max_steps=0, resume=True).succeeded()
        tracemalloc.clear_traces()
        export_folder(job["output_dir"] / "checkpoint-0", tmp_path / "exported")
        peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    _, _, saved, exported, resumed, _, exported_from_disk = peaks
    assert max(saved, resumed) < file_bytes / 3 and max(exported, exported_from_disk) < file_bytes * 4 / 3


@pytest.mark.parametrize(("spare", "writers"), [(10**9, 3), (0, 1)])
def test_the_ranks_share_the_export_and_read_no_checkpoint_for_it(job, tmp_path, monkeypatch, spare, writers):
    threads, write = set(), rank_export.write_weight_file
    with monkeypatch.context() as patch:
        patch.setattr(
            rank_export, "write_weight_file", lambda *a: threads.add(threading.get_ident()) or write(*a)
        )
        patch.setattr(rank_export, "spare_host_bytes", lambda rank: spare)
        patch.setattr(reader.Checkpoint, "read", None)
        trainer(HYBRID, "3xcpu", precision="bf16").run("train", **job, max_steps=2).succeeded()
    export_folder(job["output_dir"] / "checkpoint-2", tmp_path / "exported")
    assert len(threads) == writers and files(job["output_dir"] / "final") == files(tmp_path / "exported")


def test_a_checkpoint_in_many_small_files_is_verified_once_and_resumed_by_other_ranks(job, monkeypatch):
    monkeypatch.setattr(shards, "SPAN_ELEMENTS", 16)
    monkeypatch.setattr(writer, "FILE_BYTES", 100)
    output, three = job["output_dir"], trainer(HYBRID, "3xcpu", precision="bf16")
    three.run("train", **job, max_steps=0).succeeded()
    manifest = read_manifest(output / "checkpoint-0")
    assert {"carried.safetensors", "carried-00001.safetensors"} <= manifest.files.keys()
    for path in (output / "checkpoint-0").glob("*.safetensors"):
        assert sum(len(it["data"]) for _, it in safetensors.deserialize(path.read_bytes())) <= 100

    expected, checked, map_ahead = files(job["model"]), [], reader.map_ahead
    shutil.rmtree(job["model"])
    monkeypatch.setattr(
        reader, "map_ahead", lambda f, names, n: checked.extend(names) or map_ahead(f, names, n)
    )
    for built in (three, trainer(HYBRID)):
        shutil.rmtree(output / "final")
        built.run("train", **job, max_steps=0, resume=True).succeeded()
        assert files(output / "final") == expected and sorted(checked) == sorted(manifest.files)
        checked.clear()
