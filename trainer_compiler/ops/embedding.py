"""The token embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require, wide
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, WARP_SIZE, require_aligned, vector_obstacle
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
    round_up,
)
from trainer_runtime.program import TRIAL_VOCABULARY, Zero
from trainer_runtime.tensor import DType, Tensor

HEADER = "portable/embedding.cuh"


@dataclass(frozen=True)
class Embedding(Operator, name="embedding"):
    """(table [V, H], tokens [T]) -> the tokens' rows, [T, H], rounded to `dtype` if one is given."""

    dtype: DType | None = None

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        table, tokens = inputs
        require(
            len(table.shape) == 2 and tokens == Type("i32", (tokens.size,)), "takes a table and token ids"
        )
        return (Type(self.dtype or table.dtype, (tokens.size, table.shape[1])),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        table, tokens = inputs
        return (table[tokens],)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        table, tokens = node.inputs
        return builder(EmbeddingGrad(table.shape[0]), dy, tokens), None

    def traffic(self, inputs: Sequence[Type]) -> int:
        (out,) = self.infer(inputs)
        return Type(inputs[0].dtype, out.shape).nbytes + out.nbytes  # only the tokens' rows are read

    def trial_window(self, whole: Whole) -> Window:
        table, tokens = whole.inputs
        return Window(self, (table.leading(TRIAL_VOCABULARY), whole.first_tokens(tokens)))


@dataclass(frozen=True)
class EmbeddingGrad(Operator, name="embedding_grad"):
    """(dy [T, H], tokens [T][, addend]) -> [V, H]: the addend, or zeros, plus each token's rows of dy."""

    operands = ("dy", "tokens", "addend")
    must_overwrite = ((0, 2),)

    vocab_size: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        dy, tokens, *addend = inputs
        require(len(dy.shape) == 2 and tokens == Type("i32", dy.shape[:1]), "takes a token id for each row")
        result = Type(wide(dy.dtype), (self.vocab_size, dy.shape[1]))
        require(addend in ([], [result]), "the addend must have the result's type")
        return (result,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dy, tokens, *addend = inputs
        result = addend[0].copy() if addend else np.zeros((self.vocab_size, dy.shape[1]), dy.dtype)
        order = np.argsort(tokens, kind="stable")
        present, starts = np.unique(tokens[order], return_index=True)
        result[present] += np.add.reduceat(dy[order], starts, axis=0, dtype=np.float64)
        return (result,)

    def traffic(self, inputs: Sequence[Type]) -> int:
        dy, _, *addend = inputs
        return dy.nbytes + (2 * dy.widened().nbytes if addend else self.infer(inputs)[0].nbytes)

    def trial_window(self, whole: Whole) -> Window:
        dy, tokens, *addend = whole.inputs
        windows = *map(whole.first_tokens, (dy, tokens)), *(t.leading(TRIAL_VOCABULARY) for t in addend)
        return Window(replace(self, vocab_size=min(self.vocab_size, TRIAL_VOCABULARY)), windows)


def _threads(width: int) -> int:
    return min(128, round_up(width // VECTOR_SIZE, WARP_SIZE))


@implements(Embedding)
class PortableEmbedding(Implementation[Embedding]):
    def obstacle(self) -> str | None:
        (out,) = self.operator.infer(self.inputs)
        return vector_obstacle(out, out.shape[1])

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (table, tokens), width = inputs, inputs[0].shape[1]
        require_aligned(table, *outputs)
        kernel = Kernel(HEADER, "embedding", {"width": width}, _threads(width))
        return [kernel.launch(tokens.size, table=table, tokens=tokens, out=outputs[0])]


@implements(EmbeddingGrad)
class PortableEmbeddingGrad(Implementation[EmbeddingGrad]):
    tile = 512  # positions that one block sorts
    searchers = 8  # threads that find one position's place among the sorted tiles
    chunk = 64  # places of the sorted order that a block may add up ahead
    batch_bytes = 64  # that a thread has in flight
    min_blocks = 12  # most blocks only wait for a few loads, so many must be resident

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.inputs[0].shape[1])

    def workspace(self) -> Sequence[Type]:
        count, width = self.inputs[0].shape
        tiles, order = Type("i32", (2, round_up(count, self.tile))), Type("i32", (2, count))
        return tiles, order, Type("f32", (ceil_div(count, self.chunk), width))

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (dy, tokens, *addend), (dtable,), (tiles, order, chunk_sums) = inputs, outputs, workspace
        require_aligned(dy, dtable)
        count, width = dy.shape
        threads = _threads(width)
        config = {"width": width, "chunk": self.chunk, "batch_bytes": self.batch_bytes}
        sum_chunks = Kernel(HEADER, "sum_token_chunks", config, threads, min_blocks=self.min_blocks)
        config = {**config, "accumulate": bool(addend)}
        sum_spans = Kernel(HEADER, "embedding_grad", config, threads, min_blocks=self.min_blocks)
        strips = ceil_div(width, threads * VECTOR_SIZE)
        shared = {"dy": dy, "sorted": order, "chunk_sums": chunk_sums}

        calls: list[Call] = [] if addend else [Zero(dtable)]
        calls += self._sort(tokens, tiles, order)
        if count >= self.chunk:
            calls.append(sum_chunks.launch((count // self.chunk, strips), **shared))
        return [*calls, sum_spans.launch((count, strips), **shared, dtable=dtable, count=count)]

    def _sort(self, tokens: Tensor, tiles: Tensor, order: Tensor) -> list[Call]:
        header, count = "portable/token_sort.cuh", tokens.size
        sort = Kernel(header, "sort_token_tiles", {}, threads=self.tile)
        merge = Kernel(header, "merge_token_tiles", {"tile": self.tile, "searchers": self.searchers}, 256)
        return [
            sort.launch(ceil_div(count, self.tile), tokens=tokens, tiles=tiles, count=count),
            merge.launch_threads(count * self.searchers, tiles=tiles, sorted=order, count=count),
        ]
