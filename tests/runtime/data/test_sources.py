"""Data sets on the hub and on disk, their subsets and splits, and mixing them with weights."""

import io
import logging
import pickle
import re
import shutil
import subprocess
import sys
from collections import Counter

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.corpora import documents, jsonl, load, short_chat
from tests.support.fake_hub import DATA_SET, serving
from tests.support.photos import encoded, photo, write_image_tokenizer
from tests.support.trainers import small_job, trainer, write_rows
from trainer_runtime.data import load_corpus
from trainer_runtime.data.formats import hub_data
from trainer_runtime.errors import UserError

CARD = """---
configs:
- config_name: north
  default: true
  data_files:
  - {split: train, path: north/a-*}
  - {split: held_out, path: [north/b.jsonl]}
- config_name: south
  data_dir: south
---
# Ferries
"""


def records(*words):
    return jsonl({"text": word} for word in words).encode()


def words(corpus):
    return [bytes(tokens).decode() for tokens, _ in documents(corpus)]


def read(*sources):
    return words(load([str(source) for source in sources], None))


def read_as(source, **settings):
    return load_corpus([str(source)], None, seq_len=16, vocab_size=256, **settings)


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


FILES = {
    "README.md": CARD.encode(),
    ".gitattributes": b"*.parquet filter=lfs\n",
    "north/a-0.jsonl": records("n0", "n1", "n2"),
    "north/a-1.jsonl": records("n3", "n4"),
    "north/b.jsonl": records("held"),
    "south/train.jsonl": records("s0"),
    "south/dev.jsonl": records("s1"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with serving() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,  # it has its own address
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        hub.push(FILES)
        yield hub


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ("split=train", "n0 n1 n2 n3 n4"),
        ("split=held_out", "held"),
        ("subset=south", "s0"),
        ("subset=south,split=validation", "s1"),
        ("split=train[:2]+held_out", "n0 n1 held"),
        ("split=train[2:4]", "n2 n3"),
        ("split=train[-20%:]", "n4"),
        ("split=all", "n0 n1 n2 n3 n4 held"),
        ("split=all[-2:]", "n4 held"),
        ("data_dir=south", "s0"),
        ("data_dir=south,split=validation", "s1"),
        ("files=south/*,files=**/b.jsonl", "s1 s0 held"),
    ],
)
def test_a_subset_and_a_split_are_chosen_alike_on_the_hub_and_in_a_clone(hub, tmp_path, choices, expected):
    corpus = load(f"{DATA_SET},{choices}", None)
    assert words(corpus) == read(f"{write(tmp_path / 'clone', FILES)},{choices}") == expected.split()
    assert all(f"at commit {hub.head}" in remark for remark in corpus.remarks()) and corpus.remarks()


def test_only_the_training_split_is_fetched_by_default_and_places_name_the_hubs_files(hub):
    corpus = load(DATA_SET, None)
    assert sorted(hub.downloads) == [".gitattributes", "README.md", "north/a-0.jsonl", "north/a-1.jsonl"]
    assert corpus.origin(1, 2) == f"{DATA_SET}/north/a-1.jsonl:2"


@pytest.mark.parametrize(
    "layout",
    [
        {"data/train-00000-of-00001.jsonl": "yes", "data/test_sft-00000-of-00001.jsonl": "no"},
        {"training/a.jsonl": "yes", "eval/train.jsonl": "no"},
        {"chats_train.jsonl": "yes", "chats.test.jsonl": "no", "restrained.jsonl": "no"},
        {"chats.jsonl": "yes", "chats.csv": "no", "convert.py": "no"},
        {"chats.json": "yes", "config.json": "no"},
    ],
    ids=lambda layout: next(iter(layout)),
)
def test_without_a_card_names_tell_the_splits(hub, tmp_path, layout):
    hub.push(files := {name: records(word) for name, word in layout.items()})
    assert read(DATA_SET) == read(f"{write(tmp_path / 'clone', files)},split=train") == ["yes"]


def test_json_and_jsonl_are_read_together_and_a_card_may_be_a_yaml_file(hub):
    card = b"configs:\n- config_name: default\n  data_files: [b.json, a.jsonl]\n"
    hub.push({"a.jsonl": records("a0"), "b.json": records("b0"), "c.jsonl": records("c0")})
    assert read(DATA_SET) == ["a0", "b0", "c0"]
    hub.push(hub.commits[hub.head] | {".huggingface.yaml": card})
    assert read(DATA_SET) == ["b0", "a0"]


