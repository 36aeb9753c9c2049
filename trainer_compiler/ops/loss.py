"""Cross-entropy over rows of logits, and the policy losses whose gradients are multiples of its own.

A negative target means that the row has none. `trainer_runtime.program` says what `policy` holds.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, require, wide
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, WARP_SIZE, require_aligned
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
    round_up,
)
from trainer_compiler.ops.movement.copy_kernel import as_matrix
from trainer_runtime.program import LOSSES, POLICY_COLUMNS
from trainer_runtime.tensor import ITEM_BYTES, Tensor

HEADER = "portable/loss.cuh"
REDUCTION_BYTES = 1024  # static shared memory, rounded up to the alignment of the dynamic part
_GRADIENT_OPERANDS = ("dlosses", "logits", "targets", "policy", "extra_targets", "dextra_losses")


@dataclass(frozen=True)
class CrossEntropy(Operator, name="cross_entropy"):
    """(logits [T, V], targets [T][, policy [T, 4][, extra_targets]]) -> (losses[, hits][, extra_losses]).

    All are 0 where there is no target. A hit is 1 where the target is the logits' argmax, which among equal
    logits is the first. `policy` changes no output: it scales the gradient that comes through `losses`.
    """

    operands = _GRADIENT_OPERANDS[1:-1]

    hits: bool = False

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        logits, targets, *optional = inputs
        rows, dtype = logits.shape[:1], wide(logits.dtype)
        require(len(logits.shape) == 2 and targets == Type("i32", rows), "takes a target for each row")
        require(
            all(it.shape == (*rows, len(POLICY_COLUMNS)) for it in optional[:1]), "takes each row's policy"
        )
        extras = optional[1:]
        require(all(it == Type("i32", (*rows, it.shape[-1])) for it in extras), "takes rows of extra targets")
        return [Type(dtype, rows)] * (1 + self.hits) + [Type(dtype, it.shape) for it in extras]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return _cross_entropy(self.hits, **self.named(inputs))[1:]

    def backward(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        dlosses, *dextra_losses = filter(None, (gradients[0], *gradients[1 + self.hits :]))
        dlogits = builder(CrossEntropyGrad(), dlosses, *node.inputs, *dextra_losses)
        return dlogits, *(None for _ in node.inputs[1:])


@dataclass(frozen=True)
class CrossEntropyGrad(Operator, name="cross_entropy_grad"):
    """(dlosses, CrossEntropy's inputs[, dextra_losses]) -> dlogits, which are 0 where there is no target."""

    operands = _GRADIENT_OPERANDS
    may_overwrite = ((0, 1),)

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return CrossEntropyWithGrad().infer(inputs)[1:2]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return _cross_entropy(False, **self.named(inputs))[:1]


@dataclass(frozen=True)
class CrossEntropyWithGrad(Operator, name="cross_entropy_with_grad"):
    """CrossEntropyGrad's inputs -> (losses, dlogits[, hits][, extra_losses]), with the bits of both."""

    operands = _GRADIENT_OPERANDS
    may_overwrite = ((1, 1),)

    hits: bool = False

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        losses, *others = CrossEntropy(self.hits).infer(inputs[1:5])
        given, wanted = (inputs[0], *inputs[5:]), (losses, *others[self.hits :])
        fit = (a in (b, Type("f32", b.shape)) for a, b in zip(given, wanted, strict=False))
        require(len(given) == len(wanted) and all(fit), "takes a wide gradient for each loss")
        return losses, inputs[1], *others

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dlogits, losses, *others = _cross_entropy(self.hits, **self.named(inputs))
        return losses, dlogits, *others

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        if 1 not in unread:
            return node
        outputs = node.outputs[0], *node.outputs[2:]
        return replace(node, operator=CrossEntropy(self.hits), inputs=node.inputs[1:5], outputs=outputs)


LOSS_OPERATORS = CrossEntropy, CrossEntropyGrad, CrossEntropyWithGrad


def _cross_entropy(
    hits: bool,
    /,
    *,
    logits: np.ndarray,
    targets: np.ndarray,
    dlosses: np.ndarray | None = None,
    policy: np.ndarray | None = None,
    extra_targets: np.ndarray | None = None,
    dextra_losses: np.ndarray | None = None,
) -> list[np.ndarray]:
    """dlogits, then CrossEntropy's outputs. Row by row, because a row stays in the processor's cache."""
    ids = targets[:, None] if extra_targets is None else np.column_stack([targets, extra_targets])
    losses = np.zeros(ids.shape, logits.dtype)
    dlogits = np.zeros((0 if dlosses is None else len(logits), logits.shape[1]), logits.dtype)
    for row in np.flatnonzero(targets >= 0):
        shifted, present = logits[row] - logits[row].max(), ids[row] >= 0
        exponentials = np.exp(shifted)
        total, columns = exponentials.sum(), ids[row, present]
        losses[row, present] = np.log(total) - shifted[columns]
        if dlosses is not None:
            first = (
                dlosses[row] if policy is None else _policy_weight(dlosses[row], losses[row, 0], policy[row])
            )
            weights = np.array([first, *(() if dextra_losses is None else dextra_losses[row])])[present]
            np.multiply(exponentials, weights.sum() / total, out=dlogits[row])
            np.subtract.at(dlogits[row], columns, weights)
    found = [(logits.argmax(axis=1) == targets).astype(logits.dtype)] if hits else []
    return [dlogits, losses[:, 0], *found, *([] if extra_targets is None else [losses[:, 1:]])]


@np.errstate(over="ignore")
def _policy_weight(advantage: np.floating, loss: np.floating, policy: np.ndarray) -> np.floating:
    """The derivative of a place's policy loss by its cross-entropy."""
    index, old_logprob, low, high = policy
    name = LOSSES[int(index)]
    if name == "cross_entropy" or advantage == 0:
        return advantage
    ratio = np.exp(-loss - old_logprob)
    if name == "ppo" and (ratio > high if advantage > 0 else ratio < low):
        return 0 * advantage
    weight: np.floating = advantage * (np.clip(ratio, low, high) if name == "cispo" else ratio)
    return weight


@implements(*LOSS_OPERATORS)
class PortableCrossEntropy(Implementation[Operator]):
    """One kernel for each of the three. They split a row among threads alike, so their bits agree."""

    max_threads = 1024
    steps = 6  # that a thread takes over a row, until the block can grow no more
    depth = 4  # vectors that a thread has in flight
    kept_bytes = 192 << 10  # of a row, in shared memory; the loads in flight need the rest as L1 cache

    def obstacle(self) -> str | None:
        dtype = self.operator.named(self.inputs)["logits"].dtype
        return None if dtype == "bf16" else f"takes bf16, not {dtype}"

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        given = self.operator.named(inputs)
        tokens, vocab_size = given["logits"].shape
        require_aligned(*(tensor for tensor in (*inputs, *outputs) if tensor.dtype == "bf16"))
        step_size = self.depth * VECTOR_SIZE
        # A short row takes a small block, so that blocks share a multiprocessor and overlap their passes.
        threads = min(self.max_threads, round_up(ceil_div(vocab_size, self.steps * step_size), WARP_SIZE))
        step_bytes = threads * step_size * ITEM_BYTES["bf16"]
        room = min(self.kept_bytes, self.target.shared_bytes - REDUCTION_BYTES)
        # The last step stays in registers.
        kept_steps = min((vocab_size - 1) // (threads * step_size), room // step_bytes)
        config = {
            "vocab_size": vocab_size,
            "depth": self.depth,
            "hits": self.operator.attributes.get("hits", False),
            "has_policy": "policy" in given,
            "extras": given["extra_targets"].shape[1] if "extra_targets" in given else 0,
        }
        shared_bytes = kept_steps * step_bytes if "dlosses" in given else 0
        kernel = Kernel(HEADER, self.operator.name, config, threads, shared_bytes)
        return [kernel.launch(tokens, **self._arguments(given, outputs))]

    def _arguments(self, given: dict[str, Tensor], outputs: Tensors) -> dict[str, Tensor]:
        """The kernel's arguments. Another tensor of its type stands in for an absent one, and is ignored."""
        arguments = {name: given[name] for name in ("logits", "targets")}
        arguments["extra_targets"] = given.get("extra_targets", as_matrix(given["targets"]))
        if dlosses := given.get("dlosses"):
            matrices = {name: given.get(name, as_matrix(dlosses)) for name in ("policy", "dextra_losses")}
            dlogits = next(tensor for tensor in outputs if tensor.dtype == "bf16")
            arguments |= {"dlosses": dlosses, **matrices, "dlogits": dlogits}
        if scores := [tensor for tensor in outputs if tensor.dtype == "f32"]:
            hits = scores[self.operator.attributes["hits"]]
            arguments |= {"losses": scores[0], "hits": hits, "extra_losses": as_matrix(scores[-1])}
        return arguments
