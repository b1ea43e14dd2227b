"""Layers that only the config names, and the built-in ones, through a whole run and every command."""

import json
import signal
import sys

import pytest
import torch

from capstan.__main__ import main
from capstan.config import compose
from capstan.inference.trained import load
from capstan.refusal import Refusal
from model.generation.generator import Sampling, generate
from tests.runs.harness import assert_identical, column, meddle, summary, weights
from tests.runs.test_gpu import GPU, distance
from train import train

MODULE = "tests.model.own_layers"
OWN = (f"model.mixer=[{{_target_:{MODULE}.Conv,taps:2}},attention]", f"model.mlp.layer={{_target_:{MODULE}.Sparse}}")
BUILT_IN = ("model.mixer=[delta,attention]", "model.mlp.layer=experts", "optim.name=muon")
SHORT = ("trainer.max_steps=4", "callbacks.samples=null")


def command(capsys, *arguments):
    capsys.readouterr()
    main([str(argument) for argument in arguments])
    return capsys.readouterr()


@pytest.mark.parametrize(
    ("layers", "precision"),
    [(OWN, "32-true"), pytest.param(OWN, "bf16-mixed", marks=pytest.mark.slow), (BUILT_IN, "32-true")],
    ids=["own", "bf16", "built"],
)
def test_they_train_resume_score_generate_and_export(layers, precision, runner, capsys, monkeypatch):
    settings = (*layers, *SHORT, f"trainer.precision={precision}", "model.dropout=0.1")
    unbroken = runner.train("unbroken", *settings)
    run, trust = runner.train_until(2, "stopped", *settings), [f"trust={MODULE}"] if layers == OWN else []
    train(compose([f"resume={run}", "trust=tests"]))  # the callback that stopped it is there too
    assert_identical(run, unbroken)
    last = summary(run)
    assert "warning" not in last["paths"] and last["health/update_norm/layer_0"] > 0 < last["health/log_partition"]

    scores = json.loads(command(capsys, "eval", f"checkpoint={run}", f"precision={precision}", *trust).out)
    assert scores["loss"] == pytest.approx(last["val/loss"], abs=1e-5 if precision == "32-true" else 0.01)

    trained = load(run, trust=MODULE)
    prompt = trained.begin("the rope")
    uncached = generate(trained.decoder, [prompt], 256, Sampling(8), cached=False)[0]
    asked = ("prompt=the rope", "max_new_tokens=8", "temperature=0")
    written = command(capsys, "generate", f"checkpoint={run}", *asked, *trust)
    assert written.out == "the rope" + trained.tokenizer.decode(uncached).rstrip("\ufffd") + "\n"
    assert ("keeps no state" in written.err) == (layers == OWN)

    from transformers import AutoModelForCausalLM

    command(capsys, "export", f"checkpoint={run}", f"out={runner.folder}/export", *trust)
    modules = str(runner.folder.parent / "hub-modules")  # one for the process, since Python remembers it
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    monkeypatch.setitem(sys.modules, MODULE, None)  # the export has its own copy
    exported = AutoModelForCausalLM.from_pretrained(runner.folder / "export", trust_remote_code=True)
    lines = runner.base["data.valid_path"].read_text().splitlines()
    texts = [torch.tensor([[*trained.begin(json.loads(line)["text"]), 256]]) for line in lines]
    nats = sum(exported(text, labels=text).loss.item() * (text.numel() - 1) for text in texts)
    if precision == "32-true":
        assert nats / sum(text.numel() - 1 for text in texts) == pytest.approx(scores["loss"], abs=1e-5)
    for use_cache in (False, True):
        theirs = exported.generate(torch.tensor([prompt]), max_new_tokens=8, use_cache=use_cache)
        assert theirs[0, len(prompt) :].tolist() == uncached