@pytest.mark.parametrize("has_listing", [True, False])
def test_what_hf_download_fetched_is_read_offline(hub, tmp_path, monkeypatch, has_listing):
    huggingface_hub.snapshot_download(DATA_SET, repo_type="dataset")
    if not has_listing:
        shutil.rmtree(next(tmp_path.glob("cache/*/trees")))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert read(f"{DATA_SET},split=held_out") == ["held"]


def test_a_hub_that_is_busy_is_asked_again(hub, monkeypatch):
    monkeypatch.setattr(hub_data, "_RETRY_SECONDS", (0, 0))
    hub.busy = 2
    assert read(f"{DATA_SET},split=held_out") == ["held"]


def push_shards(hub, suffix, length=25, card=None):
    """Four shards of numbered records."""

    def shard(first):
        texts = [f"{number:04}" for number in range(first, first + length)]
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file := io.BytesIO())
        return file.getvalue() if suffix == "parquet" else records(*texts)

    shards = {f"part-{number}.{suffix}": shard(number * length) for number in range(4)}
    hub.push(shards | ({"README.md": card} if card else {}))


def fetched(hub):
    return sorted(int(name[5]) for name in hub.downloads if name.startswith("part-"))


COUNTED = b"---\ndataset_info:\n  splits:\n  - {name: train, num_examples: 100}\n---\n"


@pytest.mark.parametrize(
    ("suffix", "card", "bounds", "taken", "shards"),
    [
        ("parquet", None, "[:1%]", range(1), [0]),
        ("parquet", None, "[49%:51%]", range(49, 51), [1, 2]),
        ("parquet", None, "[-3:]", range(97, 100), [3]),
        ("parquet", None, "[50:]", range(50, 100), [2, 3]),
        ("jsonl", None, "[:25]", range(25), [0]),
        ("jsonl", None, "[24:26]", range(24, 26), [0, 1]),
        ("jsonl", None, "[98:]", range(98, 100), [0, 1, 2, 3]),
        ("jsonl", COUNTED, "[:1%]", range(1), [0]),
        ("jsonl", None, "[:1%]", range(1), [0, 1, 2, 3]),
    ],
)
def test_a_slice_fetches_only_the_shards_that_it_reaches(
    hub, capsys, monkeypatch, suffix, card, bounds, taken, shards
):
    said = []
    push_shards(hub, suffix, card=card)
    hub.on_download = lambda: said.append(capsys.readouterr().err)
    source = f"{DATA_SET},split=train{bounds}"
    assert list(map(int, read(source))) == list(taken)
    assert fetched(hub) == shards
    assert re.search(rf"Fetching \d files? of {DATA_SET}: \d", "".join(said[: 1 + bool(card)]))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert list(map(int, read(source))) == list(taken)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_stream_is_read_only_as_far_as_the_run_needs(hub, suffix):
    push_shards(hub, suffix, length=1000)
    source = f"{DATA_SET},stream=true"
    assert (read_as(source, tokens_needed=0).streamed, fetched(hub)) == (1000, [0])
    corpus = read_as(source, tokens_needed=6000)
    assert (corpus.streamed, fetched(hub)) == (1575, [0, 1])  # stored runs depend on this figure
    assert list(map(int, words(corpus))) == list(range(1575))
    assert read_as(source, tokens_needed=6000).fingerprint == corpus.fingerprint
    assert words(read_as(f"{source},split=train[1575:]", tokens_needed=0))[0] == "1575"
    for whole in (read_as(source, tokens_needed=10**6), read_as(source)):
        assert (whole.streamed, len(whole.index)) == (None, 4000)


def test_a_local_stream_stops_early_and_other_sources_are_whole(tmp_path):
    write(tmp_path, {name: records(*["ab"] * 1500) for name in ("a.jsonl", "b.jsonl")})
    sources = [f"{tmp_path}/a.jsonl,stream=true", f"{tmp_path}/b.jsonl"]
    corpus = load_corpus(sources, None, seq_len=16, vocab_size=256, tokens_needed=100)
    assert Counter(corpus.index["file"].tolist()) == {0: 1000, 1: 1500}


def test_a_commit_can_be_named_or_remembered_and_then_needs_no_hub(hub):
    first = load(DATA_SET, None)
    [commit] = first.commits.values()
    hub.push(FILES | {"north/a-1.jsonl": records("new")})
    assert read(DATA_SET)[-1] == "new"
    hub.refusal = (503, "Unreachable")
    assert read(f"{DATA_SET},revision={commit}") == words(first)
    again = load_corpus([DATA_SET], None, seq_len=first.seq_len, vocab_size=256, commits=first.commits)
    assert again.fingerprint == first.fingerprint
    latest = load(DATA_SET, None)
    assert words(latest)[-1] == "new" and hub.head in latest.remarks()[0]


