"""The cache is keyed by all that matters, and survives races, kills and damage."""

import errno
import fcntl
import multiprocessing
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.corpora import PROSE, documents, jsonl, load, short_chat, tool_chat, write_tokenizer
from trainer_runtime.data.tokens import eviction, token_cache
from trainer_runtime.data.tokens.documents import DocumentReader
from trainer_runtime.data.tokens.token_cache import cached_entry
from trainer_runtime.data.tokens.tokenized import Document
from trainer_runtime.errors import UserError
from trainer_runtime.system.cache import cache_folder

RECORDS = [tool_chat(), {"text": PROSE}, {"text": ""}]
# Forking is quick, and these children use no library that has threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def counting(stop=50):
    return (Document(0, line, np.arange(1000) + line) for line in range(1, stop))


def test_the_same_content_is_not_read_again_under_another_name_or_row_length(read, monkeypatch):
    first = read(RECORDS, name="first.jsonl")
    monkeypatch.setattr(DocumentReader, "read", lambda self: pytest.fail("tokenized again"))
    second = read(RECORDS, name="second.jsonl")
    assert second.fingerprint == first.fingerprint
    assert second.remarks() == [remark.replace("first.", "second.") for remark in first.remarks()] != []
    assert read(RECORDS, seq_len=4096).fingerprint != first.fingerprint


def test_whatever_changes_the_tokens_changes_the_entry_and_the_fingerprint(read, model, tmp_path):
    records, template = [{"messages": short_chat() * 2}, {"text": PROSE}], tmp_path / "template"
    turns = "{% for m in messages %}{{ m.role }}{{ mark }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    template.write_text(turns)
    corpora = [
        read(records),
        read([*records, {"text": "more"}]),
        read(records, train_on="last"),
        read(records, data_fields={"text": "text"}, skip_bad_records=True),
        read(records, chat_template=str(template)),
        read(records, chat_template=str(template), chat_template_kwargs={"mark": "!"}),
    ]
    template.write_text(turns.replace(":", ">"))
    corpora.append(read(records, chat_template=str(template)))
    write_tokenizer(model, added={"<|im_end|>": True})
    corpora.append(read(records))
    assert len({corpus.fingerprint for corpus in corpora}) == len(corpora)


def test_a_cached_entry_does_not_excuse_a_record_that_this_run_refuses(read):
    records = [{"input_ids": [1, 2]}, {"input_ids": [1, 500]}]
    read(records)
    read(records, vocab_size=100, skip_bad_records=True)
    with pytest.raises(UserError, match="jsonl:2"):
        read(records, vocab_size=100)


