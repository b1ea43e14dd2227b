"""The parts of the benchmarks that need no GPU."""

import json
import lzma

import pytest

from benchmarks import corpus, learn, steps, variants
from benchmarks.common import packed_text
from capstan.config import compose, refuse_unknown_keys, resolve
from data.tokenizer.encoding import train_bpe
from model import DecoderConfig
from model.optim import OptimConfig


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


RECIPE_CASES = {
    f"{script.__name__}-{name}": case
    for script in (learn, steps)
    for name, case in script.CASES.items()
    if case.overrides is not None
}


def checked_config(arguments):
    """With the checks of settings that need no GPU."""
    cfg = compose(arguments[1:])
    refuse_unknown_keys(cfg)
    config = resolve(cfg)
    DecoderConfig.from_dict(config["model"] | {"vocab_size": 50257})
    OptimConfig.from_dict(config["optim"])
    return config


@pytest.mark.parametrize("case", RECIPE_CASES.values(), ids=RECIPE_CASES)
def test_every_case_composes(case, tmp_path):
    config = checked_config(case.arguments(tmp_path, tmp_path))
    data = config["data"]
    assert config["trainer"]["max_steps"] == case.steps
    assert (data["global_batch_size"], data["seq_len"]) == (case.rows, case.length)


@pytest.mark.parametrize("name", variants.CASES)
def test_every_variant_composes(name, tmp_path):
    config = checked_config(variants.arguments(name, variants.CASES[name], tmp_path, tmp_path, steps=750))
    assert config["trainer"]["max_steps"] == 750
    assert bool(config["callbacks"]["checkpoints"]) == (name == "speedrun")


def test_a_chart_keeps_only_curves_that_compare(tmp_path):
    def names_after(name, card):
        learn.update_chart(name, {"curve": [[1, 2.0], [2, 1.5]], "valid_data": "a"}, card, tmp_path / "chart.png")
        return list(json.loads((tmp_path / "chart.json").read_text())["curves"])

    assert (names_after("muon", "H100"), names_after("speedrun", "H100")) == (["muon"], ["muon", "speedrun"])
    assert names_after("small", "H200") == ["small"] and (tmp_path / "chart.png").is_file()
