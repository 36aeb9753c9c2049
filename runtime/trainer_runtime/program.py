"""The Program: where every tensor lives and when every operation runs. All ranks run the same one.

An update is `micro_step` once per accumulated row and then `update`. The forward-only entry points,
`evaluate` and `score`, may run between updates, and in a Program that accumulates at any time.
A vision tower's entry points have no collectives, so each rank runs those that its own row needs.
Every entry point starts and ends with all of its work joined on the compute stream.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NewType, TypeVar

from trainer_runtime.tensor import Arena, Tensor

FORMAT_VERSION = 3

Stream = Literal["compute", "collective", "to_host", "to_device", "exchange"]
TowerEntry = NewType("TowerEntry", str)
Entry = Literal["micro_step", "update", "evaluate", "score"] | TowerEntry
ENTRIES: tuple[Entry, ...] = ("micro_step", "update", "evaluate", "score")
STREAMS: tuple[Stream, ...] = ("compute", "collective", "to_host", "to_device", "exchange")

# The ranks form a grid. Along "data" they take different rows, and along "context" parts of one row.
Axis = Literal["data", "context"]
AXES: tuple[Axis, ...] = ("data", "context")
ONE_ROW: tuple[Axis, ...] = ("context",)

# The elements of `Ports.settings`. `step` counts applied updates from 1, this one included, and
# `num_targets` counts the targets of the whole update, over ranks and micro-steps. Only `update` reads
# them, except that fp8 weights are rounded by `step`. So an `update` with no targets discards the gradients.
SETTINGS = (
    "learning_rate",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "max_grad_norm",
    "step",
    "num_targets",
)
# The elements of `Ports.outcome`, equal on every rank. `applied` is 0 when the loss or the norm is not
# finite or the update has no targets; weights and moments are then untouched.
OUTCOME = ("loss", "grad_norm", "applied")
NO_TARGET = -100
# Two of `Ports.row_inputs`. Positions are i32 [Program.expanded_len], and RoPE turns by them. Weights are
# f32 [Job.rank_len], and the gradient is that of the sum of each token's loss times its weight.
POSITIONS, TOKEN_WEIGHTS = "positions", "token_weights"
# A metric of f32 [1], after `update`: that sum, with the extra targets', over all micro-steps and ranks.
WEIGHTED_LOSS_SUM = "weighted_loss_sum"
# A row input of f32 [Job.rank_len, 4] that gives each place one of LOSSES, by its index. Zeros are
# cross-entropy. For the others the token's weight is its advantage, and the kernel multiplies it by what the
# loss makes of the ratio exp(log-probability - old_logprob). `Ports.token_losses` is cross-entropy under all.
POLICY, POLICY_COLUMNS = "policy", ("loss", "old_logprob", "clip_low", "clip_high")
LOSSES = ("cross_entropy", "importance_sampling", "ppo", "cispo")
# With K targets for each token, two row inputs and a metric of [Job.rank_len, K - 1] hold all but the first:
# i32 ids or NO_TARGET, f32 weights, and f32 cross-entropies. They count only where there is a first target.
EXTRA_TARGETS, EXTRA_WEIGHTS, EXTRA_LOSSES = "extra_targets", "extra_weights", "extra_losses"
# DPO adds the sum of each pair's loss times its weight. Its row inputs have room for P pairs:
#   i32 [P, 4]: where the chosen answer's scored places start and end, and then the rejected one's, among
#     the `Program.expanded_len` places of the documents. Four zeros stand for no pair.
#   f32 [P, 2]: the reference's log-probabilities of the two answers.
#   f32 [P]: the weights.
#   f32 [2]: beta, and an index of PAIR_LOSS_TYPES.
PAIR_BOUNDS, PAIR_REFERENCES = "pair_bounds", "pair_references"
PAIR_WEIGHTS, PAIR_SETTINGS = "pair_weights", "pair_settings"
PAIR_LOSS_TYPES = ("sigmoid", "ipo")
# Its metrics are f32 [P], and 0 where there is no pair. A win is 1 if the chosen reward is the greater.
PAIR_METRICS = (
    "pair_losses",
    "chosen_logprobs",
    "rejected_logprobs",
    "chosen_rewards",
    "rejected_rewards",
    "pair_wins",
)
# A mixture of experts adds two row inputs: f32 [Job.rank_len], how many of the documents' tokens each place
# stands for; and f32 [1], the weight of the auxiliary loss. Two metrics of f32 [1] are the row's auxiliary
# loss, and its busiest expert's load over the mean.
TOKEN_COUNTS, AUX_WEIGHT, AUX_LOSS, PEAK_LOAD = "token_counts", "aux_weight", "aux_loss", "peak_load"
# With a vision tower, positions are i32 [3, Program.expanded_len]: M-RoPE's time, row and column. Two more
# row inputs have a row for each of Job.rank_len places: i32, 1 where the place is an image's; and the
# embeddings that the tower leaves for those places.
IS_IMAGE, IMAGE_EMBEDDINGS = "is_image", "image_embeddings"
# The start of the names of the multi-token prediction head's tensors. `engine.mtp` has its ports.
MTP_PREFIX = "mtp."
# A row input of i32 [Job.rank_len], from which each place's dropout masks are drawn. Zeros turn dropout off.
DROPOUT_KEYS = "dropout_keys"
# What follows a module's name in those of its LoRA matrices.
ADAPTER_SUFFIXES = (".lora_A.weight", ".lora_B.weight")
TRIAL_TOKENS, TRIAL_VOCABULARY = 400, 512


@dataclass(frozen=True, slots=True)
class Scalar:
    """A kernel argument passed by value: an int as `int64_t`, a float as `float`."""

    value: int | float


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A tiled `CUtensorMap` over `tensor`'s address, encoded at start-up. Dimensions are innermost first."""

    tensor: Tensor
    extents: tuple[int, ...]
    stride_bytes: tuple[int, ...]  # of every dimension but the innermost
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128


