"""`--gpus auto`, over a stand-in driver that answers as real GPUs do."""

import pytest
from cuda.bindings import driver as cu

from tests.support.fake_cuda import FakeDriver
from trainer_compiler.pipeline import compile_job
from trainer_compiler.spec import bundled_hardware, load_hardware, load_model, make_job, parse_gpus
from trainer_runtime.errors import UserError

# The name, the compute capability, multiprocessors, a block's shared bytes, and the memory.
BUNDLED = {
    "A100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166_912, 85_097_971_712),
    "A100-40GB": ("NVIDIA A100-SXM4-40GB", (8, 0), 108, 166_912, 42_405_855_232),
    "A100-PCIe": ("NVIDIA A100 80GB PCIe", (8, 0), 108, 166_912, 85_097_971_712),
    "A100-PCIe-40GB": ("NVIDIA A100-PCIE-40GB", (8, 0), 108, 166_912, 42_405_855_232),
    "B200": ("NVIDIA B200", (10, 0), 148, 232_448, 191_503_007_744),
    "B300": ("NVIDIA B300 SXM6 AC", (10, 3), 148, 232_448, 287_428_640_768),
    "GB200": ("NVIDIA GB200", (10, 0), 152, 232_448, 197_897_748_480),
    "GH200": ("NVIDIA GH200 480GB", (9, 0), 132, 232_448, 102_005_473_280),
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 232_448, 84_942_979_072),
    "H200": ("NVIDIA H200", (9, 0), 132, 232_448, 150_109_880_320),
    "H100-NVL": ("NVIDIA H100 NVL", (9, 0), 132, 232_448, 99_960_750_080),
    "H100-PCIe": ("NVIDIA H100 PCIe", (9, 0), 114, 232_448, 85_017_493_504),
    "H200-NVL": ("NVIDIA H200 NVL", (9, 0), 132, 232_448, 150_109_880_320),
    "L40S": ("NVIDIA L40S", (8, 9), 142, 101_376, 47_677_177_856),
    "RTX3090": ("NVIDIA GeForce RTX 3090", (8, 6), 82, 101_376, 25_400_000_000),
    "RTX4080": ("NVIDIA GeForce RTX 4080", (8, 9), 76, 101_376, 16_850_000_000),
    "RTX4090": ("NVIDIA GeForce RTX 4090", (8, 9), 128, 101_376, 25_393_692_672),
    "RTX5090": ("NVIDIA GeForce RTX 5090", (12, 0), 170, 101_376, 33_668_988_928),
    "RTXPRO6000": ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), 188, 101_376, 101_971_525_632),
}
A10 = "NVIDIA A10", (8, 6), 72, 101_376, 23_696_375_808


@pytest.fixture
def install(monkeypatch):
    def install(*gpus):
        driver, which = FakeDriver(monkeypatch), cu.CUdevice_attribute

        def attribute(asked, device):
            _, (major, minor), multiprocessors, shared_bytes, _ = gpus[device]
            return {
                which.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: major,
                which.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: minor,
                which.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: multiprocessors,
                which.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: shared_bytes,
            }[asked]

        driver.count = len(gpus)
        driver.replace("cuDeviceGetAttribute", attribute)
        driver.replace("cuDeviceGetName", lambda _, device: gpus[device][0].encode() + b"\0 ")
        driver.replace("cuDeviceTotalMem", lambda device: gpus[device][4])

    return install


