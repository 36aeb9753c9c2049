"""A card's limits, and the rates that the cost model uses."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainer_compiler.assets import HARDWARE_SPECS
from trainer_compiler.spec.table import Table
from trainer_runtime.errors import UserError

# Bytes a second, but for `matmul`, which is in FLOP/s, and `launches`, in kernels a second.
RATES = ("matmul", "memory", "collective", "network", "host_link", "node_host", "launches")
MOST_RANKS = 65536


@dataclass(frozen=True)
class Rate:
    value: float
    measured: bool


@dataclass(frozen=True)
class HardwareSpec:
    name: str
    architecture: str  # as nvcc names it, or "cpu"
    multiprocessors: int
    shared_bytes: int
    memory_bytes: int
    reserve_bytes: int  # left out of the default budget, for the driver, NCCL and cuBLASLt
    gpus_per_node: int
    peak_flops: float
    rates: Mapping[str, Rate]
    kernel_rates: Mapping[str, Rate]  # FLOP/s by "operator.tier", where it is not `matmul`

    @property
    def is_cpu(self) -> bool:
        return self.architecture == "cpu"


def bundled_hardware() -> list[HardwareSpec]:
    return [_read(path) for path in sorted(HARDWARE_SPECS.glob("*.toml"))]


def load_hardware(name: str) -> HardwareSpec:
    if name.lower().endswith(".toml"):
        return _read(Path(os.path.expanduser(name)))
    cards = bundled_hardware()
    for card in cards:
        if card.name.lower() == name.lower():
            return card
    names = ", ".join(card.name for card in cards)
    raise UserError(f"There is no card called {name!r}. Use one of {names}, or a spec file: 8xmy-card.toml.")


def parse_gpus(text: str) -> tuple[int, HardwareSpec]:
    """The rank count and the card of `NxCARD`, `CARD` or `auto`."""
    if text.lower() == "auto":
        return _detect()
    counted = re.fullmatch(r"(-?\d+)\s*[xX]\s*(.+)", text.strip())
    ranks, card = (int(counted[1]), counted[2]) if counted else (1, text.strip())
    if not 0 < ranks <= MOST_RANKS:
        raise UserError(f"--gpus {text} needs a count from 1 to {MOST_RANKS:,}, as in 8xB200.")
    return ranks, load_hardware(card)


def _read(path: Path) -> HardwareSpec:
    table = Table.from_toml(path)
    architecture = table.text("architecture")
    if not re.fullmatch(r"cpu|sm_([89]\d|1\d\d)a?", architecture):
        table.refuse(f'architecture must be "sm_80" or later, as nvcc names it, not {architecture!r}.')
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = table.count("memory_bytes", host_memory if architecture == "cpu" else None, most=2**50)
    rates, kernel_rates = table.table("rates"), table.table("kernel_rates", {})
    spec = HardwareSpec(
        name=table.text("name", path.stem),
        architecture=architecture,
        multiprocessors=table.count("multiprocessors"),
        shared_bytes=table.count("shared_bytes"),
        memory_bytes=memory,
        reserve_bytes=table.count("reserve_bytes", memory // 2, most=memory - 1),
        gpus_per_node=table.count("gpus_per_node", 8),
        peak_flops=table.number("peak_flops"),
        rates={key: _rate(rates.table(key)) for key in RATES},
        kernel_rates={key: _rate(kernel_rates.table(key)) for key in kernel_rates.values},
    )
    table.refuse_unknown_keys()
    rates.refuse_unknown_keys()
    return spec


def _rate(table: Table) -> Rate:
    if set(table.values) not in ({"measured"}, {"estimated"}):
        table.refuse("give a rate as { measured = 1e12 } or { estimated = 1e12 }.")
    (source,) = table.values
    return Rate(table.number(source), source == "measured")


def _detect() -> tuple[int, HardwareSpec]:
    names = _gpu_names()
    if not names:
        print("No NVIDIA GPU was found, so this build is for the CPU.", file=sys.stderr)
        return 1, load_hardware("cpu")
    cards = bundled_hardware()
    matches = [card for card in cards if all(re.search(rf"\b{card.name}\b", name) for name in names)]
    if not matches:
        raise UserError(
            f"This machine has {', '.join(sorted(set(names)))}, which no bundled spec describes. Copy a file "
            f"from {HARDWARE_SPECS}, adapt it, and pass --gpus {len(names)}xmy-card.toml; or pass --gpus cpu."
        )
    return len(names), matches[0]


def _gpu_names() -> list[str]:
    """The cards that CUDA would use. A card without a working driver is an error, not an absence."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError):
        return []
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return []
    if status != driver.CUresult.CUDA_SUCCESS:
        raise UserError(f"The NVIDIA driver does not start ({status.name}). Repair it, or pass --gpus cpu.")
    devices = (driver.cuDeviceGet(index)[1] for index in range(driver.cuDeviceGetCount()[1]))
    return [driver.cuDeviceGetName(256, device)[1].split(b"\0")[0].decode() for device in devices]