def test_a_resumed_run_keeps_to_the_commit_that_it_began_with(hub, tmp_path):
    def push(seed):
        rows = write_rows(tmp_path / "pushed.jsonl", 12, seed).read_bytes()
        hub.push({"train.jsonl": rows, "test.jsonl": rows})

    job = small_job(tmp_path, resume=True) | {"data": DATA_SET, "eval_data": f"{DATA_SET},split=test[:2]"}
    push(seed=0)
    began_with = hub.head
    trainer().run("train", **job, max_steps=1).succeeded()
    push(seed=1)
    for steps in (2, 3):
        log = trainer().run("train", **job, max_steps=steps).succeeded().stderr
        assert "Resuming from" in log and began_with in log and hub.head not in log
    anew = trainer().run("train", **job | {"output_dir": tmp_path / "anew"}, max_steps=1).succeeded()
    assert hub.head in anew.stderr


def test_a_local_path_wins(hub, tmp_path):
    write(tmp_path, {f"{DATA_SET}/a.jsonl": records("mine"), "b,weight=2": b"odd"})
    assert read(DATA_SET, "b,weight=2") == ["mine", "odd\n"]
    assert not hub.downloads


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("owner/absent", "hub has no such data set"),
        ("owner/absent.jsonl", "No file matches"),
        (f"{DATA_SET},revision=v9", "no such revision"),
        (f"{DATA_SET},files=*.csv", "none of its files matches"),
        (f"{DATA_SET},splt=test", "'splt' is not one of subset, split"),
        (f"{DATA_SET},split=train[1]", "split must be written as"),
        (f"{DATA_SET},split=train[10%:50]", "split must be written as"),
        (f"{DATA_SET},subset=east", r"'east' not found.*'north', 'south'.*subset=NAME"),
        (f"{DATA_SET},stream=yes", "true or false"),
        (f"{DATA_SET},split=a,split=b", "given twice"),
        (f"{DATA_SET},split=train[9:]", "Nothing is left"),
        *((f"{DATA_SET},weight={it}", "weight must be above 0") for it in ("0", "nan", "1e9", "half")),
        ("a.jsonl,split=test", "only split is train"),
        ("a.jsonl,revision=main", "local path"),
    ],
)
def test_a_mistake_is_named(hub, tmp_path, source, cause):
    write(tmp_path, {"a.jsonl": records("mine")})
    with pytest.raises(UserError, match=cause):
        read(source)


def test_a_gated_data_set_asks_for_a_login(hub):
    hub.refusal = (403, "GatedRepo")
    with pytest.raises(UserError, match=r"gated.*hf auth login"):
        read(DATA_SET)


def test_the_split_that_a_message_suggests_works(hub):
    with pytest.raises(UserError) as refusal:
        read(f"{DATA_SET},split=test")
    assert read(DATA_SET + "," + re.search(r"as in (\S+)\.$", str(refusal.value))[1])


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "test.jsonl"),
        ("train.txt", "valid.txt"),
        ("train/a.md", "test/a.md"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"),
    ],
    ids=lambda names: names[1],
)
def test_a_folder_of_splits_means_train_and_for_evaluation_its_held_out_split(tmp_path, names):
    contents = [records(it) if "jsonl" in names[0] else it.encode() for it in ("yes\n", "held\n")]
    folder = write(tmp_path / "json [copy]", dict(zip(names, contents, strict=True)))
    assert read(folder) == ["yes\n"]
    assert words(read_as(folder, held_out=True)) == ["held\n"]
    assert read(f"{folder},split=all") == ["yes\n", "held\n"]


PAIRS = [
    ("Train.jsonl", "Test.jsonl"),
    ("TRAIN/a.JSONL", "DEV/a.JSONL"),
    ("Training/a.jsonl", "Eval/train.jsonl"),
    ("trainset.jsonl", "testset.jsonl"),
    ("train.jsonl", "mytest.jsonl"),
    ("TrainingData.jsonl", "evalset.json"),
    ("train1.jsonl", "validation1.jsonl"),
    ("train.jsonl", "HeldOut.jsonl"),
    ("trainsets/a.jsonl", "holdout/a.jsonl"),
    ("gsmtrain2.jsonl", "gsmval2.jsonl"),
    ("qaTrain.jsonl", "chatsDev.jsonl"),
]


