"""Mixed-integer programs through HiGHS, with a bound on the effort that is the same on every machine."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

Terms = list[tuple[int, float]]  # variables, each with its coefficient

# Searches stop within this share of the optimum, or after this many nodes. A limit on time would make a
# plan depend on the machine that builds it.
GAP = 5e-4
NODE_LIMIT = 60
# A solution this close to the relaxation's bound ends the search for a better one.
CLOSE = 3e-3
# A program with no more binary variables than this is searched whole.
SMALL = 64
# With more than so many, a whole search takes seconds, and gains little on a solution this near the bound.
_LARGE, FAIR = 1000, 0.05


class LinearProgram:
    def __init__(self) -> None:
        self.prices: list[float] = []
        self.floors: list[float] = []
        self.limits: list[float] = []
        self.binaries = 0  # the first so many variables
        self.rows: list[tuple[Terms, float]] = []  # each sum is at most its bound

    def variable(self, price: float = 0.0, limit: float = np.inf) -> int:
        self.prices.append(price)
        self.floors.append(0.0)
        self.limits.append(float(limit))
        return len(self.prices) - 1

    def relax(self, objective: np.ndarray) -> np.ndarray | None:
        """The optimum if binary variables could be fractions. None if there is no solution even so."""
        return self._run(objective, np.array(self.floors), np.array(self.limits), 0, NODE_LIMIT)

    def minimise(
        self,
        objective: np.ndarray,
        relaxed: np.ndarray,
        close: float = CLOSE,
        is_hopeless: Callable[[], bool] = lambda: False,
        fair: float = FAIR,
    ) -> np.ndarray | None:
        """Layers are alike, so a whole search drowns in equal solutions; but the relaxation settles almost
        every variable. The search therefore starts with those settled, and frees them only if it must.

        A whole search is slowest where there is nothing to find, so `is_hopeless` is asked before one.
        A large program gets none if a solution is already within `fair` of the bound.
        """
        floors, limits = np.array(self.floors), np.array(self.limits)
        binary = np.arange(len(floors)) < self.binaries
        if np.count_nonzero(limits[binary]) <= SMALL:
            return self._run(objective, floors, limits, self.binaries, 100 * NODE_LIMIT)
        ones, zeros = binary & (relaxed > 1 - 1e-6), binary & (relaxed < 1e-6)
        enough = (1 + fair) * (objective @ relaxed)
        is_large, best = np.count_nonzero(limits[binary]) > _LARGE, None
        for low, high in (
            (np.where(ones, 1, floors), np.where(zeros, 0, limits)),
            (floors, np.where(zeros, 0, limits)),
            (floors, limits),
        ):
            if high is limits and (
                is_hopeless() if best is None else is_large and objective @ best <= enough
            ):
                break
            found = self._run(objective, low, high, self.binaries, NODE_LIMIT)
            if found is not None and (best is None or objective @ found < objective @ best):
                best = found
            if best is not None and objective @ best <= (1 + close) * (objective @ relaxed):
                break
        return best

    @cached_property
    def _constraint(self) -> LinearConstraint:
        entries = [(row, *term) for row, (terms, _) in enumerate(self.rows) for term in terms]
        row, column, weight = zip(*entries, strict=True)
        matrix = coo_array((weight, (row, column)), shape=(len(self.rows), len(self.prices))).tocsr()
        return LinearConstraint(matrix, ub=[bound for _, bound in self.rows])

    def _run(
        self, objective: np.ndarray, floors: np.ndarray, limits: np.ndarray, integers: int, nodes: int
    ) -> np.ndarray | None:
        with _without_stdout():
            result = milp(
                objective,
                integrality=np.arange(len(objective)) < integers,
                bounds=Bounds(floors, limits),
                constraints=self._constraint,
                options={"mip_rel_gap": GAP, "node_limit": nodes},
            )
        solution: np.ndarray | None = result.x
        return solution


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Some releases of HiGHS print debugging lines through C's stdout, whatever they are told."""
    saved, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 1)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
        os.close(null)
