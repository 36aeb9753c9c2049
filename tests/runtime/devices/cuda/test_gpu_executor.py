"""The GPU executor's own logic, and what it refuses, against a fake driver."""

import time
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pytest

from tests.support.toy_program import expected_once, toy_package, toy_program, train_once
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting, RankFault, host
from trainer_runtime.tensor import Tensor

cu = pytest.importorskip("cuda.bindings.driver")
SHARING = Hosting(threads=True, share_gpu=True)


@pytest.fixture
def driver(monkeypatch):
    from tests.support.fake_cuda import FakeDriver

    return FakeDriver(monkeypatch)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    built = toy_package(folder, 1)

    def for_ranks(ranks, **job):
        program = toy_program(ranks)
        return folder, replace(
            program,
            kernels=built.kernels,
            job=replace(built.job, ranks=ranks, seq_len=program.job.seq_len, **job),
        )

    return for_ranks


@pytest.mark.parametrize(("ranks", "graphs"), [(1, True), (1, False), (3, True)])
def test_it_trains_and_then_frees_everything(driver, package, ranks, graphs):
    def worker(rank):
        return [train_once(rank) for _ in range(3)]

    results = host(*package(ranks), worker, hosting=replace(SHARING, cuda_graphs=graphs))
    assert results == [[result] * 3 for result in expected_once(ranks)]
    assert not driver.allocations


def test_nothing_is_allocated_or_loaded_after_start_up(driver, package):
    def worker(rank):
        for name in (
            "cuMemAlloc",
            "cuMemHostRegister",
            "cuModuleLoadData",
            "cuEventCreate",
            "cuGraphInstantiate",
        ):
            driver.replace(name, lambda *_: cu.CUresult.CUDA_ERROR_NOT_PERMITTED)
        return train_once(rank)

    assert host(*package(1), worker) == expected_once(1)


def test_writes_are_cut_into_blocks_and_rows(driver, package, monkeypatch):
    monkeypatch.setattr("trainer_runtime.devices.cuda.staging.BLOCK_BYTES", 512)
    folder, program = package(1)
    tensor = Tensor("device", 4096, "i32", (3, 300), 307)
    values = np.arange(900, dtype=np.int32).reshape(3, 300)

    def worker(rank):
        rank.write(tensor, values)
        return rank.read(replace(tensor, shape=(3, 307)))

    (result,) = host(folder, replace(program, arena_bytes={"device": 8192, "host": 256}), worker)
    np.testing.assert_array_equal(result, np.pad(values, ((0, 0), (0, 7))))


@pytest.mark.parametrize("sizes", [(3, 1), (1, 128, 128, 128, 128, 1), (700, 5, 300)])
def test_nothing_overwrites_a_fetch_in_the_ring(driver, package, monkeypatch, sizes):
    monkeypatch.setattr("trainer_runtime.devices.cuda.staging.BLOCK_BYTES", 512)
    folder, program = package(1)
    whole, values = Tensor("device", 4096, "i32", (1024,), 1024), np.arange(1024, dtype=np.int32)
    spans = list(pairwise([0, *accumulate(sizes)]))

    def worker(rank):
        rank.write(whole, values)
        fetched = [rank.fetch(whole.columns(*span)) for span in spans]
        rank.write(whole, -values)
        rank.read(rank.program.ports.rank)
        return fetched

    (results,) = host(folder, replace(program, arena_bytes={"device": 8192, "host": 256}), worker)
    assert [result.tolist() for result in results] == [list(range(*span)) for span in spans]


def test_threads_fill_both_arenas_through_a_ring_that_comes_round(driver, package, monkeypatch):
    monkeypatch.setattr("trainer_runtime.devices.cuda.staging.BLOCK_BYTES", 512)
    folder, program = package(1)
    rng, values = np.random.default_rng(0), np.arange(8192, dtype=np.int32)
    wholes = [Tensor(arena, 4096, "i32", values.shape, values.size) for arena in ("device", "host")]
    edges = [0, *np.cumsum(rng.choice([1, 70, 128], 100)).tolist()]

    def put(start, delay, out):
        time.sleep(delay)
        out[...] = values[start : start + out.size]

    def worker(rank):
        rank.fill(
            (whole.columns(start, stop), partial(put, start, rng.choice([0, 0.002])))
            for whole in wholes
            for start, stop in pairwise(edges)
        )
        return [rank.read(whole.columns(0, edges[-1])).tolist() for whole in wholes]

    (results,) = host(folder, replace(program, arena_bytes={"device": 40960, "host": 40960}), worker)
    assert results == [list(range(edges[-1]))] * 2


def test_a_small_fetch_does_not_wait(driver, package):
    waits = []

    def worker(rank):
        driver.replace("cuEventQuery", waits.append)
        rank.fetch(rank.program.ports.outcome)
        rank.read(rank.program.ports.rank)
        return len(waits)

    assert host(*package(1), worker) == [1]


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"version": 12080}, r"supports CUDA 12\.8.*driver 580"),
        ({"count": 0}, "No GPU is visible"),
        ({"capability": (10, 0)}, r"built for a GPU \(sm_90a\).*NVIDIA Fake \(sm_100\).*--gpus auto"),
        ({"free": 100}, "of its 2.00 GB is free.*nvidia-smi"),
    ],
)
def test_an_unfit_machine_is_refused_before_the_worker_starts(driver, package, machine, message):
    vars(driver).update(machine)
    with pytest.raises(UserError, match=message):
        host(*package(1), pytest.fail)


