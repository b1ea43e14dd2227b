"""Which files of a folder, a glob or an archive are trained on, which validate, and which are left out."""

import gzip
import io
import os
import tarfile
import time
import zipfile
from pathlib import Path

import pytest

from data import DataError
from data.corpus import Corpus
from data.read import archives, sources, splits
from data.read.sources import LocalSource
from data.store import build
from tests.data.helpers import jsonl, store_of, texts_of, write
from tests.data.test_readers import FILES, TEXTS

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def own_name(name):
    return jsonl([name]) if ".json" in name else name


@pytest.fixture
def sides(tmp_path, cache):
    """Write files that hold their own names, and return the texts of each store: training first."""

    def sides(names, path="", **settings):
        for name in names.split("|"):
            write(tmp_path / name, own_name(name))
        stores = Corpus(str(tmp_path / path), cache_dir=cache, **settings).stores()
        return ["|".join(texts_of(store.documents())) for store in stores]

    return sides


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train.jsonl|val.jsonl|test.jsonl", ["train.jsonl", "val.jsonl"]),
        ("Train.txt|DEV.txt|eval.txt", ["Train.txt", "DEV.txt"]),
        (
            "d/train-00000-of-00001.jsonl|d/validation-00000-of-00001.jsonl|d/test-0.jsonl",
            ["d/train-00000-of-00001.jsonl", "d/validation-00000-of-00001.jsonl"],
        ),
        ("train/a test.txt|train/b.txt|valid/c.txt|test/d.txt", ["train/a test.txt|train/b.txt", "valid/c.txt"]),
        ("wiki.train.txt|wiki.valid.txt|credits.txt", ["wiki.train.txt", "wiki.valid.txt"]),
        ("eval_set/train.jsonl|eval_set/test.jsonl", ["eval_set/train.jsonl"]),
        ("a.jsonl|b.jsonl|c_test.jsonl", ["a.jsonl|b.jsonl"]),
        ("a.txt|b.txt|c.txt|test.txt|val/d.txt", ["a.txt|b.txt|c.txt", "val/d.txt"]),
        ("a.txt|b.txt|c.txt|night train.txt|test pilot.txt", ["a.txt|b.txt|c.txt|night train.txt|test pilot.txt"]),
        ("contest.jsonl|interval.jsonl|trainer.jsonl", ["contest.jsonl|interval.jsonl|trainer.jsonl"]),
        ("extra.jsonl|train.jsonl", ["extra.jsonl|train.jsonl"]),
        ("test-0.jsonl|test-1.jsonl", ["test-0.jsonl|test-1.jsonl"]),
        ("a.jsonl|training/train.jsonl|training/test.jsonl", ["training/train.jsonl"]),
        ("a.txt|b.txt|c.txt|p.train.txt|p.test.txt", ["a.txt|b.txt|c.txt|p.train.txt"]),
        ("split=train/a.jsonl|split=test/a.jsonl", ["split=train/a.jsonl"]),
        ("trainset.jsonl|devset.jsonl|testset.jsonl", ["trainset.jsonl", "devset.jsonl"]),
    ],
)
def test_names_give_the_splits(sides, names, expected):
    assert sides(names) == expected


def test_code_is_divided_only_if_every_file_names_a_split(sides, capsys):
    assert sides("a/test.en|a/train.en", "a", format="text") == ["a/train.en"]
    code = "b/dev-needs.json|b/eval.py|b/license.py|b/main.py|b/test_model.py|b/train.py"
    assert sides(code, "b", format="text") == [code.replace("b/dev-needs.json", own_name("b/dev-needs.json").strip())]
    assert "3 file(s) such as" in capsys.readouterr().err


def test_a_file_that_is_dropped_for_its_lack_of_a_split_gets_a_warning(sides, capsys):
    assert sides("corpus.jsonl|train_extra.jsonl|val.jsonl") == ["train_extra.jsonl", "val.jsonl"]
    assert "corpus.jsonl names no split" in capsys.readouterr().err


