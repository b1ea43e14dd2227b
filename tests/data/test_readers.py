"""Every format, saved every usual way, gives the same documents. What is ambiguous is refused by name."""

import bz2
import csv
import gzip
import io
import json
import lzma
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from data import DataError
from data.corpus import Corpus
from data.errors import say_once
from data.read import records
from data.read import text as read_text
from data.read.records import ReadSettings
from tests.data.helpers import jsonl, prose, store_of, texts_of, write

TEXTS = [
    "007",
    "NA",
    "null",
    "1e5",
    'a "quoted", cell;\twith\n\nlines',
    "  café 船 🚢\u2028x ",
    "<|endoftext|>",
    "=1+1",
]
COMPRESSORS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zst": zstandard.compress}


def table(texts, delimiter=",", field="text"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([("id", field), *enumerate(texts)])
    return file.getvalue()


def columns(texts, writer):
    file, rows = io.BytesIO(), pa.table({"id": range(len(texts)), "text": texts})
    with writer(file, rows.schema) as open_writer:
        open_writer.write_table(rows, 3)
    return file.getvalue()


TEXT_FILES = {
    "a.jsonl": jsonl(TEXTS),
    "lines.json": jsonl(TEXTS),
    "array.json": json.dumps([{"text": text} for text in TEXTS]),
    "indented.json": json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS),
    "jq.jsonl": "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS),
    "a.csv": table(TEXTS),
    "semicolons.csv": table(TEXTS, ";"),
    "excel.csv": "sep=;\n" + table(TEXTS, ";"),
    "a.tsv": table(TEXTS, "\t"),
}
FILES = {name: content.encode() for name, content in TEXT_FILES.items()} | {
    "a.parquet": columns(TEXTS, pq.ParquetWriter),
    "stream.arrow": columns(TEXTS, pa.ipc.new_stream),
    "file.arrow": columns(TEXTS, pa.ipc.new_file),
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n \n{text}\n\n",
    "no final newline": lambda text: text.removesuffix("\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_formats_plain_and_compressed(read, name):
    assert read(name, FILES[name]) == TEXTS
    for suffix, compress in COMPRESSORS.items():
        half = len(FILES[name]) // 2  # two members, as `cat` and parallel compressors make
        content = compress(FILES[name][:half]) + compress(FILES[name][half:])
        assert read(f"my café [1]/{name}.{suffix}".upper(), content) == TEXTS


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(read, how):
    for name, content in TEXT_FILES.items():
        assert read(name, SAVED[how](content)) == TEXTS, name
    assert read("a.md", SAVED[how]("  # Café\n\nText.\n")) == ["  # Café\n\nText."]


def test_only_the_text_field_matters(read):
    rows = '{"text":"a","m":1}\n{"m":{"x":[1]},"text":"b"}\n{"Text":"c","m":NaN}\n{"text":"d","m":%s}' % ("9" * 5000)
    assert read("a.jsonl", rows) == list("abcd")
    assert read("b.jsonl", b'{"text":"a","author":"Ren\xe9"}') == ["a"]
    assert read("a.csv", table(TEXTS, field="Text ")) == TEXTS
    assert read("typed.csv", 'id, text\n1, a\n2, "b, c"') == ["a", "b, c"]
    assert read("c.jsonl", jsonl(TEXTS, "body"), text_field="body") == TEXTS
    assert read("long.csv", table(["x" * 500_000])) == ["x" * 500_000]


@settings(max_examples=60)
@given(st.lists(st.text(min_size=1).filter(str.strip), max_size=6), st.integers(2, 40), st.sampled_from([None, 1]))
def test_json_arrays_do_not_depend_on_where_the_buffer_ends(texts, chunk, indent):
    content = json.dumps([{"n": -1.5e10, "text": text, "ok": False} for text in texts], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(read_text, "CHUNK_CHARACTERS", chunk)
        assert list(read_text.read_json(read_text.TextFile(io.StringIO(content), "a"), ReadSettings())) == texts


def test_the_unit_of_a_text_file_is_explicit(read):
    content = "one \n two\n \n\nthree\n"
    assert read("a.txt", content) == ["one \n two\n \n\nthree"]
    assert read("a.txt", content, text_unit="paragraph") == ["one \n two", "three"]
    assert read("a.txt", content, text_unit="line") == ["one ", " two", "three"]


def test_encoding_and_format_can_be_named(read):
    assert read("wiki.raw", "café".encode("cp1252"), format="text", encoding="cp1252") == ["café"]


def test_folders_and_globs(tmp_path, cache, capsys):
    files = {"b/1.jsonl": jsonl("b"), "a.csv": table("a"), "c.txt": "c", "README.md": "x", ".x.txt": "x", "x.png": "x"}
    for name, content in files.items():
        write(tmp_path / name, content)
    for _ in range(2):
        assert texts_of(store_of(tmp_path, cache).documents()) == list("abc")
    assert capsys.readouterr().err.count("leaving out 2 file(s)") == 1
    assert texts_of(store_of(tmp_path / "**/*.jsonl", cache).documents()) == ["b"]


def test_save_to_disk(tmp_path, cache):
    from datasets import Dataset, DatasetDict

    splits = DatasetDict(train=Dataset.from_dict({"text": TEXTS}), test=Dataset.from_dict({"text": ["t"]}))
    splits.save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    write(tmp_path / "train/cache-1234.arrow", FILES["stream.arrow"])  # what `map` leaves behind
    assert texts_of(store_of(tmp_path, cache).documents()) == TEXTS
    assert texts_of(store_of(tmp_path, cache, split="test").documents()) == ["t"]
    assert texts_of(store_of(tmp_path / "test", cache).documents()) == ["t"]
    stores = Corpus(str(tmp_path), valid_split="test", cache_dir=cache).stores()
    assert [texts_of(store.documents()) for store in stores] == [TEXTS, ["t"]]
    with pytest.raises(DataError, match="train, test, and no dev"):
        store_of(tmp_path, cache, split="dev")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"id": 1, "body": "x"}', r"a.jsonl, line 1: no field 'text'.*'id', 'body'.*data.text_field"),
        ("a.jsonl", '{"Text": "x", "TEXT": "y"}', "more than one field"),
        ("a.jsonl", '\n{"text": "x"}\n\n{"text": "y\n', r"(?s)a.jsonl, line 4: broken JSON.*data.on_error=skip"),
        ("a.jsonl", '{"text": 7}', "line 1: the text field holds a number"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: not valid text"),
        ("a.jsonl", '{"text": ""}\n{"text": null}', "has no documents; skipped 2 empty"),
        ("a.jsonl", "", "has no documents"),
        ("a.json", '[\n{"text": "x"},\n{"text" "y"}]', "a.json, line 3: broken JSON"),
        ("a.json", '[\n{"text": "x"}', "line 2: broken or truncated JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "id;body\n1;x\n", "no field 'text'.*'id', 'body'"),
        ("a.csv", "My export\n\nid,text\n1,x\n", "line 3 looks like the header, but a title is above it"),
        ("a.csv", "id,text\n1,x\n2,y, and z\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'id,text\n1,"x\n2,y\n', "line 2: broken quoting"),
        ("a.txt", "one\ncafé".encode("cp1252"), "a.txt, line 2: not valid text.*data.encoding"),
        ("a.txt", "one".encode("utf-16")[:-1], "not valid text"),
        ("a.txt", "a line of text\nand\0 another", "line 2: a NUL character"),
        ("a.parquet", FILES["a.parquet"][:-20], "a.parquet is truncated"),
        ("a.arrow", FILES["stream.arrow"][:-30], "a.arrow is truncated"),
        ("a.docx", "x", "known type"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_cause(read, name, content, message):
    with pytest.raises(DataError, match=message):
        read(name, content)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_truncated_archive_is_never_taken_for_a_short_one(read, suffix, on_error):
    content = COMPRESSORS[suffix](jsonl(prose(3000)).encode())
    with pytest.raises(DataError, match=rf"a.jsonl.{suffix} is truncated or damaged after line \d+"):
        read(f"a.jsonl.{suffix}", content[:-3], on_error=on_error)


def test_skipped_rows_are_counted(tmp_path, cache):
    rows = '{"text":"cut",\n{"text":"a"}\n{"text":""}\n{"text":null}\n{"x":1}\n{"text":[1]}\n{"text":"b"}'
    store = store_of(write(tmp_path / "a.jsonl", rows), cache, on_error="skip")
    assert texts_of(store.documents()) == ["a", "b"]
    assert (store.manifest.empty_rows, store.manifest.bad_rows) == (2, 3)
    assert "a.jsonl, line 1" in store.manifest.first_bad_row


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.parquet"])
def test_a_document_over_the_limit_is_refused_or_skipped(read, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_DOCUMENT_BYTES", 100)
    texts = ["a", "x" * 1000, "b"]
    content = {"a.jsonl": jsonl(texts), "a.txt": "\n".join(texts), "a.parquet": columns(texts, pq.ParquetWriter)}[name]
    with pytest.raises(DataError, match=r"(line|row) 2: .* over the limit"):
        read(name, content, text_unit="line")
    assert read(name, content, text_unit="line", on_error="skip") == ["a", "b"]


def test_a_huge_text_file_is_refused_unread(tmp_path, cache):
    with (tmp_path / "a.txt").open("wb") as sparse:
        sparse.truncate(50 << 30)
    began = time.process_time()
    with pytest.raises(DataError, match="over the limit of 256 MB"):
        store_of(tmp_path / "a.txt", cache)
    assert time.process_time() - began < 1


def test_a_line_of_end_of_text_ends_a_document(read):
    content = "one\n\ntwo\n<|endoftext|>\n\n three <|endoftext|>\r\n\n <|endoftext|> \n<|endoftext|>\n\n"
    assert read("a.txt", content) == ["one\n\ntwo", " three <|endoftext|>"]
    assert read("a.txt", content, text_unit="line") == ["one", "two", " three <|endoftext|>"]
    assert read("a.txt", "a\n<|endoftext|>\nb", text_unit="paragraph") == ["a", "b"]
    assert read("a.jsonl", jsonl([content])) == [content]


def test_the_limit_is_on_a_document_between_markers_and_not_on_its_file(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_DOCUMENT_BYTES", 200)
    assert read("a.txt", "story\n<|endoftext|>\n" * 100) == ["story"] * 100


@pytest.mark.parametrize(
    "texts",
    [
        ["a", '"opens', "b", "c", 'closes at 12"', "d"],
        ['"opens', 'closes"'],
        ["a", '"never closes', "b"],
        ["a", '"on the last line'],
        ['"Hush," she said.', '"All quoted."', 'two "" quotes'],
    ],
)
@pytest.mark.parametrize("layout", ["{id}\t{text}\n", "{text}\t{id}\n", "{id}\t{text}\t\r\n"])
def test_in_a_tsv_without_quoting_quotes_are_text(read, texts, layout):
    rows = [("id", "text"), *enumerate(texts)]
    assert read("a.tsv", "".join(layout.format(id=id, text=text) for id, text in rows)) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["f() {\n\ta\n\tb"],
        ["Cast\nANNA:\tYes.\nBOB:\tNo."],
        ["two\nlines", "b"],
        ['"Hush," she said', "b"],
        ['a "table"\nx\ty', "p\nq"],
        ["a\tb"],
    ],
)
def test_a_properly_quoted_tsv_stays_quoted(read, texts):
    assert read("a.tsv", table(texts, "\t")) == texts
    assert read("all.tsv", '"id"\t"text"\n"1"\t"x\ny\tz"\n"2"\t"b"\n') == ["x\ny\tz", "b"]


def test_what_may_have_merged_documents_gets_a_warning(read, capsys):
    assert len(read("a.csv", 'id,text\n0,"opens\n1,x\n2,he is 6"\n3,y\n')) == 2
    assert "stray quote" in capsys.readouterr().err
    assert len(read("b.csv", table(["two\nlines, here"]))) == 1 and "Warning" not in capsys.readouterr().err
    say_once.cache_clear()
    assert len(read("a.txt", "one.<|endoftext|>\ntwo.")) == 1 and "a line of its own" in capsys.readouterr().err


def test_dots_lead_into_nested_fields(read):
    rows = [{"a": {"b": {"c": "x"}}}, {"a": None}, {"a": {"b": {"c": "y"}}}]
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    assert read("a.parquet", file.getvalue(), text_field="a.b.c") == ["x", "y"]
    assert read("a.json", json.dumps([*rows, {"a.b.c": "z"}]), text_field="a.b.c") == ["x", "y", "z"]
    assert read("b.json", json.dumps([{"a": [{"b": "x"}, {"b": "y"}]}]), text_field="a.1.b") == ["y"]
    for field, message in {
        "a.d": "no field 'd'. Its fields: 'b'",
        "a": "Its fields: b",
        "a.b.c.d": "has no fields",
    }.items():
        with pytest.raises(DataError, match=message):
            read("a.json", json.dumps(rows), text_field=field)


def test_the_advice_for_another_encoding_converts_that_one_file(read):
    with pytest.raises(DataError, match=r"iconv -f cp1252 -t utf-8 '\S+/my notes.txt' .* applies to every file"):
        read("my notes.txt", "café".encode("cp1252"))
