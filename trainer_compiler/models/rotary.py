"""A model's RoPE frequencies.

They are rounded to float32 where transformers rounds them, because the last bit shows at long positions.
"""

from __future__ import annotations

import math

import numpy as np

from trainer_compiler.ops.rope import RopeTable
from trainer_compiler.spec import ModelSpec
from trainer_compiler.spec.rope_scaling import LinearScaling, Llama3Scaling, YarnScaling
from trainer_compiler.spec.tower import TowerSpec


def rope_table(spec: ModelSpec, tower: TowerSpec | None = None) -> RopeTable:
    """The language model's RoPE. With a tower it is M-RoPE: time, row and column take turns at the pairs."""
    scaling, frequencies = spec.rope_scaling, rope_frequencies(spec)
    scale = scaling.attention_factor if isinstance(scaling, YarnScaling) else 1.0
    if tower is None:
        return RopeTable(frequencies, scale)
    turns = (divmod(pair, 3) for pair in range(len(frequencies)))
    return RopeTable(frequencies, scale, tuple(axis * (n < tower.mrope_section[axis]) for n, axis in turns))


def patch_rope_table(tower: TowerSpec) -> RopeTable:
    """The tower's RoPE. Half of a head's pairs turn by a patch's row, and then the rest by its column."""
    frequencies = tuple(map(float, 1 / _periods(tower.rope_theta, tower.head_dim // 2)))
    return RopeTable(2 * frequencies, axes=tuple(axis for axis in (0, 1) for _ in frequencies))


def rope_frequencies(spec: ModelSpec) -> tuple[float, ...]:
    periods = _periods(spec.rope_theta, spec.rotary_dim)
    frequencies = 1 / periods
    match scaling := spec.rope_scaling:
        case LinearScaling():
            frequencies = frequencies / scaling.factor
        case Llama3Scaling():
            kept = _kept_by_llama3(scaling, frequencies)
            frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
        case YarnScaling():
            kept = _kept_by_yarn(scaling, spec.rope_theta, spec.rotary_dim)
            frequencies = (1 - kept) * (1 / (scaling.factor * periods)) + kept * frequencies
    return tuple(map(float, frequencies))


def _periods(theta: float, rotary_dim: int) -> np.ndarray:
    """For each pair of dimensions, the positions that turn it by one radian."""
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    periods: np.ndarray = (theta ** exponents.astype(np.float64)).astype(np.float32)
    return periods


def _kept_by_llama3(scaling: Llama3Scaling, frequencies: np.ndarray) -> np.ndarray:
    """The share of each frequency that is not slowed. It grows with the turns in the original length."""
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return np.clip(kept, 0, 1)


def _kept_by_yarn(scaling: YarnScaling, theta: float, rotary_dim: int) -> np.ndarray:
    """The share of each frequency that is not slowed. It falls evenly from one pair to the next."""

    def pair_that_turns(times: float) -> float:
        period = scaling.original_max_position_embeddings / (times * 2 * math.pi)
        return rotary_dim / 2 * math.log(period, theta)

    first, last = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    pairs = np.arange(rotary_dim // 2, dtype=np.float32)
    return 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
