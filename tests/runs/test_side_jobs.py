"""Logs, plots, samples, the terminal and W&B: none of them ends a run or holds it up."""

import json
import signal
import threading
import tracemalloc
from types import SimpleNamespace

import pytest
import torch

from callbacks.local_metrics import Curves
from capstan.config import RECIPE
from capstan.run.storage.checkpoint_io import read_checkpoint
from capstan.run.storage.logs import continue_log
from tests.runs.harness import TRAIN, assert_identical, column, meddle, summary
from tests.runs.wandb_files import wandb_sessions

SHORT = "trainer.max_steps=6", "trainer.val_check_interval=2"


def test_a_hangup_saves_and_stops_unless_nohup_is_in_force(runner):
    hangup = meddle("SendSignal", step=3, number=int(signal.SIGHUP), group="true")
    output = runner.start("run", *SHORT, "data.num_workers=1", hangup).finish(128 + signal.SIGHUP)
    assert "Stopped by SIGHUP at step 3" in output and read_checkpoint(runner.folder / "run")["global_step"] == 3

    ignore = "import runpy, signal\nsignal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
    (runner.folder / "nohup.py").write_text(f"{ignore}runpy.run_path({TRAIN[1]!r}, run_name='__main__')")
    command = [TRAIN[0], "nohup.py", f"--config-path={RECIPE}/configs", *runner.overrides("nohup", *SHORT, hangup)]
    assert "Finished at step 6" in runner.spawn(command, {"PYTHONPATH": str(RECIPE)}).finish()


def test_a_run_whose_output_nobody_reads_trains_to_its_end(runner):
    runner.start("closed", *SHORT, meddle("CloseStderr", step=1)).finish()
    assert summary(runner.folder / "closed")["status"] == "finished"

    blocked, file = runner.start("blocked", *SHORT, meddle("CloseStderr", step=1, full="true")), "blocked/summary.json"
    blocked.wait_until(lambda: (runner.folder / file).exists() and "finished" in (runner.folder / file).read_text())
    assert_identical(runner.folder / "blocked", runner.folder / "closed")


def test_damaged_logs_get_a_warning_and_their_lines_are_kept(runner, capsys):
    settings = *SHORT, "callbacks.samples.every_n_steps=2", "resume=auto"
    run = runner.train_until(3, "run", *settings)
    damage = {"samples.jsonl": b'{"step": 3, "pro', "metrics.jsonl": b'{"note":"x"}\n[1]\n\xff\n{"step":null}'}
    for name, text in damage.items():
        (run / name).write_bytes((run / name).read_bytes().replace(b"\n", b"\r\n") + text)
    runner.train("run", *settings)
    said = capsys.readouterr().err
    assert "samples.jsonl has 1 damaged" in said and "metrics.jsonl has 4 damaged" in said
    assert all((run / f"{name}.dropped").read_bytes() == text + b"\n" for name, text in damage.items())
    assert_identical(run, unbroken := runner.train("unbroken", *settings))
    assert (run / "samples.jsonl").read_text() == (unbroken / "samples.jsonl").read_text()


def test_each_side_job_that_fails_gets_one_warning(runner, capsys, monkeypatch):
    for name in ("metrics.jsonl", "samples.jsonl", "loss.png", "summary.json"):
        (runner.folder / "run" / name).mkdir(parents=True)
    monkeypatch.setattr("callbacks.health.probe", lambda *_: 1 / 0)
    often = "callbacks.health.every_n_steps=2", "callbacks.samples.every_n_steps=2", "callbacks.local_metrics.plot=true"
    run = runner.train("run", *SHORT, *often, "+logger.mine._target_=tests.runs.meddlers.BrokenLogger")
    out, said = capsys.readouterr()
    for job in ("metrics.jsonl", "sampling", "loss.png", "summary.json", "the health check", "BrokenLogger"):
        assert said.count(f"Warning: {job} failed") == 1
    assert read_checkpoint(run)["global_step"] == 6 and out.startswith("Finished at step 6")


