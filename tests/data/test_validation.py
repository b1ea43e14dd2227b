"""Validation text is never trained on, has the size that is stated, and gives a true loss per byte or none."""

import random

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from data import TextDataModule, load_tokenizer
from data.corpus import Corpus
from data.order import holdout
from data.order.rows import Mixture
from data.summary import describe_run
from tests.data.helpers import jsonl, prose, texts_of, write


def noise(rng, length):
    return rng.randbytes(length).hex()[:length]


def size(validation):
    return sum(len(text) for held in validation.values() for text in texts_of(held.documents))


@pytest.mark.parametrize("seed", range(40))
def test_no_held_out_text_is_trained_on_and_validation_is_near_its_size(tmp_path, cache, monkeypatch, seed):
    rng = random.Random(seed)
    fraction, cap = rng.choice([0.02, 0.1, 0.3]), rng.choice([3000, 20_000, 5_000_000])
    monkeypatch.setattr(holdout, "MAX_VALID_TOKENS", cap)
    shapes = [(300, 200, 0), (40, 2000, 0), (0, 0, 3), (1, 9, 3), (20, 100, 1)]  # short texts, their length, books
    pool, paths, total = [], [], 0
    for number in range(rng.randint(1, 4)):
        count, length, books = rng.choice(shapes)
        texts = [noise(rng, rng.randint(length, 2 * length)) for _ in range(count)]
        texts += [noise(rng, rng.randint(60_000, 90_000)) for _ in range(books)]
        pool += texts
        texts += rng.sample(pool, rng.randint(0, len(pool) // 2))  # copies, of its own texts and the others'
        paths.append(write(tmp_path / f"{number}.jsonl", jsonl(texts)))
        total += sum(map(len, texts))
    rows, _, validation = Corpus(paths, valid_fraction=fraction, cache_dir=cache).splits()
    trained = "\n".join(text for each in rows for text in texts_of(each.documents))
    held = [text for each in validation.values() for text in texts_of(each.documents)]
    assert not any(text[-40:] in trained or text[:40] in trained for text in held if len(text) > 8)
    assert 0.65 < size(validation) / min(cap, fraction * total) < 1.55
    assert size(validation) <= cap
    assert sum(each.bytes for each in validation.values()) == size(validation)


@pytest.mark.parametrize(("lengths", "sources"), [([12_000], 1), ([6000] + [100] * 20, 1), ([100] * 100, 4)])
def test_a_given_set_is_capped_near_the_cap(tmp_path, cache, monkeypatch, lengths, sources):
    monkeypatch.setattr(holdout, "MAX_VALID_TOKENS", 5000)
    rng = random.Random(0)
    valid = write(tmp_path / "v.jsonl", jsonl(noise(rng, length) for length in lengths))
    paths = [write(tmp_path / f"{number}.jsonl", jsonl(prose(9, number))) for number in range(sources)]
    assert 4900 <= size(Corpus(paths, valid_path=valid, cache_dir=cache).validation()) <= 5000


def test_texts_in_both_paths_are_counted_and_can_be_dropped(tmp_path, cache, capsys):
    texts = prose(100)
    paths = {"path": write(tmp_path / "a.jsonl", jsonl(texts + texts[:1])), "cache_dir": cache, "seq_len": 16}
    paths["valid_path"] = write(tmp_path / "v.jsonl", jsonl([*texts[:3], "other"]))
    kept, dropped = (TextDataModule(**paths, drop_overlap=drop) for drop in (False, True))
    kept.prepare()
    assert "Warning: 3 of the 4 validation texts are also in data.path" in (err := capsys.readouterr().err)
    assert "data.drop_overlap=true" in err and len(kept.sources[0].documents) == 101
    dropped.prepare()
    assert "Warning" not in capsys.readouterr().err
    assert texts_of(dropped.sources[0].documents) == texts[3:]
    assert dropped.identity()["tokens"] != kept.identity()["tokens"]


def letters(kind):
    """A tokenizer of the Latin letters, which does something else with the rest."""
    tokens = ["</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz", *(f"<0x{byte:02X}>" for byte in range(256))]
    options = {"unknown": {"unk_token": "<unk>", "fuse_unk": True}, "dropped": {}}.get(kind, {"byte_fallback": True})
    backend = tokenizers.Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [], **options))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    if kind == "lowered":
        backend.normalizer = normalizers.Lowercase()
    backend.add_special_tokens(tokens[:2])
    return backend.to_str()


