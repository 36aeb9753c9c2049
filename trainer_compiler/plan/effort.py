"""Bounds the planner's work. It counts graph nodes, since a clock would make plans depend on the machine."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Lowering or packing 5,000 nodes takes about a second. So does solving for as many values.
# One search makes no further attempt at a faster plan once it has handled so many.
SEARCH_NODES = 80_000
# After so many in all, a build plans nothing more for its report or for a refusal's remedies.
BUILD_NODES = 130_000


class _Spent(Exception):
    pass


class Effort:
    """The nodes that a build has handled so far, over all the jobs and budgets that it has tried."""

    def __init__(self) -> None:
        self.nodes = 0
        self._limit = math.inf

    @property
    def is_spent(self) -> bool:
        return self.nodes > BUILD_NODES

    def spend(self, nodes: int) -> None:
        self.nodes += nodes
        if self.nodes > self._limit:
            raise _Spent

    @contextmanager
    def while_it_lasts(self, reserved: int = 0) -> Iterator[None]:
        """Abandons its block as soon as the build has no effort left, apart from `reserved` nodes."""
        outer, self._limit = self._limit, BUILD_NODES - reserved
        try:
            with suppress(_Spent):
                yield
        finally:
            self._limit = outer
