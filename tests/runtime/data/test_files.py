"""Files as people save them give the tokens of a clean one, or a message that names the line."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.corpora import PROSE, documents, jsonl, load, short_chat, texts, tool_chat
from trainer_runtime.data import load_corpus
from trainer_runtime.data.formats import json_records
from trainer_runtime.data.problems import MAX_NESTING, MAX_RECORD_CHARACTERS
from trainer_runtime.errors import UserError

RECORDS = [tool_chat(), {"messages": short_chat()}, {"text": PROSE + "a\u2028b\x85c\r\nd"}]
CLEAN = jsonl(RECORDS)
GOOD = '{"text": "fine"}\n'


def parquet(records, **options):
    file = io.BytesIO()
    table = pyarrow.Table.from_struct_array(pyarrow.array(records)) if isinstance(records, list) else records
    pyarrow.parquet.write_table(table, file, **options)
    return file.getvalue()


SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1),
    "no last newline": lambda text: text.removesuffix("\n"),
    "blank lines around": lambda text: f"\n \n{text}\n\t\n\n",
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff"),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with a mark": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32")},
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-32-le", "utf-32-be")},
}
COMPRESSIONS = {
    "gz": gzip.compress,
    "two members.GZ": lambda contents: gzip.compress(contents[:9]) + gzip.compress(contents[9:]),
    "utf-16.gz": lambda contents: gzip.compress(contents.decode().encode("utf-16")),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda contents: pyarrow.compress(contents, "zstd", asbytes=True),
}
CONTAINERS = {
    "blank lines between": CLEAN.replace("\n", "\n\n  \n"),
    "escaped": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "array with a last comma": "[" + CLEAN.replace("\n", ",\n") + "]",
    "two arrays": json.dumps(RECORDS[:1]) + json.dumps(RECORDS[1:]),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "null fields": jsonl({"text": None, "messages": None, "tools": float("nan")} | it for it in RECORDS),
    "other fields": jsonl({"id": 7, "source": {"url": "x"}} | record for record in RECORDS),
    "parquet": parquet(RECORDS),
    "parquet in row groups": parquet(RECORDS, row_group_size=1, compression="zstd"),
    "gzipped parquet": gzip.compress(parquet(RECORDS)),
    "parquet of JSON strings": parquet(
        [{key: it if key == "text" else json.dumps(it) for key, it in record.items()} for record in RECORDS]
    ),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(("clean", "name"), [(CLEAN, "a.jsonl"), (PROSE, "a.txt")], ids=["jsonl", "text"])
def test_how_a_file_was_saved_does_not_matter(read, clean, name, saving):
    assert documents(read(SAVINGS[saving](clean), name=name)) == documents(read(clean))


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_nor_does_its_compression(read, compression):
    name = "a.jsonl." + compression.rpartition(".")[2]
    assert documents(read(COMPRESSIONS[compression](CLEAN.encode()), name=name)) == documents(read(CLEAN))


@pytest.mark.parametrize("container", CONTAINERS)
def test_nor_does_what_holds_the_records(read, container):
    name = "a.json" if "parquet" not in container else "a.parquet" + ".gz" * ("gzip" in container)
    corpus, clean = read(CONTAINERS[container], name=name), read(CLEAN)
    assert (documents(corpus), corpus.fingerprint) == (documents(clean), clean.fingerprint)


@pytest.mark.parametrize("block", [1, 2, 7, 64])
def test_a_record_may_be_cut_anywhere_by_the_end_of_a_block(monkeypatch, block):
    monkeypatch.setattr(json_records, "BLOCK", block)
    values = [{"a": [1.5e-3, True, None, "🙂\\\n"], "b": {"c": -12}}, {"d": False}] * 3
    for text in (jsonl(values), json.dumps(values), json.dumps(values, indent=1)):
        assert [record.value for record in json_records.JsonReader(io.StringIO(text), "utf-8")] == values
    lines = json_records.JsonReader(io.StringIO(f"{GOOD}\n{{bad\n{GOOD}"), "utf-8")
    assert [(it.line, isinstance(it.value, dict)) for it in lines] == [(1, True), (3, False), (4, True)]


def test_parquet_says_when_it_guessed_the_order_of_keys(read):
    assert "key order is a guess" in read(parquet(RECORDS), name="a.parquet").remarks()[0]
    assert not read(CONTAINERS["parquet of JSON strings"], name="a.parquet").remarks()


def test_parquet_columns_of_other_types(read):
    columns = {"text": pyarrow.array([PROSE.encode()]), "day": pyarrow.array([3], pyarrow.date32())}
    table = pyarrow.table(columns | {"hash": [b"\xff"]})
    assert documents(read(parquet(table), name="a.parquet")) == documents(read([{"text": PROSE}]))
    ids = pyarrow.table({"input_ids": pyarrow.array([[1, 2, 3]], pyarrow.large_list(pyarrow.uint16()))})
    assert documents(read(parquet(ids), name="a.parquet")) == [([1, 2, 3], [1, 2, 3])]


@pytest.mark.parametrize(
    "text",
    [
        "[1] A footnote.\n",
        "[[Wiki]] links\n",
        '["Well," she said] is a stage direction.\n',
        "{braces} in prose\n",
        '# Usage\n\nSend this:\n\n```json\n{"text": "x"}\n```\n',
        "PAR1 is a receptor.\n",
        "<!DOCTYPE html>\n<p>Markup under a name that promises no data.\n",
        "one stray\0 zero in a line\n",
        "Question, answer, and question again.\n",
    ],
)
def test_prose_that_resembles_another_format_is_text(read, model, text):
    assert texts(read(text, name="notes"), model) == [text + "<|endoftext|>"]


@pytest.mark.parametrize("name", ["data.json", "data.JSONL", "data.ndjson"])
def test_a_json_suffix_decides_for_json_in_any_layout(read, name):
    for layout in (CLEAN, CONTAINERS["indented array"], CONTAINERS["indented objects"]):
        assert documents(read(layout, name=name)) == documents(read(CLEAN))
    with pytest.raises(UserError, match=f"{name}:1: this is not valid JSON"):
        read(PROSE, name=name)


def test_json_under_another_suffix_is_text_only_if_that_is_txt(read, model):
    for name in ("part-0", "chats.jsonl.txt"):
        with pytest.raises(UserError, match=r"suffix decides.*End its name in .jsonl"):
            read(GOOD, name=name)
    corpus = read(GOOD, name="a.txt")
    assert texts(corpus, model) == [GOOD + "<|endoftext|>"] and ".jsonl" in corpus.remarks()[0]


BAD_LINES = {
    '{"text": "cut sho': "not valid JSON",
    '{"text": "a" "b": 1}': "not valid JSON",
    "{'text': 'Python'}": "not valid JSON",
    "// a comment": "not valid JSON",
    "```json": "not valid JSON",
    '{"text": "a", "text": "b"}': "'text' appears twice",
    '{"text": "half \\ud83d"}': "not valid Unicode",
    '{"text": "caf\udce9"}': "not valid UTF-8.*--data-encoding",
    '{"id": ' + "9" * 5000 + "}": "too many digits",
    '{"text": "a", "b": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}": "deeper than the limit of 64",
    '{"b": ' + "[" * 200_000: "deeper than the limit of 64",
    "17": "must be an object",
    '"a bare string"': "must be an object",
}


@pytest.mark.parametrize("line", [1, 3])
@pytest.mark.parametrize("bad", BAD_LINES, ids=lambda bad: ascii(bad[:24]))
def test_a_bad_line_is_named_or_skipped_on_request(read, bad, line):
    contents = (GOOD * (line - 1) + bad + "\n" + GOOD * 2).encode(errors="surrogateescape")
    with pytest.raises(UserError, match=f"a.jsonl:{line}: .*{BAD_LINES[bad]}.*--skip-bad-records"):
        read(contents, name="a.jsonl")
    counts = read(contents, name="a.jsonl", skip_bad_records=True).pack(shuffle=False).counts
    assert (counts.documents, list(counts.drops.values())) == (line + 1, [1])


def test_an_array_of_strings_is_texts_but_among_records_it_is_a_mistake(read):
    assert documents(read('["fine", "fine"]')) == documents(read(GOOD * 2))
    with pytest.raises(UserError, match="jsonl:2: a record must be an object"):
        read(GOOD + '["fine", "fine"]')


@pytest.mark.parametrize(
    "whole",
    [
        {"train": [{"text": "a"}], "test": [{"text": "b"}]},
        {"version": 1, "data": [short_chat()]},
        {"text": {"0": "a", "1": "b"}},
        {"prompt": ["a", "b"], "completion": ["c", "d"]},
        {"train": [{"text": "a" * (MAX_RECORD_CHARACTERS // 2)}] * 2},
    ],
    ids=["splits", "a list", "pandas", "columns", "large"],
)
def test_an_object_around_all_the_data_is_named_as_the_cause(read, whole):
    with pytest.raises(UserError, match=r"one JSON object around all its data.*train\.json"):
        read(json.dumps(whole), skip_bad_records=True)


def test_a_lone_record_may_have_such_a_field(read):
    assert len(read([{"text": "a b", "examples": [{"id": 1}]}]).index) == 1


def test_nesting_up_to_the_limit_is_read(read):
    inner = "[" * (MAX_NESTING - 1) + "]" * (MAX_NESTING - 1)
    assert len(read('{"text": "a b", "c": [], "b": ' + inner + "}").index) == 1


def test_an_endless_record_is_refused_without_being_held(read):
    endless = gzip.compress(b'{"text": "') + gzip.compress(b"a" * MAX_RECORD_CHARACTERS, 1) * 100
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"gz:1: .*larger than the limit of 16,777,216"):
            read(endless, name="a.jsonl.gz")
        assert tracemalloc.get_traced_memory()[1] < 8 * MAX_RECORD_CHARACTERS
    finally:
        tracemalloc.stop()


def test_a_huge_parquet_row_is_refused(read):
    with pytest.raises(UserError, match=r"parquet, row 2: .*larger than the limit"):
        read(parquet([{"text": "a"}, {"text": "a" * (MAX_RECORD_CHARACTERS + 1)}]), name="a.parquet")


def test_a_record_of_an_array_is_named_by_line_and_number(read):
    with pytest.raises(UserError, match=r"jsonl:5 \(record 2\): no known form has the fields 'body'"):
        read(json.dumps([{"text": "a"}, {"body": "b"}], indent=1))


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.json", '[{"text": "a"}, {"text": "b"}', "ends before its array is closed"),
        ("a.json", '[{"text": "a"}, {"text": }, {"text": "b"}]', "not valid JSON"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-20], "damaged or cut short"),
        ("a.jsonl", gzip.compress(CLEAN.encode(), mtime=0), r"binary.*\.jsonl\.gz"),
        ("a.parquet", parquet(RECORDS)[:-20], "not a whole Parquet file"),
        ("a", parquet(RECORDS), r"binary.*\.parquet"),
        ("a.txt", b"line one\nline two\ncaf\xe9\n", "txt:3: .*not valid UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0", "spreadsheet as text or CSV"),
        ("a.txt", "%PDF-1.4\n", "PDF"),
        ("a.txt", r"{\rtf1\ansi Hello.}", "RTF.*plain text"),
        ("a.csv", r"{\rtf1\ansi text}".encode("utf-8-sig"), "RTF.*plain text"),
        ("a.xml", '<?xml version="1.0"?>\n<?mso-application progid="Excel.Sheet"?>', "Office XML"),
        ("a.XLS", "<table><tr><td>text</td></tr></table>", "spreadsheet as text or CSV"),
        ("a.xls", "prompt\tcompletion\na\tb\n", r"end its name in .*\.tsv"),
        ("a.doc", "MIME-Version: 1.0\n", "formatted document"),
        ("a.txt", "\n\n<!DOCTYPE html>\n<title>input.txt</title>", "web page.*raw file"),
        ("a.jsonl", '<!-- saved -->\n<html lang="en">', "web page"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("a.txt", "", "Nothing is left.*empty file"),
        ("a.json", "[]\n", "Nothing is left.*empty file"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_a_damaged_or_foreign_file_is_never_skipped(read, name, contents, cause):
    with pytest.raises(UserError, match=cause):
        read(contents, name=name, skip_bad_records=True)


def test_a_named_encoding_serves_only_files_that_are_not_unicode(read, model):
    for saved in ("“Tromsø”\n".encode("cp1252"), "“Tromsø”\n".encode(), "“Tromsø”\n".encode("utf-16")):
        assert texts(read(saved, data_encoding="cp1252"), model) == ["“Tromsø”\n<|endoftext|>"]


def test_a_named_wide_encoding_needs_its_byte_order(read, model):
    saved = "今日は晴れです".encode("utf-16-le")  # no mark, and no zero byte to tell it by
    with pytest.raises(UserError, match=r"txt cannot be read as utf-16.*utf-16-le"):
        read(saved, data_encoding="utf-16")
    assert texts(read(saved, data_encoding="utf-16-le"), model) == ["今日は晴れです\n<|endoftext|>"]


def test_wide_text_with_no_mark_and_no_latin_start_is_read_as_the_message_advises(read, model):
    saved = "Привет, мир! Как дела?\n".encode("utf-16-le")
    with pytest.raises(UserError, match="--data-encoding utf-16-le"):
        read(saved)
    assert texts(read(saved, data_encoding="utf-16-le"), model) == ["Привет, мир! Как дела?\n<|endoftext|>"]


def test_folders_and_globs_are_read_in_natural_order(tmp_path):
    folder = tmp_path / "texts [copy]"
    names = ["README.md", "deep/part-1.txt", "part-2.txt", "part-10.txt"]
    for name in [*names, ".git/HEAD"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name + "\n")
    (folder / "deep/loop").symlink_to(folder)
    (folder / "figure.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")

    def contents(*arguments):
        return [bytes(tokens).decode().strip() for tokens, _ in documents(load(arguments, None))]

    assert contents(folder) == names
    assert contents(tmp_path / "*/part-*", folder / "README.md") == [*names[2:], names[0]]
    assert "1 file passed over" in load(folder, None).remarks()[0]


def test_the_readme_of_a_data_set_is_data_only_if_it_is_named(tmp_path, model):
    (tmp_path / "README.md").write_text("# A data set\n")
    (tmp_path / "dataset_info.json").write_text('{"splits": {}}')
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.parquet").write_bytes(parquet([{"text": "The data."}]))
    corpus = load(tmp_path, model)
    assert texts(corpus, model) == ["The data.<|endoftext|>"]
    assert not corpus.remarks()
    (tmp_path / "dataset_info.json").unlink()
    corpus = load(tmp_path / "**", model)
    assert texts(corpus, model) == ["The data.<|endoftext|>", "# A data set\n<|endoftext|>"]
    assert not corpus.remarks()


def test_what_lies_beside_a_folders_records_is_passed_over_and_named(tmp_path, model):
    strays = {
        "convert.py": "import json\n",
        "a.jsonl.bak": GOOD,
        "a.jsonl~": GOOD,
        "look.ipynb": '{"cells": []}',
    }
    strays |= {"NOTES.md": "To do.\n", "Makefile": "all:\n"}
    for name, text in (strays | {"a.jsonl": GOOD, "part-0.json": GOOD, "story.txt": "Once.\n"}).items():
        (tmp_path / name).write_text(text)
    corpus = load(tmp_path, model)
    assert [file.path.name for file in corpus.files] == ["a.jsonl", "part-0.json", "story.txt"]
    passed_over, texts_read = corpus.remarks()
    assert all(name in passed_over for name in strays) and "story.txt" in texts_read
    assert texts(load(tmp_path / "convert.py", model), model) == ["import json\n<|endoftext|>"]


def test_no_folder_or_glob_leads_into_a_folder_that_is_left_out(tmp_path):
    for name in ("a.txt", "out/checkpoint-1/b.txt", "out/mine/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "latest").symlink_to(tmp_path / "out/checkpoint-1")

    def found(argument):
        corpus = load_corpus([argument], None, seq_len=64, vocab_size=256, leave_out=[tmp_path / "out"])
        return [file.path.name for file in corpus.files]

    assert found(tmp_path) == found(tmp_path / "**") == found(tmp_path / "**/*.txt") == ["a.txt"]
    assert found(tmp_path / "out/mine") == found(tmp_path / "out/mine/c.txt") == ["c.txt"]
    with pytest.raises(UserError, match="is the output folder"):
        found(tmp_path / "out")


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    os.mkfifo(tmp_path / "pipe")
    causes = {"absent": "No file matches", "empty": "holds no", "link": "Cannot read", "pipe": "a pipe"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            load(tmp_path / name, None)
