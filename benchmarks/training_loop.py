"""Times the loop of `train` on a data file by its caller's clock, with weights that no disk has to hold."""

import json
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from trainer_runtime.api import make_request
from trainer_runtime.hosting import host
from trainer_runtime.package import Package
from trainer_runtime.rehearsal.lone_rank import LoneRank
from trainer_runtime.rehearsal.weights import fill_weights
from trainer_runtime.training.batches import Progress
from trainer_runtime.training.callbacks import serving
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.logs.journal import Journal
from trainer_runtime.training.loop import Loop
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.run import Run
from trainer_runtime.training.startup import output_setup
from trainer_runtime.training.startup.sequence import StartingPoint, prepare_run
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices
from trainer_runtime.weights.byte_tokenizer import byte_tokenizer_files
from trainer_runtime.weights.scratch import RandomWeights

END = "!"  # of an answer


def random_weights(rank: LoneRank) -> AdaptedWeights:
    """Fills the rank of a LoRA build, and gives what stands for its source."""
    fill_weights(rank, seed=0)
    model = rank.program.model
    return AdaptedWeights(RandomWeights(model, 0), model, AdapterChoices())


def timed_updates(package: Package, records: Iterable[dict[str, str]], scratch: Path) -> list[dict[str, Any]]:
    """Trains on the records in their order, with a token for each byte and one that ends an answer.

    Returns the metrics of each update but the first, with the `seconds` since the callback of the one before.
    """
    files = byte_tokenizer_files() | {
        "config.json": json.dumps({**package.program.model.config, "eos_token_id": ord(END)}).encode(),
        "tokenizer_config.json": json.dumps({"eos_token": END}).encode(),
        "data.jsonl": "\n".join(map(json.dumps, records)).encode(),
    }
    for name, contents in files.items():
        (scratch / name).write_bytes(contents)
    options = TrainingOptions(no_shuffle=True, save_steps=0, learning_rate=1e-6)
    request = make_request(scratch, scratch / "data.jsonl", scratch / "out", options, None, False)
    run, calls = prepare_run(package.program, request), []
    with serving(lambda metrics: calls.append((time.perf_counter(), metrics)), None) as callbacks:
        train = partial(_train, replace(run, callbacks=callbacks))
        host(package.folder, package.program, train, references=package.references)
    return [metrics | {"seconds": now - before} for (before, _), (now, metrics) in pairwise(calls)]


def _train(run: Run, rank: LoneRank) -> None:
    """What `run_rank` does, except for loading the weights."""
    console, weights = Console(True, run.options.logging_steps), random_weights(rank)
    start = StartingPoint(weights, Progress(), resumed=False, recipe=run.recipe(rank.program, weights))
    with ExitStack() as resources:
        output_setup.claim(run, resources)
        output_setup.make_room(run, False, start.recipe, console)
        start.journal = Journal(run, rank.program.model.name, start.progress, start.recipe, console)
        resources.callback(start.journal.close)
        Loop(rank, run, start, console).train()
