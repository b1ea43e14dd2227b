"""The cache: what its key covers, and what kills, races and later releases leave of it."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from data import DataError, meter
from data.read.sources import LocalSource
from data.store import build
from data.store.tokens import TokenStore
from data.tokenizer.encoding import ByteTokenizer, train_bpe
from tests.data.helpers import jsonl, prose, store_of, texts_of, write

ROOT = Path(__file__).parents[2]
FIXTURE = Path(__file__).parent / "store_v1"

# Prepares in small shards. With a third argument, it is killed in the middle of that batch.
PREPARE = """
import os, signal, sys, time
from data.store import build
from data.store import tokens as store
from data.corpus import Corpus
build.BATCH_CHARACTERS, build.SHARD_TOKENS = 1000, 3000
append, calls = store.StoreWriter.append, []
def slow_append(*arguments):
    append(*arguments)
    calls.append(time.sleep(0.01))
    if sys.argv[3:] == [str(len(calls))]:
        os.kill(os.getpid(), signal.SIGKILL)
store.StoreWriter.append = slow_append
print(Corpus(sys.argv[1], cache_dir=sys.argv[2]).stores()[0].manifest.sha256)
"""


def start_prepare(*arguments):
    command = [sys.executable, "-c", PREPARE, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_second_start_reads_none_of_the_data(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a.jsonl", jsonl(prose(5)))
    first = store_of(path, cache)
    monkeypatch.setattr(LocalSource, "open_file", lambda *_: pytest.fail("read the data again"))
    assert store_of(path, cache, seq_len=7, packing="best_fit", seed=3, valid_fraction=0.5).folder == first.folder


def test_the_key_is_the_content_and_not_the_path(tmp_path, cache):
    path = write(tmp_path / "a.jsonl", jsonl(["old"]))
    first, stat = store_of(path, cache), Path(path).stat()
    assert store_of(write(tmp_path / "moved/b.jsonl", jsonl(["old"])), cache).folder == first.folder
    write(tmp_path / "a.jsonl", jsonl(["new"]))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert texts_of(store_of(path, cache).documents()) == ["new"]


def test_the_key_covers_the_settings_and_the_tokenizers_content(read, tmp_path, cache):
    assert read("a.jsonl", '{"text": "a", "body": "b"}') == ["a"]
    assert read("a.jsonl", '{"text": "a", "body": "b"}', text_field="body") == ["b"]
    assert read("a.txt", '{"text": "a", "body": "b"}') == ['{"text": "a", "body": "b"}']
    assert read("b.jsonl", '"a"\n{', on_error="skip") == ["a"]
    with pytest.raises(DataError):
        read("b.jsonl", '"a"\n{')
    path, counts = write(tmp_path / "c.jsonl", jsonl(prose(20))), []
    for size in (260, 300):
        tokenizer = write(tmp_path / "tokenizer.json", train_bpe(prose(20), size).backend.to_str())
        counts.append(store_of(path, cache, tokenizer=tokenizer).manifest.tokens)
    assert counts[0] > counts[1]


def test_a_killed_prepare_goes_on_from_its_finished_shards(tmp_path, cache, monkeypatch):
    texts = prose(300)
    for number in range(3):
        write(tmp_path / f"{number}.jsonl", jsonl([*texts[100 * number : 100 * number + 100], ""]))
    killed = start_prepare(tmp_path, cache, 17)
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    (manifest,) = cache.glob("tokens/*/manifest.json")
    with pytest.raises(DataError, match="not a finished"):
        TokenStore(manifest.parent)
    kept = json.loads(manifest.read_text())["documents"]
    assert 100 < kept < (manifest.parent / "index.bin").stat().st_size / 16

    encoded, encode = [], ByteTokenizer.encode_batch
    monkeypatch.setattr(ByteTokenizer, "encode_batch", lambda self, batch: encoded.extend(batch) or encode(self, batch))
    store = store_of(tmp_path, cache)
    assert sorted(encoded) == sorted(texts[kept:])
    assert texts_of(store.documents()) == texts
    assert store.manifest.empty_rows == 3
    assert store.manifest.sha256 == hashlib.sha256(store.tokens).hexdigest()


def test_two_processes_prepare_the_same_data_at_once(tmp_path, cache):
    texts = prose(600)
    path = write(tmp_path / "a.jsonl", jsonl(texts))
    results = [process.communicate() for process in [start_prepare(path, cache) for _ in range(2)]]
    store = store_of(path, cache)
    assert texts_of(store.documents()) == texts
    assert [out.strip() for out, _ in results] == [store.manifest.sha256] * 2
    assert sum(err.count("Tokenizing") for _, err in results) == 1


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, cache, monkeypatch):
    path, encode = write(tmp_path / "a.txt", "one"), ByteTokenizer.encode_batch
    monkeypatch.setattr(ByteTokenizer, "encode_batch", lambda *call: write(Path(path), "other") and encode(*call))
    with pytest.raises(DataError, match="changed while"):
        store_of(path, cache)
    assert not list(cache.glob("tokens/*/manifest.json"))


def test_progress_states_the_disk_first_and_then_bytes_and_time_left(tmp_path, cache, monkeypatch, capsys):
    monkeypatch.setattr(build, "BATCH_CHARACTERS", 40_000)
    monkeypatch.setattr(meter, "LOG_EVERY_SECONDS", 0)
    store_of(write(tmp_path / "a.txt", ("x" * 99 + "\n") * 1000), cache, text_unit="line")
    out, err = capsys.readouterr()
    assert out == ""
    assert "needs about 200.0 kB" in err.splitlines()[0]
    assert "100.0 kB of 100.0 kB, 0:00:00 left" in err
    assert "1,000 documents, 99,000 tokens" in err.splitlines()[-1]


def test_damaged_and_newer_stores_and_unusable_caches_are_refused(tmp_path, cache):
    path = write(tmp_path / "a.txt", "some text")
    folder = store_of(path, cache).folder
    os.truncate(folder / "tokens.bin", 4)
    with pytest.raises(DataError, match="damaged"):
        store_of(path, cache)
    write(folder / "manifest.json", '{"format_version": 2}')
    with pytest.raises(DataError, match="newer Capstan"):
        store_of(path, cache)
    with pytest.raises(DataError, match="cache_dir="):
        store_of(path, path)


def test_a_store_of_format_version_1_is_found_and_opens(cache, monkeypatch):
    """Never regenerate this fixture: it stands for the caches that users have."""
    shutil.copytree(FIXTURE / "tokens", cache / "tokens")
    monkeypatch.setattr(LocalSource, "read", lambda *_: pytest.fail("tokenized again"))
    store = store_of(FIXTURE / "texts.jsonl", cache)
    assert store.manifest.format_version == 1
    assert texts_of(store.documents()) == ["Heave away.", "Café 船", "007"]
    assert store.index["bytes"].tolist() == [11, 9, 3]
    assert store.index["hash"][2] == int.from_bytes(hashlib.sha256(b"007").digest()[:8], "little")


def test_the_prepare_command(tmp_path, cache, capsys):
    from capstan.commands.prepare import main

    train, valid = write(tmp_path / "a.jsonl", jsonl(["ab", "", "é"])), write(tmp_path / "b.txt", "c")
    main(["experiment=smoke", f"data.path={train}", f"data.valid_path={valid}", f"cache_dir={cache}"])
    tokens = b"".join(token.to_bytes(2, "little") for token in [*b"ab", 256, *"é".encode(), 256, *b"c", 256])
    expected = {"documents": 3, "tokens": 5, "bytes": 5, "skipped": 1, "sha256": hashlib.sha256(tokens).hexdigest()}
    assert json.loads(capsys.readouterr().out) == expected
    with pytest.raises(SystemExit, match="1"):
        main([f"data.path={tmp_path}/missing.jsonl"])
    assert "missing.jsonl does not exist" in capsys.readouterr().err


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_flipped_bit_in_the_manifest_is_found(tmp_path, cache, has_checksum):
    folder = store_of(write(tmp_path / "a.jsonl", jsonl(prose(9))), cache).folder
    content = (folder / "manifest.json").read_bytes()
    places = range(len(content))
    if not has_checksum:  # as in a store from an earlier release, or one that is still growing
        (folder / "manifest.crc").unlink()
        values = re.finditer(rb'"(?:end_of_text|documents|tokens|bytes)": (\d+)', content)
        places = [place for value in values for place in range(*value.span(1))]
    for place in places:
        (folder / "manifest.json").write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(DataError, match="is damaged"):
            TokenStore(folder)
