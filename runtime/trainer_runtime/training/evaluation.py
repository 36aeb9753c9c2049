"""The held-out loss and token accuracy of all the data, and the loss of each of its files."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainer_runtime.data import Corpus, Packing, pack_rows
from trainer_runtime.data.formats.files import DataFile
from trainer_runtime.rank import Rank
from trainer_runtime.training.update import evaluate_means

# Each file is packed into rows of its own, and more files than this are the shards of one data set.
_MOST_FILES = 32


def pack_each_file(corpus: Corpus, expanded_len: int) -> dict[str, Packing]:
    """The rows of each held-out file, by its name. It is empty if there is one file, or too many to list."""
    files = corpus.index["file"]
    parts: dict[tuple[Path, str], list[int]] = {}
    for number in np.unique(files[corpus.index["targets"] > 0]).tolist():
        file = corpus.files[number]
        parts.setdefault((_part_of(file), file.selection.source.text), []).append(number)
    if not 1 < len(parts) <= _MOST_FILES:
        return {}
    return {
        name: pack_rows(replace(corpus, index=corpus.index[np.isin(files, numbers)]), False, expanded_len)
        for name, numbers in zip(_short_names([path for path, _ in parts]), parts.values(), strict=True)
    }


def _part_of(file: DataFile) -> Path:
    """The shards of a data set from the hub, or of a split or subset, count as one file."""
    source = file.selection.source
    if file.hub_name or file.kind == "arrow" or source.subset or source.slices:
        return Path(source.name, source.subset or "")
    return file.path


def rows_to_evaluate(whole: Packing, files: Mapping[str, Packing]) -> int:
    return sum(packing.counts.rows for packing in files.values() or [whole])


def evaluate_files(
    rank: Rank, whole: Packing, files: Mapping[str, Packing], on_rows: Callable[[int], object]
) -> dict[str, float] | None:
    """The `eval_` figures of the whole, and `eval_NAME_loss` for each of `files`. None after a signal."""
    by_file = {}
    for name, packing in (files or {"": whole}).items():
        means = evaluate_means(rank, packing, on_rows)
        if means is None:
            return None
        if not files:
            return {f"eval_{figure}": mean for figure, mean in means.items()}
        by_file[name] = means

    def overall(figure: str) -> float:
        total = math.fsum(by_file[name][figure] * files[name].counts.targets for name in files)
        return total / whole.counts.targets

    return {f"eval_{figure}": overall(figure) for figure in next(iter(by_file.values()))} | {
        f"eval_{name}_loss": means["loss"] for name, means in by_file.items()
    }


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The files' names without their endings or, if those are not all different, as much more as it takes."""
    whole = [os.path.abspath(path) for path in paths]
    relative = [os.path.relpath(path, os.path.commonpath([*map(os.path.dirname, whole)])) for path in whole]
    for names in ([path.stem for path in paths], [os.path.splitext(it)[0] for it in relative], relative):
        if len(set(names)) == len(names):
            return names
    return [f"{name}_{number}" for number, name in enumerate(relative, 1)]