# A vector is passed as a pointer, and a matrix as `{pointer, int64_t pitch}`.
Argument = Tensor | Scalar | TensorMap


@dataclass(frozen=True, slots=True)
class Kernel:
    """The function `name` in the package's `kernels/<name>.cubin`. A cluster shape is compiled in."""

    name: str
    threads: int
    shared_bytes: int  # dynamic


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    arguments: tuple[Argument, ...]


@dataclass(frozen=True, slots=True)
class Gemm:
    """`out = op(a) @ op(b) + addend` through cuBLASLt, summed in fp32. `addend` may be `out`."""

    a: Tensor
    b: Tensor
    addend: Tensor | None
    out: Tensor
    transpose_a: bool
    transpose_b: bool
    workspace: Tensor
    fast_sums: bool = False  # E4M3 sums may stay in the tensor cores' shorter accumulators throughout


@dataclass(frozen=True, slots=True)
class RaggedAttention:
    """Causal attention through cuDNN, within sequences that lie end to end in contiguous matrices.

    Without `dout` it writes `out` and `logsumexp`. With it, it reads them and writes `dq`, `dk` and `dv`.
    """

    head_dim: int
    deterministic: bool
    lengths: Tensor  # i32 [sequences]; any but the first may be 0
    # i64 [sequences + 1]: the element at which each sequence starts in q, in k and in logsumexp.
    query_offsets: Tensor
    key_offsets: Tensor
    logsumexp_offsets: Tensor
    workspace: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    logsumexp: Tensor  # f32 [rows, query heads]
    dout: Tensor | None = None
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Copy:
    """Between tensors of one shape and dtype. Their pitches may differ."""

    source: Tensor
    destination: Tensor


@dataclass(frozen=True, slots=True)
class Zero:
    destination: Tensor


Call = Launch | Gemm | RaggedAttention | Copy | Zero
AnyCall = TypeVar("AnyCall", bound=Call)


@dataclass(frozen=True, slots=True)
class Shortcut:
    """Calls that suffice for a row with at most so many targets. They leave unwritten what nothing reads."""

    most_targets: int
    calls: tuple[Call, ...]


@dataclass(frozen=True, slots=True)
class Compute:
    """One operator. A GPU issues `calls`; the CPU runs the reference that `operator` names.

    It reads only `inputs` and writes only `outputs` and `workspace`, whose contents do not outlive it.
    """

    stream: Stream
    label: str
    operator: str
    attributes: dict[str, Any]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    workspace: tuple[Tensor, ...]
    calls: tuple[Call, ...]
    shortcuts: tuple[Shortcut, ...] = ()  # shortest first; a GPU issues the first that suffices instead

    def every_call(self) -> list[Call]:
        return [*self.calls, *(call for shortcut in self.shortcuts for call in shortcut.calls)]


