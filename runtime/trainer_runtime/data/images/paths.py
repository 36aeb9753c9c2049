"""Finds the file that a record names as its image."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

from trainer_runtime.data.formats.files import DataFile
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.system.terminal_text import printable

_LONGEST_SHOWN = 300


@dataclass(frozen=True)
class ImageFolders:
    """The folders to which the paths of one data file are relative, in the order in which they are tried."""

    folders: tuple[Path, ...]
    data_set: str | None = None  # its id, if it is from the hub
    top: Path | None = None  # that data set's folder

    @classmethod
    def of(cls, file: DataFile, working: Sequence[Path]) -> Self:
        path = file.path.absolute()
        if not file.hub_name:
            return cls(tuple(dict.fromkeys([path.parent, *working])))
        data_set = file.selection.source.name
        top = path.parents[file.hub_name.removeprefix(f"{data_set}/").count("/")]
        return cls(tuple(dict.fromkeys([path.parent, top, *working])), data_set, top)

    def find(self, name: str) -> Path:
        """Finds an image's file. It must be regular, since reading a pipe or a device might never end."""
        portable = name.strip().replace("\\", "/")
        # macOS stores an accent apart from its letter.
        spellings = dict.fromkeys([name, *(unicodedata.normalize(it, portable) for it in ("NFC", "NFD"))])
        for folder, spelling in product(self.folders, spellings):
            if self._may_read(folder, spelling) and os.path.isfile(path := folder / spelling):
                return path
        shown = printable(name[:_LONGEST_SHOWN])
        if not self._may_read(self.folders[0], portable):
            raise BadRecord(
                "an image's path leads out of its data set on the hub",
                f"It is {shown}. If you trust the data set, download it and name its folder.",
            )
        where = "" if os.path.isabs(name) else f" in {' or '.join(map(str, self.folders))}"
        remedy = "Correct the path"
        if self.top:  # a snapshot is named for its commit
            command = f"hf download {self.data_set} --repo-type dataset --revision {self.top.name}"
            remedy = f"If the data set holds it, run `{command}`"
        raise BadRecord("an image is missing", f"There is no file {shown}{printable(where)}. {remedy}.")

    def _may_read(self, folder: Path, name: str) -> bool:
        """Keeps a stranger's data set from naming this machine's private pictures."""
        if self.top is None:
            return True
        limit = self.top if folder.is_relative_to(self.top) else folder
        return not os.path.isabs(name) and Path(os.path.normpath(folder / name)).is_relative_to(limit)
