"""A thread for each GPU over NCCL, which one card cannot host, against a fake driver and a fake NCCL."""

import ctypes
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.toy_program import expected_once, toy_package, train_once
from trainer_runtime.hosting import Hosting, RankFault, host

nccl = pytest.importorskip("nccl.bindings.nccl")
RANKS = 3


class FakeNccl:
    """A communicator is its rank plus one."""

    def __init__(self, monkeypatch, driver):
        self.errors, self.endings = {}, []
        self._barrier, self._given = threading.Barrier(RANKS), [None] * RANKS
        fakes = {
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
        assert dtype == nccl.DataType.Float32
        index, length = rest[-2] - 1, count * (RANKS if kind == "reduce_scatter" else 1)
        self._given[index] = np.frombuffer(ctypes.string_at(source, 4 * length), np.float32)
        self._barrier.wait(30)
        result = np.concatenate(self._given) if kind == "all_gather" else sum(self._given)
        result = result.reshape(RANKS, -1)[index] if kind == "reduce_scatter" else result
        self._barrier.wait(30)
        ctypes.memmove(destination, result.tobytes(), result.nbytes)


@pytest.fixture
def node(monkeypatch, tmp_path):
    from tests.support.fake_cuda import FakeDriver

    monkeypatch.setattr("os.environ", dict(os.environ))  # which NCCL's settings go into
    monkeypatch.setattr("trainer_runtime.collectives.over_nccl.VERDICT_SECONDS", 0)
    driver, program = FakeDriver(monkeypatch), toy_package(tmp_path, RANKS)
    driver.count = RANKS

    def run(worker, **hosting):
        return host(tmp_path, program, worker, hosting=Hosting(threads=True, **hosting))

    return SimpleNamespace(driver=driver, nccl=FakeNccl(monkeypatch, driver), run=run)


@pytest.mark.parametrize("graphs", [True, False])
def test_it_trains_and_ends_in_order(node, graphs):
    assert node.run(train_once, cuda_graphs=graphs) == expected_once(RANKS)
    assert node.nccl.endings == ["destroyed"] * RANKS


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


def test_ranks_that_are_given_the_same_card_are_refused(node):
    node.driver.replace("cuDeviceGet", lambda ordinal: ordinal % 2)
    with pytest.raises(RankFault, match="Ranks 0, 2 were given the same GPU"):
        node.run(pytest.fail)