@dataclass(frozen=True, slots=True)
class Collective:
    """An exchange among the ranks that differ only along `axes`. Reductions are sums.

    all_gather: in place; a rank gives its own slot of `source`, which is also `destination`.
    reduce_scatter: `destination` receives the sum of this rank's slot of every rank's `source`.
    all_reduce: `destination`, which may be `source`, receives the sum of every rank's `source`.
    all_to_all: slot r of `destination` receives this rank's slot of rank r's `source`.

    The first three take vectors. The last takes contiguous matrices, whose slots are blocks of rows.
    """

    stream: Stream
    label: str
    kind: Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]
    source: Tensor
    destination: Tensor
    axes: tuple[Axis, ...] = AXES


@dataclass(frozen=True, slots=True)
class Transfer:
    """A copy between the device arena and the pinned host arena."""

    stream: Stream
    label: str
    source: Tensor
    destination: Tensor


@dataclass(frozen=True, slots=True)
class Record:
    stream: Stream
    event: int  # recorded once in an entry point, earlier in the list than any wait on it


@dataclass(frozen=True, slots=True)
class Wait:
    stream: Stream
    event: int


Work = Compute | Collective | Transfer
Instruction = Work | Record | Wait


@dataclass(frozen=True, slots=True)
class Ports:
    """What the host writes and reads. `T` is `Job.rank_len`."""

    tokens: Tensor  # i32 [T]
    targets: Tensor  # i32 [T]: the token that each position predicts, or NO_TARGET
    documents: Tensor  # i32 [2, Program.expanded_len]: where each token's document starts, and where it ends
    settings: Tensor  # f64, see SETTINGS; written before an update's first micro-step
    rank: Tensor  # i32 [1]; written once
    token_losses: Tensor  # f32 [T], each target's cross-entropy, or 0; after any entry but `update`
    outcome: Tensor  # f32, see OUTCOME; after `update`
    # What the model and its objectives add, by name: inputs for a row, and figures to read after it.
    row_inputs: dict[str, Tensor] = field(default_factory=dict)
    metrics: dict[str, Tensor] = field(default_factory=dict)
    seed: Tensor | None = None  # i64 [1], written with the settings; only where weights are rounded to fp8
    adapter_scale: Tensor | None = None  # f32 [1]: LoRA's alpha over r; written once

    def all(self) -> list[Tensor]:
        fixed = (getattr(self, port.name) for port in fields(self))
        return [
            *(t for t in fixed if isinstance(t, Tensor)),
            *self.row_inputs.values(),
            *self.metrics.values(),
        ]


@dataclass(frozen=True, slots=True)
class ParameterGroup:
    """Weights that are trained, as f32 shards of a flat buffer.

    Rank r has elements [r * n, (r + 1) * n), n = master.size. Each tensor says in which arena it lies.
    Elements that no checkpoint tensor covers are padding, and stay zero.
    """

    name: str
    master: Tensor
    first_moment: Tensor
    second_moment: Tensor
    gradient: Tensor  # holds the update's gradient from the last micro-step until `update`


@dataclass(frozen=True, slots=True)
class FrozenGroup:
    """Weights that are never updated, and so have no gradient or moments. The host writes them once."""

    name: str
    weights: Tensor  # a flat buffer, in the dtype in which the group is stored
    sharded: bool  # as a ParameterGroup is; otherwise every rank holds all of it
    # f32, for weights that are in E4M3 or that steps round to it: a power of two for all, or for each expert.
    scale: Tensor | None = None

    @property
    def is_in_e4m3(self) -> bool:
        """Whether the host rounds the weights under their scale, once and for all."""
        return self.scale is not None and self.weights.dtype == "e4m3"


@dataclass(frozen=True, slots=True)
class Piece:
    """A run of elements that is contiguous both in a checkpoint tensor and in its group."""

    tensor_start: int
    group_start: int
    length: int


@dataclass(frozen=True, slots=True)
class Initialiser:
    """From scratch: normal(mean a, deviation b), constant(a), uniform(low a, high b), or its log."""

    kind: Literal["normal", "constant", "uniform", "log_of_uniform"]
    a: float
    b: float = 0.0


