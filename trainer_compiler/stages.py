"""The stages of a build, which say what they are doing when they run for long."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from trainer_runtime.system.progress import ProgressBar


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Shows `description` and the time so far, and pauses the garbage collector meanwhile."""
    # A build makes millions of objects that live on, and collections would only walk over them.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with ProgressBar(description):
            yield
    finally:
        if was_enabled:
            gc.enable()
