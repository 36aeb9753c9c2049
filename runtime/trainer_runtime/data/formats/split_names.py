"""Tells from a file's name that it holds a split, in the many ways that people spell one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from trainer_runtime.data.formats.files import DATA_SUFFIXES, format_suffix

_TRAIN, _HELD_OUT = "train(?:ing)?", "val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?"
_HOLDOUT = "h[eo]ld[-_ ]?out"
_ANY = f"{_TRAIN}|{_HELD_OUT}|{_HOLDOUT}"
# What is written before and after such a word without a separator, as in mytest and evalset.
_BEFORE = "my|our|the|new|old|final|full|mini|small"
_AFTER = "(?:data)?sets?|data|splits?|files?|samples?|examples?"
_COMPOUND = re.compile(rf"(?<![a-z])({_BEFORE})?({_ANY})({_AFTER})?(?![a-z])")
_BARE_HELD_OUT = re.compile(rf"({_BEFORE})?[-_ ]*({_HELD_OUT})[-_ ]*({_AFTER})?[-_ 0-9]*")
# As `datasets` finds them.
_IN_TRAIN, _IN_HELD_OUT = (re.compile(rf"(^|[-._ 0-9/])({it})($|[-._ 0-9/])") for it in (_TRAIN, _HELD_OUT))
_SHARD = re.compile(r"data/[^/]*-\d{5}-of-\d{5}")


def names_a_split(name: str) -> bool:
    """Whether `datasets` could take a name that `respelled` has given for that of a split."""
    return bool(_IN_TRAIN.search(name) or _IN_HELD_OUT.search(name) or _SHARD.match(name))


def is_plainly_held_out(name: str) -> bool:
    """Whether the file's own name says nothing but that it is held out, as test.txt and DevSet2.csv do."""
    suffix, spelled = format_suffix(name), _set_apart(PurePosixPath(name).name, _COMPOUND)
    return suffix in DATA_SUFFIXES and bool(_BARE_HELD_OUT.fullmatch(spelled.rpartition(suffix)[0]))


def respelled(names: Sequence[str], data_dir: str | None) -> list[str]:
    """The names as `datasets` must see them to keep held-out files, such as TestSet.csv, out of training.

    It knows a split only by a word in lower case that stands apart. The names change only if some of the
    data in `data_dir` is held out and some is not.
    """
    root = f"{PurePosixPath(data_dir).as_posix()}/".removeprefix("./") if data_dir else ""
    data = [name for name in names if name.startswith(root) and format_suffix(name) in DATA_SUFFIXES]
    anywhere, twins = re.compile(f"()({_ANY})()"), _twins(data)
    spelled = {it: _set_apart(it.removeprefix(root), anywhere if it in twins else _COMPOUND) for it in data}
    held_out = list(filter(_IN_HELD_OUT.search, spelled.values()))
    if not held_out or (len(held_out) == len(data) and not any(map(_IN_TRAIN.search, held_out))):
        return list(names)
    shown: dict[str, None] = {}  # a number keeps apart the names that differed only in case
    for number, name in enumerate(names):
        new = root + spelled[name] if name in spelled else name
        shown[re.sub(r"(?=\.[^/]*$)", f"-{number}", new, count=1) if new in shown else new] = None
    return list(shown)


def _twins(names: Sequence[str]) -> set[str]:
    """The names that differ from another only in a split's word, as chattrain.csv and chattest.csv do."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(_ANY, "*", name.lower())].append(name)
    return {name for group in groups.values() if len(set(map(str.lower, group))) > 1 for name in group}


def _set_apart(name: str, words: re.Pattern[str]) -> str:
    """The name in lower case, with hyphens around each word for a split that `words` finds."""

    def apart(match: re.Match[str]) -> str:
        word = "test" if re.fullmatch(_HOLDOUT, match[2]) else match[2]
        before, after = ("-" * name[at : at + 1].isalpha() for at in (match.start(2) - 1, match.end(2)))
        return f"{match[1] or ''}{before}{word}{after}{match[3] or ''}"

    name = re.sub("(?<=[a-z])(?=[A-Z])", "-", name).lower()
    return words.sub(apart, name)