@dataclass(frozen=True, slots=True)
class CheckpointTensor:
    name: str
    shape: tuple[int, ...]
    group: str
    pieces: tuple[Piece, ...]
    initialiser: Initialiser


@dataclass(frozen=True, slots=True)
class Lora:
    """What a build decides of its adapter beyond the shapes of `Model.adapters`."""

    rank: int  # of every module for which no pattern gave another
    dropout: float = 0.0
    alphas: dict[str, float] = field(default_factory=dict)  # of the modules that do not take the run's
    tokens: dict[str, list[int]] = field(default_factory=dict)  # by module, those whose rows are trained
    resized: bool = False  # the adapter's vocabulary may have another size than the base's


@dataclass(frozen=True, slots=True)
class Model:
    """What the runtime needs to load, check and export a Hugging Face checkpoint."""

    name: str
    vocab_size: int
    tensors: tuple[CheckpointTensor, ...]
    prefixes: dict[str, str]  # other spellings of a name's start, each to ours
    ties: dict[str, str]  # a name that a checkpoint may hold, to the trained tensor that it repeats
    untrained: tuple[str, ...]  # regular expressions for whole (respelt) names that are only carried along
    config: dict[str, Any]  # the config.json of a model trained from scratch
    must_match: dict[str, Any]  # what a checkpoint's flattened config must say, where it speaks
    adapters: tuple[CheckpointTensor, ...] = ()  # what LoRA trains, which is no part of that checkpoint
    added_tokens: tuple[str, ...] = ()  # a checkpoint that lacks them gets them, and rows for them
    lora: Lora | None = None

    @property
    def lora_r(self) -> int | None:
        return self.lora.rank if self.lora else None


@dataclass(frozen=True, slots=True)
class TowerPass:
    """An entry point that takes whole images, laid end to end as P patches, and its ports."""

    entry: TowerEntry
    predicted_seconds: float  # for one image that fills it
    pixels: Tensor  # u8 [P, 3 * patch_size ** 2], each patch by row, column and channel
    levels: Tensor  # f32 [3, 256]: what each channel's bytes are normalised to
    # i32 [2, P] each: a patch's row and column; its image's rows and columns; where that starts and ends.
    coordinates: Tensor
    extents: Tensor
    bounds: Tensor
    places: Tensor  # i32 [tokens]: the row of IMAGE_EMBEDDINGS that each token goes to, or -1 for none

    @property
    def tokens(self) -> int:
        return self.places.size


@dataclass(frozen=True, slots=True)
class Tower:
    """A frozen vision tower. To checkpoints and exports its tensors are carried ones, as without it."""

    patch_size: int  # in pixels
    merge_size: int  # a token is a square of patches, with this many on a side
    token_id: int  # of the placeholder for each of an image's tokens
    passes: tuple[TowerPass, ...]  # smallest first
    groups: tuple[FrozenGroup, ...]
    tensors: tuple[CheckpointTensor, ...]
    must_match: dict[str, Any]  # what a checkpoint's config must say of it, where it speaks

    @property
    def max_tokens(self) -> int:
        """Those of the largest image that it takes."""
        return self.passes[-1].tokens

    def written(self) -> list[Tensor]:
        """What the host writes: the weights, and each pass's ports."""
        values = (getattr(it, field.name) for it in self.passes for field in fields(it))
        return [*(group.weights for group in self.groups), *(it for it in values if isinstance(it, Tensor))]


