"""`--host-memory auto`, and taking memory without exhausting the machine."""

import pytest

from trainer_runtime.devices import host_memory
from trainer_runtime.devices.host_memory import TOUCH_BYTES, huge_pages, spare_host_memory, touch_pages

GB = 10**9


def machine(root, free, files=None):
    for name, text in ({"proc/meminfo": f"MemAvailable: {free // 1024} kB\n"} | (files or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(("free", "ranks", "each"), [(2000, 8, 160), (130, 1, 80), (16, 1, 8), (16, 8, 0)])
def test_the_ranks_together_leave_the_machine_room(tmp_path, free, ranks, each):
    assert spare_host_memory(ranks, machine(tmp_path, free * GB)) == each * GB


def test_the_choice_stands_while_free_memory_moves(tmp_path):
    assert len({spare_host_memory(8, machine(tmp_path, free * GB)) for free in (1800, 1900, 2050)}) == 1


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current"),
        ("0::/job/step", "job/step", "memory.high", "memory.current"),
        ("5:cpu:/\n4:memory:/slurm/job", "memory/slurm", "memory.limit_in_bytes", "memory.usage_in_bytes"),
        ("4:memory:/docker/unseen", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_control_group_limits_it(tmp_path, membership, folder, limit, usage):
    files = {f"sys/fs/cgroup/{folder}/{limit}": 100 * GB, f"sys/fs/cgroup/{folder}/{usage}": 20 * GB}
    root = machine(tmp_path, 2000 * GB, files | {"proc/self/cgroup": membership})
    assert spare_host_memory(2, root) == 24 * GB


def test_a_job_on_one_gpu_leaves_the_others_their_share(tmp_path):
    gpus = {f"proc/driver/nvidia/gpus/{number}/information": "" for number in range(8)}
    assert spare_host_memory(1, machine(tmp_path, 2000 * GB, gpus)) == 160 * GB


def test_touching_stops_when_others_take_the_memory_meanwhile(monkeypatch):
    free = iter([100 * GB])
    monkeypatch.setattr(host_memory, "free_host_bytes", lambda: next(free, 1000))
    with pytest.raises(OSError, match="would be left"):
        touch_pages(huge_pages(2 * TOUCH_BYTES))
