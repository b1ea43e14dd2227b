"""Lightning's own callbacks, loggers and strategies do in a run what Lightning documents."""

import csv
import json
import logging
import re
import subprocess
import sys

import pytest
import torch

from capstan.__main__ import main
from capstan.config import RECIPE
from capstan.inference.trained import load
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from tests.runs.harness import assert_identical, assert_same_losses, column, meddle, rows, summary, weights
from tests.runs.wandb_files import wandb_sessions

SHORT = "trainer.max_steps=6", "trainer.val_check_interval=3"


def stock(name, settings=""):
    return f"+callbacks.mine={{_target_:lightning.pytorch.callbacks.{name}{',' * bool(settings)}{settings}}}"


def from_csv(path, key):
    with (path / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row.get(key)}


def from_jsonl(run, key):
    return {row["step"]: row[key] for row in rows(run) if key in row}


@pytest.mark.slow
def test_early_stopping_ends_the_run_with_a_checkpoint(runner):
    stop = stock("EarlyStopping", "monitor:val/loss,patience:1,min_delta:100")
    run = runner.train("run", "trainer.val_check_interval=2", stop)
    assert read_checkpoint(run)["global_step"] == summary(run)["step"] == 4 and summary(run)["status"] == "finished"
    assert summary(runner.train("held", "trainer.val_check_interval=2", "+trainer.min_steps=7", stop))["step"] == 7

    diverged = stock("EarlyStopping", "monitor:train/loss,divergence_threshold:1")
    assert summary(runner.train("diverged", *SHORT, diverged))["step"] == 3
    with pytest.raises(Refusal, match="`loss` which is not available"):
        runner.train("misnamed", *SHORT, stock("EarlyStopping", "monitor:loss"))


