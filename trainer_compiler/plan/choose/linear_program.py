"""Mixed-integer programs, written as algebra and solved by HiGHS."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

# A search stops within this share of the optimum, or after this many nodes. A limit on time would make a plan
# depend on the machine that builds it.
GAP = 1e-3
NODE_LIMIT = 60
# A solution this close to the relaxation's bound ends the search for a better one.
CLOSE = 3e-3
# A relaxed search lets whole numbers be fractions, and gives a bound at once. A narrow one stays near that
# bound's point if it finds anything there. A wide one goes further if what it found is not close.
Search = Literal["relaxed", "narrow", "wide"]
_ONE = 0  # the variable that is held at 1, and so carries constants


@dataclass(frozen=True, slots=True)
class Linear:
    """A weighted sum of variables."""

    terms: Mapping[int, float]

    def __add__(self, other: Linear | float) -> Linear:
        return total((self, other))

    def __sub__(self, other: Linear | float) -> Linear:
        return total((self, -1 * other))

    def __rsub__(self, other: float) -> Linear:
        return total((other, -1 * self))

    def __mul__(self, factor: float) -> Linear:
        return Linear({variable: factor * weight for variable, weight in self.terms.items()})

    def __truediv__(self, divisor: float) -> Linear:
        return self * (1 / divisor)

    __radd__, __rmul__ = __add__, __mul__

    def at(self, point: np.ndarray) -> float:
        return float(sum(weight * point[variable] for variable, weight in self.terms.items()))


def total(parts: Iterable[Linear | float]) -> Linear:
    terms: dict[int, float] = {}
    for part in parts:
        for variable, weight in part.terms.items() if isinstance(part, Linear) else [(_ONE, part)]:
            terms[variable] = terms.get(variable, 0.0) + weight
    return Linear(terms)


class LinearProgram:
    def __init__(self) -> None:
        self._limits: list[float] = [1.0]
        self._is_integer = [False]
        self._is_coarse = [False]
        self._rows: list[Linear] = []  # none may be above 0
        self._constraint: LinearConstraint | None = None

    def integer(self, most: int, coarse: bool = False) -> Linear:
        """A whole number from 0 to `most`. A coarse one matters so much that no relaxation splits it."""
        return self._variable(most, True, coarse) if most else Linear({})

    def real(self, unit: float = 1.0, most: float = np.inf) -> Linear:
        """A number from 0 to `most`. The solver counts it in `unit`s, which keeps its arithmetic exact."""
        return unit * self._variable(most / unit, False)

    def require(self, less: Linear | float, more: Linear | float) -> None:
        """That `less` is at most `more`."""
        self._rows.append(total((less, -1 * more)))
        self._constraint = None

    def minimise(
        self, objective: Linear, limits: Iterable[tuple[Linear, float]], search: Search
    ) -> np.ndarray | None:
        """The best point at which each of some real variables is within its limit. None if there is none."""
        low, high, prices = np.zeros(len(self._limits)), np.array(self._limits), np.zeros(len(self._limits))
        low[_ONE] = 1
        for variable, limit in limits:
            ((index, unit),) = variable.terms.items()
            high[index] = limit / unit
        prices[list(objective.terms)] = list(objective.terms.values())
        prices *= 1000 / np.abs(prices).max()
        bound, coarse = self._run(prices, low, high, None), np.array(self._is_coarse)
        if bound is not None and not np.allclose(bound[coarse], bound[coarse].round(), atol=1e-6):
            bound = self._run(prices, low, high, self._is_coarse)
        if bound is None or search == "relaxed":
            return bound
        # The relaxation settles most choices, so the search fixes those, and frees them only if it must.
        # Coarse choices leave a gap that no search closes, so there it frees none.
        is_narrow = search == "narrow" or bound[coarse].sum() > 0.5
        binary = np.array(self._is_integer) & (high == 1)
        ones, zeros = binary & (bound > 1 - 1e-6), binary & (bound < 1e-6)
        found: list[np.ndarray] = []
        for floors, ceilings in ((low + ones, high - zeros), (low, high - zeros), (low, high)):
            if found and ceilings is high and is_narrow:
                break
            if (point := self._run(prices, floors, ceilings, self._is_integer)) is not None:
                found.append(point)
                if prices @ point <= (1 + CLOSE) * (prices @ bound):
                    break
        return min(found, key=lambda point: prices @ point, default=None)

    def _variable(self, most: float, is_integer: bool, is_coarse: bool = False) -> Linear:
        self._limits.append(most)
        self._is_integer.append(is_integer)
        self._is_coarse.append(is_coarse)
        return Linear({len(self._limits) - 1: 1.0})

    def _matrix(self) -> LinearConstraint:
        """The constraints, each scaled so that its largest weight is 1."""
        entries = [(row, *term) for row, linear in enumerate(self._rows) for term in linear.terms.items()]
        rows, columns, weights = map(np.array, zip(*entries, strict=True))
        largest = np.full(len(self._rows), 1e-12)
        np.maximum.at(largest, rows, np.abs(weights))
        matrix = coo_array((weights / largest[rows], (rows, columns)), (len(self._rows), len(self._limits)))
        return LinearConstraint(matrix.tocsc(), ub=0)

    def _run(
        self, prices: np.ndarray, low: np.ndarray, high: np.ndarray, whole: list[bool] | None
    ) -> np.ndarray | None:
        self._constraint = self._constraint or self._matrix()
        with _without_stdout():
            result = milp(
                prices,
                integrality=whole,
                bounds=Bounds(low, high),
                constraints=self._constraint,
                # Presolving takes longer than a relaxation does without it.
                options={"mip_rel_gap": GAP, "node_limit": NODE_LIMIT, "presolve": whole is not None},
            )
        point: np.ndarray | None = result.x
        return point


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Silences the debugging lines that some releases of HiGHS print through C's stdout."""
    saved, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 1)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
        os.close(null)
