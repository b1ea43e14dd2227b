"""The parts of the benchmarks that need no GPU."""

import json
import lzma

import pytest

from benchmarks import corpus, learn, steps
from benchmarks.common import packed_text
from capstan.config import compose, resolve
from data.tokenizer.encoding import train_bpe


def test_a_corpus_is_built_whole_or_not_at_all(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    texts = [f"Article {n} of Åland. " * (60 if n % 4 else 2) for n in range(600)]
    (tmp_path / "all.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    train_bpe(texts[:9], 300).backend.save(str(tmp_path / "tokenizer.json"))
    folder = tmp_path / "corpus"
    arguments = [str(folder), f"--source={tmp_path}/all.jsonl", f"--tokenizer={tmp_path}/tokenizer.json"]

    with pytest.raises(SystemExit):
        corpus.main(arguments)
    assert "Lower --tokens" in capsys.readouterr().err and not list(tmp_path.rglob("*.xz"))
    corpus.main([*arguments, "--tokens=1e5"])
    train, valid = (
        [json.loads(line)["text"] for line in lzma.decompress(path.read_bytes()).splitlines()]
        for path in sorted(folder.glob("*.xz"))
    )
    assert valid and set(train + valid) == set([text for text in texts if len(text) >= 1000][: len(train + valid)])
    (folder / "train.jsonl.xz").rename(folder / "train-0.jsonl.xz")
    assert 1e5 <= packed_text(folder, 2, 64).sources[0].documents.store.manifest.tokens < 1e5 + 1000


def test_every_case_composes(tmp_path):
    for case in (*learn.CASES.values(), steps.CASES["triton-fp8"]):
        if case.overrides is not None:
            config = resolve(compose(case.arguments(tmp_path, tmp_path)[1:]))
            assert (config["trainer"]["max_steps"], config["data"]["batch_size"]) == (case.steps, 16)


def test_a_chart_keeps_only_curves_that_compare(tmp_path):
    def names_after(name, card):
        learn.update_chart(name, {"curve": [[1, 2.0], [2, 1.5]], "valid_data": "a"}, card, tmp_path / "chart.png")
        return list(json.loads((tmp_path / "chart.json").read_text())["curves"])

    assert (names_after("muon", "H100"), names_after("speedrun", "H100")) == (["muon"], ["muon", "speedrun"])
    assert names_after("small", "H200") == ["small"] and (tmp_path / "chart.png").is_file()
