"""DPO's loss over pairs of answers, as TRL defines it. `trainer_runtime.program` says what its ports hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, require
from trainer_compiler.ops.launch.column_groups import WARP_SIZE
from trainer_compiler.ops.launch.implementation import Call, Implementation, Kernel, Tensors, implements
from trainer_runtime.program import PAIR_LOSS_TYPES, PAIR_METRICS, Zero


@dataclass(frozen=True)
class PairLoss(Operator, name="pair_loss"):
    """(losses [E], bounds [P, 4], references [P, 2], settings [2]) -> each of PAIR_METRICS, [P].

    `losses` are the cross-entropies of whole documents. Only the pairs' losses have a gradient.
    """

    operands = ("losses", "bounds", "references", "settings")
    tried_whole = True

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        losses, bounds, references, settings = inputs
        pairs, dtype = bounds.shape[0], losses.dtype
        require(len(losses.shape) == 1 and losses == losses.widened(), "takes each token's loss")
        require(bounds == Type("i32", (pairs, 4)), "takes the bounds of each pair's answers")
        require((references, settings) == (Type(dtype, (pairs, 2)), Type(dtype, (2,))), "takes DPO's ports")
        return [Type(dtype, (pairs,))] * len(PAIR_METRICS)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        metrics = np.zeros((len(PAIR_METRICS), len(inputs[1])), inputs[0].dtype)
        for pair in _pairs(*inputs):
            wins = pair.rewards[0] > pair.rewards[1]
            metrics[:, pair.slot] = pair.loss, *pair.logprobs, *pair.rewards, wins
        return list(metrics)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        return builder(PairLossGrad(), dy, *node.inputs), None, None, None


@dataclass(frozen=True)
class PairLossGrad(Operator, name="pair_loss_grad"):
    """(dpair_losses [P], PairLoss's inputs) -> dlosses [E], which are 0 outside the answers."""

    operands = ("dpair_losses", "losses", "bounds", "references", "settings")
    tried_whole = True

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(inputs[0] == PairLoss().infer(inputs[1:])[0], "takes a gradient for each pair's loss")
        return inputs[1:2]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dlosses = np.zeros_like(inputs[1])
        for pair in _pairs(*inputs[1:]):
            for answer, slope in zip(pair.answers, pair.slopes, strict=True):
                dlosses[answer] = inputs[0][pair.slot] * slope
        return (dlosses,)


class _Pair(NamedTuple):
    """One pair's figures. Each array has the chosen answer's, and then the rejected one's."""

    slot: int
    answers: list[slice]
    logprobs: np.ndarray
    rewards: np.ndarray
    loss: float
    slopes: np.ndarray  # the loss's derivatives by each answer's cross-entropies


def _pairs(
    losses: np.ndarray, bounds: np.ndarray, references: np.ndarray, settings: np.ndarray
) -> Iterator[_Pair]:
    beta, signs = settings[0], np.array([1, -1], losses.dtype)
    for slot in np.flatnonzero(bounds[:, 1::2].any(axis=1)).tolist():
        answers = [slice(*it) for it in bounds[slot].reshape(2, 2)]
        with np.errstate(all="ignore"):  # the update is skipped if a gradient is not finite
            logprobs = -np.array([losses[it].sum(dtype=np.float64) for it in answers], losses.dtype)
            log_ratios = logprobs - references[slot]
            if PAIR_LOSS_TYPES[int(settings[1])] == "ipo":
                per_token = signs / [max(it.stop - it.start, 1) for it in answers]
                error = per_token @ log_ratios - 0.5 / beta
                loss, slopes = error**2, -2 * error * per_token
            else:
                margin = beta * (signs @ log_ratios)
                loss, slopes = np.logaddexp(0, -margin), signs * beta / (1 + np.exp(margin))
            rewards = beta * log_ratios
        yield _Pair(slot, answers, logprobs, rewards, loss, slopes)


@implements(PairLoss, PairLossGrad)
class PortablePairLoss(Implementation[Operator]):
    threads = 256

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        given, is_gradient = self.operator.named(inputs), isinstance(self.operator, PairLossGrad)
        results = dict(zip(("dlosses",) if is_gradient else PAIR_METRICS, outputs, strict=True))
        kernel = Kernel("portable/preference.cuh", self.operator.name, {}, self.threads)
        pairs = given["bounds"].shape[0]
        launch = kernel.launch_threads(pairs * WARP_SIZE, **given, **results, pairs=pairs)
        return [Zero(*outputs), launch] if is_gradient else [launch]
