"""CSV and TSV give the tokens of the same records in JSON."""

import csv
import gzip
import io
import json
from collections import Counter

import pytest

from tests.support.corpora import PROSE, documents, tool_chat
from trainer_runtime.data.problems import MAX_RECORD_CHARACTERS
from trainer_runtime.data.records import fields
from trainer_runtime.errors import UserError

AWKWARD = [PROSE, 'She said "no", twice;\tthen left.', "007", "1.50", "NA", "null", "true", " padded "]
TABLES = {
    "instructions": [{"instruction": "Repeat it.", "response": text} for text in AWKWARD],
    "labelled": [{"id": "1", "text": text, "label": "0"} for text in AWKWARD],
    "one column": [{"text": text} for text in AWKWARD],
    "empty cells": [{"instruction": "Add.", "input": text, "output": "3"} for text in ("", "1 and 2")],
    "JSON cells": [{name: json.dumps(value) for name, value in tool_chat().items()}],
}


def table(records, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(records[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_has_the_fields_of_json(read, kind):
    assert documents(read(table(TABLES[kind]), name="a.csv")) == documents(read(TABLES[kind]))


RECORDS = TABLES["instructions"]
CLEAN = table(RECORDS)
SAVINGS = {
    "tabs.tsv": table(RECORDS, delimiter="\t"),
    "semicolons.csv": table(RECORDS, delimiter=";"),
    "all quoted.CSV": table(RECORDS, quoting=csv.QUOTE_ALL),
    "excel.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text.tsv": table(RECORDS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "blank rows.csv": f"\n,\n{CLEAN},\n\n",
    "no last line end.csv": CLEAN[:-1],
    "spaced header.csv": CLEAN.replace("instruction,response", " Instruction ,RESPONSE "),
    "excel's hint.csv": "sep=;\n" + table(RECORDS, delimiter=";"),
    "quoted hint.csv": '"sep=;"\r\n' + table(RECORDS, delimiter=";"),
    "hint saved again.csv": '"SEP=,",\n' + CLEAN,
    "hint of a rare delimiter.csv": "sep=^\n" + table(RECORDS, delimiter="^"),
    "powershell.csv": ("#TYPE System.Management.Automation.PSCustomObject\n" + CLEAN).encode("utf-16"),
    "powershell.tsv": "#TYPE Selected.System.Data.DataRow\t\n" + table(RECORDS, delimiter="\t"),
    "spaces after commas.csv": table(RECORDS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined files.csv": table(RECORDS[:2]).encode("utf-8-sig") + table(RECORDS[2:]).encode("utf-8-sig"),
    "index column.csv": table([{"": number} | record for number, record in enumerate(RECORDS)]),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_how_a_table_was_saved_does_not_matter(read, name):
    assert documents(read(SAVINGS[name], name=name)) == documents(read(RECORDS))


def test_a_title_above_the_header_is_named_as_the_cause(read):
    with pytest.raises(UserError, match="remove any title"):
        read(f"Answers,\n{CLEAN}", name="a.csv")


def test_commas_in_a_tsv_are_named_as_the_cause(read):
    with pytest.raises(UserError, match="split at tabs alone"):
        read(table(TABLES["empty cells"]), name="a.tsv")


@pytest.mark.parametrize(
    ("name", "contents", "cells"),
    [
        ("a.tsv", "text\nHello, world\nSecond; too\n", ["Hello, world", "Second; too"]),
        ("a.tsv", "text\tnotes, a, b\nHi\tn\n", ["Hi"]),
        ("a.tsv", 'id\ttext\n1\t"Hello," she said.\n', ['"Hello," she said.']),
        ("a.tsv", 'id\ttext\n1\t"Hello\n2\tbye"\n3\tok\n', ['"Hello', 'bye"', "ok"]),
        ("a.tsv", 'id\ttext\n1\t"Hello\n\n2\tbye"\n', ['"Hello', 'bye"']),
        ("a.tsv", 'id\ttext\n1\t"Yes, sir"\n2\t"Hello"\n', ['"Yes, sir"', '"Hello"']),
        ("a.tsv", 'id\ttext\n1\t"Yes, sir"\n2\tA 5" nail\n', ['"Yes, sir"', 'A 5" nail']),
        ("a.tsv", 'id\ttext\n1\t"Yes, sir"\n2\t"""Hello"""\n', ["Yes, sir", '"Hello"']),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n', ["two\nlines"]),
        ("a.tsv", 'text\n"two\nlines"\n', ["two\nlines"]),
        ("a.tsv", '"id"\t"text"\n1\t"Hello"\n', ["Hello"]),
        ("a.csv", "text,id\nAA,1\n|;,;\nCC,3\n", ["AA", "|;", "CC"]),
        ("a.csv", "sep=;\ntext\nYes, sir\n", ["Yes, sir"]),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_table_is_read_as_its_writer_meant_it(read, name, contents, cells):
    assert [bytes(tokens).decode() for tokens, _ in documents(read(contents, None, name))] == cells


def test_a_cell_of_a_wide_table_costs_no_more_look_ups_than_one_of_a_narrow_table(read, monkeypatch):
    class Name(str):
        def __hash__(self):
            look_ups[columns] += 1
            return super().__hash__()

    look_ups, keyword = Counter(), fields.keyword
    monkeypatch.setattr(fields, "keyword", lambda name: Name(keyword(name)))
    for columns in 20, 500:
        header, rows = "".join(f",c{number}" for number in range(columns)), 2000 // columns
        assert len(read(f"text{header}\n" + f"hello{',1' * columns}\n" * rows, None, "a.csv").index) == rows
    assert 2000 < look_ups[500] < 2 * look_ups[20]


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a,b,c", "It has 3 cells"), ("a", "It has 1 cell"), ("a,", "other half"), ("a,\udce9", "valid UTF-8")],
)
def test_a_bad_row_is_named_or_skipped_on_request(read, row, cause):
    contents = f'prompt,completion\n"one\ntwo",b\n\n{row}\nc,d\n'.encode(errors="surrogateescape")
    with pytest.raises(UserError, match=f"a.csv:5: .*{cause}"):
        read(contents, name="a.csv")
    assert read(contents, name="a.csv", skip_bad_records=True).index["line"].tolist() == [2, 6]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ('text\nfine\n"never closed\nmore\n', "a.csv:3: a cell starts with a quote"),
        ('text\n"Well" she said\n', "a.csv:2: a cell starts with a quote"),
        ("text\n" + "a" * 2 * MAX_RECORD_CHARACTERS, "a.csv:2: .*larger than the limit"),
        ("text,text\na,b\n", "a.csv:1: two columns are headed 'text'"),
        ("text\n", "Nothing is left.*empty file"),
        ("", "Nothing is left.*empty file"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_a_table_whose_rows_cannot_be_told_apart_is_never_skipped(read, contents, cause):
    with pytest.raises(UserError, match=cause):
        read(contents, name="a.csv", skip_bad_records=True)