@pytest.mark.parametrize(("capability", "runs"), [((8, 0), True), ((8, 9), True), ((9, 0), False)])
def test_a_cubin_runs_on_later_gpus_of_its_generation(driver, package, capability, runs):
    driver.capability = capability
    if runs:
        assert host(*package(1, architecture="sm_80"), train_once) == expected_once(1)
    else:
        with pytest.raises(UserError, match="built for"):
            host(*package(1, architecture="sm_80"), train_once)


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("cuInit", "SYSTEM_NOT_READY", "nvidia-fabricmanager"),
        ("cuDevicePrimaryCtxRetain", "DEVICE_UNAVAILABLE", "exclusive mode"),
        ("cuGraphUpload", "OUT_OF_MEMORY", "smaller --memory-budget"),
        ("cuMemHostRegister", "OUT_OF_MEMORY", r"MEMORY\). Free some, or build with a smaller --host-memory"),
    ],
)
def test_a_failure_of_the_machine_comes_with_its_remedy(driver, package, function, status, message):
    driver.replace(function, lambda *_: getattr(cu.CUresult, f"CUDA_ERROR_{status}"))
    with pytest.raises(UserError, match=message):
        host(*package(1), pytest.fail)


def test_a_missing_driver_is_named(driver, package):
    def absent():
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    driver.replace("cuDriverGetVersion", absent)
    with pytest.raises(UserError, match=r"No NVIDIA driver.*--gpus cpu"):
        host(*package(1), train_once)


@pytest.mark.parametrize("threads", [True, False])
def test_too_few_gpus_are_refused(driver, package, threads):
    driver.count = 2
    with pytest.raises(UserError, match="needs 3 GPUs on this machine and 2 can be seen"):
        host(*package(3), train_once, hosting=Hosting(threads=threads))


def test_memory_that_the_driver_can_reclaim_is_used(driver, package):
    driver.free, driver.reclaimable = 100, 10**9
    assert host(*package(1), train_once) == expected_once(1)


@pytest.mark.parametrize(
    ("shape", "pitch"), [((3000,), 3000), ((9, 300), 300), ((9, 300), 333), ((40, 8), 64)]
)
def test_host_memory_is_pinned_in_pieces_that_no_copy_crosses(driver, package, monkeypatch, shape, pitch):
    monkeypatch.setattr("trainer_runtime.devices.cuda.staging.BLOCK_BYTES", 2048)
    monkeypatch.setattr("trainer_runtime.devices.cuda.gpu.PINNED_PIECE_BYTES", 4096, raising=False)
    driver.most_pinned_at_once = 4096
    folder, program = package(1)
    near, far = (Tensor("device", offset, "i32", shape, shape[-1]) for offset in (1 << 14, 2 << 14))
    offloaded, values = Tensor("host", 256, "i32", shape, pitch), np.arange(near.size, dtype=np.int32)

    def worker(rank):
        rank.write(near, values.reshape(shape))
        rank.copy(near, offloaded)
        rank.copy(offloaded, far)
        return rank.read(far), rank.read(offloaded)

    (results,) = host(folder, replace(program, arena_bytes={"device": 3 << 14, "host": 1 << 14}), worker)
    assert [it.reshape(-1).tolist() for it in results] == [values.tolist()] * 2
    assert not driver.allocations


def test_pinned_memory_is_judged_for_the_whole_node(driver, package, monkeypatch):
    monkeypatch.setattr("trainer_runtime.devices.host_memory.free_host_bytes", lambda: 5 * 10**9)
    folder, program = package(3)
    program = replace(program, arena_bytes=program.arena_bytes | {"host": 2 * 10**9})
    with pytest.raises(UserError, match=r"needs 6\.00 GB of host memory and 5\.00 GB is free.*--host-memory"):
        host(folder, program, train_once, hosting=SHARING)


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:999])]
)
def test_a_missing_or_truncated_cubin_is_named(driver, tmp_path, damage):
    program = toy_package(tmp_path, 1)
    damage(tmp_path / "kernels" / "toy_total.cubin")
    with pytest.raises(UserError, match=r"toy_total\.cubin.*Build the package again"):
        host(tmp_path, program, train_once)


def test_an_error_on_the_gpu_after_the_last_read_still_fails_the_run(driver, package):
    def worker(rank):
        rank.run("micro_step")
        driver.replace("cuEventQuery", lambda _: cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)

    with pytest.raises(UserError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        host(*package(1), worker)


def test_a_gpu_that_hangs_ends_the_run(driver, package):
    def worker(rank):
        driver.replace("cuEventQuery", lambda _: cu.CUresult.CUDA_ERROR_NOT_READY)
        train_once(rank)

    with pytest.raises(RankFault, match="Rank 0 stalled on the device for 1 s"):
        host(*package(1), worker, hosting=Hosting(timeout=1))
