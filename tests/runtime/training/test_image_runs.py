"""Runs, evaluations and engines on chats with images, against transformers' multimodal class."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest

from tests.support.corpora import chat, say
from tests.support.engines import open_engine
from tests.support.photos import photo
from tests.support.reports import run_compiler
from tests.support.trainers import assert_same_run, metrics, stopping_after, trainer, write_records
from tests.support.vision import model_inputs, seeing_model
from trainer_runtime.errors import UserError

PICTURES = {"cat.png": photo(37, 21), "twin.png": photo(37, 21, 1), "dog.png": photo(17, 30)}
QUESTIONS = [
    ("<image>What?", ["cat.png"]),
    ("<image>Who?", ["cat.png"]),
    ("<image>What?", ["twin.png"]),
    ("Is <image> a <image>?", ["dog.png", "cat.png"]),
    ("What?", []),
]
RECORDS = [chat(say("user", words), say("assistant", "A cat."), images=names) for words, names in QUESTIONS]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    model = seeing_model(folder)
    return SimpleNamespace(
        folder=folder, model=model, config=json.loads((folder / "config.json").read_text())
    )


@pytest.fixture(autouse=True)
def in_a_folder_of_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, picture in PICTURES.items():
        picture.save(name)
    write_records(Path("chats.jsonl"), RECORDS)


def built(source, **flags):
    return trainer(source.config, **{"gpus": "2xcpu", "seq_len": 128, "images": True} | flags)


def sharing(source):
    return built(source, share_prefixes=2, lora_r=2)


def expected_logprobs(source, record):
    """Of every token but the first, which has 0."""
    inputs = model_inputs(source.folder, record["messages"], [PICTURES[name] for name in record["images"]])
    logprobs = source.model(**inputs).logits[0, :-1].log_softmax(-1).detach()
    return np.append(0, logprobs.gather(1, inputs["input_ids"][0, 1:, None]))


def test_the_engine_and_eval_score_as_transformers_does(source):
    with open_engine(sharing(source), source.folder) as engine:
        documents = engine.tokenize(RECORDS)
        scored = engine.forward(documents)
        (unlabelled,) = engine.forward([{name: documents[3][name] for name in ("input_ids", "images")}])
        assert engine.forward_backward(documents).loss == pytest.approx(-sum(map(sum, scored)), rel=1e-5)
        assert engine.optim_step().grad_norm > 0

        first = documents[0]
        for wrong in ({"images": None}, {"images": documents[3]["images"][:1]}):
            with pytest.raises(UserError, match=r"documents\[0\] has 15 image tokens"):
                engine.forward([first | wrong])
        with pytest.raises(UserError, match="the images that `tokenize` gives"):
            engine.forward([first | {"images": ["cat.png"]}])
        PICTURES["dog.png"].save("cat.png")
        with pytest.raises(UserError, match=r"cat\.png has changed"):
            engine.forward_backward([first])
        PICTURES["cat.png"].save("cat.png")
        with PIL.Image.open("cat.png") as closed:
            pass
        for wrong, cause in ((closed, "closed before"), (np.zeros((8, 8, 3)), "must be a path")):
            with pytest.raises(UserError, match=cause):
                engine.tokenize([RECORDS[0] | {"images": wrong}])
        stray = {
            name: np.append(first[name], source.config["image_token_id"]) for name in ("input_ids", "labels")
        }
        assert engine.forward([first | stray])[0][-1] < 0  # as a sampler may write one

    flags = {"model": source.folder, "data": "chats.jsonl", "per_record": "each.jsonl"}
    sharing(source).run("eval", **flags).succeeded()
    each = map(json.loads, Path("each.jsonl").read_text().splitlines())
    for record, document, logprobs, figures in zip(RECORDS, documents, scored, each, strict=True):
        expected, is_target = expected_logprobs(source, record), document["labels"] >= 0
        np.testing.assert_allclose(logprobs, expected * is_target, atol=1e-4)
        assert figures["loss"] == pytest.approx(-expected[is_target].mean(), abs=1e-4)
    is_text = documents[3]["input_ids"] != source.config["image_token_id"]
    np.testing.assert_allclose(unlabelled, expected_logprobs(source, RECORDS[3]) * is_text, atol=1e-4)


def test_a_run_resumes_from_anywhere_unless_an_image_has_changed(source, tmp_path, monkeypatch):
    Path("data").mkdir()
    write_records(Path("data/chats.jsonl"), RECORDS * 2)
    flags = {"model": source.folder, "data": "data/chats.jsonl", "max_steps": 3, "max_pixels": 700}
    run = sharing(source).run
    run("train", **flags, output_dir="unbroken").succeeded()
    with stopping_after(1, monkeypatch):
        run("train", **flags, output_dir="out")

    monkeypatch.chdir("data")
    resume = {"output_dir": tmp_path / "out", "resume": True}
    run("train", **resume, max_pixels=300).refused("Cannot resume", "images")
    PICTURES["twin.png"].save(tmp_path / "cat.png")
    run("train", **resume).refused("Cannot resume", "images")
    PICTURES["cat.png"].save(tmp_path / "cat.png")
    run("train", **resume).succeeded()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_pairs_with_images_have_transformers_reference(source):
    pairs = [record | {"rejected_response": "A dog, I think."} for record in RECORDS]
    write_records(Path("pairs.jsonl"), pairs)
    flags = {"model": source.folder, "data": "pairs.jsonl", "output_dir": "out", "num_train_epochs": 1}
    built(source, objective="dpo").run("train", **flags).succeeded()
    assert "model = AutoModelForImageTextToText." in Path("out/final/README.md").read_text()
    assert metrics(Path("out"))[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    (references,) = np.load(next(Path("out").glob("*reference*"))).values()
    for record, (chosen, rejected) in zip(RECORDS, references, strict=True):
        worse = record | {"messages": [record["messages"][0], say("assistant", "A dog, I think.")]}
        margin = expected_logprobs(source, record).sum() - expected_logprobs(source, worse).sum()
        assert chosen - rejected == pytest.approx(margin, abs=1e-3)


def test_a_bundled_name_previews_and_forecasts_images(capsys):
    _, shown, _ = run_compiler(capsys, "data", "qwen3.5-0.8b", "chats.jsonl")
    assert "cat.png: 37 x 21 pixels, read as 352 x 224 in 77 tokens" in shown
    flags = "--layers", 1, "--gpus", "H100", "--data", "chats.jsonl", "--output-dir", "out", "--dry-run"
    status, forecast, _ = run_compiler(capsys, "train", "qwen3.5-0.8b", *flags)
    assert not status and "3 distinct images of 77 tokens" in forecast


def test_a_package_without_a_tower_names_the_flag(source):
    plain = built(source, images=False)
    plain.run("train", model=source.folder, data="chats.jsonl", output_dir="out").refused(
        "chats.jsonl:1", "--images"
    )
    with open_engine(plain, source.folder) as engine, pytest.raises(UserError, match="--images"):
        engine.forward(engine.tokenize(RECORDS))
