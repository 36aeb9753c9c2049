"""`--seq-len auto` and `--share-prefixes auto`, which fit the row to the data before the build."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainer_compiler.cli.auto_host import missing_bytes
from trainer_compiler.cli.build_options import AUTO, job_from_keywords
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.job import LONGEST_SEQ_LEN
from trainer_compiler.spec.local_gpus import local_gpus
from trainer_compiler.spec.model_sources import names_checkpoint
from trainer_runtime.checkpoints.adapter_sources import adapter_tokenizer_folder
from trainer_runtime.checkpoints.weight_sources import side_folder
from trainer_runtime.data import TOKENIZER_FILES, Corpus, DataOptions, load_corpus
from trainer_runtime.data.fitting import pair_sizes
from trainer_runtime.data.prefixes.saving import factor_for_pairs, find_saving
from trainer_runtime.data.tokens.token_cache import NO_LABELS
from trainer_runtime.data.vocabulary import with_eos, with_tokens
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import is_main_process
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.startup.end_tokens import closing_stop
from trainer_runtime.weights.hub import model_folder

_WANTED_UPDATES = 100
_SHORTEST_ROW = 64
_TEXT_CONTEXT = 2048  # text is not cut into shorter pieces than this for the sake of more updates
_LONGEST_FOR_CHATS = 32768  # so that one stray record cannot ask for a row that no plan fits
_COARSEST_ROUNDING = 2048


@dataclass(frozen=True)
class RunData:
    """The data of a run, and what decides its tokens."""

    model: str | None
    names: Sequence[str]
    options: TrainingOptions
    data_options: DataOptions
    leave_out: Sequence[Path] = ()
    is_held_out: bool = False  # `names` are evaluated, and not trained on
    _corpora: dict[tuple[object, ...], Corpus] = field(default_factory=dict, compare=False)

    @cached_property
    def tokenizer(self) -> Path | None:
        folder = side_folder(model_folder(self.model, TOKENIZER_FILES)) if self.model else None
        folder = folder and adapter_tokenizer_folder(folder, self.options.adapter)
        return folder if folder and any(folder.glob("tokenizer*")) else None

    def read(self, job: JobSpec, names: Sequence[str], seq_len: int, held_out: bool) -> Corpus:
        """Tokenizes files into the cache, where the run finds them, since the key lacks the row's length."""
        pair_room = int(job.share_prefixes * seq_len) if job.objective == "dpo" else None
        if (key := (*names, seq_len, held_out, pair_room)) not in self._corpora:
            tokenizer = with_tokens(self.tokenizer, job.model.added_tokens)
            stop = (
                closing_stop(tokenizer, self.data_options, self.model) if job.lora_r and not held_out else ()
            )
            self._corpora[key] = load_corpus(
                names,
                with_eos(tokenizer, self.data_options.eos_token),
                seq_len=seq_len,
                vocab_size=job.model.vocab_size,
                options=self.data_options,
                leave_out=self.leave_out,
                held_out=held_out,
                tokens_needed=None if held_out else 0,  # of a stream, only the start
                pair_room=pair_room,
                closing_stop=stop,
            )
        return self._corpora[key]


def left_to_the_data(keywords: Mapping[str, Any]) -> list[str]:
    return [name for name in ("seq_len", "share_prefixes") if keywords.get(name) == AUTO]


def unfitted_job(source: str, keywords: Mapping[str, Any]) -> JobSpec:
    """The job for these keywords, with the model's defaults for what they leave to the data."""
    chosen = left_to_the_data(keywords)
    return job_from_keywords(source, {name: it for name, it in keywords.items() if name not in chosen})


def fitted_to_data(job: JobSpec, keywords: Mapping[str, Any], data: RunData) -> JobSpec:
    """Chooses what the keywords of an `unfitted_job` leave to the data, and says why."""
    chosen, console = left_to_the_data(keywords), Console(is_main_process())
    if "seq_len" in chosen:
        seq_len, reason = _choose_row(job, data)
        console.say(f"--seq-len auto is {seq_len:,}, {reason}.")
        job = replace(job, seq_len=seq_len)
    if "share_prefixes" in chosen:
        factor, reason = _choose_sharing(job, data)
        console.say(f"--share-prefixes auto is {factor:g}, {reason}.")
        job = replace(job, share_prefixes=factor)
    return job


def previewed_row(
    model: str, files: Sequence[str], add_tokens: Sequence[str], options: DataOptions, objective: str
) -> int:
    """The row that `train` would choose on this machine with no other flags, for the `data` command."""
    try:
        keywords = {"gpus": AUTO if local_gpus() else "cpu", "seq_len": AUTO, "add_tokens": add_tokens}
        job = unfitted_job(model, keywords | {"objective": objective})
    except UserError:  # a tokenizer can be previewed without a model that could be trained here
        return _LONGEST_FOR_CHATS
    data = RunData(model if names_checkpoint(model) else None, files, TrainingOptions(), options)
    return fitted_to_data(job, keywords, data).seq_len


