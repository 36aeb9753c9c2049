"""Walks a folder in the same order on every machine, and tells its data and its splits by their names."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainer_runtime.data.formats.files import DATA_SUFFIXES, RECORD_KINDS, format_suffix
from trainer_runtime.data.formats.sources import DataSource
from trainer_runtime.data.formats.split_names import is_plainly_held_out, names_a_split, respelled
from trainer_runtime.data.formats.splits import CARDS, Splits, declares_files, find_splits, saved_splits
from trainer_runtime.data.formats.streams import open_bytes, unreadable

# What a data set keeps beside its records.
DESCRIPTION = re.compile(
    r"(?i)(.*/)?((readme|licen[cs]e)(\.\w+)?|(config|state|dataset_infos?|dataset_dict)\.json|_success)"
)
# Backups, unfinished downloads, notebooks, and what `datasets`, Excel and Windows keep for themselves.
_NEVER_DATA = re.compile(
    r"(?i).*(~|\.(bak|backup|old|orig|save|swp|tmp|part|partial|crdownload|incomplete|lock|ipynb)\d*)"
    r"|(.*/)?(cache-\w+\.arrow|~\$[^/]*|desktop\.ini|[^/]*:Zone\.Identifier)"
)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key that sorts part-2 before part-10."""
    return [int(run) if number % 2 else run for number, run in enumerate(re.split("([0-9]+)", name))], name


def is_within(path: Path, folders: Sequence[Path]) -> bool:
    return any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders)


def walk(folder: Path, closed: Sequence[Path], visited: set[Path] | None = None) -> Iterator[Path]:
    """Gives the files that are not hidden. It follows links, but enters no folder twice or of `closed`."""
    visited = set() if visited is None else visited
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    try:
        names = sorted(os.listdir(folder), key=natural_order)
    except OSError as error:
        raise unreadable(folder, error) from error
    for path in (folder / name for name in names if not name.startswith(".")):
        if not is_within(path, closed):
            yield from walk(path, closed, visited) if os.path.isdir(path) else [path]


def data_among(names: Sequence[str]) -> list[str]:
    """Which of a folder's files are data: among texts a README or a script too, beside records only .txt."""
    kept = [name for name in names if not _NEVER_DATA.fullmatch(name)]
    undescribed = [name for name in kept if not DESCRIPTION.fullmatch(name)]
    if _has_records(undescribed):
        return [name for name in undescribed if format_suffix(name) in DATA_SUFFIXES]
    return kept


def folder_splits(source: DataSource, folder: Path, data: Sequence[str]) -> Splits | None:
    """The splits of a folder with the files `data`, or None if it is just a folder of files."""
    if (folder / "dataset_dict.json").exists() or all(
        (folder / name).exists() for name in ("state.json", "dataset_info.json")
    ):
        return saved_splits(source, folder)
    cards = {name: _contents(folder / name) for name in CARDS if (folder / name).is_file()}
    # `datasets` knows plain text by .txt alone.
    shown = {
        name if format_suffix(name) in DATA_SUFFIXES else f"{name}.txt": name
        for name in data
        if not DESCRIPTION.fullmatch(name)
    }
    is_declared = bool(source.slices) or source.narrows or declares_files(cards)
    if not shown or not (is_declared or any(map(names_a_split, respelled(list(shown), None)))):
        return None  # without importing `datasets`
    splits = find_splits(source, list(shown), cards)
    placed = set(splits.files_of(splits.files))
    suffixes = set(map(format_suffix, placed))
    strays = [name for name in shown if name not in placed and format_suffix(name) in suffixes]
    if len(strays) > len(placed) and not is_declared:
        if not (_has_records(data) or any(map(is_plainly_held_out, data))):
            return None  # a title such as "Bullet train.txt" names no split
        raise source.mistake(
            f"{shown[min(placed)]} is named as a split, but most files, such as {shown[strays[0]]}, are not. "
            f"Choose the files with ,files=GLOB, add ,split={next(iter(splits.files))} to read that split, "
            f"or name '{folder}/**' for every file."
        )
    return replace(splits, files={split: [shown[it] for it in its] for split, its in splits.files.items()})


def _has_records(names: Sequence[str]) -> bool:
    return any(format_suffix(name) in RECORD_KINDS for name in names)


def _contents(path: Path) -> bytes:
    with open_bytes(path) as (contents, _):
        return contents.read()
