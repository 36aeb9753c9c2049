"""What a run keeps in `--output-dir`. Whatever else lies there is left alone."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_runtime.checkpoints.manifest import (
    DamagedCheckpoint,
    Manifest,
    listed_files,
    looks_like_checkpoint,
    read_manifest,
)
from trainer_runtime.errors import UserError
from trainer_runtime.migrations import runs
from trainer_runtime.system import durable_files
from trainer_runtime.system.json_files import Json, json_file, read_json
from trainer_runtime.system.locks import locked_if_possible
from trainer_runtime.weights.layout import CONFIG_FILE

# Ends the names of our TensorBoard files, which may share their folder with other tools'.
EVENTS_SUFFIX = ".trainer-compiler"
_CHECKPOINT = re.compile(r"checkpoint-(0|[1-9][0-9]*)")
_LOCK_FILE = ".trainer.lock"
# The ranks of a job that was just killed may take a moment to go.
_LOCK_PATIENCE_SECONDS = 5.0


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def final(self) -> Path:
        """The folder of the trained model, which exists only once the run has finished."""
        return self.path / "final"

    @property
    def curves(self) -> Path:
        return self.path / "curves.html"

    @property
    def reference(self) -> Path:
        """Where a DPO run keeps what its starting model made of each answer."""
        return self.path / "dpo_reference.npz"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def final_weights(self) -> Path:
        """Where a run without checkpoints saves its weights if the export fails."""
        return self.path / "final-weights"

    @property
    def _description(self) -> Path:
        return self.path / "trainer_run.json"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoint_steps(self) -> list[int]:
        """The steps of this trainer's checkpoints, newest first. Other tools use the same names."""
        return [step for step in self._numbered_steps() if looks_like_checkpoint(self.checkpoint(step))]

    def manifests(self) -> Iterator[tuple[Path, Manifest]]:
        """Each checkpoint whose manifest can be read, newest first. Their other files are not verified."""
        for folder in map(self.checkpoint, self.checkpoint_steps()):
            with suppress(DamagedCheckpoint):
                yield folder, read_manifest(folder)

    def newest_checkpoint(self) -> Path | None:
        return next((folder for folder, _ in self.manifests()), None)

    def has_results(self) -> bool:
        return self.final.exists() or bool(self.checkpoint_steps())

    def holds_a_run(self) -> bool:
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or self.has_results() or self.final_weights.exists()

    def foreign_paths(self) -> list[Path]:
        """What bears the name of a run's file, in a folder where no run of this trainer has been."""
        if self._stored_description() or self.checkpoint_steps() or looks_like_checkpoint(self.final_weights):
            return []
        return [path for path in self._run_paths() if os.path.lexists(path) and path != self.tensorboard]

    def owns(self, path: Path) -> bool:
        """Whether a run here may replace or delete `path`."""
        return any(path.resolve().is_relative_to(ours.resolve()) for ours in self._run_paths())

    def read_description(self) -> Json:
        """The contents of trainer_run.json or, without it, what the newest checkpoint knows of them."""
        if description := self._stored_description():
            return description
        known = ({"recipe": it.recipe, "remembered": it.remembered} for _, it in self.manifests())
        return next(known, {})

    def describe(self, **entries: Any) -> None:
        """Sets entries of trainer_run.json: the run's `id`, `recipe`, `remembered` and `final`."""
        description = {"format_version": runs.FORMAT_VERSION} | self._stored_description() | entries
        durable_files.replace_file(self._description, json_file(description))

    def remembered(self) -> Json:
        """The settings beside its recipe that a resumed run takes over."""
        return dict(self.read_description().get("remembered", {}))

    def final_record(self) -> Json | None:
        """The `files` of `final/`, the run's last `step`, and the `best` checkpoint that it was made from."""
        return self._stored_description().get("final")

    def run_name(self) -> str:
        return str(self.remembered().get("options", {}).get("run_name") or self.path.absolute().name)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out, and sweeps up what a crash left half written."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(locked_if_possible(self.path / _LOCK_FILE, _LOCK_PATIENCE_SECONDS))
            except TimeoutError:
                raise UserError(
                    f"Another run is writing to {self.path}. Stop it, or choose another folder."
                ) from None
            for leftover in self._leftovers():
                durable_files.remove(leftover)
            yield

    def prune(self, keep: int, spared: Collection[int] = ()) -> list[Path]:
        """Deletes all but the newest checkpoints. Returns the folders that hold what others put in them."""
        old = [self.checkpoint(it) for it in self.checkpoint_steps()[keep:] if keep and it not in spared]
        return [kept for folder in old for kept in self._delete_own(folder, listed_files(folder))]

    def set_aside(self, path: Path, prefix: str) -> Path:
        """Renames what is in the way, and only its owner should delete."""
        aside, number = path.with_name(f"{prefix}-{path.name}"), 1
        while aside.exists():
            number += 1
            aside = path.with_name(f"{prefix}-{number}-{path.name}")
        durable_files.rename(path, aside)
        return aside

    def free_bytes(self, overwriting: bool) -> int:
        """The free disk space, with that of the files that a run deletes as it starts."""
        doomed = [*self._leftovers(), *(self._own_folders() if overwriting else [])]
        freed = sum(file.stat().st_size for path in doomed for file in path.glob("*.safetensors"))
        return shutil.disk_usage(self.nearest_existing()).free + freed

    def nearest_existing(self) -> Path:
        return next(
            path for path in (self.path.absolute(), *self.path.absolute().parents) if os.path.lexists(path)
        )

    def delete_run(self) -> list[Path]:
        """Deletes the files that a run can be shown to have written. Returns where the others now lie."""
        kept = [path for folder, own in self._own_folders().items() for path in self._delete_own(folder, own)]
        for events in self.tensorboard.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"):
            events.unlink()
        with suppress(OSError):  # it is not there, or not empty
            self.tensorboard.rmdir()
        described = bool(self._stored_description())
        for path in filter(os.path.lexists, (self.metrics, self.curves, self.reference, self._description)):
            if described and path.is_file():
                path.unlink()
            else:
                kept.append(self.set_aside(path, "previous"))
        return kept

    def _delete_own(self, folder: Path, own: set[str]) -> list[Path]:
        """Deletes the folder, or if it holds more than the files `own`, renames it and deletes only those."""
        found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
        if folder.is_symlink() or (folder.is_dir() and found <= own):
            durable_files.remove(folder)
            return []
        aside = self.set_aside(folder, "previous")
        for name in found & own:
            (aside / name).unlink()
        return [aside]

    def _own_folders(self) -> dict[Path, set[str]]:
        """The run's folders, each with the names of the files that it wrote there."""
        checkpoints = [*map(self.checkpoint, reversed(self.checkpoint_steps())), self.final_weights]
        exported = (self.final_record() or {}).get("files", ())
        folders = {self.final: set(exported)} | {folder: listed_files(folder) for folder in checkpoints}
        return {folder: own for folder, own in folders.items() if os.path.lexists(folder)}

    def _stored_description(self) -> Json:
        match description := read_json(self._description):
            case {"format_version": int(version)} if version > runs.FORMAT_VERSION:
                raise UserError(
                    f"The run in {self.path} has format {version}, and this trainer reads up to "
                    f"{runs.FORMAT_VERSION}. Build the trainer again with a newer trainer-compiler."
                )
            case {"id": str(), "recipe": dict()}:
                return runs.upgrade(description, self.path)
        return {}

    def _numbered_steps(self) -> list[int]:
        matches = map(_CHECKPOINT.fullmatch, os.listdir(self.path) if self.path.is_dir() else [])
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _leftovers(self) -> list[Path]:
        ours = {"carried", *(path.name for path in self._run_paths())}
        names = {path: path.stem[1:] for path in self.path.glob(f".*{durable_files.UNFINISHED_SUFFIX}")}
        return [path for path, name in names.items() if name in ours or _CHECKPOINT.fullmatch(name)]

    def _run_paths(self) -> list[Path]:
        checkpoints = map(self.checkpoint, reversed(self._numbered_steps()))
        logs = self.metrics, self.curves, self.tensorboard, self._description
        return [self.final, self.final_weights, self.reference, *checkpoints, *logs]


def trained_weights(folder: Path) -> Path:
    """The folder itself or, for a run's output folder, its final model or else its newest checkpoint."""
    output = OutputFolder(folder)
    if (folder / CONFIG_FILE).exists() or not output.read_description():
        return folder
    if not (found := output.final if output.final.exists() else output.newest_checkpoint()):
        raise UserError(f"The run in {folder} has saved no weights yet. Resume it, or name another folder.")
    return found


def weights_name(name: str | os.PathLike[str]) -> str:
    """A model's or an adapter's name as it was typed, with what `trained_weights` adds to it."""
    folder = Path(os.path.expanduser(name))
    return os.fspath(name) if (found := trained_weights(folder)) == folder else os.path.join(name, found.name)