def _choose_row(job: JobSpec, data: RunData) -> tuple[int, str]:
    """Gives a length that holds every chat, yet leaves the run enough updates, and the reason for it.

    `job` has the model's default row.
    """
    options, data_options, model = data.options, data.data_options, job.model
    corpus = data.read(job, data.names, LONGEST_SEQ_LEN, data.is_held_out)
    documents = trained = _units(job, corpus)
    if options.eval_data:
        documents = np.concatenate(
            [trained, _units(job, data.read(job, options.eval_data, LONGEST_SEQ_LEN, True))]
        )
    unit = "pair" if corpus.paired else "chat"
    is_text = documents["label_start"] == NO_LABELS
    chats, longest_text = documents["length"][~is_text], int(documents["length"][is_text].max(initial=1))
    most = max(job.seq_len, min(model.max_position_embeddings, _LONGEST_FOR_CHATS))
    most = min(most, model.sliding_window or most)
    longest_chat = int((chats[chats <= most] if data_options.overlong == "drop" else chats).max(initial=1))

    held_share = options.eval_fraction / (len(trained) if options.eval_fraction >= 1 else 1)
    tokens = math.inf if corpus.streamed else int(trained["length"].sum()) * (1 - held_share)
    tokens *= options.num_train_epochs if options.max_steps < 0 else 1
    # The row decides where texts are split, and an evaluation must not depend on the number of GPUs.
    rows_per_update = 1 if data.is_held_out else job.data_ranks * job.accumulation_steps
    for_updates = max(tokens / (_WANTED_UPDATES * rows_per_update), _SHORTEST_ROW)
    if most_documents := data_options.documents_per_row:
        for_updates = min(for_updates, _rounded_up(most_documents * documents["length"].max()))
    choices = [
        (
            min(2 ** int(math.log2(min(for_updates, LONGEST_SEQ_LEN))), job.seq_len),
            "to suit the amount of data" if data.is_held_out else f"aiming at {_WANTED_UPDATES} updates",
        ),
        (min(_rounded_up(longest_text), _TEXT_CONTEXT, job.seq_len), "so that texts keep their context"),
        (_rounded_up(longest_chat), f"as the longest {unit} has {longest_chat:,} tokens"),
    ]
    if most_documents and corpus.paired:
        batch = _rounded_up(np.sort(chats)[-most_documents:].sum())
        choices.append((batch, f"so that it holds any {most_documents} of the pairs"))
    seq_len, reason = max(choices, key=lambda choice: choice[0])
    shortest = max(_TEXT_CONTEXT, *(tokens for tokens, _ in choices[1:]))
    while seq_len > shortest and missing_bytes(replace(job, seq_len=seq_len + -seq_len % job.row_multiple)):
        seq_len, reason = max(seq_len // 2, shortest), "as a longer row would crowd the GPU's memory"
    if longest_chat > most:
        reason = f"the most that it chooses, though the longest {unit} has {longest_chat:,} tokens"
    return min(seq_len + -seq_len % job.row_multiple, most - most % job.row_multiple), reason


def _units(job: JobSpec, corpus: Corpus) -> np.ndarray:
    """An index of all that must lie within one row: each document, or each pair with the length it needs."""
    if not corpus.paired:
        return corpus.index
    pairs, (_, distinct, whole) = corpus.index[::2].copy(), pair_sizes(corpus.index)
    pairs["length"] = np.maximum(distinct, np.ceil(whole / job.share_prefixes))
    return pairs


def _choose_sharing(job: JobSpec, data: RunData) -> tuple[float, str]:
    """Gives the factor for --share-prefixes, and the reason for it."""
    corpus, options = data.read(job, data.names, job.seq_len, data.is_held_out), data.options
    if corpus.paired:
        held_out = data.read(job, options.eval_data, job.seq_len, True) if options.eval_data else corpus
        factor = factor_for_pairs(corpus, not options.no_shuffle, int(pair_sizes(held_out.index)[2].max()))
        # The pairs of a stream that are not read yet may need more.
        factor = max(factor, job.share_prefixes * bool(corpus.streamed))
        return factor, "so that a pair's prompt is computed once"
    corpus = corpus.split(options.eval_fraction)[0] if options.eval_fraction else corpus
    saving = find_saving(corpus.pack(shuffle=not options.no_shuffle))
    if saving is None:
        return 1.0, "as sharing would save too few rows of this data"
    return saving.factor, f"which is an estimated {saving.speed_up:.2f} times as fast on this data"


def _rounded_up(length: int) -> int:
    """Rounds up to a power of two or, where that would waste much memory, to a multiple of 2,048."""
    return int(min(2 ** math.ceil(math.log2(length)), length + -length % _COARSEST_ROUNDING))