@pytest.mark.parametrize(
    ("kind", "warning"),
    [
        ("unknown", "<unk>: 40 of 240 tokens"),
        ("dropped", "changes the text"),
        ("lowered", "changes the text"),
        ("bytes", None),
    ],
)
def test_a_tokenizer_that_loses_text_reports_no_bytes(tmp_path, cache, capsys, kind, warning):
    path = write(tmp_path / "a.jsonl", jsonl(f"abc ΓΕΦΥΡΑ{number}" for number in range(40)))
    tokenizer = write(tmp_path / "t.json", letters(kind))
    module = TextDataModule(path=path, tokenizer=tokenizer, seq_len=8, cache_dir=cache)
    module.prepare()
    err = capsys.readouterr().err
    assert (warning in err) if warning else "Warning" not in err
    assert (module.valid_bytes == {"a": 0}) == bool(warning)


@pytest.mark.parametrize("kind", ["bytes", "fallback"])
@pytest.mark.parametrize("held", [39, 40, 41, 42])
def test_a_held_out_end_starts_at_a_character(tmp_path, cache, kind, held):
    tokenizer = "bytes" if kind == "bytes" else write(tmp_path / "t.json", letters(kind))
    path = write(tmp_path / "a.txt", "きつね " * 99 + "きつね")
    (end,) = (
        Corpus(path, tokenizer=tokenizer, valid_fraction=(held + 0.5) / 1000, cache_dir=cache).validation().values()
    )
    assert end.bytes == end.documents.lengths[0] - 1 == {39: 39, 40: 40, 41: 40, 42: 40}[held]


@pytest.mark.parametrize("kind", ["bytes", "fallback", "bpe"])
def test_decoding_a_cut_text_loses_only_the_unfinished_character(tmp_path, bpe_file, kind):
    name = {"bytes": "bytes", "bpe": bpe_file}.get(kind) or write(tmp_path / "t.json", letters(kind))
    tokenizer, text = load_tokenizer(name), " きつねが café 船 🚢 rope"
    prompt = tokenizer.encode("say")
    ids = tokenizer.encode("say" + text)[len(prompt) :]
    stream, shown = tokenizer.stream(prompt), ""
    for count, token in enumerate(ids, 1):
        shown += stream.add(token)
        assert text.startswith(shown)
        assert tokenizer.decode(prompt + ids[:count]).removesuffix("\ufffd") == "say" + shown
    assert shown == text


def test_a_small_weight_gets_its_share():
    assert Mixture([1e6, 1]).rows_taken(10_000_000) == [9_999_990, 10]
    assert Mixture([1e6, 1], rules=1).rows_taken(10_000_000)[1] == 153


def test_the_pattern_of_a_mixture_is_the_same_in_every_release():
    mixture = Mixture([3, 1, 1, 0.37])
    times = [(np.arange(count) + 0.5) / count for count in mixture.counts]
    pattern = np.repeat(range(4), mixture.counts)[np.argsort(np.concatenate(times), kind="stable")]
    rows = [*range(500), *range(len(pattern) - 50, len(pattern) + 50), 7, 40_000]
    assert [mixture[row][0] for row in rows] == pattern[np.array(rows) % len(pattern)].tolist()


@pytest.mark.parametrize(
    ("texts", "fraction", "is_small"), [(300, 0.01, True), (3000, 0.001, True), (3000, 0.1, False)]
)
def test_a_small_validation_set_is_remarked_on(tmp_path, cache, texts, fraction, is_small):
    corpus = Corpus(write(tmp_path / "a.jsonl", jsonl(prose(texts))), valid_fraction=fraction, cache_dir=cache)
    assert ("too small to go by" in describe_run(corpus, 1)["validation"]) == is_small