def test_model_checkpoint_keeps_the_best_and_the_commands_open_it(runner, capsys):
    best = stock("ModelCheckpoint", "monitor:val/loss,save_weights_only:true")
    run = runner.train("run", *SHORT, best, meddle("Wreck", step=5))
    (file,) = run.glob("lightning_logs/version_0/checkpoints/*.ckpt")
    first = column(run, "val/loss")[0]
    assert file.name == "epoch=0-step=3.ckpt" and load(file).record["metrics"]["val/loss"] == first
    capsys.readouterr()
    main(["eval", f"checkpoint={file}"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(first, abs=1e-5)


def test_a_file_of_model_checkpoint_resumes(runner):
    folder = runner.folder / "mine"
    run = runner.train("run", *SHORT, stock("ModelCheckpoint", f"dirpath:{folder},every_n_train_steps:2,save_top_k:-1"))
    assert len(list(folder.iterdir())) == 3 and len(column(run, "perf/tokens_per_s")) == 6
    resumed = runner.train("resumed", *SHORT, f"resume='{folder}/epoch=0-step=4.ckpt'")
    torch.testing.assert_close(weights(resumed), weights(run), rtol=0, atol=0)
    assert summary(resumed)["tokens"] == summary(run)["tokens"]


def test_the_learning_rate_monitor_sees_each_step_s_rate(runner):
    run = runner.train("run", *SHORT, "logger=csv", "optim.warmup=0.5", stock("LearningRateMonitor"))
    key = "lr-DecoderOptimizer/pg1"
    assert column(run, key) == column(run, "lr") and len(set(column(run, "lr"))) > 3
    assert from_csv(run / "csv/version_0", key) == dict(enumerate(column(run, "lr")))


def test_the_device_stats_monitor_logs(runner):
    run = runner.train("run", *SHORT, "trainer.log_every_n_steps=2", stock("DeviceStatsMonitor"))
    memory = from_jsonl(run, "DeviceStatsMonitor.on_train_batch_end/cpu_vm_percent")
    assert list(memory) == [2, 4, 6] and all(0 < percent <= 100 for percent in memory.values())


def test_the_model_summary_is_shown(runner, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    runner.train("run", "trainer.max_steps=1", stock("ModelSummary", "max_depth:2"))
    assert re.search(r"decoder\.blocks +\| ModuleList", caplog.text) and "32.9 K    Trainable params" in caplog.text


def test_the_timer_stops_the_run(runner):
    run = runner.train("run", stock("Timer", "duration:{seconds:0.2}"), meddle("Dawdle", each=0.1, pause=0))
    assert 0 < read_checkpoint(run)["global_step"] == summary(run)["step"] < 5


@pytest.mark.parametrize("name", ["RichProgressBar", "TQDMProgressBar"])
def test_a_stock_progress_bar_shows_the_steps_and_the_losses(runner, capsys, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "200")
    run = runner.train("run", *SHORT, stock(name, "leave:true"))
    shown, ours = capsys.readouterr()
    assert "6/6" in shown and "train/loss" in shown and "step 6/6" not in ours
    assert float(re.findall(r"val/loss[:=] ?([\d.]+)", shown)[-1]) == pytest.approx(summary(run)["val/loss"], abs=0.01)


def test_weight_averaging_saves_and_validates_the_mean_and_resumes_exactly(runner):
    each = "callbacks.checkpoints.every_n_steps=1", "callbacks.checkpoints.keep_last=6"
    plain, averaged = runner.train("plain", *SHORT, *each), runner.train("averaged", *SHORT, stock("WeightAveraging"))
    steps = [weights(plain / f"checkpoints/step-00000{step}.ckpt") for step in range(1, 7)]
    torch.testing.assert_close(weights(averaged), {key: sum(step[key] for step in steps) / 6 for key in steps[0]})
    assert column(averaged, "train/loss") == column(plain, "train/loss")
    assert summary(averaged)["val/loss"] > summary(plain)["val/loss"]  # this early, the mean lags
    runner.train_until(4, "resumed", *SHORT, stock("WeightAveraging"))
    assert_identical(runner.train("resumed", *SHORT, stock("WeightAveraging"), "resume=auto"), averaged)


def test_samples_come_from_the_averaged_weights(runner, capsys):
    sampling = "callbacks.samples.max_new_tokens=32", "callbacks.samples.prompts=[The]"
    run = runner.train("run", *SHORT, *sampling, "optim.lr=0.03", stock("WeightAveraging"))
    capsys.readouterr()
    main(["generate", f"checkpoint={run}", "prompt=The", "max_new_tokens=32", "top_k=50", "format=jsonl"])
    sampled = json.loads((run / "samples.jsonl").read_text())
    assert json.loads(capsys.readouterr().out)["continuation"] == sampled["continuation"]


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("StochasticWeightAveraging", "swa_lrs:0.001", "counts epochs, while a run counts steps"),
        ("StochasticWeightAveraging", "swa_lrs:0.001,swa_epoch_start:1", "counts epochs, while a run counts steps"),
        ("BackboneFinetuning", "", "counts epochs"),
        ("ModelCheckpoint", "every_n_epochs:2", "counts epochs"),
        ("ModelCheckpoint", "train_time_interval:{_target_:datetime.timedelta,hours:1}", "every_n_minutes"),
        ("Timer", "interval:epoch", "counts epochs"),
        ("LearningRateFinder", "", "optim.lr"),
        ("EarlyStopping", "", "monitor"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_with_the_reason(runner, name, settings, reason):
    with pytest.raises(Refusal, match=f"callbacks.mine: {name} cannot .*{reason}"):
        runner.train("run", stock(name, settings))
    assert not list(runner.folder.iterdir())


def test_several_loggers_get_what_metrics_jsonl_gets(runner):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    mine = f"+logger.mine={{_target_:lightning.pytorch.loggers.CSVLogger,save_dir:{runner.folder}/logs}}"
    settings = *SHORT, "logger=[wandb,csv,tensorboard]", mine, meddle("Observe"), "resume=auto"
    runner.train_until(4, "run", *settings)
    run = runner.train("run", *settings)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    history = [row for session in wandb_sessions(run) for row in session.history]
    for key, count in {"train/loss": 6, "val/loss": 2, "tokens": 6, "health/weight_norm": 1, "seen/random": 6}.items():
        expected = from_jsonl(run, key)
        assert len(expected) == count and {row["step"]: row[key] for row in history if key in row} == expected
        assert {event.step: event.value for event in events.Scalars(key)} == pytest.approx(expected)
        for folder in (run / "csv", runner.folder / "logs/lightning_logs"):
            assert from_csv(folder / "version_0", key) | from_csv(folder / "version_1", key) == expected
    assert "lr: 0.003" in (run / "csv/version_0/hparams.yaml").read_text() and (run / "samples.jsonl").is_file()


def test_the_logger_group_can_be_one_logger_and_a_missing_package_is_named(runner, monkeypatch):
    run = runner.train("run", *SHORT, "logger=none", "+logger._target_=lightning.pytorch.loggers.CSVLogger")
    assert from_csv(run / "lightning_logs/version_0", "val/loss") == from_jsonl(run, "val/loss")
    for name in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(f"lightning.fabric.loggers.tensorboard.{name}", False)
    with pytest.raises(Refusal, match="Neither `tensorboard`"):
        runner.train("other", "logger=tensorboard")


@pytest.mark.slow
def test_a_configured_strategy_is_used_or_refused(runner):
    def strategy(settings):
        return f"trainer.strategy={{_target_:lightning.pytorch.strategies.{settings}}}"

    mine = strategy("DDPStrategy,bucket_cap_mb:3,timeout:{_target_:datetime.timedelta,minutes:5}")
    runner.start("mine", *SHORT, "trainer.devices=2", mine, meddle("ObserveBuckets")).finish()
    assert set(column(runner.folder / "mine", "seen/bucket_mib")) == {3}
    assert_same_losses(runner.folder / "mine", runner.train("alone", *SHORT))
    for wrong in ("trainer.strategy=ddp_spawn", strategy("DDPStrategy,start_method:spawn"), strategy("FSDPStrategy")):
        with pytest.raises(Refusal, match="is not supported"):
            runner.train("run", wrong)


def test_the_manual_s_script_trains_under_a_plain_trainer(runner):
    (script,) = re.findall(r"```python\n(.*?)```", (RECIPE / "docs/training.md").read_text(), re.DOTALL)
    (runner.folder / "plain.py").write_text(script)
    env = {"PYTHONPATH": str(RECIPE), "XDG_CACHE_HOME": str(runner.folder / "cache")}
    output = runner.spawn([sys.executable, "plain.py"], env).finish()
    assert len(script.splitlines()) <= 20 and float(re.findall(r"tensor\(([\d.]+)", output)[-1]) < 4  # from 5.5
    assert list(runner.folder.glob("lightning_logs/version_0/checkpoints/*step=40.ckpt"))


@pytest.mark.slow
def test_the_command_line_leaves_torchmetrics_whole_for_whoever_imports_it():
    program = """
import sys
from capstan.commands.imports import import_libraries
import_libraries()
assert not {"torchmetrics.functional", "scipy.signal", "transformers"} & sys.modules.keys()
from torchmetrics.text import Perplexity
import torch, torchmetrics, lightning.pytorch.core.module as module
assert issubclass(Perplexity, module.Metric) and torchmetrics.MetricCollection is module.MetricCollection
assert torchmetrics.MeanMetric()(torch.tensor([1.0, 3.0])) == 2 and torchmetrics.utilities.data.dim_zero_sum
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=RECIPE)
