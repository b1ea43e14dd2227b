"""`experiment=auto`: its rules on made-up devices and amounts of text, and whole runs on the CPU."""

import json
import math
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from capstan.config import auto, compose, flatten, measure, resolve
from capstan.config.choices import OPEN
from capstan.config.measure import Machine
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from data.corpus import Corpus
from model import SettingError
from tests.data.helpers import jsonl, prose
from tests.data.stand_in_hub import StandInHub, point_client_at
from tests.released import test_ef816eb
from train import train

LAPTOP = Machine(torch.device("cpu"), "laptop", 1, 8e10, fast=False)
H100 = Machine(torch.device("cpu"), "fast card", 1, 3e14, fast=True)


@pytest.fixture
def chosen(monkeypatch):
    """The flat config that the rules give for that many tokens."""

    def open_corpus(config, tokens):
        return SimpleNamespace(tokenizer=SimpleNamespace(vocab_size=config["data"]["vocab_size"] or 257))

    def choose(tokens, machine, *overrides):
        monkeypatch.setattr(auto, "measure_machine", lambda trainer: machine)
        monkeypatch.setattr(auto, "count_bytes", lambda config: 3.5 * tokens)
        monkeypatch.setattr(auto, "open_corpus", open_corpus)
        monkeypatch.setattr(auto, "count_tokens", lambda corpus: tokens)
        return flatten(resolve(auto.with_choices(compose(["experiment=auto", *overrides]))))

    return choose


def changed(before, after):
    return {key for key in after if after[key] != before.get(key)} - {"derived"}


def test_with_much_text_it_is_scaled(chosen):
    ours = chosen(math.inf, H100, "minutes=50")
    scaled = flatten(resolve(compose(["experiment=scaled", f"depth={ours['model.layers']}"])))
    assert ours["total_tokens"] / auto.SPARE_LENGTH == pytest.approx(scaled["total_tokens"], rel=0.3)

    ours = chosen(math.inf, H100, f"model.layers={scaled['depth']}", f"total_tokens={scaled['total_tokens']}")
    backends = {*auto.BACKEND_KEYS, "loss.fp8"}
    compared = [key for key in scaled if key.startswith(("model.", "optim.", "loss.")) and key not in backends]
    for key in [*compared, "data.seq_len", "data.global_batch_size"]:
        assert ours[key] == (pytest.approx(scaled[key], rel=0.01) if type(scaled[key]) is float else scaled[key]), key


@pytest.mark.parametrize("seconds", [70, 78])
def test_with_the_text_and_the_time_of_speedrun_it_is_speedrun(chosen, monkeypatch, seconds):
    monkeypatch.setattr(auto, "is_hopper", lambda device: True)
    ours = chosen(1e8, H100, f"minutes={seconds / 60}")
    speedrun = flatten(resolve(compose(["experiment=speedrun"])))
    shape = ("model.layers", "model.width", "model.mlp.width", "model.attention.window")
    for key in (*shape, "data.seq_len", "data.global_batch_size"):
        assert ours[key] == speedrun[key], key
    for key in ("optim.lr", "optim.weight_decay", "optim.value_embedding_lr", "optim.vector_lr_factor"):
        assert ours[key] == pytest.approx(speedrun[key], rel=0.1), key
    assert ours["model.attention.value_embeddings"] == 2 * speedrun["model.attention.value_embeddings"]


def test_only_a_short_step_with_tables_on_one_gpu_gets_a_quarter_more_rows(chosen, monkeypatch):
    monkeypatch.setattr(auto, "is_hopper", lambda device: True)

    def rows(text_tokens=1e8, machine=H100, layers=8):
        run = (f"model.layers={layers}", "model.width=640", "data.seq_len=2048", "total_tokens=9e7")
        return chosen(text_tokens, machine, *run)["data.global_batch_size"]

    assert rows() == 20
    assert rows(layers=12) == rows(text_tokens=3e7) == rows(machine=replace(H100, ranks=2)) == 16


def test_a_run_that_repeats_its_text_is_not_planned_at_the_speed_of_fp8(chosen, monkeypatch):
    shape = ("minutes=2", "model.layers=8", "model.width=640")
    before = {tokens: chosen(tokens, H100, *shape)["total_tokens"] for tokens in (4e7, 1e9)}
    monkeypatch.setattr(auto, "is_hopper", lambda device: True)
    assert chosen(4e7, H100, *shape)["total_tokens"] == before[4e7]
    assert chosen(1e9, H100, *shape)["total_tokens"] == pytest.approx(auto.FP8_SPEED * before[1e9], rel=0.01)


