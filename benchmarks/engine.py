"""Times the engine by the caller's clock, with packing and transfers, on one GPU and with random weights.

With MODEL's LoRA it times groups of answers to one prompt with and without shared prefixes, plain documents
against the step of `train`, `save_weights`, and the updates of `train` with DPO against those with SFT on the
same rows. With --small-model it times small and large calls, on one rank and on several that share the GPU.
It prints each figure as it comes, and then one line of JSON.

\b
    python -m benchmarks.engine --packages /scratch/engine --only-build    # needs no GPU
    python -m benchmarks.engine --packages /scratch/engine
"""

import hashlib
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

from benchmarks.training_loop import random_weights, timed_updates
from trainer_compiler import api
from trainer_runtime.engine.client import Engine
from trainer_runtime.engine.documents import Document, Documents
from trainer_runtime.engine.losses import Loss
from trainer_runtime.engine.options import OptimizerOptions
from trainer_runtime.engine.packing import PackedDocuments
from trainer_runtime.engine.ports import for_mean_loss
from trainer_runtime.engine.rank_engine import RankEngine
from trainer_runtime.engine.worker import Start
from trainer_runtime.package import Package
from trainer_runtime.program import NO_TARGET, Program
from trainer_runtime.rehearsal.lone_rank import LoneRank
from trainer_runtime.system.commands import run_command

PARTS = ("plain", "shared", "dpo", "calls")
RATE = 1e-5
NOT_FINITE = "An update was not finite, so its time means nothing."
LARGE_CALL_ROWS, SMALL_DOCUMENT = 16, 64
PAIRS_PER_ROW, PAIR_SHARING = 4, 1.5  # half of a pair's distinct tokens are its prompt


@dataclass(frozen=True)
class Groups:
    prompt: int
    answer: int
    answers: int

    @property
    def length(self) -> int:
        return self.prompt + self.answer

    def per_row(self, seq_len: int) -> int:
        """With sharing. Each answer has its own copy of the prompt's last token, which predicts its first."""
        return seq_len // (self.prompt - 1 + self.answers * (self.answer + 1))

    def draw(self, program: Program, count: int) -> list[Document]:
        rng, vocabulary, documents = np.random.default_rng(0), program.model.vocab_size, []
        for prompt in np.repeat(rng.integers(vocabulary, size=(count, self.prompt)), self.answers, axis=0):
            answer = rng.integers(vocabulary, size=self.answer)
            documents.append(
                {
                    "input_ids": np.append(prompt, answer),
                    "labels": np.append(np.full(self.prompt, NO_TARGET), answer),
                    "logprobs": np.full(self.length, -math.log(vocabulary)),
                    "advantages": np.full(self.length, rng.normal() / self.answer),
                }
            )
        return documents


class Figures(dict[str, float]):
    def note(self, name: str, value: float) -> float:
        click.echo(f"{name}: {value:,.3f}")
        self[name] = value
        return value


def random_start(rank: LoneRank) -> Start:
    return Start(random_weights(rank))


def open_engine(package: Package, load: Callable[..., Start] = random_start, **hosting: Any) -> Engine:
    return Engine(package, api.Hosting(**hosting), load, SimpleNamespace(end_tokens=()))


def timed(action: Callable[[], object], repeats: int) -> float:
    """The median seconds or, of two, the fewer, since the first may have had to warm up."""

    def once() -> float:
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return statistics.median_low(once() for _ in range(repeats))


