"""The engine's ranks in every arrangement: they give the same bits, and none outlives its `with` block."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.engines import bits, open_engine, rollouts
from tests.support.toy_launch import finish, free_master_port, start
from tests.support.trainers import state_bits, trainer, write_source
from trainer_runtime.devices.cpu.executor import CpuRank
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting, RankFault

# It has no `__main__` guard, and neither has a notebook.
LAUNCHED_SCRIPT = """
import json, os, sys
from tests.support.engines import rollouts
from trainer_compiler import api

with api.load(sys.argv[1]).engine(sys.argv[2]) as engine:
    try:
        engine.forward_backward(rollouts(int(os.environ["RANK"])))
    except api.UserError as error:
        print(error, file=sys.stderr)
    logprobs = engine.forward_backward(rollouts(), "ppo").logprobs
    engine.optim_step(0.01)
    engine.save_state(sys.argv[3])
print(json.dumps([it.tolist() for it in logprobs]))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"))


def built():
    return trainer(gpus="2xcpu", lora_r=2)


def one_update(engine, folder):
    logprobs = engine.forward_backward(rollouts(), "ppo").logprobs
    engine.optim_step(0.01)
    return [it.tolist() for it in logprobs], state_bits(engine.save_state(folder))


def children():
    return {
        int(pid) for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()
    }


def ranks_alive():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("rank")]


@pytest.fixture(scope="module")
def in_threads(source, tmp_path_factory):
    with open_engine(built(), source) as engine:
        return one_update(engine, tmp_path_factory.mktemp("state"))


def test_processes_give_the_same_bits_and_end_with_an_exception(tmp_path, source, in_threads):
    before = children()
    with pytest.raises(ZeroDivisionError), open_engine(built(), source, Hosting(threads=False)) as engine:
        assert one_update(engine, tmp_path) == in_threads
        assert len(children() - before) == 2
        raise ZeroDivisionError
    assert children() == before
    with pytest.raises(UserError, match="closed"):
        engine.forward(rollouts())


def test_a_rank_that_dies_raises_in_the_caller(source):
    before = children()
    with open_engine(built(), source, Hosting(threads=False)) as engine:
        os.kill(max(children() - before), signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(RankFault, match=r"Rank \d was killed by SIGKILL"):
                engine.forward(rollouts())
        assert children() == before


def test_launched_processes_give_the_same_bits_and_must_make_the_same_calls(tmp_path, source, in_threads):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_master_port())}
    places = [job | {"RANK": index, "LOCAL_RANK": index} for index in "01"]
    command = sys.executable, "-c", LAUNCHED_SCRIPT
    processes = [start(built().folder, source, tmp_path, environment=it, command=command) for it in places]
    for status, output, errors in map(finish, processes):
        assert status == 0 and "Rank 1 made another call than the others" in errors, errors
        assert (json.loads(output), state_bits(tmp_path)) == in_threads


def test_an_idle_engine_meets_no_timeout_but_a_stalled_rank_does(source, monkeypatch):
    monkeypatch.setattr("trainer_runtime.hosting.threads.GRACE_SECONDS", 0.1)
    run, released = CpuRank.run, threading.Event()
    with open_engine(built(), source, Hosting(timeout=1)) as engine:
        time.sleep(1.5)
        engine.forward(rollouts())
        monkeypatch.setattr(
            CpuRank, "run", lambda rank, entry: (rank.index and released.wait()) or run(rank, entry)
        )
        with pytest.raises(RankFault, match="Rank 1 stalled"):
            engine.forward(rollouts())
    released.set()


def interrupting_the_next_entry(monkeypatch, then):
    run, interrupted = CpuRank.run, []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts by ignoring it

    def interrupt(rank, entry):
        if rank.index == 0 and not interrupted:
            interrupted.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
            then(rank)
        run(rank, entry)

    monkeypatch.setattr(CpuRank, "run", interrupt)


def test_ctrl_c_that_leaves_the_block_ends_busy_ranks(source, monkeypatch):
    def work_for_ever(rank):
        while True:
            time.sleep(0.01)
            rank.heartbeat()

    before = ranks_alive()
    interrupting_the_next_entry(monkeypatch, work_for_ever)
    with pytest.raises(KeyboardInterrupt), open_engine(built(), source) as engine:
        engine.forward(rollouts())
    assert set(ranks_alive()) <= set(before)


def test_ctrl_c_that_is_caught_leaves_the_engine_usable(tmp_path, source, in_threads, monkeypatch):
    caught = threading.Event()
    with open_engine(built(), source) as engine:
        expected = bits(engine.forward(rollouts(1)))
        interrupting_the_next_entry(monkeypatch, lambda rank: caught.wait())
        with pytest.raises(KeyboardInterrupt):
            engine.forward_backward(rollouts(), "ppo")
        caught.set()
        assert bits(engine.forward(rollouts(1))) == expected
        engine.optim_step(0.01)
        assert state_bits(engine.save_state(tmp_path)) == in_threads[1]


def test_an_engine_that_is_dropped_ends_its_ranks(source):
    before = ranks_alive()
    engine = open_engine(built(), source)
    assert len(ranks_alive()) > len(before)
    with pytest.raises(UserError) as kept:  # as a notebook keeps its last error
        engine.forward([{"input_ids": [-1, -1]}])
    del engine
    assert len(ranks_alive()) <= len(before) and kept.tb


def test_an_engine_that_has_no_room_beside_another_says_so_and_leaves_that_one_whole(source, monkeypatch):
    def room_for_one(*_):
        if len(ranks_alive()) > most:
            raise UserError("Out of memory.")

    engine = open_engine(built(), source)
    expected, most = bits(engine.forward(rollouts())), len(ranks_alive())
    monkeypatch.setattr("trainer_runtime.hosting.start.require_host_memory", room_for_one)
    with pytest.raises(UserError, match=r"Out of memory.\nAn earlier engine .*close"):
        open_engine(built(), source)
    assert bits(engine.forward(rollouts())) == expected

    engine.cycle = engine
    del engine
    shown = open_engine(built(), source)
    shown.close_all()
    open_engine(built(), source).close()