@pytest.mark.parametrize("names", PAIRS, ids=lambda names: names[1])
def test_a_pair_of_splits_may_be_spelt_in_many_ways(tmp_path, names):
    write(tmp_path, {names[0]: records("yes"), names[1]: records("held")})
    assert read(tmp_path) == read(f"{tmp_path},split=train") == ["yes"]
    assert words(read_as(tmp_path, held_out=True)) == ["held"]
    write(tmp_path / "South", {names[0]: records("south"), names[1]: records("held")})
    assert read(f"{tmp_path},data_dir=South") == ["south"]


def test_the_hub_too_keeps_a_test_set_out_of_training(hub):
    hub.push(
        {"trainset.jsonl": records("yes"), "Trainset.jsonl": records("too"), "testset.jsonl": records("no")}
    )
    assert read(DATA_SET) == ["too", "yes"]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["data.jsonl"], "test.jsonl"),
        (["Data.jsonl"], "Test.jsonl"),
        (["chats.jsonl"], "heldout.jsonl"),
        (["a.jsonl", "b.jsonl"], "evalset.jsonl"),
        (["a.txt", "b.txt"], "MyTestSet.txt"),
        (["training_data/train.jsonl"], "training_data/test.jsonl"),
    ],
    ids=str,
)
def test_held_out_data_among_other_files_is_refused_with_a_remedy_that_leaves_it_out(
    tmp_path, trained, held_out
):
    write(tmp_path, {name: records(name) for name in [*trained, held_out]})
    with pytest.raises(UserError, match="files=GLOB"):
        read(tmp_path)
    assert len(read(",files=".join([str(tmp_path), *trained]))) == len(trained)


@pytest.mark.parametrize(
    "names", [("latest.jsonl", "contest.jsonl", "retrieval.jsonl", "devices.jsonl"), ("HumanEval.jsonl",)]
)
def test_other_words_and_a_lone_file_name_no_split(tmp_path, names):
    assert len(read(write(tmp_path, {name: records(name) for name in names}))) == len(names)


def test_a_readme_with_no_metadata_is_no_cause_for_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    write(tmp_path, {"README.md": b"# Ferries\n", "train.jsonl": records("yes"), "test.jsonl": records("no")})
    assert read(tmp_path) == ["yes"] and not caplog.records


def test_what_windows_leaves_in_a_folder_is_not_trained(tmp_path):
    litter = {"desktop.ini": b"[.ShellClassInfo]", "a.txt:Zone.Identifier": b"[ZoneTransfer]"}
    assert read(write(tmp_path, {"a.txt": b"yes\n", **litter})) == ["yes\n"]


def test_held_out_data_is_the_only_split_or_else_must_be_named(hub):
    with pytest.raises(UserError, match=r"no split 'test' or 'validation'.*split=held_out"):
        read_as(DATA_SET, held_out=True)
    assert words(read_as(f"{DATA_SET},subset=south", held_out=True)) == ["s1"]
    hub.push({"questions.jsonl": records("only")})
    assert words(read_as(DATA_SET, held_out=True)) == ["only"]


def test_a_splits_files_keep_their_natural_order_and_strays_are_named(tmp_path):
    names = ["train-2.jsonl", "train-10.jsonl", "training.jsonl"]
    write(tmp_path, {name: records(name) for name in [*names, "test.jsonl", "extra.jsonl"]})
    corpus = load(tmp_path, None)
    assert words(corpus) == names and corpus.remarks()[0].endswith("extra.jsonl")
    assert read(f"{tmp_path},files=training*,files=train-*") == [names[2], *names[:2]]


def test_one_name_among_many_does_not_make_a_folder_of_splits(tmp_path):
    titles = ["Bullet train", "Ferry", "Tram"]
    assert len(read(write(tmp_path / "texts", {f"{it}.txt": b"Once." for it in titles}))) == 3
    folder = write(tmp_path / "records", {f"{it}.jsonl": records(it) for it in titles})
    with pytest.raises(UserError, match=r"most files.*,split=train.*/\*\*"):
        read(folder)
    assert (read(f"{folder},split=train"), read(f"{folder}/**")) == (titles[:1], titles)


