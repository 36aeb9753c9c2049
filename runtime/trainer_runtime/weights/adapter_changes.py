"""What a stored adapter makes of its base's tensors."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import lru_cache

import numpy as np

from trainer_runtime.weights.adapter_names import (
    EMBEDDING,
    HEAD,
    ROWS_SUFFIX,
    VOCABULARY,
    matrix_names,
    saved_name,
)
from trainer_runtime.weights.stored_adapter import StoredAdapter
from trainer_runtime.weights.tensor_files import joined


class AdapterChanges:
    """Applies the adapter's tensors `names`, as PEFT would, to a base whose head may be `tied`.

    A tensor is first replaced whole, then in its trained rows, and then has (alpha / r) B A added in float32.
    """

    def __init__(self, adapter: StoredAdapter, names: Collection[str], tied: bool) -> None:
        self._adapter, self._names, self._tied = adapter, names, tied
        self._whole = lru_cache(8)(self._read_whole)

    @property
    def unties(self) -> bool:
        """Whether a tied head comes to differ from the embedding."""
        embedding, head = (self._sources(f"{module}.weight") for module in VOCABULARY)
        return self._tied and embedding != head

    def touches(self, name: str) -> bool:
        return any(self._sources(name))

    def defines(self, name: str, tokens: Collection[int]) -> bool:
        """Whether it gives these rows of the embedding or the head, whatever the base has there."""
        whole, with_rows, _ = self._sources(name)
        return bool(whole or (with_rows and {*tokens} <= {*self._adapter.tokens[with_rows]}))

    def applied(self, name: str, start: int, values: np.ndarray) -> np.ndarray:
        """Changes a range of the base's flattened tensor `name`."""
        (whole, with_rows, adapted), stop = self._sources(name), start + values.size
        values = self._adapter.read(whole, start, stop) if whole else values
        values = values.astype(np.float32)
        if with_rows:
            for token, row in zip(
                self._adapter.tokens[with_rows], self._whole(with_rows + ROWS_SUFFIX), strict=True
            ):
                first, end = max(token * row.size, start), min((token + 1) * row.size, stop)
                if first < end:
                    values[first - start : end - start] = row[first % row.size :][: end - first]
        if adapted:
            values += self._low_rank_term(adapted, start, stop)
        return values

    def _sources(self, name: str) -> tuple[str | None, str | None, str | None]:
        """The tensor that replaces this one, and the modules whose rows and whose A and B it takes."""
        module = name.removesuffix(".weight")
        is_shared = self._tied and module in VOCABULARY
        wholes = [saved_name(name), *([f"{it}.weight" for it in (HEAD, EMBEDDING)] if is_shared else [name])]
        with_rows = [module, EMBEDDING] if is_shared else [module]
        return (
            next((it for it in wholes if it in self._names), None),
            next((it for it in with_rows if it + ROWS_SUFFIX in self._names), None),
            module if matrix_names(module)[0] in self._names else None,
        )

    def _low_rank_term(self, module: str, start: int, stop: int) -> np.ndarray:
        (a, b), (rank, alpha) = map(self._whole, matrix_names(module)), self._adapter.sizes[module]
        a, b = (b.T, a.T) if module == EMBEDDING else (a, b)
        height, width, experts = b.shape[0], a.shape[1], len(a) // rank  # 1, for any other weight
        (first, skipped), end = divmod(start, width), math.ceil(stop / width)
        terms = [
            np.ascontiguousarray(b[max(first - expert * height, 0) : end - expert * height, expert::experts])
            @ a[expert * rank : (expert + 1) * rank]
            for expert in range(first // height, math.ceil(end / height))
        ]
        term: np.ndarray = joined(terms).ravel()[skipped : skipped + stop - start] * np.float32(alpha / rank)
        return term

    def _read_whole(self, name: str) -> np.ndarray:
        shape = self._adapter.shapes[name]
        return self._adapter.read(name, 0, math.prod(shape)).reshape(shape)