def test_plots_are_drawn_beside_the_loop(runner, monkeypatch):
    """The first plot waits for the end of training, which would never come if the loop waited for it."""
    draw, trained, waited = Curves.draw, threading.Event(), []
    monkeypatch.setattr("callbacks.local_metrics._SECONDS_BETWEEN_PLOTS", -1)
    monkeypatch.setattr(Curves, "draw", lambda *given: waited.append(trained.wait(20)) or draw(*given))
    monkeypatch.setattr("model.module.LanguageModel.on_train_end", lambda self: trained.set())
    run = runner.train("run", "trainer.max_steps=3", SHORT[1], "callbacks.local_metrics.plot=true")
    assert waited == [True] * 2 and (run / "loss.png").read_bytes().startswith(b"\x89PNG")  # steps 2 and 3


def test_the_last_plot_is_drawn_once_while_the_last_checkpoint_is_written(runner, monkeypatch):
    save, drawing, last_steps, overlapped = torch.save, threading.Event(), [], []

    def draw(curves, folder):
        last_steps.append(curves.points["val/loss"][-1][0])
        drawing.set()

    monkeypatch.setattr(Curves, "draw", draw)
    monkeypatch.setattr(torch, "save", lambda *given: overlapped.append(drawing.wait(20)) or save(*given))
    runner.train("run", "trainer.max_steps=2", "trainer.val_check_interval=2", "callbacks.local_metrics.plot=true")
    assert last_steps == [2] and overlapped == [True]


def test_a_long_log_is_continued_in_flat_memory(tmp_path):
    lines = [json.dumps({"step": step, "train/loss": 1 / step, "note": "x" * 200}) + "\n" for step in range(1, 40_001)]
    (tmp_path / "log").write_text("".join(lines))
    run, curves = SimpleNamespace(path=tmp_path, earlier_folder=tmp_path, first_step=39_990, in_place=True), Curves()
    tracemalloc.start()
    curves.add(continue_log(run, "log"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and (tmp_path / "log").read_text() == "".join(lines[:39_990])  # of 10 MB
    assert [step for step, _ in curves.points["train/loss"]] == list(range(1, 39_991, 16))


def test_ranks_do_not_wait_for_samples_which_are_those_of_one_rank(runner):
    settings = *SHORT, "callbacks.samples.every_n_steps=3", "callbacks.samples.temperature=0"
    runner.start("two", *settings, "trainer.devices=2", meddle("HoldSamples")).finish()
    alone = runner.train("alone", *settings)
    assert (runner.folder / "two/samples.jsonl").read_text() == (alone / "samples.jsonl").read_text()
    assert len((alone / "samples.jsonl").read_text().splitlines()) == 2


def test_wandb_s_own_counter_goes_on_at_an_offline_resume(runner):
    runner.train("run", "logger=wandb", "trainer.max_steps=4")
    run = runner.train("run", "logger=wandb", "trainer.max_steps=6", "resume=auto")
    first, second = sorted(wandb_sessions(run), key=lambda session: session.history[0]["step"])
    assert first.id == second.id and first.counters + second.counters == list(range(8))  # 6 steps, 2 tables of samples


def test_wandb_failing_at_the_end_is_one_warning(runner):
    output = runner.start("run", *SHORT, "logger=wandb", meddle("KillWandb")).finish()
    assert output.count("Warning") == 1 and "Warning: W&B failed" in output and "Traceback" not in output
    assert "Finished at step 6" in output


def test_a_malformed_api_key_logs_offline(runner, without_login):
    output = runner.start("run", *SHORT, "logger=wandb", env=without_login | {"WANDB_API_KEY": "abc"}).finish()
    assert "the API key is not valid" in output and "logging offline" in output and "Traceback" not in output
    assert [row["step"] for row in wandb_sessions(runner.folder / "run")[0].history] == column(
        runner.folder / "run", "step"
    )


@pytest.mark.parametrize("sweep", [{}, {"WANDB_SWEEP_ID": "sweep"}], ids=["alone", "in a W&B sweep"])
def test_wandb_s_variables_hold_unless_the_config_says_otherwise(runner, sweep):
    env = {"WANDB_PROJECT": "theirs", "WANDB_NAME": "named", "WANDB_TAGS": "a,b", "WANDB_RUN_ID": "given", **sweep}
    mine = () if sweep else ("logger.project=mine",)
    runner.start("run", "trainer.max_steps=1", "logger=wandb", *mine, env=env).finish()
    (session,) = wandb_sessions(runner.folder / "run")
    assert (session.name, session.tags, session.id) == ("named", ["a", "b"], "given")
    assert session.project == ("theirs" if sweep else "mine")
    assert read_checkpoint(runner.folder / "run")["callbacks"]["WeightsAndBiases"]["id"] == "given"
