"""Crashes, damage and full disks. The last whole checkpoint must survive each, and be the one resumed."""

import errno
import json
import os
import shutil
import threading
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors

from tests.support.trainers import (
    assert_same_run,
    checkpoint_steps,
    files,
    metrics,
    small_job,
    stopping_after,
    trainer,
)
from trainer_runtime.checkpoints import writer
from trainer_runtime.checkpoints.writer import Backlog
from trainer_runtime.errors import UserError
from trainer_runtime.system import durable_files
from trainer_runtime.system.free_memory import free_host_bytes
from trainer_runtime.training import output_folder
from trainer_runtime.training.output_folder import OutputFolder


def train(job, **flags):
    return trainer(gpus="2xcpu").run("train", **job | flags)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = small_job(tmp_path_factory.mktemp("unbroken"), save_steps=2, resume=True)
    job |= {"eval_data": job["data"], "eval_steps": 4}
    train(job).succeeded()
    return job


@pytest.fixture
def job(unbroken, tmp_path):
    return unbroken | {"output_dir": tmp_path / "out"}


def path_of(target):
    return os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)


def test_a_kill_before_any_call_that_changes_the_disk(job, unbroken, tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so each moment is copied and resumed."""
    moments, listings, one_at_a_time = [], [{}], threading.RLock()

    def copying_first(call):
        def changed(*arguments, **keywords):
            with one_at_a_time:
                sizes = {path: path.stat().st_size for path in job["output_dir"].rglob("*")}
                if sizes not in listings:
                    listings.append(sizes)
                    moments.append(shutil.copytree(job["output_dir"], tmp_path / f"killed-{len(moments)}"))
                return call(*arguments, **keywords)

        return changed

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        patch.setattr(safetensors, "serialize_file", copying_first(safetensors.serialize_file))
        train(job, save_total_limit=1).succeeded()

    seen = {path.name for moment in moments for path in moment.glob(".*.unfinished")}
    assert {".checkpoint-2.unfinished", ".checkpoint-6.unfinished", ".final.unfinished"} <= seen
    newest = [max(checkpoint_steps(moment), default=0) for moment in moments]
    assert newest == sorted(newest) and set(newest) == {0, 2, 4, 6}
    for moment, step in zip(moments, newest, strict=True):
        finished = (moment / "final").exists()
        result = train(job, output_dir=moment, save_total_limit=1).succeeded()
        assert "damaged" not in result.stderr
        assert finished or not step or f"Resuming from {moment}/checkpoint-{step}" in result.stderr
        assert_same_run(moment, unbroken["output_dir"])
        assert checkpoint_steps(moment) == [6] and "finished" in (moment / "curves.html").read_text()


def test_a_power_cut_finds_every_file_synced_before_its_folder_is_named(job, monkeypatch):
    synced, fsync, rename, published = set(), os.fsync, os.replace, []

    def checked_replace(old, new):
        if new.name.endswith(
            durable_files.UNFINISHED_SUFFIX
        ):  # pruning, which the commit's rename must precede
            assert str(new.parent) in synced
        elif old.is_dir():
            assert {
                str(path) for path in (old, *old.rglob("*"), job["output_dir"] / "metrics.jsonl")
            } <= synced
            synced.discard(str(new.parent))
            published.append(new.name)
        rename(old, new)

    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), synced.add(path_of(descriptor))))
    monkeypatch.setattr(os, "replace", checked_replace)
    train(job).succeeded()
    assert published == ["checkpoint-2", "checkpoint-4", "checkpoint-6", "final"]


def flip(path, position=-1):
    contents = bytearray(path.read_bytes())
    contents[position] ^= 1
    path.write_bytes(contents)


def change_step(folder):
    manifest = folder / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"step": 4', '"step": 5'))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: flip(folder / "shard-00001.safetensors"), "shard-00001.safetensors"),
        (lambda folder: flip(folder / "shard-00000.safetensors", 20), "shard-00000.safetensors"),
        (lambda folder: os.truncate(folder / "shard-00000.safetensors", 100), "shard-00000.safetensors"),
        (lambda folder: (folder / "shard-00001.safetensors").unlink(), "shard-00001.safetensors"),
        (lambda folder: flip(folder / "source/config.json"), "config.json"),
        (lambda folder: os.truncate(folder / "checkpoint.json", 50), "checkpoint.json"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "checkpoint.json"),
        (change_step, "checkpoint.json"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(job, unbroken, monkeypatch, damage, named):
    output = job["output_dir"]
    with stopping_after(4, monkeypatch):
        train(job)
    damage(output / "checkpoint-4")
    with (output / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    result = train(job).succeeded()
    assert "checkpoint-4 is damaged" in result.stderr and named in result.stderr
    assert f"Resuming from {output}/checkpoint-2" in result.stderr
    assert (output / "damaged-checkpoint-4").is_dir()
    assert_same_run(output, unbroken["output_dir"])


def test_only_damaged_checkpoints_are_no_reason_to_start_again(job, monkeypatch):
    with stopping_after(4, monkeypatch):
        train(job)
    for step in (2, 4):
        flip(job["output_dir"] / f"checkpoint-{step}/shard-00000.safetensors")
    before = metrics(job["output_dir"])
    train(job).refused("No checkpoint", "checkpoint-4", "checkpoint-2")
    assert checkpoint_steps(job["output_dir"]) == [2, 4] and metrics(job["output_dir"]) == before


def test_a_newer_format_is_not_taken_for_damage(job, monkeypatch):
    with stopping_after(4, monkeypatch):
        train(job)
    manifest = job["output_dir"] / "checkpoint-4/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    train(job).refused("format 99", "newer trainer-compiler")
    assert checkpoint_steps(job["output_dir"]) == [2, 4]


def fill_disk(patch, call, *places):
    """`call` finds no space for any path that holds one of `places`."""

    def is_full(target):
        return any(place in path_of(target) for place in places)

    def failing(target, *arguments):
        if is_full(target):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(target, *arguments)

    if call == "write":
        real, serialize = Path.open, safetensors.serialize_file

        def failing_serialize(tensors, path, metadata):
            if is_full(path):
                raise safetensors.SafetensorError("I/O error: No space left on device (os error 28)")
            serialize(tensors, path, metadata)

        patch.setattr(Path, "open", lambda p, *a, **k: real(Path("/dev/full") if is_full(p) else p, *a, **k))
        patch.setattr(safetensors, "serialize_file", failing_serialize)
    else:
        real = getattr(os, call)
        patch.setattr(os, call, failing)


@pytest.mark.parametrize(
    ("call", "file"),
    [("write", "/shard-00001"), ("write", "/checkpoint.json"), ("fsync", "/shard-00000"), ("replace", "")],
)
def test_no_space_for_a_checkpoint(job, unbroken, monkeypatch, call, file):
    output = job["output_dir"]
    with monkeypatch.context() as patch:
        fill_disk(patch, call, *(f".checkpoint-{step}.unfinished{file}" for step in (4, 6)))
        result = train(job, save_total_limit=1).succeeded()
    for step in (4, 6):
        assert f"Warning: Could not save {output}/checkpoint-{step}" in result.stderr
    assert checkpoint_steps(output) == [2] and not list(output.glob(".*.unfinished"))
    assert files(output / "final") == files(unbroken["output_dir"] / "final")
    assert train(job).succeeded().json["step"] == 6
    shutil.rmtree(output / "final")
    assert f"Resuming from {output}/checkpoint-2" in train(job).succeeded().stderr
    assert_same_run(output, unbroken["output_dir"])


def test_the_last_checkpoint_leaves_the_room_that_the_model_needs(job, unbroken, monkeypatch):
    checkpoint = sum(map(len, files(unbroken["output_dir"] / "checkpoint-6").values()))

    def free(path):
        """Another program fills the disk during the run."""
        return namedtuple("Usage", "free")(checkpoint // 2 if checkpoint_steps(job["output_dir"]) else 10**9)

    monkeypatch.setattr(shutil, "disk_usage", free)
    assert "no room for both" in train(job, save_total_limit=0).succeeded().stderr
    assert checkpoint_steps(job["output_dir"]) == [2, 4]
    assert files(job["output_dir"] / "final") == files(unbroken["output_dir"] / "final")


def test_one_failed_save_is_survived_and_two_in_a_row_are_not(job, unbroken, tmp_path, monkeypatch):
    fill_disk(monkeypatch, "write", *(f".checkpoint-{step}.unfinished" for step in (1, 3, 4)))
    assert "Could not save" in train(job).succeeded().stderr
    assert_same_run(job["output_dir"], unbroken["output_dir"])
    train(job, output_dir=tmp_path / "often", save_steps=1).refused("checkpoint-4", "often/checkpoint-2")


@pytest.mark.parametrize("call", ["write", "fsync", "replace"])
def test_no_space_for_the_export(job, unbroken, monkeypatch, call):
    with monkeypatch.context() as patch:
        fill_disk(patch, call, ".final.unfinished")
        train(job).refused("No space", "checkpoint-6")
    assert not (job["output_dir"] / "final").exists()
    assert "tokens/s" not in train(job).succeeded().stderr
    assert_same_run(job["output_dir"], unbroken["output_dir"])


def test_a_failed_export_keeps_the_weights_of_a_run_without_checkpoints(job, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_disk(patch, "write", ".final.unfinished")
        train(job, save_steps=0).refused("No space", "`export`", "final-weights")
    trainer().run("export", job["output_dir"] / "final-weights", "-o", tmp_path / "exported").succeeded()
    assert files(tmp_path / "exported") == files(unbroken["output_dir"] / "final")
    assert "previous-final-weights" in train(job, save_steps=0).succeeded().stderr


def test_a_final_model_that_was_cut_short_is_exported_again(job, unbroken):
    shutil.copytree(unbroken["output_dir"], job["output_dir"])
    os.truncate(job["output_dir"] / "final/model.safetensors", 2000)
    assert "tokens/s" not in train(job).succeeded().stderr
    assert_same_run(job["output_dir"], unbroken["output_dir"])


def test_no_space_for_the_metrics_does_not_end_the_run(job, unbroken, monkeypatch):
    real = Path.open

    def appending_to_a_full_disk(path, mode="r", *arguments, **keywords):
        return real(Path("/dev/full") if mode == "ab" else path, mode, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", appending_to_a_full_disk)
    assert train(job).succeeded().stderr.count("Cannot write to") == 1
    assert files(job["output_dir"] / "final") == files(unbroken["output_dir"] / "final")


@pytest.mark.parametrize("dry_run", [None, True])
def test_too_little_disk_is_said_before_the_first_update(job, unbroken, monkeypatch, dry_run):
    checkpoint, final = (
        sum(map(len, files(unbroken["output_dir"] / n).values())) for n in ("checkpoint-6", "final")
    )

    def with_free(free, **flags):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(free))
        return train(job, dry_run=dry_run, **flags)

    with_free(checkpoint // 2).refused("Too little disk", "--save-steps 0")
    assert not job["output_dir"].exists()
    assert "disk will fill up" in with_free(checkpoint + final).succeeded().stderr
    roomy = with_free(3 * checkpoint, output_dir=job["output_dir"] / "roomy").succeeded()
    assert "disk will fill up" not in roomy.stderr


def test_what_a_kill_left_half_written_counts_as_free_space(job, monkeypatch):
    durable_files.write_file(
        job["output_dir"] / ".checkpoint-2.unfinished/shard-00000.safetensors", [bytes(10**5)]
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(0))
    train(job).succeeded()


def test_two_runs_cannot_share_a_folder(job, monkeypatch):
    monkeypatch.setattr(output_folder, "_LOCK_PATIENCE_SECONDS", 0)
    with OutputFolder(job["output_dir"]).claimed():
        train(job).refused("Another run")
    train(job).succeeded()


def test_training_goes_on_while_a_checkpoint_is_written(job, unbroken, monkeypatch):
    """The disk takes nothing of checkpoint-2 until step 4 is logged, and still gets the state of step 2."""
    write_file, trained_on = writer.write_tensor_file, threading.Event()
    real_commit = writer.PendingCheckpoint.commit

    def slow(path, *arguments):
        assert ".checkpoint-2." not in str(path) or trained_on.wait(30)
        write_file(path, *arguments)

    def commit(checkpoint):
        if not trained_on.is_set():
            assert metrics(job["output_dir"])[-1]["step"] == 4
            trained_on.set()
        real_commit(checkpoint)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_tensor_file", slow)
        patch.setattr(writer.PendingCheckpoint, "commit", commit)
        train(job, save_total_limit=0).succeeded()
    for name in ("final", "checkpoint-6", "checkpoint-4"):
        shutil.rmtree(job["output_dir"] / name)
    train(job).succeeded()
    assert_same_run(job["output_dir"], unbroken["output_dir"])


def test_a_fault_during_a_save_ends_its_writer_without_a_traceback(job, monkeypatch):
    write_tensors, writers, crashes = writer.PendingCheckpoint._write_tensors, [], []

    def interrupted(checkpoint, file):
        if file.name == "shard-00000.safetensors":
            writers.append(threading.current_thread())
            checkpoint._rank._peers.report("Rank 1 died.")
        write_tensors(checkpoint, file)

    monkeypatch.setattr(writer.PendingCheckpoint, "_write_tensors", interrupted)
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    train(job).refused("Rank 1 died")
    writers[0].join(30)
    assert not crashes and not checkpoint_steps(job["output_dir"])


def test_a_save_stops_showing_its_progress_once_it_is_written_even_if_the_run_then_fails(job, monkeypatch):
    def fail(checkpoint):
        for thread in checkpoint._threads:
            thread.join()
        raise UserError("The GPU has gone.")

    before = set(threading.enumerate())
    monkeypatch.setattr(writer.PendingCheckpoint, "written", fail)
    train(job).refused("The GPU has gone")
    assert not [it.name for it in set(threading.enumerate()) - before if "_show" in it.name]


def test_a_backlog_never_holds_more_than_its_capacity():
    backlog, given, taken = Backlog(capacity=25), [], []

    def give():
        for number in range(200):
            backlog.put(bytes([number]) * 10)
            given.append(number)
        backlog.close()

    threading.Thread(target=give).start()
    for chunk in backlog:
        taken.append(chunk[0])
        assert len(given) - len(taken) <= 2
    assert taken == list(range(200))


def test_free_memory_heeds_the_tightest_control_group(tmp_path):
    for name, text in {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.current": "3000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 2000\nactive_file 300\ninactive_file 700\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == 8000 * 1024
    (tmp_path / "sys/fs/cgroup/job/memory.max").write_text("5000\n")
    assert free_host_bytes(tmp_path) == 3000