def plain_documents(program: Program, length: int, rows: int = 1) -> list[Document]:
    count = rows * program.job.data_ranks * (program.job.seq_len // length)
    ids = np.random.default_rng(0).integers(program.model.vocab_size, size=(count, length))
    return [{"input_ids": it, "weights": np.full(length, 1 / ids.size)} for it in ids]


def update(engine: Engine, documents: list[Document], loss: str = "cross_entropy") -> None:
    engine.forward_backward(documents, loss)
    if engine.optim_step(RATE).skipped:
        raise api.UserError(NOT_FINITE)


def train_step(rank: LoneRank, documents: list[Document]) -> Callable[[], object]:
    """The work of the loop of `train` for one row, which it has built during the update before."""
    engine, program = RankEngine(rank), rank.program
    (contents,), _ = PackedDocuments(Documents(documents, program), program).share(0)
    row = replace(contents.build(program, Loss())[0], inputs={})

    def step() -> object:
        engine.forward_backward([for_mean_loss(row, row.num_targets)])
        engine.optim_step(OptimizerOptions(RATE), row.num_targets)
        return engine.outcome()

    return step


def time_plain(package: Package, groups: Groups, repeats: int, figures: Figures) -> None:
    program, ranks = package.program, []
    documents = plain_documents(program, groups.length)

    def load(rank: LoneRank) -> Start:  # a lone rank is a thread of this process
        start, step = random_start(rank), train_step(rank, documents)
        figures.note("train's step, s", timed(step, repeats))
        ranks.append(rank)
        return start

    with open_engine(package, load) as engine, tempfile.TemporaryDirectory() as scratch:
        started, waited = time.perf_counter(), ranks[0].waited_seconds
        seconds = timed(partial(update, engine, documents), repeats)
        host = time.perf_counter() - started - (ranks[0].waited_seconds - waited)
        figures.note("the same documents through the engine, s", seconds)
        figures.note("of which not waiting for the device, in its two calls, ms", 1e3 * host / repeats)
        figures.note("the engine's speed over train's", figures["train's step, s"] / seconds)

        rollouts = groups.draw(program, max(program.job.seq_len // (groups.answers * groups.length), 1))
        seconds = timed(partial(update, engine, rollouts, "ppo"), repeats)
        figures.note("groups without sharing, tokens/s", len(rollouts) * groups.length / seconds)

        save = partial(engine.save_weights, folder := Path(scratch, "adapter"))
        figures.note("save_weights to a new folder, s", timed(save, 1))
        figures.note("save_weights over the last, s", timed(save, repeats))
        figures.note("the adapter, GB", sum(path.stat().st_size for path in folder.iterdir()) / 1e9)


def time_shared(package: Package, groups: Groups, repeats: int, figures: Figures) -> None:
    rollouts = groups.draw(package.program, groups.per_row(package.program.job.seq_len))
    with open_engine(package) as engine:
        speed = len(rollouts) * groups.length / timed(partial(update, engine, rollouts, "ppo"), repeats)
    figures.note("groups with sharing, tokens/s", speed)
    if without := figures.get("groups without sharing, tokens/s"):
        figures.note("with sharing over without", speed / without)


def time_dpo(sft: Package, dpo: Package, repeats: int, figures: Figures) -> None:
    """The first update of each run is not timed, and DPO's comes after the reference has been scored."""
    rng, answer = np.random.default_rng(0), dpo.program.job.seq_len // (4 * PAIRS_PER_ROW)

    def text(length: int) -> str:
        return rng.integers(ord("a"), ord("z"), length, np.uint8).tobytes().decode()

    # Each answer gains an end token, and has its own copy of the prompt's last token.
    pairs = [
        {"prompt": text(2 * answer - 1), "chosen": f"A{text(answer - 2)}", "rejected": f"B{text(answer - 2)}"}
        for _ in range((1 + repeats) * PAIRS_PER_ROW)
    ]
    answers = [
        {"prompt": it["prompt"], "completion": it[key]} for it in pairs for key in ("chosen", "rejected")
    ]
    seconds, rows = {}, {}
    for name, package, records in ("SFT", sft, answers), ("DPO", dpo, pairs):
        with tempfile.TemporaryDirectory() as scratch:
            updates = timed_updates(package, records, Path(scratch))
        if any("skipped" in it for it in updates):
            raise api.UserError(NOT_FINITE)
        rows[name] = [(it["num_tokens"], it["num_targets"]) for it in updates]
        median = statistics.median_low(it["seconds"] for it in updates)
        seconds[name] = figures.note(f"an update of train with {name}, s", median)
    if rows["SFT"] != rows["DPO"]:
        raise api.UserError(f"The two runs had other tokens and targets in their rows: {rows}.")
    figures.note("DPO's update over SFT's", seconds["DPO"] / seconds["SFT"])


def time_calls(package: Package, threads: bool, figures: Figures) -> None:
    """A call's fixed cost is what a call of one row takes beyond each further row of a large call."""
    program, name = package.program, f"{package.program.job.ranks} rank(s)"
    repeats = 20 if program.job.ranks == 1 else 5
    length = min(SMALL_DOCUMENT, program.job.seq_len)
    row, rows = plain_documents(program, length), plain_documents(program, length, LARGE_CALL_ROWS)
    with open_engine(package, share_gpu=True, threads=threads) as engine:
        update(engine, row)
        small = timed(partial(engine.forward_backward, row[:1]), repeats)
        one = timed(partial(engine.forward_backward, row), repeats)
        large = timed(partial(engine.forward_backward, rows), repeats // 4)
        with_update = timed(partial(update, engine, row[:1]), repeats)
        forward = timed(partial(engine.forward, row[:1]), repeats)
        empty = timed(partial(engine.forward, []), repeats)
    figures.note(f"{name}: a call with no documents, ms", 1e3 * empty)
    figures.note(f"{name}: forward of one document, ms", 1e3 * forward)
    figures.note(f"{name}: forward_backward of one document, ms", 1e3 * small)
    figures.note(f"{name}: the same and optim_step, ms", 1e3 * with_update)
    figures.note(f"{name}: forward_backward of a row for each rank, ms", 1e3 * one)
    figures.note(f"{name}: of {LARGE_CALL_ROWS} rows for each rank, ms", 1e3 * large)
    figures.note(f"{name}: a call's fixed cost, ms", 1e3 * (one - (large - one) / (LARGE_CALL_ROWS - 1)))


def build(folder: Path, model: str, gpus: str, **flags: Any) -> Package:
    """Builds a package in `folder`, unless one with these flags is there."""
    key = hashlib.sha256(json.dumps([model, gpus, flags]).encode()).hexdigest()[:12]
    if not (package := folder / key).exists():
        api.build(api.make_job(api.load_model(model), gpus, **flags), package)
    return api.load(package).package


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", default="qwen3.8-27b")
@click.option("--gpu", default="H200")
@click.option("--layers", type=int, help="Keep only MODEL's first layers.")
@click.option("--precision")
@click.option("--seq-len", default=32768)
@click.option("--lora-r", default=32)
@click.option("--prompt", default=3584, help="Its tokens.")
@click.option("--answer", default=512, help="The tokens of each.")
@click.option("--answers", default=8, help="To each prompt.")
@click.option("--dpo-seq-len", default=16384)
@click.option("--small-model", default="small-hybrid")
@click.option("--small-seq-len", default=2048)
@click.option("--ranks", default=8, help="That share the GPU.")
@click.option("--threads/--processes", default=True, help="What hosts those ranks.")
@click.option("--repeats", type=click.IntRange(min=1), default=2, help="Of each of MODEL's steps.")
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--packages", type=Path, help="Keep the builds here, and use those that are here already.")
@click.option("--only-build", is_flag=True)
def main(**flags: Any) -> None:
    given, figures = SimpleNamespace(**flags), Figures()
    groups = Groups(given.prompt, given.answer, given.answers)
    if not groups.per_row(given.seq_len):
        raise api.UserError("A row must hold one group's distinct tokens. Raise --seq-len.")
    factor = max(groups.per_row(given.seq_len) * groups.answers * groups.length / given.seq_len, 1)
    sizes = {name: flags[name] for name in ("layers", "precision", "seq_len", "lora_r")}
    with tempfile.TemporaryDirectory() as scratch:
        builder, timings = partial(build, given.packages or Path(scratch)), []
        if "plain" in given.parts:
            timings.append(
                partial(time_plain, builder(given.model, given.gpu, **sizes), groups, given.repeats)
            )
        if "shared" in given.parts:
            package = builder(given.model, given.gpu, **sizes, share_prefixes=factor)
            timings.append(partial(time_shared, package, groups, given.repeats))
        if "dpo" in given.parts:
            paired = sizes | {"seq_len": given.dpo_seq_len, "share_prefixes": PAIR_SHARING}
            sft, dpo = (builder(given.model, given.gpu, **paired, objective=it) for it in ("sft", "dpo"))
            timings.append(partial(time_dpo, sft, dpo, given.repeats))
        for count in (1, given.ranks) if "calls" in given.parts else ():
            gpus = f"{count}x{given.gpu}"
            package = builder(given.small_model, gpus, seq_len=given.small_seq_len, lora_r=given.lora_r)
            timings.append(partial(time_calls, package, given.threads or count == 1))
        for timing in () if given.only_build else timings:
            timing(figures)
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    from benchmarks import engine  # ranks in other processes find `random_start` by its module's name

    run_command(engine.main, "python -m benchmarks.engine")