def test_datasets_is_not_imported_for_a_file_or_a_plain_folder(tmp_path):
    write(tmp_path, {"plain/a.jsonl": records("one"), "train.jsonl": records("two")})
    script = (
        "import sys; from trainer_runtime.data import load_corpus;"
        "load_corpus(['plain', 'train.jsonl,split=train'], None, seq_len=8, vocab_size=256);"
        "sys.exit('datasets' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_held_out_documents_that_are_trained_on_are_counted(tmp_path):
    write(tmp_path, {"a.jsonl": records("aa", "bb", "cc"), "b.jsonl": records("dd", "cc", "aa")})
    trained, held_out = (load(tmp_path / name, None) for name in ("a.jsonl", "b.jsonl"))
    assert re.match(r"2 also in the training data.*b.jsonl:2", held_out.noting_overlap(trained).remarks()[0])
    assert not trained.split(1)[1].noting_overlap(trained.split(1)[0]).remarks()


def test_a_source_can_name_its_columns_or_take_a_text_by_lines(tmp_path):
    write(
        tmp_path, {"a.jsonl": b'{"text": "kept", "prompt": "x", "completion": "y"}', "b.txt": b"l1\r\n\r\nl3"}
    )
    assert read(f"{tmp_path}/a.jsonl,column=text", f"{tmp_path}/b.txt,lines=true") == ["kept", "l1", "l3"]


def test_a_record_keeps_its_number_in_its_file(tmp_path):
    write(tmp_path, {"a.json": b'[{"text": "aa"}, {"text": "bb"}, {"text": ""}, {"text": "dd"}]'})
    index = load(f"{tmp_path}/a.json,split=train[1:]", None).index
    assert index[["line", "record"]].tolist() == [(1, 2), (1, 4)]


def test_a_field_can_be_renamed_for_one_source(tmp_path):
    write(tmp_path, {"a.jsonl": b'{"Body": "first", "text": "title"}', "b.jsonl": records("second")})
    assert read(f"{tmp_path}/a.jsonl,field.text=Body", tmp_path / "b.jsonl") == ["first", "second"]
    assert read(tmp_path / "a.jsonl", tmp_path / "b.jsonl") == ["title", "second"]


@pytest.fixture
def two_files(tmp_path):
    write(tmp_path, {f"{name}.jsonl": records(*(f"{name}{n:02}" for n in range(20))) for name in "ab"})
    return tmp_path / "a.jsonl", tmp_path / "b.jsonl"


def test_a_weight_is_the_number_of_passes_in_an_epoch(two_files):
    a, b = two_files
    corpus = load([f"{a},weight=2.5", f"{b},weight=0.25"], None, seq_len=8)
    copies = Counter(words(corpus))
    assert Counter((word[0], count) for word, count in copies.items()) == {
        ("a", 2): 10,
        ("a", 3): 10,
        ("b", 1): 5,
    }
    assert [remark.rpartition(", ")[2] for remark in corpus.remarks()] == [
        "90.9% of the targets",
        "9.1% of the targets",
    ]
    assert corpus.pack(shuffle=True).epoch(seed=1).num_tokens.sum() == 3 * 55
    assert read(f"{b},weight=0.25") == [word for word in copies if word[0] == "b"]


def test_weights_are_part_of_the_fingerprint_unless_they_are_one(two_files):
    plain, one, two = (load(f"{two_files[0]}{it}", None).fingerprint for it in ("", ",weight=1", ",weight=2"))
    assert plain == one != two


def test_no_copy_of_a_held_out_document_is_trained_on(two_files):
    trained, held_out = map(words, load(f"{two_files[0]},weight=3", None).split(0.25))
    assert (len(trained), len(held_out)) == (45, 5) and not set(trained) & set(held_out)
    assert held_out == words(load(two_files[0], None).split(0.25)[1])


def test_the_images_of_a_data_set_lie_in_a_column_or_are_downloaded_as_advised(hub, tmp_path):
    from huggingface_hub import snapshot_download

    picture, folder = encoded(photo(20, 30)), write_image_tokenizer(tmp_path / "model")
    record = {"messages": short_chat(), "image": {"bytes": picture, "path": "gone.png"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), table := io.BytesIO())
    hub.push({"data/train-0.parquet": table.getvalue()})
    expected = load(DATA_SET, folder).fingerprint

    named = jsonl([record | {"image": "pictures/a.png"}]).encode()
    hub.push({"data/train.jsonl": named, "pictures/a.png": picture})
    with pytest.raises(UserError, match=f"hf download {DATA_SET} --repo-type dataset") as refusal:
        load(DATA_SET, folder)
    commit = re.search(r"--revision (\w+)", str(refusal.value))[1]
    snapshot_download(DATA_SET, repo_type="dataset", revision=commit)
    assert pickle.loads(pickle.dumps(load(DATA_SET, folder))).fingerprint == expected