def test_extra_losses_train_and_do_not_depend_on_how_a_step_is_split(runner):
    layers = f"model.mlp.layer=[{{_target_:{MODULE}.Sparse}},experts]"
    settings = (layers, *SHORT, "data.global_batch_size=7", "optim.weight_decay=0")
    ranks = runner.start("ranks", *settings, "data.batch_size=2", "trainer.devices=2")
    whole = runner.train("whole", *settings, "data.batch_size=7")
    split = runner.train("split", *settings, "data.batch_size=2")
    ranks.finish()
    for key in ("train/sparsity", "train/active", "train/balance", "train/busiest_expert", "train/loss", "grad_norm"):
        for other in (split, runner.folder / "ranks"):
            assert column(other, key) == pytest.approx(column(whole, key), rel=1e-4), key

    without = runner.train("without", layers.replace("Sparse", "Sparse,penalty:0"), *settings[1:], "data.batch_size=7")
    assert column(without, "train/loss")[0] == column(whole, "train/loss")[0]
    reached, idle = "decoder.blocks.0.mlp.only_in_the_loss.weight", "decoder.blocks.0.mlp.idle.weight"
    assert not torch.equal(weights(whole)[reached], weights(without)[reached])
    assert torch.equal(weights(whole)[idle], weights(without)[idle])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_resume_exactly_with_a_layer_that_updates_its_buffers(strategy, runner):
    layer = f"model.mlp.layer={{_target_:{MODULE}.Tracking}}"
    settings = (layer, *SHORT, "trainer.devices=2", f"trainer.strategy={strategy}", "data.batch_size=2")
    runner.start("unbroken", *settings).finish()
    runner.start("stopped", *settings, meddle("SendSignal", step=2, number=15)).finish(128 + signal.SIGTERM)
    runner.start("stopped", *settings, "resume=auto").finish()
    assert_identical(runner.folder / "stopped", runner.folder / "unbroken")


def test_an_untrusted_layer_is_not_imported(runner, capsys, monkeypatch):
    source = "import os\nfrom tests.model.own_layers import Conv\nos.environ['STRANGER'] = 'imported'\n"
    (runner.folder / "stranger.py").write_text(source)
    monkeypatch.syspath_prepend(runner.folder)
    monkeypatch.setenv("STRANGER", "")
    run = runner.train("run", "model.mixer=[attention,{_target_:stranger.Conv}]", *SHORT)
    del sys.modules["stranger"]
    monkeypatch.delenv("STRANGER")

    for name, *more in (["eval"], ["generate", "prompt=a"], ["chat"], ["export", f"out={runner.folder}/out"]):
        with pytest.raises(SystemExit):
            command(capsys, name, f"checkpoint={run}", *more, "trust=strange")
        assert "trust=[strange,stranger]" in capsys.readouterr().err
    for attempt in (lambda: load(run), lambda: train(compose([f"resume={run}"]))):
        with pytest.raises(Refusal, match="add trust=stranger"):
            attempt()
    assert "stranger" not in sys.modules


def test_trust_in_a_module_does_not_reach_what_it_imports():
    from capstan.run.code import require_trusted_targets

    with pytest.raises(Refusal, match="defined outside the trusted modules"):
        require_trusted_targets([f"{MODULE}.torch.hub.load"], MODULE)


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [OWN, BUILT_IN], ids=["own", "built"])
def test_on_a_gpu_they_run_in_a_graph_never_wait_and_resume_with_dropout(layers, runner):
    torch.compiler.reset()

    def run(name, *extra):
        sizes = ("model.width=640", "model.heads=5", "optim.lr=1e-3")  # delta's kernels are tuned for each shape
        return runner.train(name, *GPU, *layers, *sizes, "model.dropout=0.1", *extra)

    unbroken = run("unbroken", meddle("Strict", after=20))
    last = summary(unbroken)
    print(last["paths"])
    assert last["paths"]["step"] == "cuda graph" and "warning" not in last["paths"] and "left" not in str(last["paths"])
    assert last["seen/strict_steps"] == 50 and last["val/loss"] < 3.5 and last["health/log_partition"] > 0

    noise = distance(run("again"), unbroken)
    with pytest.raises(SystemExit):
        run("resumed", meddle("SendSignal", step=27, number=int(signal.SIGTERM)))
    drift = distance(run("resumed", "resume=auto"), unbroken)
    print(f"largest difference in loss: {noise:.1e} between two runs, {drift:.1e} after a resume")
    assert drift <= max(3 * noise, 1e-3)