@pytest.mark.parametrize("name", [card.name for card in bundled_hardware() if not card.is_cpu])
def test_a_bundled_gpu_is_recognised(install, capsys, name):
    install(*[BUNDLED[name]] * 2)
    assert parse_gpus("auto") == (2, load_hardware(name))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("gpu", "name", "architecture", "nearest"),
    [
        (A10, "A10", "sm_86", "RTX3090"),
        (("NVIDIA H800 PCIe", (9, 0), 114, 232_448, 85_000_000_000), "H800-PCIe", "sm_90a", "H100-PCIe"),
        (("NVIDIA A30", (8, 0), 56, 166_912, 25_000_000_000), "A30", "sm_80", "A100-PCIe-40GB"),
        (("NVIDIA H20", (9, 0), 78, 232_448, 150_000_000_000), "H20", "sm_90a", "H200"),
        (("NVIDIA H200 MIG 1g.18gb", (9, 0), 16, 232_448, 17 * 10**9), "H200-MIG-1g.18gb", "sm_90a", "H200"),
        (("NVIDIA L40", (8, 9), 142, 101_376, 47_677_177_856), "L40", "sm_89", "L40S"),
        (("NVIDIA GB10", (12, 1), 48, 101_376, 128 * 10**9), "GB10", "sm_121", "RTXPRO6000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_gpu_has_its_own_limits_and_estimated_rates(
    install, capsys, gpu, name, architecture, nearest
):
    install(gpu)
    card, model = parse_gpus("auto")[1], load_hardware(nearest)
    assert (card.name, card.architecture) == (name, architecture)
    assert (card.multiprocessors, card.shared_bytes, card.memory_bytes) == gpu[2:]
    assert not any(rate.measured for rate in (*card.rates.values(), *card.kernel_rates.values()))
    per_multiprocessor = model.rates["matmul"].value / model.multiprocessors
    assert card.rates["matmul"].value == pytest.approx(per_multiprocessor * gpu[2])
    assert card.rates["host_link"].value == model.rates["host_link"].value
    assert f"estimates its speed from the {nearest}'s" in capsys.readouterr().err
    assert parse_gpus(card.gpus_flag(16)) == (16, card)


@pytest.mark.parametrize("name", [name for name in BUNDLED if "PCIe" in name or "NVL" in name])
def test_a_board_without_nvlink_is_not_given_its_rates(install, name):
    install(BUNDLED[name])
    assert parse_gpus("auto")[1].rates["collective"].value <= 64e9  # PCIe 5.0's limit


def test_a_spec_that_is_like_another_inherits_estimates_in_proportion(tmp_path):
    (path := tmp_path / "mine.toml").write_text('like = "h200"\nrates.matmul = { measured = 352.5e12 }')
    ours, h200 = load_hardware(str(path)), load_hardware("H200")
    assert (ours.name, ours.memory_bytes) == ("mine", h200.memory_bytes)
    assert [name for name, rate in (ours.rates | ours.kernel_rates).items() if rate.measured] == ["matmul"]
    assert {key: 2 * it.value for key, it in ours.kernel_rates.items()} == pytest.approx(
        {key: it.value for key, it in h200.kernel_rates.items()}
    )
    path.write_text('like = "h300"')
    with pytest.raises(UserError, match=r"mine\.toml: like = 'h300'.*h200"):
        load_hardware(str(path))


def test_a_job_is_planned_for_a_gpu_that_is_not_bundled(install):
    install(A10, A10)
    job = compile_job(make_job(load_model("qwen3-0.6b"), layers=1, seq_len=256)).program.job
    assert (job.ranks, job.card, job.architecture) == (2, "A10", "sm_86")


def test_the_smallest_of_one_architectures_gpus_sets_the_limits(install):
    install(BUNDLED["A100"], BUNDLED["A100-40GB"])
    assert parse_gpus("auto") == (2, load_hardware("A100-40GB"))


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ([A10, BUNDLED["H100"]], r"different architectures \(NVIDIA A10, NVIDIA H100.*CUDA_VISIBLE_DEVICES"),
        ([("Tesla T4", (7, 5), 40, 65_536, 15_828_320_256)], "Tesla T4 is older than sm_80.*--gpus cpu"),
    ],
)
def test_gpus_that_cannot_train_are_refused(install, gpus, message):
    install(*gpus)
    with pytest.raises(UserError, match=message):
        parse_gpus("auto")
