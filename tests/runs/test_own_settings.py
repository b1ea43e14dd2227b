"""Which settings a resumed run takes from its checkpoint, and which from the command."""

import shutil
import sys

import pytest
import torch
from omegaconf import OmegaConf

from capstan.config import RECIPE, compose, resolve
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint, write_checkpoint
from tests.released import test_ef816eb
from tests.runs.harness import TRAIN, assert_identical, column, summary
from tests.runs.test_format_v1 import FIXTURE, OVERRIDES
from train import train

SHORT = "trainer.max_steps=4"
# The released experiment=speedrun, as its checkpoints have it.
RELEASED = {
    "total_tokens": 2_500_000_000,
    "model": {"layers": 12, "width": 768, "heads": 6, "fp8": True, "mlp": {"width": 2048}},
    "data": {"global_batch_size": 128, "tokenizer": "openai-community/gpt2"},
    "loss": {"fp8": True},
    "optim": {"name": "muon", "lr": 2e-3, "weight_decay": 0.3, "betas": [0.8, 0.99], "warmup": 0.05},
}


def saved_config(run):
    return read_checkpoint(run)["capstan"]["config"]


def test_resume_alone_goes_on_with_the_run_s_own_config(runner, capsys):
    settings = (
        SHORT,
        "model.layers=1",
        "optim.name=muon",
        "callbacks.health=null",
        r"callbacks.samples.prompts=['\${a}']",
    )
    run = runner.train_until(2, "run", *settings)
    before = saved_config(run)
    with pytest.raises(Refusal, match=r"add \+\+callbacks.SendSignal._target_=tests.runs.meddlers.SendSignal$"):
        compose([f"resume={run}"])
    assert "SendSignal" in compose([f"resume={run}", "trust=tests.runs.meddlers"]).callbacks
    trusting = f"resume={run}", "++callbacks.SendSignal._target_=tests.runs.meddlers.SendSignal"
    assert compose([*trusting, "callbacks.health.every_n_steps=7"]).callbacks.health._target_.endswith(".Health")
    runner.spawn([*TRAIN, *trusting]).finish()
    assert saved_config(run) == before | {"resume": str(run)}
    assert_identical(run, runner.train("unbroken", *settings))


def test_overrides_apply_on_top_of_the_run_s_config(runner):
    stock = "+callbacks.mine._target_=lightning.pytorch.callbacks.ModelSummary"
    run = runner.train("run", SHORT, "optim.lr=0.002", "allow_code_change=true", stock)

    def resumed(*overrides):
        return resolve(compose([f"resume={run}", *overrides]))

    assert resumed() == saved_config(run) | {"resume": str(run), "run_dir": None, "allow_code_change": False}
    config = resumed("optim={warmup:0.5}", "model.fp8=true", "logger=csv", "~callbacks.health", "+callbacks.mine=null")
    assert (config["optim"]["lr"], config["optim"]["warmup"], config["loss"]["fp8"]) == (0.002, 0.5, True)
    assert list(config["logger"]) == ["csv"] and "health" not in config["callbacks"] and not config["callbacks"]["mine"]
    assert list(resumed("callbacks=none")["callbacks"]) == ["throughput"]
    assert resumed("+recipe=anneal")["optim"]["decay"] == 1
    train(compose([f"run_dir={run}", "resume=auto", "total_tokens=3072"]))  # in place of trainer.max_steps
    assert summary(run)["steps"] == 6


def test_a_command_that_names_an_experiment_is_the_whole_config(runner):
    run = runner.train("run", SHORT, "optim.lr=0.002", "+trainer.min_steps=1")
    command = runner.overrides("run", "resume=auto")
    assert resolve(compose(command)) == resolve(compose([*command, "resume=null"])) | {"resume": "auto"}
    assert saved_config(run)["optim"]["lr"] != resolve(compose(command))["optim"]["lr"]


def test_keys_that_an_old_checkpoint_lacks_take_their_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("text.txt", "step-6.ckpt"):
        shutil.copy(FIXTURE / name, tmp_path)
    alone, whole = (resolve(compose([*given, "resume=step-6.ckpt"])) for given in (["run_dir=run"], OVERRIDES))
    assert all(alone[group] == whole[group] for group in ("model", "data", "loss", "optim", "trainer"))
    train(compose(["resume=step-6.ckpt", "run_dir=run"]))
    expected = OmegaConf.load(FIXTURE / "expected.json").losses[6:]
    assert column(tmp_path / "run", "train/loss") == pytest.approx(list(expected), abs=1e-4)


def test_a_switch_that_came_after_the_checkpoint_is_printed_when_it_is_turned_on(tmp_path, monkeypatch, capsys):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    train(compose(["resume=step-6.ckpt", "run_dir=run", "optim.normuon=true"]))
    changes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Changed")]
    assert changes == ["Changed: optim.normuon was False, and is now True"]


