"""Large inputs and long-lived stores: workers, damage, limits, epochs, and runs from the first release."""

import errno
import gzip
import json
import os
import random
from itertools import islice

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from data import DataError, TextDataModule
from data.corpus import Corpus
from data.read import sources
from data.store import build
from data.store import tokens as store
from data.tokenizer import encoding as tokenizer
from data.tokenizer import workers
from data.tokenizer.encoding import SubwordTokenizer, train_bpe
from tests.data.helpers import jsonl, prose, store_of, texts_of, tokens_of, write


@pytest.fixture(scope="module")
def spacious():
    """A BPE with merges among spaces, which a wrong cut would show."""
    rng = random.Random(0)
    backend = train_bpe(["".join(rng.choices(" \n\t\xa0\x1c's1é.", k=50_000))], 600).backend
    digits = tokenizers.Tokenizer.from_str(backend.to_str())
    digits.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Digits(True), backend.pre_tokenizer]
    )
    return [SubwordTokenizer(each, 0) for each in (backend, digits)]


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.text("   \n\t\xa0\x1c\x85\u180e\u3000's1é.") | st.text(), max_size=4))
def test_words_that_are_looked_up_give_the_librarys_tokens(spacious, texts):
    for ours in spacious:
        assert ours._words is not None
        assert [ids.tolist() for ids in ours.encode_batch(texts)] == [ours.backend.encode(text).ids for text in texts]


def test_workers_and_reading_ahead_give_the_same_tokens_in_the_same_order(tmp_path, cache, bpe_file, monkeypatch):
    texts = prose(900)
    for number in range(3):
        write(tmp_path / f"{number}.jsonl.gz", gzip.compress(jsonl(texts[300 * number : 300 * number + 300]).encode()))
    for module, name, value in (
        (build, "BATCH_CHARACTERS", 3000),
        (build, "CORES", 2),
        (workers, "CORES", 2),
        (sources, "LARGE_FILE_BYTES", 100),
        (sources, "FILES_AHEAD", 2),
    ):
        monkeypatch.setattr(module, name, value)
    started, start = [], workers.Workers._start
    monkeypatch.setattr(workers.Workers, "_start", lambda self: started.append(start(self)) or started[-1])
    backend = tokenizers.Tokenizer.from_file(bpe_file)
    assert tokens_of(store_of(tmp_path, cache, tokenizer=bpe_file).documents()) == [
        backend.encode(text).ids for text in texts
    ]
    assert started and all(process.returncode is not None for process in started)
    os.truncate(tmp_path / "2.jsonl.gz", 1000)
    with pytest.raises(DataError, match=r"2.jsonl.gz is truncated"):
        store_of(tmp_path, cache, tokenizer=bpe_file)


def test_a_long_text_without_spaces_is_encoded_in_pieces(tmp_path, cache, monkeypatch):
    text = "".join(random.Random(0).choices("ACGT", k=30_000))
    ours = train_bpe([text[:3000]], 300)
    expected, longest, encode = ours.backend.encode(text).ids, [], SubwordTokenizer._encode
    monkeypatch.setattr(tokenizer, "PIECE_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizer, "LONGEST_PIECE_CHARACTERS", 2000)
    monkeypatch.setattr(
        SubwordTokenizer, "_encode", lambda self, texts: longest.extend(map(len, texts)) or encode(self, texts)
    )
    assert ours.encode(text) == expected
    assert max(longest) < 3000
    monkeypatch.setattr(SubwordTokenizer, "_encode", lambda self, texts: ([len(text)] for text in texts))
    with pytest.raises(DataError, match=r"genome.txt: .* no place to cut"):
        store_of(write(tmp_path / "genome.txt", text), cache, tokenizer=ours)


def spoil(file, at):
    with file.open("r+b") as opened:
        opened.seek(at, os.SEEK_SET if at >= 0 else os.SEEK_END)
        opened.write(b"\1\0\2\0")


@pytest.mark.parametrize(("name", "at"), [("tokens.bin", 20_000), ("tokens.bin", -4), ("index.bin", 8)])
def test_damage_that_keeps_the_size_is_refused(tmp_path, cache, name, at):
    path = write(tmp_path / "a.jsonl", jsonl(prose(400)))
    spoil(store_of(path, cache).folder / name, at)
    with pytest.raises(DataError, match="damaged"):
        store_of(path, cache)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_large_store_is_checked_as_it_is_read(tmp_path, cache, monkeypatch, num_workers):
    monkeypatch.setattr(store, "CHECK_AT_ONCE_BYTES", 0)
    path = write(tmp_path / "a.jsonl", jsonl(prose(400)))
    spoil(store_of(path, cache).folder / "tokens.bin", 20_000)
    module = TextDataModule(path=path, num_workers=num_workers, cache_dir=cache)
    steps = module.steps_for(1)
    assert all(module.sources[0].documents.store.checksums.unchecked)
    batches = iter(module.train_dataloader())
    with pytest.raises(DataError, match=r"^The token store \S+ is damaged[^\n]*$"):
        list(islice(batches, steps))
    if num_workers:
        batches._shutdown_workers()


def test_a_store_without_checksums_is_checked_by_its_hash_and_gets_them(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a.jsonl", jsonl(prose(400)))
    folder = store_of(path, cache).folder
    for file in folder.glob("*.crc"):
        file.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(build, "CHECK_AT_ONCE_BYTES", 0)
        build.verify_store(store_of(path, cache))
    assert store_of(path, cache).checksums.complete
    (folder / "tokens.crc").unlink()
    spoil(folder / "tokens.bin", 20_000)
    with pytest.raises(DataError, match="damaged"):
        store_of(path, cache)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (errno.ENOSPC, "Free some"),
        (errno.EACCES, "permission"),
        (errno.EROFS, "permission"),
        (errno.EMFILE, "ulimit -n"),
    ],
)
def test_the_advice_on_a_cache_follows_the_error(tmp_path, cache, monkeypatch, code, advice):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(store.StoreWriter, "append", fail)
    with pytest.raises(DataError, match=f"\n.*{advice}"):
        store_of(write(tmp_path / "a.txt", "text"), cache)