@pytest.mark.parametrize("machine", [LAPTOP, H100], ids=lambda machine: machine.name)
def test_less_text_is_regularised_more_and_never_repeated_with_tables(chosen, machine):
    dropouts = []
    for tokens in (4e3, 1e5, 1e6, 1e7, 1e8, 1e9):
        config = chosen(tokens, machine, "minutes=5")
        assert OPEN not in config.values()
        assert config["data.global_batch_size"] * config["data.seq_len"] <= tokens
        assert not config["model.attention.value_embeddings"] or config["total_tokens"] <= 2 * tokens
        assert 0 < config["optim.lr"] * config["optim.weight_decay"] <= 2.02 / auto.LEAST_DECAY_STEPS
        dropouts.append(config["model.dropout"])
    assert dropouts == sorted(dropouts, reverse=True) and dropouts[0] > 0.1 and dropouts[-1] == 0


def test_repeated_text_is_read_without_a_window_and_with_one_rate(chosen):
    repeated = chosen(1.4e6, H100)
    assert (repeated["model.attention.window"], repeated["optim.vector_lr_factor"]) == (None, 1)


def test_a_few_pages_are_repeated_less_than_a_chapter(chosen):
    pages, chapter = (chosen(tokens, LAPTOP)["total_tokens"] / tokens for tokens in (5e3, 2.3e4))
    assert pages < 9 and chapter > 25


def test_a_given_key_wins_and_the_rest_adapt(chosen):
    base = chosen(6e6, H100)
    narrow = chosen(6e6, H100, "model.width=256")
    assert narrow["model.width"] == 256 and "model.width" not in narrow["derived"]
    assert narrow["model.layers"] > base["model.layers"] and narrow["model.init_std"] > base["model.init_std"]

    once = chosen(6e6, H100, "epochs=1")
    assert (once["total_tokens"], once["model.dropout"]) == (None, 0) and once["model.width"] < base["model.width"]

    faster = chosen(6e6, H100, f"optim.lr={2 * base['optim.lr']}")
    assert faster["optim.weight_decay"] == pytest.approx(base["optim.weight_decay"] / 2, rel=0.01)
    by_steps = chosen(6e6, H100, "trainer.max_steps=500")
    assert by_steps["total_tokens"] == 500 * by_steps["data.global_batch_size"] * by_steps["data.seq_len"] < 1e7
    assert chosen(1e5, LAPTOP, "model.heads=6")["model.width"] % 6 == 0
    assert chosen(6e6, H100, "data.tokenizer=bytes")["data.vocab_size"] is None
    assert chosen(6e6, H100, "minutes=0.1")["model.layers"] < base["model.layers"]


@pytest.mark.parametrize("override", ["seed=1", "model.mlp.activation=relu2", "model.kv_heads=1"])
def test_the_runs_of_a_sweep_get_the_same_choices(chosen, override):
    assert changed(chosen(1e6, LAPTOP), chosen(1e6, LAPTOP, override)) == {override.partition("=")[0]}


@pytest.mark.parametrize("override", ["model.width=wide", "minutes=-1", "epochs=0", "+depth=4", "model.dropout=1.5"])
def test_a_bad_setting_is_named(chosen, override):
    with pytest.raises((SettingError, Refusal), match=override.partition("=")[0].lstrip("+")):
        chosen(1e6, LAPTOP, override)


