"""A thread for each GPU over NCCL, which one GPU cannot host, against a fake driver and a fake NCCL."""

import ctypes
import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.toy_program import expected_once, toy_package, train_once
from trainer_runtime.hosting import Hosting, RankFault, host
from trainer_runtime.hosting.launchers import Place
from trainer_runtime.hosting.signals import StopRequest
from trainer_runtime.hosting.threads import run_threads

nccl = pytest.importorskip("nccl.bindings.nccl")
RANKS = 3


class FakeNccl:
    """A communicator is its rank plus one."""

    def __init__(self, monkeypatch, driver):
        self.errors, self.endings = {}, []
        self._barrier, self._given = threading.Barrier(RANKS), [None] * RANKS
        fakes = {
            "get_version": lambda: 22809,
            "get_error_string": lambda status: "remote process exited",
            "get_unique_id": lambda: b"ticket",
            "comm_init_rank": lambda size, ticket, index: ticket == b"ticket" and index + 1,
            "comm_get_async_error": lambda communicator: self.errors.get(communicator, nccl.Result.Success),
            "get_last_error": lambda communicator: "A link is down.",
            "comm_destroy": lambda communicator: self.endings.append("destroyed"),
            "comm_abort": lambda communicator: self.endings.append("aborted"),
        }
        for kind in ("all_gather", "reduce_scatter", "all_reduce"):
            fakes[kind] = driver.queued(lambda *arguments, kind=kind: self._collective(kind, *arguments))
        for name, fake in fakes.items():
            monkeypatch.setattr(nccl, name, fake)

    def _collective(self, kind, source, destination, count, dtype, *rest):
        dtype = np.dtype({nccl.DataType.Float32: np.float32, nccl.DataType.Uint8: np.uint8}[dtype])
        index, length = rest[-2] - 1, count * (RANKS if kind == "reduce_scatter" else 1)
        self._given[index] = np.frombuffer(ctypes.string_at(source, dtype.itemsize * length), dtype)
        self._barrier.wait(30)
        result = np.concatenate(self._given) if kind == "all_gather" else sum(self._given)
        result = result.reshape(RANKS, -1)[index] if kind == "reduce_scatter" else result
        self._barrier.wait(30)
        ctypes.memmove(destination, result.tobytes(), result.nbytes)


@pytest.fixture
def node(monkeypatch, tmp_path):
    from tests.support.fake_cuda import FakeDriver
    from trainer_runtime.hosting.gpus import open_gpu_rank

    monkeypatch.setattr("os.environ", dict(os.environ))  # which NCCL's settings go into
    monkeypatch.setattr("trainer_runtime.devices.cuda.collectives.over_nccl.VERDICT_SECONDS", 0)
    driver, program = FakeDriver(monkeypatch), toy_package(tmp_path, RANKS)
    program = replace(program, entries=program.entries | {"tower_8": ()})
    driver.count = RANKS

    def run(worker, **hosting):
        return host(tmp_path, program, worker, hosting=Hosting(threads=True, **hosting))

    def launch(worker):
        """Threads stand in for a launcher's processes."""

        def body(peers):
            place = Place("srun", peers.index, RANKS, peers.index, ("node1", 1), "a job")
            with ExitStack() as device:
                return worker(open_gpu_rank(tmp_path, program, peers, Hosting(), place, device), peers)

        return run_threads(body, RANKS, 30, StopRequest())

    return SimpleNamespace(driver=driver, nccl=FakeNccl(monkeypatch, driver), run=run, launch=launch)


@pytest.mark.parametrize("graphs", [True, False])
def test_it_trains_and_ends_in_order(node, graphs):
    assert node.run(train_once, cuda_graphs=graphs) == expected_once(RANKS)
    assert node.nccl.endings == ["destroyed"] * RANKS


@pytest.mark.parametrize(("graphs", "captures"), [(None, 0), (True, 4 * RANKS)])
def test_threads_use_graphs_only_when_asked(node, graphs, captures):
    uploads = []
    node.driver.replace("cuGraphUpload", lambda *_: uploads.append(1))
    assert node.run(train_once, cuda_graphs=graphs) == expected_once(RANKS)
    assert len(uploads) == captures


@pytest.mark.parametrize("graphs", [True, False])
def test_ranks_with_unequally_many_images_stay_in_step(node, graphs):
    def worker(rank):
        for _ in range(2 * rank.index):
            rank.run("tower_8")
        rank.exchange(None)
        return train_once(rank)

    assert node.run(worker, cuda_graphs=graphs) == expected_once(RANKS)