def test_the_settings_choose_among_splits(sides, tmp_path, capsys):
    names = "test.jsonl|train.jsonl|val.jsonl"
    assert sides(names, "*.jsonl") == ["train.jsonl", "val.jsonl"]
    assert "1 of the test split (test.jsonl)" in capsys.readouterr().err
    assert sides(names, valid_path=str(tmp_path / "val.jsonl")) == ["train.jsonl", "val.jsonl"]
    assert sides(names, valid_path=str(tmp_path), valid_split="test") == ["train.jsonl", "test.jsonl"]
    assert sides(names, valid_split="test") == ["train.jsonl", "test.jsonl"]
    assert sides(names, split="test") == ["test.jsonl", "val.jsonl"]
    assert sides(names, split=None) == [names]
    assert sides("train_sft.jsonl", split="train_sft") == ["train_sft.jsonl", "val.jsonl"]
    for key in ("split", "valid_split"):
        with pytest.raises(DataError, match="test, train, validation, and no holdout"):
            sides(names, **{key: "holdout"})


@pytest.mark.slow
def test_the_words_are_those_of_datasets():
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    assert {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words} == splits.WORDS
    assert f"[{NON_WORDS_CHARS}]" == splits.BETWEEN


def test_what_describes_the_data_is_left_out(sides):
    assert sides("README.md") == ["README.md"]
    assert sides("a.txt|LICENSE.txt|LICENSE_DATA.txt|SHA256SUMS.txt|sub/readme.txt") == ["a.txt"]
    tables = "dataset_info.json|dataset_infos.json|config.json|gpt2-tokenizer.json|license_plates.jsonl"
    assert sides(tables) == ["a.txt|license_plates.jsonl"]
    assert sides("vectors.npy") == ["a.txt|license_plates.jsonl"]