def test_epochs_give_the_steps_and_many_draw_a_warning(tmp_path, cache):
    paths = {"path": write(tmp_path / "a.txt", "x" * 639), "valid_path": write(tmp_path / "v.txt", "v")}
    module = TextDataModule(**paths, seq_len=16, global_batch_size=4, cache_dir=cache)
    assert [module.steps_for(epochs) for epochs in (1, 2.5, 0.001)] == [10, 25, 1]
    assert module.describe(40)["epochs"] == "4.00"
    assert module.describe(2400)["epochs"].startswith("240.00 (warning")
    with pytest.raises(DataError, match="epochs must be a number above 0"):
        module.steps_for(0)


def test_a_run_of_epochs_is_extended_by_more(tmp_path, cache):
    from capstan.config import compose
    from train import train

    paths = f"data.path={write(tmp_path / 'a.txt', 'x' * 1023)}", f"data.valid_path={write(tmp_path / 'v.txt', 'v')}"
    run = [
        "experiment=smoke",
        "logger=none",
        "callbacks.samples=null",
        "callbacks.local_metrics.plot=false",
        f"run_dir={tmp_path}/run",
        f"cache_dir={cache}",
        *paths,
    ]
    for epochs in (2, 3):
        train(compose([*run, f"epochs={epochs}", "resume=auto"]))
        assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 2 * epochs


def test_a_run_from_the_first_release_keeps_its_reading(tmp_path, cache):
    files = {"train.txt": "a\n<|endoftext|>\nb", "test.txt": "t", "README.md": "r", "v1/c.txt": "c"}
    for name, content in files.items():
        write(tmp_path / name, content)
    (tmp_path / "latest").symlink_to("v1")
    first = Corpus(str(tmp_path), cache_dir=cache, resumed={"tokens": ["digest"]})  # its identity names no rules
    assert texts_of(first.stores()[0].documents()) == ["r", "c", "t", files["train.txt"], "c"]
    assert texts_of(store_of(tmp_path, cache, resumed={"tokens": ["digest"], "rules": 2}).documents()) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "same"),
    [
        ("a.txt", "a\nb", True),
        ("a.txt", "a\n<|endoftext|>\nb", False),
        ("a.tsv", "id\ttext\n1\ta", True),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"', False),
    ],
)
def test_a_store_from_the_first_rules_serves_if_it_is_right(tmp_path, cache, name, content, same):
    path = write(tmp_path / name, content)
    assert (store_of(path, cache, rules=1).folder == store_of(path, cache).folder) == same


def test_prepare_shows_documents_and_a_summary(tmp_path, cache, capsys):
    from capstan.commands.prepare import main

    for name, texts in {"train-0": ["ab", "ab"], "train-1": ["cd\x1b", "efgh"], "val": ["v"], "test": ["t"]}.items():
        write(tmp_path / f"{name}.jsonl", jsonl(texts))
    for _ in range(2):  # also from the cache
        main(["experiment=smoke", f"data.path={tmp_path}", f"cache_dir={cache}", "show=3"])
        out, err = capsys.readouterr()
        assert json.loads(out)["documents"] == 5
        assert err.count("train-0.jsonl (3 targets)\nab<|endoftext|>") == 2 and err.count("--- ") == 3
        assert "train-1.jsonl (4 targets)\ncd\\x1b<|endoftext|>" in err
        summary = " ".join(err.split())
        for fact in (
            "files used train-0.jsonl, train-1.jsonl",
            "left out of the test split: test.jsonl",
            "longest 4",
            "bytes per token 1.00",
            "exact duplicates 25.0%",
            "1 documents, 1 tokens (the validation split)",
        ):
            assert fact in summary