@dataclass(frozen=True, slots=True)
class Job:
    card: str  # a hardware spec's name, or "cpu"
    architecture: str  # nvcc's name for the GPU, such as "sm_90a", or "cpu"
    ranks: int
    seq_len: int
    precision: Literal["bf16", "fp32", "fp8", "fp8-backward"]
    accumulation_steps: int  # a default; see `Program.accumulates`
    model_flops: int  # per rank and micro-step, without recomputation
    peak_flops: float  # the GPU's datasheet rate for this mixture of precisions, for MFU
    predicted_seconds: dict[str, float]  # by entry point
    context_ranks: int = 1  # neighbouring ranks that share a row
    # The parts of `model_flops` and `predicted_seconds` that shrink when documents are shorter than a row.
    attention_flops: int = 0
    attention_seconds: dict[str, float] = field(default_factory=dict)
    # Those that shrink when only some tokens have a target.
    head_flops: int = 0
    head_seconds: dict[str, float] = field(default_factory=dict)
    contention_seconds: float = 0.0  # of a micro-step, for the multiprocessors that NCCL holds
    exchange_seconds: float = 0.0  # of a micro-step, spent waiting for the links between a row's ranks
    build_flags: dict[str, Any] = field(default_factory=dict)  # under the keywords of `make_job`

    def ranks_along(self, axes: Sequence[Axis]) -> int:
        sizes = {"data": self.data_ranks, "context": self.context_ranks}
        return math.prod(sizes[axis] for axis in axes)

    def ranks_with(self, index: int, axes: Sequence[Axis]) -> list[int]:
        """The ranks that differ from rank `index` only along `axes`, itself among them."""
        own = self.place_of(index)
        fixed = [axis for axis in AXES if axis not in axes]
        return [r for r in range(self.ranks) if all(self.place_of(r)[axis] == own[axis] for axis in fixed)]

    def place_of(self, index: int) -> dict[Axis, int]:
        """Which row of a micro-step a rank takes, and which part of that row."""
        return {"data": index // self.context_ranks, "context": index % self.context_ranks}

    @property
    def unrehearsed_seconds(self) -> float:
        """The part of a micro-step's predicted time that a rank by itself does not spend."""
        return self.contention_seconds + self.exchange_seconds

    @property
    def data_ranks(self) -> int:
        """The rows in a micro-step."""
        return self.ranks // self.context_ranks

    @property
    def rank_len(self) -> int:
        """The tokens in one rank's part of a row."""
        return self.seq_len // self.context_ranks


@dataclass(frozen=True, slots=True)
class Buffer:
    """A named range of an arena. A lasting one is zero at start-up and keeps its bytes to itself."""

    name: str
    kind: str
    arena: Arena
    offset: int
    size: int
    lasting: bool


@dataclass(frozen=True, slots=True)
class Trial:
    """For `check`: windows of a Compute's tensors, on which its reference with `attributes` holds alone.

    That is so for a row whose tokens are below TRIAL_VOCABULARY, whose first TRIAL_TOKENS are whole
    documents, and which has no target after them.
    """

    entry: Entry
    index: int
    attributes: dict[str, Any]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


@dataclass(frozen=True, slots=True)
class Program:
    job: Job
    model: Model
    arena_bytes: dict[Arena, int]
    buffers: tuple[Buffer, ...]
    ports: Ports
    groups: tuple[ParameterGroup, ...]
    kernels: tuple[Kernel, ...]
    entries: dict[Entry, tuple[Instruction, ...]]
    algorithms: dict[str, int] = field(default_factory=dict)  # cuBLASLt candidates that tuning chose
    trials: tuple[Trial, ...] = ()
    frozen: tuple[FrozenGroup, ...] = ()
    tower: Tower | None = None  # with --images

    @property
    def trained_tensors(self) -> list[CheckpointTensor]:
        names = {group.name for group in self.groups}
        return [tensor for tensor in (*self.model.tensors, *self.model.adapters) if tensor.group in names]

    @property
    def has_frozen(self) -> bool:
        """Whether it holds weights that no update changes: some of the model's, or a vision tower."""
        return bool(self.frozen or self.tower)

    @property
    def expanded_len(self) -> int:
        """The most tokens in a row's documents. It is above `job.seq_len` where prefixes are shared."""
        return self.ports.documents.shape[1]

    @property
    def accumulates(self) -> bool:
        """Whether an update may take any number of micro-steps. Otherwise it takes exactly one."""
        return all(self.buffers[group.gradient.buffer].lasting for group in self.groups)

    @property
    def scoring_entry(self) -> Entry:
        """The forward-only entry point whose losses have the very bits of `micro_step`'s."""
        return "score" if "score" in self.entries else "evaluate"

    @property
    def objective(self) -> str:
        return "dpo" if PAIR_BOUNDS in self.ports.row_inputs else "sft"

    @property
    def targets_per_token(self) -> int:
        extra = self.ports.row_inputs.get(EXTRA_TARGETS)
        return 1 + (extra.shape[1] if extra else 0)

    def calls(self, kind: type[AnyCall]) -> list[AnyCall]:
        """Those of one kind, in every entry point."""
        computes = (item for items in self.entries.values() for item in items if isinstance(item, Compute))
        return [call for compute in computes for call in compute.every_call() if isinstance(call, kind)]