@pytest.mark.parametrize("name", ["tokens", "labels", "index", "manifest.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_entry_is_made_again(read, name, damage):
    corpus = read(RECORDS)
    expected, path = (documents(corpus), corpus.remarks()), corpus.entry.folder / name
    contents = bytearray(path.read_bytes())
    contents[35] ^= 1
    path.unlink()
    if damage != "remove":
        path.write_bytes(contents if damage == "flip" else contents[:20])
    corpus = read(RECORDS)
    assert (documents(corpus), corpus.remarks()) == expected


def _ask(log):
    def produce():
        with log.open("a") as file:
            file.write("produced\n")
        time.sleep(0.2)  # so that the others arrive meanwhile
        return counting()

    assert cached_entry("key", produce).tokens[-1] == 999 + 49


def test_of_eight_threads_one_tokenizes(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(_ask, [tmp_path / "log"] * 8))
    assert (tmp_path / "log").read_text() == "produced\n"


def test_of_eight_processes_one_tokenizes(tmp_path):
    processes = [FORK.Process(target=_ask, args=[tmp_path / "log"]) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert (tmp_path / "log").read_text() == "produced\n"


def test_a_killed_writer_leaves_neither_a_lock_nor_half_an_entry(cache):
    def die_half_way():
        yield from counting(25)
        os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=cached_entry, args=["key", die_half_way])
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert next(cache.glob("*/tokens")).stat().st_size
    assert len(cached_entry("key", counting).index) == 49
    assert len(list(cache.glob("*/tokens"))) == 1


def test_machines_that_do_not_see_each_others_locks_share_an_entry(cache, monkeypatch):
    def overtaken():
        yield from counting(25)
        monkeypatch.setattr(eviction.platform, "node", lambda: "another machine")
        with ThreadPoolExecutor(1) as elsewhere:
            assert len(elsewhere.submit(cached_entry, "key", counting).result().index) == 49
        yield from list(counting())[24:]

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    assert cached_entry("key", overtaken).index["line"].tolist() == list(range(1, 50))
    assert len(list(cache.glob("*/tokens"))) == 1


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def test_a_file_system_without_locks_gets_one_whole_entry(tmp_path, cache, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(_ask, [tmp_path / "log"] * 8))
    assert len(list(cache.glob("*/tokens"))) == 1
    assert len(cached_entry("key", pytest.fail).index) == 49


def test_a_full_disk_is_named_and_leaves_nothing(read, cache, monkeypatch):
    def fail(folder, stream):
        (folder / "tokens").write_bytes(b"some")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(token_cache, "_write_arrays", fail)
    with pytest.raises(UserError, match=r"No space left.*TRAINER_COMPILER_CACHE"):
        read(RECORDS)
    assert not list(cache.glob("*/*"))


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, model, cache, monkeypatch):
    path = tmp_path / "growing.jsonl"
    path.write_text(jsonl([{"messages": short_chat()}]), encoding="utf-8")
    original = DocumentReader.read

    def append_and_read(reader):
        with path.open("a") as file:
            file.write('{"text": "late"}\n')
        return original(reader)

    monkeypatch.setattr(DocumentReader, "read", append_and_read)
    with pytest.raises(UserError, match="changed while it was read"):
        load(path, model)
    assert not list(cache.glob("*/*"))


def test_a_corpus_goes_to_another_process_without_its_tokens(read):
    corpus = read(PROSE * 2000, None)
    sent = pickle.dumps(corpus.pack(shuffle=True))
    assert len(sent) < corpus.entry.tokens.nbytes / 100
    assert documents(pickle.loads(sent).corpus) == documents(corpus)


def test_every_cache_is_private_and_one_that_was_not_becomes_so(read, cache):
    older = [cache, cache.with_name("packages")]
    for folder in [*older, mine := cache.with_name("not ours")]:
        folder.mkdir()
        folder.chmod(0o755)
    folders = [read(RECORDS).entry.folder, *older, cache_folder("cubins")]
    assert [it.stat().st_mode & 0o777 for it in [*folders, mine]] == [0o700] * 4 + [0o755]


@pytest.fixture
def room_for_two(monkeypatch):
    monkeypatch.setenv(eviction.LIMIT_VARIABLE, "0.0005")


def make(key, days_ago=0):
    folder = cached_entry(key, counting).folder
    for path in folder.iterdir():
        os.utime(path, (time.time() - days_ago * 24 * 3600,) * 2)
    return folder


def test_the_least_recently_used_entry_is_evicted(room_for_two):
    first, second = make("first", days_ago=2), make("second", days_ago=1)
    cached_entry("first", pytest.fail)
    third = make("third")
    assert [it.exists() for it in (first, second, third)] == [True, False, True]


def test_an_entry_that_a_job_holds_stays_until_it_lets_go(monkeypatch):
    monkeypatch.setenv(eviction.LIMIT_VARIABLE, "0")
    held = cached_entry("held", counting)
    make("second")
    assert pickle.loads(pickle.dumps(held)).tokens[-1] == 999 + 49  # as a rank that starts late
    folder, held = held.folder, None
    make("third")
    assert not folder.exists()


def test_another_machines_entry_stays_for_a_month(monkeypatch):
    monkeypatch.setattr(eviction.platform, "node", lambda: "elsewhere")
    recent, old = make("recent", days_ago=20), make("old", days_ago=40)
    monkeypatch.setattr(eviction.platform, "node", lambda: "here")
    monkeypatch.setenv(eviction.LIMIT_VARIABLE, "0")
    make("new")
    assert recent.exists() and not old.exists()


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv(eviction.LIMIT_VARIABLE, "20GB")
    with pytest.raises(UserError, match="number of gigabytes"):
        make("key")