def test_the_released_speedrun_keeps_its_settings(tmp_path, capsys):
    checkpoint = read_checkpoint(FIXTURE / "step-6.ckpt")
    began = OmegaConf.to_container(OmegaConf.merge(checkpoint["capstan"]["config"], RELEASED))
    checkpoint["capstan"]["config"] = began
    write_checkpoint(checkpoint, tmp_path / "checkpoints/last.ckpt")
    command = ["experiment=speedrun", "data=default", "logger=none", f"run_dir={tmp_path}", "resume=auto"]
    config, defaults = resolve(compose([*command, "optim.warmup=0.2"])), resolve(compose(["~experiment"]))
    for group in ("model", "loss", "optim"):
        expected = OmegaConf.merge(defaults[group], began[group], {"warmup": 0.2} if group == "optim" else {})
        assert config[group] == expected
    assert (config["total_tokens"], config["data"]["global_batch_size"]) == (2_500_000_000, 128)
    assert "keeps the values that it began with" in capsys.readouterr().err


@pytest.mark.parametrize("experiment", ["speedrun", "scaled", "auto"])
def test_weights_keep_the_architecture_that_their_experiment_had(experiment):
    def attention(*overrides):
        weights = test_ef816eb.FIXTURE / "speedrun"
        settings = compose([f"experiment={experiment}", f"init_from={weights}", *overrides]).model.attention
        return settings.window, settings.bigram_rows

    assert attention() == (None, 64)
    assert attention("model.attention.window=32") == (32, 64)


def test_edits_of_one_s_own_experiment_apply_and_those_of_speedrun_do_not(runner):
    configs = shutil.copytree(RECIPE / "configs", runner.folder / "configs")
    header = "# @package _global_\ndefaults: [{}, _self_]\n"

    def run(speedrun, mine, steps):
        (configs / "experiment/speedrun.yaml").write_text(header.format("smoke") + speedrun)
        (configs / "experiment/mine.yaml").write_text(header.format("speedrun") + mine)
        overrides = runner.overrides("run", "experiment=mine", "resume=auto", f"trainer.max_steps={steps}")
        runner.spawn([*TRAIN, f"--config-path={configs}", *overrides]).finish()
        return saved_config(runner.folder / "run")

    run("optim: {lr: 0.001}", "optim: {weight_decay: 0.2}", 1)
    config = run("optim: {lr: 0.009, name: muon}\nmodel: {layers: 3}", "optim: {weight_decay: 0.4}", 2)
    assert (config["optim"]["lr"], config["optim"]["weight_decay"], config["model"]["layers"]) == (0.001, 0.4, 2)


@pytest.mark.parametrize(
    "group",
    [{"callbacks": {"a": {"_target_": "planted.A"}}}, {"logger": [{"_target_": "planted.A"}]}],
    ids=["map", "list"],
)
def test_a_class_or_an_interpolation_in_a_checkpoint_is_not_acted_on(tmp_path, monkeypatch, group):
    (tmp_path / "planted.py").write_text("class A: pass")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = torch.load(FIXTURE / "step-6.ckpt")
    checkpoint["capstan"]["config"]["cache_dir"] = "${oc.env:HOME}"
    torch.save(checkpoint, tmp_path / "text.ckpt")
    assert compose([f"resume={tmp_path}/text.ckpt"]).cache_dir == "${oc.env:HOME}"
    checkpoint["capstan"]["config"] |= group
    torch.save(checkpoint, tmp_path / "class.ckpt")
    with pytest.raises(Refusal, match=r"names the class 'planted\.A'"):
        train(compose([f"resume={tmp_path}/class.ckpt"]))
    assert "planted" not in sys.modules


def test_a_score_mod_that_the_checkpoint_lacks_is_a_change(runner):
    runner.train("run", "trainer.max_steps=1", "model.attention.alibi=false")
    mod = "+model.attention.score_mod._target_=model.attention.score_mods.LearnedAlibi"
    with pytest.raises(Refusal, match=r"score_mod._target_ was null"):
        runner.train("run", "model.attention.alibi=false", mod, "resume=auto")


def test_a_top_level_key_of_one_s_own_is_accepted_if_it_is_used(runner):
    run = runner.train("run", "trainer.max_steps=1", "+rate=0.002", "optim.lr=${rate}")
    train(compose([f"resume={run}", "trainer.max_steps=2"]))
    assert saved_config(run)["optim"]["lr"] == 0.002 and summary(run)["step"] == 2


@pytest.mark.parametrize("name", ["2026_12_25", "007", "1e3", "1.10", "true", "inf"])
def test_a_name_that_looks_like_a_number_stays_as_typed(name):
    config = compose([f"{key}={name}" for key in ("run_dir", "cache_dir", "data.path", "logger.name")] + ["seed=1_0"])
    assert {config.run_dir, config.cache_dir, config.data.path, config.logger.name} == {name} and config.seed == 10


def test_conversations_are_kept_apart_or_get_a_warning(runner, capsys):
    assert compose(["experiment=llama", "+recipe=finetune"]).model.attention.document_mask
    (chats := runner.folder / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 40)
    runner.train("run", f"data.path={chats}", "trainer.max_steps=1", "model.attention.document_mask=false")
    assert "conversations see each other" in capsys.readouterr().err


def test_a_run_says_that_adamw_ignores_muons_switches(runner, capsys):
    runner.train("run", "trainer.max_steps=1", "optim.normuon=true")
    (notice,) = (line for line in capsys.readouterr().err.splitlines() if "no effect" in line)
    assert "optim.normuon" in notice