def test_a_source_tree(sides, tmp_path, capsys):
    write(tmp_path / "logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    write(tmp_path / "paper.pdf", b"%PDF-1.7\n%\xe2\xe3")
    write(tmp_path / "wide.cs", "wide".encode("utf-16"))
    code = "Makefile|guide.md|src/a.c|src/eval.c|test/b.c"
    assert sides(code) == ["guide.md"]
    assert "Warning: most files" in (err := capsys.readouterr().err) and "data.format=text" in err
    assert sides(code, format="text") == [code + "|wide"]
    assert "2 binary (logo.png" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl.gz", "b.parquet", "b.zip"])
def test_a_git_lfs_pointer_is_refused(sides, tmp_path, name):
    write(tmp_path / name, POINTER)
    with pytest.raises(DataError, match=rf"{name} is a Git LFS pointer.*git lfs pull"):
        sides("a.txt", "*", on_error="skip")


def test_links_give_each_file_once(sides, tmp_path):
    write(tmp_path / "outside/c.txt", "c")
    write(tmp_path / "in/v1/a.txt", "")
    for link, target in {"latest": "v1", "here": ".", "up": "..", "b.txt": "v1/a.txt", "z": "../outside"}.items():
        (tmp_path / "in" / link).symlink_to(target)
    assert sides("in/v1/a.txt", "in") == ["in/v1/a.txt|c"]
    assert sides("in/v1/a.txt", "in/*") == ["in/v1/a.txt|c"]


@pytest.mark.parametrize("run", ["run/", "outputs/day/run/", ""])
@pytest.mark.parametrize("path", ["", "**/*.json*"])
def test_runs_and_caches_inside_the_data_are_left_out(sides, tmp_path, run, path):
    names = "|".join(run + name for name in (".lock", "config.yaml", "metrics.jsonl", "samples.jsonl", "summary.json"))
    assert sides(f"a.jsonl|{names}", path) == ["a.jsonl"]
    for _ in range(2):
        assert texts_of(store_of(tmp_path / path, tmp_path / "cache").documents()) == ["a.jsonl"]


def archive(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
            for name, content in files.items():
                packed.writestr(name, content)
        return path
    with tarfile.open(path, "w:" + {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])) as packed:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            packed.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tgz", "a.tar.xz"])
def test_an_archive_is_read_as_its_folder(tmp_path, cache, name):
    files = {"train/z.txt": "z", "train/a.jsonl.gz": gzip.compress(b'"a"'), "train/b.parquet": FILES["a.parquet"]}
    files |= {"train/c.tsv": FILES["a.tsv"], "val/v.txt": "v", "test/t.txt": "t", "README.md": "x", ".git/x.txt": "x"}
    path = archive(
        tmp_path / name, {f"./top/{name}": content for name, content in files.items()} | {"__MACOSX/x.txt": "x"}
    )
    for pattern in (path, tmp_path / "*", tmp_path):
        stores = Corpus(str(pattern), cache_dir=cache).stores()
        assert [texts_of(store.documents()) for store in stores] == [["a", *TEXTS, *TEXTS, "z"], ["v"]]
    assert list(tmp_path.iterdir()) == [path]


def test_an_archive_beside_other_data_is_left_out(sides, tmp_path, capsys):
    archive(tmp_path / "notes.zip", {"a.txt": "packed"})
    assert sides("a.txt") == ["a.txt"]
    assert "1 an archive beside other data (notes.zip)" in capsys.readouterr().err


def test_a_large_tar_is_streamed_in_its_own_order(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(archives, "SMALL_BYTES", 10)
    path = archive(tmp_path / "a.tgz", {"z.txt": "z", "x.png": "x", "b.tsv": FILES["a.tsv"], "a.txt": "a"})
    assert texts_of(store_of(path, cache).documents()) == ["z", *TEXTS, "a"]


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
@pytest.mark.parametrize("member", ["a.txt", "a.txt.gz"])
def test_an_archive_that_expands_too_far_is_refused_unread(tmp_path, cache, monkeypatch, name, member):
    monkeypatch.setattr(archives, "SMALL_BYTES", 1 << 20)
    path = archive(tmp_path / name, {member: (gzip.compress if member.endswith("gz") else bytes)(b"a" * (8 << 20))})
    began = time.process_time()
    with pytest.raises(DataError, match="expands past the limit"):
        store_of(path, cache)
    assert time.process_time() - began < 1


@pytest.mark.parametrize(("name", "keep"), [("a.zip", -10), ("a.tgz", -4), ("a.tar", 1024), ("a.tar", 1100)])
def test_a_truncated_archive_is_refused(tmp_path, cache, name, keep):
    path = archive(tmp_path / name, {"a.txt": "a", "b.txt": "b"})
    with pytest.raises(DataError, match="truncated"):
        store_of(write(path, path.read_bytes()[:keep]), cache)


def test_only_a_changed_file_is_hashed_again(sides, tmp_path, monkeypatch):
    names = "|".join(f"{number}.jsonl" for number in range(10))
    sides(names)
    opened, open_file = [], LocalSource.open_file
    monkeypatch.setattr(LocalSource, "open_file", lambda self, name: opened.append(name) or open_file(self, name))
    os.utime(tmp_path / "3.jsonl")
    assert sides("3.jsonl") == [names]
    assert [Path(name).name for name in opened] == ["3.jsonl"]


def test_commits_look_only_at_the_files_just_read(sides, monkeypatch):
    monkeypatch.setattr(build, "BATCH_ROWS", 5)
    monkeypatch.setattr(build, "SHARD_TOKENS", 1)
    looked, stamp = [], sources.stamp
    monkeypatch.setattr(sources, "stamp", lambda path: looked.append(path) or stamp(path))
    sides("|".join(f"{number}.txt" for number in range(100)))
    assert 200 <= len(looked) < 230  # when it is listed, and after it is read
