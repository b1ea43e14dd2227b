"""The data module as a run sees it: the split, the mixture, workers, resuming and its refusals."""

import os
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from data import DataError, TextDataModule, evaluation_batches, load_tokenizer
from data.order import holdout
from tests.data.helpers import jsonl, prose, texts_of, write

ROOT = Path(__file__).parents[2]
TEXTS = prose(200)


@pytest.fixture
def make(tmp_path, cache):
    def make(texts=TEXTS, name="a.jsonl", **settings):
        defaults = {"path": write(tmp_path / name, jsonl(texts)), "seq_len": 32, "valid_fraction": 0.1}
        module = TextDataModule(**defaults | settings, cache_dir=cache)
        module.prepare()
        return module

    return make


def sides(module):
    (held,) = module.validation.values()
    return texts_of(module.sources[0].documents), texts_of(held.documents)


def steps(module, first, count, rank=0, ranks=1):
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    module.trainer = SimpleNamespace(global_step=0, global_rank=rank, world_size=ranks, strategy=strategy)
    loader = module.train_dataloader()
    module.trainer.global_step = first  # a checkpoint may be restored after the loader is built
    return [batch["targets"].flatten(0, 1).tolist() for batch in islice(loader, count)]


def test_the_default_config_is_the_built_in_corpus(cache):
    module = TextDataModule(**yaml.safe_load((ROOT / "configs/data/default.yaml").read_text()), cache_dir=cache)
    module.prepare()
    assert sum(map(len, sides(module))) == 436


def test_whole_documents_are_held_out_by_their_text(make):
    train, valid = sides(make())
    assert sorted(train + valid) == sorted(TEXTS)
    assert 10 <= len(valid) <= 30
    assert make().valid_bytes == {"a": len("".join(valid).encode())}
    assert make(seed=5, packing="best_fit", batch_size=1).valid_identity() == make().valid_identity()
    assert make(valid_fraction=0.2).valid_identity() != make().valid_identity()
    other_train, other_valid = sides(make(TEXTS[::-1] + TEXTS))
    assert (set(other_train), set(other_valid)) == (set(train), set(valid))


def test_validation_is_capped_and_the_rest_trains(make, monkeypatch, tmp_path):
    monkeypatch.setattr(holdout, "MAX_VALID_TOKENS", 1000)
    module = make(valid_fraction=0.5)
    train, valid = sides(module)
    assert 800 < module.valid_bytes["a"] <= 1000
    assert sorted(train + valid) == sorted(TEXTS)
    module = make(valid_path=write(tmp_path / "v.jsonl", jsonl(prose(100, seed=1))))
    assert sides(module)[0] == TEXTS
    assert 800 < module.valid_bytes["a"] <= 1000
    assert "capped" in module.describe(1)["validation"]


def test_a_validation_file_inside_the_training_folder_is_not_trained_on(make, tmp_path):
    assert sides(make(path=str(tmp_path), valid_path=write(tmp_path / "v.txt", "held"))) == (TEXTS, ["held"])


def test_a_few_documents_or_one_still_give_validation_text(make):
    assert sides(make(["a" * 900, "b" * 20, "c" * 800], valid_fraction=1e-6))[1] == ["b" * 20]
    module = make(["x" * 900 + "y" * 100])
    assert sides(module) == (["x" * 900], ["y" * 100])
    assert module.valid_bytes == {"a": 100}
    assert "end of the longest document" in module.describe(1)["validation"]
    (batch,) = module.val_dataloader()
    assert set(batch["inputs"][batch["document_ids"] > 0].tolist()) == {256, ord("y")}
    trained = {token for step in steps(make(["x" * 288 + "y" * 31], seq_len=16), 0, 5) for row in step for token in row}
    assert trained == {256, ord("x")}


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_resuming_twice_with_other_workers_and_ranks_sees_the_same_tokens(make, packing):
    unbroken = steps(make(packing=packing), 0, 200)  # over two epochs
    resumed = steps(make(packing=packing, num_workers=2), 0, 50) + steps(make(packing=packing, batch_size=2), 50, 70)
    halves = [steps(make(packing=packing, num_workers=1), 120, 80, rank, 2) for rank in range(2)]
    resumed += [[row for pair in zip(*step, strict=True) for row in pair] for step in zip(*halves, strict=True)]
    assert resumed == unbroken


def test_loaders_leave_the_global_random_state_alone(make):
    module, before = make(), torch.get_rng_state()
    next(iter(module.train_dataloader()))
    next(iter(module.val_dataloader()))
    assert torch.equal(torch.get_rng_state(), before)


SIGNALLED = """
import multiprocessing, os, signal, sys
from data.batches import TrainingSteps
from data.corpus import Corpus
from data.loader import STOP_SIGNALS, step_loader
multiprocessing.set_start_method("spawn")
for number in STOP_SIGNALS:
    signal.signal(number, lambda *_: None)
steps = TrainingSteps(*Corpus(cache_dir=sys.argv[1]).splits()[:2], 128, 4, 4)
steps[0]
batches = iter(step_loader(steps, lambda: 7, num_workers=1, pin_memory=False))
for step in range(7, 17):
    for number in STOP_SIGNALS:
        os.killpg(0, number)
    assert next(batches)["inputs"].equal(steps[step]["inputs"])
print("survived")
"""


