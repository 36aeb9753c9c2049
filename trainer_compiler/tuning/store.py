"""The figures of `trainer-compiler tune`: a file in the cache for each GPU model and version of cuBLASLt."""

from __future__ import annotations

import hashlib
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from trainer_compiler.assets import INCLUDE
from trainer_compiler.emit.nvcc import included_headers
from trainer_compiler.tuning.migration import upgrade
from trainer_runtime.errors import UserError
from trainer_runtime.system.cache import cache_folder
from trainer_runtime.system.durable_files import replace_file
from trainer_runtime.system.locks import locked_if_possible

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Tuning:
    timings: Mapping[str, float] = field(default_factory=dict)  # seconds, by `timing_key`
    algorithms: Mapping[str, int] = field(default_factory=dict)  # cuBLASLt's candidates, by `choice_key`
    headers: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of each new timing's kernels


UNTUNED = Tuning()


class _Unusable(Exception):
    """Completes the sentence "Ignoring FILE, which ..."."""


def load_tuning(gpu_name: str, architecture: str) -> Tuning:
    """Reads a GPU's figures, less those whose kernels' sources have changed."""
    try:
        files = _files(gpu_name, architecture)
    except UserError:  # there is no cache, which a build may well not need
        return UNTUNED
    if not files:
        return UNTUNED
    # Times outlast an upgrade of cuBLASLt. Algorithms carry its version, and the runtime ignores another's.
    path = files.get(installed_library_version() or 0, files[max(files)])
    try:
        document = _read(path)
    except _Unusable as cause:
        print(f"Warning: ignoring {path}, which {cause}. Run `trainer-compiler tune` again.", file=sys.stderr)
        return UNTUNED
    timings = {
        key: figure["seconds"]
        for key, figure in document["timings"].items()
        if all(_digest(header) == digest for header, digest in figure["sources"].items())
    }
    timed, current = ({key.partition(" ")[0] for key in keys} for keys in (document["timings"], timings))
    if changed := sorted(timed - current):
        print(
            f"Note: the kernels of {', '.join(changed)} have changed since {path} was saved, so their times "
            "are predicted. The other figures are used. `trainer-compiler tune` times them again.",
            file=sys.stderr,
        )
    return Tuning(timings, document["algorithms"])


def save_tuning(gpu_name: str, architecture: str, library_version: int, tuning: Tuning) -> Path:
    """Adds to the figures of other packages. A file that cannot be read is kept beside the new one."""
    path = cache_folder("tuning") / f"{_stem(gpu_name, architecture)}{library_version}.json"
    with locked_if_possible(path.with_suffix(".lock")):
        try:
            document = _read(path)
        except _Unusable:
            document = {"format_version": FORMAT_VERSION, "timings": {}, "algorithms": {}}
            if path.exists():
                _keep_a_copy(path)
        for key, seconds in tuning.timings.items():
            sources = {header: _digest(header) for header in tuning.headers.get(key, ())}
            document["timings"][key] = {"seconds": seconds, "sources": sources}
        document["algorithms"] |= tuning.algorithms
        replace_file(path, json.dumps(document, indent=1, sort_keys=True).encode())
    return path


def installed_library_version() -> int | None:
    try:
        from nvmath.bindings import cublasLt

        return int(cublasLt.get_version())
    except (ImportError, RuntimeError, OSError):
        return None


def _stem(gpu_name: str, architecture: str) -> str:
    return f"{re.sub('[^A-Za-z0-9]+', '_', gpu_name)[:100]}-{architecture}-cublaslt"


def _files(gpu_name: str, architecture: str) -> dict[int, Path]:
    """A GPU's files of figures, by library version."""
    pattern = re.escape(_stem(gpu_name, architecture)) + r"([0-9]+)\.json"
    matches = ((re.fullmatch(pattern, path.name), path) for path in cache_folder("tuning").glob("*.json"))
    return {int(match[1]): path for match, path in matches if match}


def _keep_a_copy(path: Path) -> None:
    contents = path.read_bytes()
    copy = path.with_suffix(f".{hashlib.sha256(contents).hexdigest()[:8]}.old")
    replace_file(copy, contents)
    print(f"The earlier figures cannot be read. Their file is kept as {copy}.", file=sys.stderr)


def _read(path: Path) -> dict[str, Any]:
    try:
        document = upgrade(json.loads(path.read_bytes()))
        if document["format_version"] != FORMAT_VERSION:
            raise _Unusable("is for a later version of trainer-compiler")
        figures = [(it["seconds"], it["sources"].keys()) for it in document["timings"].values()]
        is_sound = all(type(seconds) is float and 0 < seconds < math.inf for seconds, _ in figures)
        is_sound &= all(type(index) is int and index >= 0 for index in document["algorithms"].values())
    except OSError as error:
        raise _Unusable(f"cannot be read ({error.strerror})") from error
    except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError):
        is_sound = False
    if not is_sound:
        raise _Unusable("is damaged")
    return document


@cache
def _digest(header: str) -> str | None:
    """Hashes a header and those that it includes, without their comments and spacing."""
    if header not in {path.relative_to(INCLUDE).as_posix() for path in INCLUDE.rglob("*.cuh")}:
        return None
    texts = included_headers(f'#include "{header}"')
    code = re.sub(r"//.*|\s", "", "\n".join(texts[name] for name in sorted(texts)))
    return hashlib.sha256(code.encode()).hexdigest()[:16]
