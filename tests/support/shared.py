"""Published files that are too large, or not ours, to keep in the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("TRAINER_COMPILER_TEST_FILES") or ROOT.parent / "shared")


def shared_file(name):
    """The path of a published file. The calling test skips where it is absent."""
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not under {SHARED}; set TRAINER_COMPILER_TEST_FILES")
    return SHARED / name
