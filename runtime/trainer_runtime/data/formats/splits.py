"""Asks `datasets` which of a data set's files hold each split."""

import glob
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainer_runtime.data.formats.sources import DataSource
from trainer_runtime.data.formats.split_names import is_plainly_held_out, respelled
from trainer_runtime.system.text_encoding import decode_text

_README = "README.md"
CARDS = (_README, ".huggingface.yaml")
_HELD_OUT = ("test", "validation")


@dataclass(frozen=True)
class Splits:
    source: DataSource
    files: dict[str, list[str]]  # by split, relative to the data set's root
    counts: dict[str, int] = field(default_factory=dict)  # of records, where the card gives them
    goes_by_names: bool = False  # since no card or choice says which files belong to a split

    def files_of(self, splits: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(name for split in splits for name in self.files[split]))

    def choose(self, split: str, held_out: bool) -> list[str]:
        """The splits that a name stands for. No name means train, or held-out data's usual split."""
        if split == "all" and split not in self.files:
            return list(self.files)
        if not split and held_out and len(self.files) == 1:
            return list(self.files)
        wanted = [split] if split else _HELD_OUT if held_out else ["train"]
        if found := [it for it in wanted if it in self.files]:
            if found[0] == "train" and self.goes_by_names:
                self._refuse_held_out_files(self.files["train"])
            return found[:1]
        remedy = f"choose one, as in split={list(self.files)[-1 if held_out else 0]}"
        if wanted == ["train"] and self.files.keys() <= set(_HELD_OUT):
            remedy = "choose the files to train on with files=GLOB"
        raise self.source.mistake(
            f"there is no split {' or '.join(map(repr, wanted))}. It has {', '.join(self.files)}: {remedy}."
        )

    def _refuse_held_out_files(self, names: Sequence[str]) -> None:
        """Refuses a split such as training_data/, whose folder's name has outweighed those of its files."""
        held_out = list(filter(is_plainly_held_out, names))
        if 0 < len(held_out) < len(names):
            raise self.source.mistake(
                f"{held_out[0]} is named as held-out data, and lies among the training data. "
                "Choose the files with data_dir=FOLDER or files=GLOB."
            )


def declares_files(cards: Mapping[str, bytes]) -> bool:
    return any(b"data_files:" in card or b"config_name:" in card for card in cards.values())


def find_splits(source: DataSource, names: Sequence[str], cards: Mapping[str, bytes]) -> Splits:
    """Sorts the files of these `names` as `datasets.load_dataset` would. `cards` are its CARDS, by name.

    `datasets` needs only names and cards for that, so it is shown a folder of empty files. Then nothing is
    downloaded or opened, and a folder, the hub and the hub's cache give one result.
    """
    import datasets  # slow to import
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    if source.narrows and not source.subset:
        cards = {}  # the source chooses its files itself
    goes_by_names = not (source.subset or source.files or declares_files(cards))
    shown = respelled(names, source.data_dir) if goes_by_names else names
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve() / "outline"
        root.mkdir()
        for name in shown:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        for pattern in source.files:  # `datasets` passes over a glob that matches nothing
            if not glob.glob(pattern, root_dir=root / (source.data_dir or ""), recursive=True):
                raise source.mistake(f"none of its files matches {pattern!r}. Correct that, or remove it.")
        places = {str(root / name): place for place, name in enumerate(shown)}
        try:
            for name, card in cards.items():
                text = decode_text(card)
                if name != _README or REGEX_YAML_BLOCK.search(text):  # the library would warn of mere prose
                    (root / name).write_text(text, encoding="utf-8")
            builder = datasets.load_dataset_builder(
                str(root), source.subset, source.data_dir, list(source.files) or None, cache_dir=scratch
            )
            found = {str(split): list(paths) for split, paths in builder.config.data_files.items()}
            if not all(found.values()) or not all(path in places for it in found.values() for path in it):
                raise ValueError("a split has no file, or one outside the data set")
        except Exception as error:  # the library raises many kinds, for one remedy
            cause = " ".join(str(error).partition("\nExample")[0].partition(" with any supported")[0].split())
            cause = cause.replace(str(root), source.name)[:1000].rstrip(".")
            raise source.mistake(
                f"`datasets` cannot tell which files to read: {cause}. "
                "Choose with subset=NAME, data_dir=FOLDER or files=GLOB."
            ) from error
    by_pattern = bool(source.files) or any(b"data_files:" in card for card in cards.values())
    files = {
        split: [names[it] for it in _in_order(paths, places, by_pattern)] for split, paths in found.items()
    }
    counts = {name: it.num_examples for name, it in (builder.info.splits or {}).items()}
    return Splits(source, files, counts, goes_by_names)


def _in_order(paths: Sequence[str], places: Mapping[str, int], by_pattern: bool) -> list[int]:
    """The files' places in our order, in which part-2 precedes part-10. Written patterns keep theirs.

    `datasets` sorts the matches of each pattern by their characters, so a step back starts another pattern.
    """
    patterns: dict[str, int] = {}
    pattern, previous = 0, ""
    for path in paths:
        pattern, previous = pattern + (by_pattern and path < previous), path
        patterns.setdefault(path, pattern)
    return [place for _, place in sorted((pattern, places[path]) for path, pattern in patterns.items())]


def saved_splits(source: DataSource, folder: Path) -> Splits:
    """The shards of a folder that `save_to_disk` wrote. Caches and older shards may lie beside them."""
    import datasets

    if source.subset not in (None, "default") or source.data_dir or source.files:
        raise source.mistake("a folder that save_to_disk wrote has only splits. Remove the other choices.")
    root = folder.resolve()
    try:
        saved = datasets.load_from_disk(str(root), keep_in_memory=False)
        parts = saved if isinstance(saved, dict) else {"train": saved}
        files = {
            str(split): [Path(it["filename"]).relative_to(root).as_posix() for it in part.cache_files]
            for split, part in parts.items()
        }
    except Exception as error:
        raise source.mistake(f"what save_to_disk wrote there is damaged ({error}). Save it again.") from error
    return Splits(source, files)