@pytest.mark.parametrize(("visible", "tasks", "warnings"), [(1, "2,1", 1), (1, "1(x3)", 0), (3, "3", 0)])
def test_gpus_that_slurm_hides_get_one_warning(node, capsys, visible, tasks, warnings):
    os.environ["SLURM_STEP_TASKS_PER_NODE"] = tasks
    node.driver.count = visible
    node.driver.replace("cuDeviceGet", lambda _: int(threading.current_thread().name[-1]))
    node.launch(lambda rank, _: None)
    assert capsys.readouterr().err.count("--gpus-per-node") == warnings


def test_an_asynchronous_error_is_polled_and_aborts_every_rank(node):
    from cuda.bindings.driver import CUresult

    def worker(rank):
        train_once(rank)
        rank.exchange(None)
        node.nccl.errors[3] = nccl.Result.RemoteError
        node.driver.replace("cuEventQuery", lambda _: CUresult.CUDA_ERROR_NOT_READY)

    with pytest.raises(RankFault, match=r"Rank 2: NCCL failed: remote process exited.*A link is down"):
        node.run(worker)
    assert node.nccl.endings == ["aborted"] * RANKS


def test_launched_ranks_send_messages_of_any_length_through_nccl(node):
    messages = ["é" * 1000 * index for index in range(RANKS)]
    assert node.launch(lambda rank, _: rank.exchange(messages[rank.index])) == [messages] * RANKS
    assert "NCCL_SOCKET_IFNAME" not in os.environ


def test_an_abort_follows_the_graphs_and_precedes_freeing_memory(node, monkeypatch):
    releases = []

    def note(name):
        return lambda _: releases.append(name) if threading.current_thread().name == "rank 0" else None

    for name in ("cuGraphExecDestroy", "cuMemFree", "cuMemHostUnregister", "cuModuleUnload"):
        node.driver.replace(name, note(name))
    monkeypatch.setattr(nccl, "comm_abort", note("abort"))

    def worker(rank, peers):
        peers.gather("all have started")
        peers.fail("A fault.")

    with pytest.raises(RankFault, match="A fault"):
        node.launch(worker)
    assert releases[:5] == [*["cuGraphExecDestroy"] * 4, "abort"]
    assert "cuGraphExecDestroy" not in releases[5:]


def test_settings_are_made_before_the_driver_is_used_and_yield_to_the_users(node):
    seen = []
    os.environ["NCCL_NVLS_ENABLE"] = "1"
    node.driver.replace("cuCtxSetCurrent", lambda _: seen.append(dict(os.environ)))
    node.run(train_once)
    assert len(seen) >= RANKS and seen == [os.environ] * len(seen)  # threads that pin or load do it too
    settings = [os.environ[f"NCCL_{name}"] for name in ("NVLS_ENABLE", "GRAPH_REGISTER", "SOCKET_IFNAME")]
    assert settings == ["1", "0", "lo"]


@pytest.mark.parametrize(("version", "own_mode"), [(22809, False), (23007, True), (30000, True)])
def test_a_shared_gpu_uses_nccls_own_mode_where_there_is_one(node, monkeypatch, version, own_mode):
    from trainer_runtime.devices.cuda.collectives.over_nccl import configure

    monkeypatch.setattr(nccl, "get_version", lambda: version)
    configure(1, one_node=True, share_gpu=True, shares_rows=False)
    assert ("NCCL_MULTI_RANK_GPU_ENABLE" in os.environ) == own_mode
    assert ("NCCL_HOSTID" in os.environ) == ("NCCL_P2P_DISABLE" in os.environ) == (not own_mode)


@pytest.mark.parametrize(("version", "asked", "over_nccl"), [(23207, 1, 1), (23207, 0, 0), (22809, 1, 0)])
def test_threads_share_a_gpu_over_nccl_only_when_asked(node, monkeypatch, version, asked, over_nccl):
    monkeypatch.setattr(nccl, "get_version", lambda: version)
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = str(asked)
    assert node.run(train_once, share_gpu=True) == expected_once(RANKS)
    assert node.nccl.endings == ["destroyed"] * RANKS * over_nccl


def test_a_budget_that_leaves_nccl_no_memory_is_named(node, monkeypatch):
    def start(*_):
        raise nccl.NCCLError.__new__(nccl.NCCLError, "CUDA error")  # its constructor needs the library

    monkeypatch.setattr(nccl, "comm_init_rank", start)
    monkeypatch.setattr(nccl, "get_last_error", lambda _: "Cuda failure 2 'out of memory'")
    with pytest.raises(RankFault, match=r"NCCL failed.*out of memory.*smaller --memory-budget"):
        node.run(pytest.fail)


def test_ranks_that_are_given_the_same_gpu_are_refused(node):
    node.driver.replace("cuDeviceGet", lambda ordinal: ordinal % 2)
    with pytest.raises(RankFault, match="Ranks 0, 2 were given the same GPU"):
        node.run(pytest.fail)
