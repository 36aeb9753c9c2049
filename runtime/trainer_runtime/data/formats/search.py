"""Finds the files that `--data` names, here or on the hub, in an order that is the same on every machine."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainer_runtime.data.formats import folders
from trainer_runtime.data.formats.files import DataFile, ForeignFile, Selection, identify
from trainer_runtime.data.formats.hub_data import HubDataSet, is_hub_id
from trainer_runtime.data.formats.shards import reached_shards
from trainer_runtime.data.formats.sources import DataSource, SplitSlice, local_matches
from trainer_runtime.errors import UserError
from trainer_runtime.system.progress import ProgressBar
from trainer_runtime.system.terminal_text import counted, listed, printable

_MOST_NAMED = 8


@dataclass
class FileSearch:
    """Gathers the files of sources, and remarks on what was chosen and what was passed over."""

    legacy_encoding: str | None
    closed: Sequence[Path]  # resolved folders into which no folder or glob leads
    commits: dict[str, str]  # by `DataSource.hub_reference`; it gains those of the data sets that are found
    held_out: bool
    streamed: int | None  # the most records of a `stream=true` source
    files: list[DataFile] = field(default_factory=list)
    _passed_over: list[Path] = field(default_factory=list)
    _texts_among_records: list[Path] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    def add(self, source: DataSource) -> None:
        slices = source.slices or (SplitSlice(),)
        most_records = self.streamed if source.stream else None
        if paths := self._matches(source.name):
            if source.revision:
                raise source.mistake("a local path has no revision. Remove that, or rename the path.")
            for its_slice in slices:
                self._add_local(Selection(source, its_slice), paths, most_records)
        elif is_hub_id(source.name):
            data_set = HubDataSet(source, self.commits.get(source.hub_reference))
            self.commits[source.hub_reference] = data_set.commit
            for its_slice in slices:
                self._add_from_hub(Selection(source, its_slice, data_set.commit), data_set, most_records)
        else:
            raise UserError(
                printable(f"No file matches {source.name!r}. ")
                + "Name a file, a folder, a glob, or a hub id such as trl-lib/Capybara."
            )

    def remarks(self) -> list[str]:
        read = {file.path for file in self.files}
        causes = {
            "passed over in a folder, as not data or in no split": [
                path for path in self._passed_over if path not in read
            ],
            "read as plain text, beside a folder's records": self._texts_among_records,
            "read as plain text, as .txt says; to read JSON records, end the name in .jsonl": [
                file.path for file in self.files if file.starts_as_json
            ],
        }
        lists = [_remark(list(dict.fromkeys(paths)), cause) for cause, paths in causes.items() if paths]
        return [printable(remark) for remark in [*lists, *dict.fromkeys(self._notes)]]

    def _matches(self, name: str) -> list[Path]:
        matches = [Path(match) for match in sorted(local_matches(name), key=folders.natural_order)]
        if not (os.path.lexists(name) or os.path.lexists(os.path.expanduser(name))):  # a glob
            return [path for path in matches if not folders.is_within(path, self.closed)]
        if Path(os.path.realpath(matches[0])) in self.closed:
            raise UserError(printable(f"{name} is the output folder, not data. Choose another --output-dir."))
        return matches

    def _add_local(self, selection: Selection, paths: Sequence[Path], most_records: int | None) -> None:
        source = selection.source
        found: dict[str, DataFile] = {}  # `**` matches a folder and also what is in it
        is_plain = selection.slice.split in ("", "train", "all") and not source.narrows
        for path in paths:
            if path.is_dir():
                whole = is_plain and "**" in source.name
                with ProgressBar(printable(f"Looking through {path}")):
                    found |= {str(file.path): file for file in self._in_folder(path, selection, whole)}
            elif is_plain:
                found[str(path)] = identify(path, selection, self.legacy_encoding)
            else:
                raise source.mistake("a file has no subsets, folders or files, and its only split is train.")
        if not found:
            raise source.mistake("it holds no text, JSON, CSV, Parquet or Arrow file. Name one that does.")
        if most_records is None:
            self.files += found.values()
        else:
            self.files += reached_shards(
                selection, list(found), lambda its: [found[it] for it in its], most_records
            )

    def _in_folder(self, folder: Path, selection: Selection, whole: bool) -> list[DataFile]:
        """A folder's data files: those of the selection's split, unless the `whole` folder is wanted."""
        source = selection.source
        walked = folders.walk(folder, [it for it in self.closed if it not in folder.resolve().parents])
        names = [path.relative_to(folder).as_posix() for path in walked]
        chosen = folders.data_among(names)
        if not whole and (splits := folders.folder_splits(source, folder, chosen)):
            taken = splits.choose(selection.slice.split, self.held_out)
            chosen, in_splits = splits.files_of(taken), set(splits.files_of(splits.files))
            # Other splits and subsets are left out on purpose, and need no remark.
            names = [*chosen, *(it for it in names if it not in in_splits and not source.narrows)]
            if len(splits.files) > 1:
                self._notes.append(f"{folder}: split {'+'.join(taken)}, of {', '.join(splits.files)}")
        files = []
        for name in chosen:
            with suppress(ForeignFile):
                files.append(identify(folder / name, selection, self.legacy_encoding))
        self._passed_over += [folder / name for name in names if not folders.DESCRIPTION.fullmatch(name)]
        if len(texts := [file.path for file in files if file.kind == "text"]) < len(files):
            self._texts_among_records += texts
        return files

    def _add_from_hub(self, selection: Selection, data_set: HubDataSet, most_records: int | None) -> None:
        def fetch(names: Sequence[str]) -> list[DataFile]:
            paths = zip(names, data_set.fetch(names), strict=True)
            return [
                identify(path, selection, self.legacy_encoding, f"{repository}/{it}") for it, path in paths
            ]

        repository, splits = selection.source.name, data_set.splits
        taken = splits.choose(selection.slice.split, self.held_out)
        names = splits.files_of(taken)
        counts = [splits.counts.get(split, 0) for split in taken]
        count_rows = data_set.count_rows if all(name.endswith(".parquet") for name in names) else None
        total = sum(counts) if all(counts) else None
        self.files += reached_shards(selection, names, fetch, most_records, total, count_rows)
        self._notes.append(f"{repository}: split {'+'.join(taken)} at commit {data_set.commit}")


def _remark(paths: Sequence[Path], cause: str) -> str:
    return f"{counted(len(paths), 'file')} {cause}: {listed(paths, _MOST_NAMED)}"
