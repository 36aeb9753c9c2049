"""What fp8 costs in held-out loss, beside bf16 from the same checkpoint. With -s, the tests print it."""

import json
import statistics
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.compiler.models import test_paired_run as paired
from tests.support.models import build_package, compile_program, run_python
from tests.support.shared import shared_file
from tests.support.trainers import command_line
from tests.support.training import make_row
from tests.support.updates import run_updates
from trainer_runtime.data import load_corpus
from trainer_runtime.weights.hub import model_folder

pytestmark = pytest.mark.slow

SMOLLM2, SEQ_LEN = "HuggingFaceTB/SmolLM2-135M", 2048
LIMITS = {"fp8": 0.002, "fp8-backward": 0.0005}
SEEDS = (1, 2, 3)
RECIPES = {"full": ({}, 5e-5), "lora": ({"lora_r": 32}, 5e-4)}
LOSS_FOR_NOISE = 0.0286  # docs/fp8.md says how it was found


def check_held_out_losses(folder, source, rows, held_out, build, precisions=tuple(LIMITS), **flags):
    """Without shuffling, the seed decides only how weights are rounded and how an adapter starts."""
    data, evaluation = (
        paired.write_rows(folder / f"{name}.jsonl", part, [])
        for name, part in {"train": rows, "held_out": held_out}.items()
    )
    flags |= {"model": source, "data": data, "eval_data": evaluation, "no_shuffle": True, "save_steps": 0}
    seeds = {"bf16": SEEDS if "lora_r" in build else SEEDS[:1]} | dict.fromkeys(precisions, SEEDS)
    packages = {p: build_package(source, folder / p, "auto", precision=p, **build) for p in seeds}

    def final_loss(run):
        precision, seed = run
        arguments = command_line("train", **flags, seed=seed, output_dir=folder / f"{precision}-{seed}")
        return json.loads(run_python(packages[precision], *arguments).stdout)["eval_loss"]

    runs = [(precision, seed) for precision in seeds for seed in seeds[precision]]
    with ThreadPoolExecutor(len(runs)) as pool:
        losses = dict(zip(runs, pool.map(final_loss, runs), strict=True))
    means = {p: statistics.mean(losses[p, seed] for seed in seeds[p]) for p in seeds}
    gaps = {precision: means[precision] - means["bf16"] for precision in precisions}
    print(f"held-out loss {losses}, and above bf16's {gaps}")
    assert len(set(losses.values())) == len(runs), "every run must round in its own way"
    assert all(abs(gap) <= LIMITS[precision] for precision, gap in gaps.items()), gaps


def smollm2_rows(files, count):
    tokens = load_corpus(files, model_folder(SMOLLM2), seq_len=SEQ_LEN, vocab_size=49152).entry.tokens
    return np.array(tokens[: count * SEQ_LEN]).reshape(count, SEQ_LEN)


def rows_of_python(folder):
    """The novel would be learnt by heart. Python's own library is long enough for a single epoch."""
    library = Path(sysconfig.get_path("stdlib"))
    sources = (path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts)
    text = "".join(path.read_text("utf-8", "replace") for path in sources)[:9_000_000]
    (folder / "library.txt").write_text(text, "utf-8")
    return np.random.default_rng(0).permutation(smollm2_rows([folder / "library.txt"], 1032))


@pytest.mark.gpu
def test_smollm2_on_a_novel(tmp_path):
    rows = smollm2_rows([shared_file("data/pride_and_prejudice.txt")], 74)
    rate = {"learning_rate": 5e-5, "lr_scheduler_type": "constant", "warmup_steps": 0}
    check_held_out_losses(tmp_path, model_folder(SMOLLM2), rows[:64], rows[66:], {"seq_len": SEQ_LEN}, **rate)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_smollm2_after_a_thousand_updates(tmp_path, size, recipe, precision):
    """Evaluation takes bf16 weights, so this is the loss at which the model or the adapter is served."""
    rows, (build, rate) = rows_of_python(tmp_path), RECIPES[recipe]
    source, build = model_folder(f"HuggingFaceTB/SmolLM2-{size}"), {"seq_len": SEQ_LEN, **build}
    check_held_out_losses(tmp_path, source, rows[:1000], rows[1000:], build, [precision], learning_rate=rate)


def test_the_noise_in_smollm2s_gradients_leaves_room_for_the_limits(tmp_path):
    """Needs no GPU, so a new recipe can be judged here before it is given a thousand updates."""
    source = model_folder(SMOLLM2)
    rows = [make_row(SEQ_LEN, [(ids, ids)]) for ids in rows_of_python(tmp_path)[1000:1003]]

    def gradients(precision):
        program = compile_program(source, seq_len=SEQ_LEN, precision=precision)
        for row, seed in zip(rows, SEEDS, strict=True):
            found = run_updates(program, source, [[row]], read_weights=False, seed=seed).gradients
            yield {name: gradient for name, gradient in found.items() if "_proj" in name}

    exact = list(gradients("bf16"))
    # As Adam weighs them, here by a second moment for each row times one for each column.
    moments = {name: sum(np.square(each[name]) for each in exact) for name in exact[0]}
    weights = {name: v.mean() / np.outer(v.mean(1), v.mean(0)) for name, v in moments.items()}

    def power(tensors):
        return sum(float(np.vdot(np.square(tensor), weights[name])) for name, tensor in tensors.items())

    def noise(found, wanted):
        return power({name: found[name] - wanted[name] for name in wanted}) / power(wanted)

    noises = {precision: statistics.mean(map(noise, gradients(precision), exact)) for precision in LIMITS}
    print(f"the gradients' noise, as a share of their power: {noises}")
    assert 0 < noises["fp8-backward"] < noises["fp8"] < LIMITS["fp8"] / LOSS_FOR_NOISE


@pytest.mark.gpu
def test_the_small_hybrids_paired_run(tmp_path):
    """Its heads are of 256, as the 27B's are, so its attention's backward pass is in fp8 too."""
    held_out, tuning, pretraining = paired.excerpts()
    build = {"seq_len": paired.SEQ_LEN, "gradient_accumulation_steps": paired.ROWS}
    package = build_package("small-hybrid", tmp_path / "package", "auto", **build)
    data, output = paired.write_rows(tmp_path / "pretraining.jsonl", pretraining, []), tmp_path / "pretrained"
    run_python(
        package, "train", "--data", data, "--output-dir", output, "--from-scratch", *paired.PRETRAINING
    )
    check_held_out_losses(
        tmp_path, output / "final", tuning, held_out, build, learning_rate=paired.LEARNING_RATE
    )