def write_texts(folder, count, words):
    """Each text has words of its own, so a BPE shows which texts it has seen."""
    folder.mkdir()
    rng = random.Random(0)
    for number in range(count):
        own = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(words // 25)]
        (folder / f"{number}.txt").write_text(" ".join(word for word in own for _ in range(25)))
    return folder


@pytest.mark.parametrize(("count", "words"), [(40, 50), (1, 2000)], ids=["documents", "one book"])
def test_the_bpe_learns_nothing_from_the_held_out_text(tmp_path, count, words):
    texts = str(write_texts(tmp_path / "texts", count, words))

    def held_out_words_with_a_token(bpe_text):
        corpus = Corpus(texts, None, None, 0.1, "bpe", vocab_size=2000, cache_dir=tmp_path, bpe_text=bpe_text)
        (held,) = corpus.validation().values()
        stretches = zip(held.documents.starts, held.documents.lengths, strict=True)
        text = " ".join(corpus.tokenizer.decode(held.documents.read(at, at + n - 1)) for at, n in stretches)
        return [word for word in set(text.split()) if len(corpus.tokenizer.encode(f" {word}")) == 1]

    assert held_out_words_with_a_token("all") and not held_out_words_with_a_token("training")


@pytest.mark.parametrize("text", ["", "Too short."])
def test_too_little_text_is_refused(tmp_path, refused, text):
    (tmp_path / "a.txt").write_text(text)
    message = refused("prepare", "experiment=auto", f"data.path={tmp_path}/a.txt", f"cache_dir={tmp_path}/cache")
    assert "text" in message and len(message.splitlines()) <= 3


def choose_on_a_laptop(much_bytes, *overrides):
    measure.MUCH_BYTES = much_bytes
    auto.measure_machine = lambda trainer: LAPTOP
    return flatten(resolve(auto.with_choices(compose(["experiment=auto", *overrides]))))


@pytest.mark.slow
def test_a_hub_dataset_is_repeated_only_if_it_is_small(tmp_path):
    files = {f"train-{seed}.jsonl": jsonl(prose(200, seed, longest=400)).encode() for seed in range(5)}
    with StandInHub() as hub:
        hub.publish("lab/corpus", files)
        setup = hub.url, str(tmp_path / "hf")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), point_client_at, setup) as client:

            def choose(much_bytes, minutes):
                overrides = "data.path=lab/corpus", f"cache_dir={tmp_path}/cache", f"minutes={minutes}"
                return client.submit(choose_on_a_laptop, much_bytes, *overrides).result()

            endless, small, endless_again = choose(1e5, 0.02), choose(1e9, 30), choose(1e5, 0.02)
        hub.shutdown()
    assert endless["model.dropout"] == 0 < small["model.dropout"]
    assert endless == endless_again


def test_a_run_does_what_prepare_says_and_resumes_on_another_machine(tmp_path, capstan, capsys, monkeypatch):
    texts = write_texts(tmp_path / "texts", 40, 50)
    command = ["experiment=auto", f"data.path={texts}", "epochs=2", "trainer.accelerator=cpu", "logger=none"]
    command += [f"cache_dir={tmp_path}/cache", "callbacks.samples=null", "callbacks.local_metrics.plot=false"]
    command += ["callbacks.checkpoints.every_n_steps=3"]
    announced = capstan("prepare", *command).err
    announced = announced[announced.index("experiment=auto chose") : announced.index("sets a limit")]
    train(compose([*command, f"run_dir={tmp_path}/a"]))
    assert announced in capsys.readouterr().err and "of training" in announced
    assert json.loads((tmp_path / "a" / "summary.json").read_text())["status"] == "finished"

    monkeypatch.setattr(auto, "measure_machine", lambda trainer: H100)
    earlier = min((tmp_path / "a" / "checkpoints").glob("step-*.ckpt"))
    train(compose([*command, f"resume={earlier}", f"run_dir={tmp_path}/b", f"cache_dir={tmp_path}/other"]))
    ends = [torch.load(tmp_path / name / "checkpoints" / "last.ckpt") for name in "ab"]
    torch.testing.assert_close(*(end["state_dict"] for end in ends), atol=0, rtol=0)
    assert "chose" not in capsys.readouterr().err

    began_on_a_gpu = compose([f"resume={earlier}"])
    began_on_a_gpu.model.attention.backend = "triton"
    monkeypatch.setattr(auto, "measure_machine", lambda trainer: LAPTOP)
    before, after = (flatten(resolve(cfg)) for cfg in (began_on_a_gpu, auto.with_choices(began_on_a_gpu)))
    assert changed(before, after) == {"model.attention.backend"} and "cannot run" in capsys.readouterr().err


def test_from_the_weights_of_a_run_it_takes_their_shape(chosen):
    weights = test_ef816eb.FIXTURE / "speedrun"
    trained_with = flatten(read_checkpoint(weights)["capstan"]["config"])
    ours = chosen(1e6, H100, f"init_from={weights}", "+recipe=finetune")
    for key in ("layers", "width", "heads", "mlp.width", "attention.value_embeddings", "attention.window"):
        assert ours[f"model.{key}"] == trained_with[f"model.{key}"], key
    assert chosen(1e6, H100, f"init_from={weights}", "model.layers=7")["model.layers"] == 7


def test_rates_for_a_fresh_start_get_a_warning_with_the_weights_of_a_run(chosen, capsys):
    weights = f"init_from={test_ef816eb.FIXTURE / 'speedrun'}"
    for overrides in [(), (weights, "+recipe=finetune"), (weights, "optim.lr=1e-4")]:
        chosen(1e6, H100, *overrides)
    assert "Warning" not in capsys.readouterr().err
    chosen(1e6, H100, weights)
    assert "can undo what init_from has learned" in capsys.readouterr().err
