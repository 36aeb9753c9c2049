"""The `eval` command: scores a model, or a base with an adapter, on some data."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainer_runtime.checkpoints.adapter_sources import adapter_tokenizer_folder
from trainer_runtime.checkpoints.weight_sources import load_weights, open_weights, side_folder
from trainer_runtime.data import Corpus, DataOptions, Packing, pack_rows
from trainer_runtime.engine.rank_engine import RankEngine
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting, host, is_main_process
from trainer_runtime.package import Package
from trainer_runtime.program import Program
from trainer_runtime.rank import Rank
from trainer_runtime.training import adapting
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.scores import score
from trainer_runtime.training.startup.training_data import read_corpus
from trainer_runtime.weights.hub import model_folder
from trainer_runtime.weights.layout import Weights


def run_evaluation(
    package: Package,
    model: str,
    data: tuple[str, ...],
    data_options: DataOptions,
    hosting: Hosting,
    adapter: str | None,
    per_record: Path | None,
) -> dict[str, float]:
    """Gives the `eval_` figures and `num_targets`, and writes each record's own to `per_record`."""
    program, folder, console = package.program, model_folder(model), Console(is_main_process())
    open_evaluated = partial(_open_evaluated, folder, adapter)
    weights = open_evaluated(program)
    for remark in adapting.remarks(program, weights, training=False):
        console.warn(remark)
    tokenizer = adapter_tokenizer_folder(side_folder(folder), adapter)
    corpus = read_corpus(program, data, tokenizer, data_options, held_out=True, pair_room=None)
    per_record = per_record if is_main_process() else None
    if per_record:
        _check_writable(per_record, corpus)
    packing = pack_rows(corpus, False, program.expanded_len)
    console.say(packing.describe())
    (figures, records), *_ = host(
        package.folder,
        program,
        partial(_evaluate_rank, open_evaluated, packing, per_record is not None),
        hosting=hosting,
        references=package.references,
        data_fingerprint=f"{corpus.fingerprint} {weights.fingerprint} {adapter}",
    )
    if not math.isfinite(figures["eval_loss"]):
        raise UserError(f"The loss of {model} on this data is not finite. Check that its weights are sound.")
    if per_record:
        with per_record.open("w", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(record)}\n" for record in records)
    return figures | {"num_targets": packing.counts.targets}


def _check_writable(path: Path, corpus: Corpus) -> None:
    """Finds out before the evaluation, and not after it, whether the records' figures can go to `path`."""
    if path.exists() and any(path.samefile(file.path) for file in corpus.files):
        raise UserError(f"--per-record would overwrite {path}, which is read as data. Name another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()


def _open_evaluated(folder: Path, adapter_folder: str | None, program: Program) -> Weights:
    return adapting.with_evaluated_adapter(open_weights(folder, program.model), program, adapter_folder)


def _evaluate_rank(
    open_evaluated: Callable[[Program], Weights], packing: Packing, by_record: bool, rank: Rank
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    load_weights(rank, open_evaluated(rank.program))
    scores = score(RankEngine(rank), packing)
    assert scores, "only a run is stopped gracefully"
    return scores.figures(by_file=True), list(scores.records()) if by_record and rank.index == 0 else []