def test_spawned_workers_survive_stop_signals_and_end_with_their_parent(cache):
    command = [sys.executable, "-c", SIGNALLED, str(cache)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            output, _ = process.communicate(timeout=120)  # the pipe stays open while a worker lives
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert (output, process.returncode) == ("survived\n", 0)


def test_identity_follows_the_order_of_tokens(make):
    identity = make().identity()
    assert make(name="moved.jsonl", batch_size=2, num_workers=3).identity() == identity
    for change in (
        {"seed": 1},
        {"packing": "best_fit"},
        {"seq_len": 8},
        {"global_batch_size": 4},
        {"texts": TEXTS[1:]},
    ):
        assert make(**change).identity() != identity
    assert make(valid_fraction=0.2).identity() != identity


def test_the_summary_states_padding_cuts_and_epochs(make, tmp_path):
    texts = [letter * 23 for letter in "abcdefg"] + ["h" * 39]  # tails of 24 and one of 8, and a whole row
    module = make(texts, packing="best_fit", valid_path=write(tmp_path / "v.txt", "held"))
    lines = module.describe(steps=3)
    assert lines["data"].endswith("a.jsonl: 8 documents, 200 tokens")
    assert lines["packing"] == "best_fit, 18.75% padding, 12.5% of documents cut"
    assert lines["epochs"] == "3.00"


def test_a_weighted_mixture_is_validated_by_source(make, tmp_path):
    first = write(tmp_path / "x.jsonl", jsonl(["x" * n for n in range(1, 60)]))
    second, held = write(tmp_path / "y.jsonl", jsonl(["y" * 5000], "body")), write(tmp_path / "v.jsonl", '"yyy"')
    other = {"path": second, "weight": 1, "name": "why", "text_field": "body", "valid_path": held}
    module = make(path=[{"path": first, "weight": 3}, other])
    assert all(sum(ord("y") in row for row in step) == 2 for step in steps(module, 0, 30))
    assert module.valid_bytes["why"] == 3
    letters = [{"x": "x", "why": "y"}[name] for name in module.valid_bytes]
    for batch in module.val_dataloader():
        for row, source in zip(batch["targets"].tolist(), batch["source"].tolist(), strict=True):
            assert set(row) <= {ord(letters[source]), 256, -100}


def test_sources_without_weights_mix_by_size(make, tmp_path):
    paths = [write(tmp_path / f"{size}/a.txt", "x" * size) for size in (3200, 9600)]
    module = make(path=paths, valid_path=paths[0])
    assert module.identity()["weights"] == [0.25, 0.75]
    assert module.valid_bytes == {"valid": 3200}


def test_evaluation_scores_all_of_a_path(tmp_path, cache):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS, "body"))
    batches, size = evaluation_batches(
        path, load_tokenizer("bytes"), 16, 64, cache, text_field="body", packing="concat"
    )
    assert size == len("".join(TEXTS).encode())
    assert sum(int((batch["targets"] >= 0).sum()) for batch in batches) == size + len(TEXTS)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_editing_a_document_leaves_its_neighbours_logits_unchanged(make, tmp_path, packing):
    from model import Decoder, DecoderConfig

    torch.manual_seed(0)
    config = yaml.safe_load((ROOT / "configs/model/default.yaml").read_text())
    decoder = Decoder(DecoderConfig.from_dict(config | {"layers": 2, "width": 48, "vocab_size": 257}))
    settings = {"packing": packing, "seq_len": 16, "global_batch_size": 1, "valid_path": write(tmp_path / "v.txt", "v")}
    before, after = (
        next(iter(make(["aaa", middle, "ccc", "ddd"], **settings).train_dataloader())) for middle in ("bbb", "xyz")
    )
    states = [decoder(batch["inputs"][0], batch["document_ids"][0])[0] for batch in (before, after)]
    assert (before["targets"] == 256).sum() == 4
    changed = (states[0] != states[1]).any(-1)
    assert torch.equal(changed, before["inputs"].flatten() == ord("b"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "nowhere/a.jsonl"}, "nowhere/a.jsonl does not exist"),
        ({"valid_path": "nowhere"}, "nowhere does not exist"),
        ({"packing": "tight"}, "concat, best_fit"),
        ({"seq_len": 0}, "data.seq_len=0"),
        ({"batch_size": 1.5}, "data.batch_size=1.5"),
        ({"valid_fraction": 1}, "data.valid_fraction=1"),
        ({"valid_fraction": 0}, "needs validation text"),
        ({"on_error": "ignore"}, "raise, skip"),
        ({"encoding": "klingon"}, "data.encoding=klingon"),
        ({"tokenizer": "bpe"}, "data.vocab_size"),
        ({"vocab_size": 500}, "is for data.tokenizer=bpe"),
        ({"path": []}, "needs a path"),
        ({"path": [{"path": None, "wieght": 1}]}, "wieght is not a data setting"),
        ({"path": [{"path": None, "weight": -1}]}, "above 0"),
        ({"path": [{"path": None, "weight": 1}, {"path": None}]}, "every source"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, message):
    with pytest.raises(DataError, match=message):
        TextDataModule(**settings)


@pytest.mark.parametrize("texts", [["a"], ["a few", "words"]])
def test_too_little_text_is_refused(make, texts):
    with pytest.raises(DataError, match="too little text"):
        make(texts)
