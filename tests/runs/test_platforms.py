"""Ranks that disagree or die, time limits, and systems other than Linux."""

import signal
import sys

import pytest
import torch

from capstan.config import RECIPE
from capstan.refusal import Refusal
from capstan.run.parallel.strategy import choose_hardware
from tests.runs.harness import TRAIN, free_port, meddle, summary
from tests.runs.wandb_files import wandb_sessions

AS_ON_WINDOWS = """
import runpy, signal, sys
import hydra
sys.platform = "win32"
del signal.SIGUSR1, signal.SIGHUP, sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def test_nodes_with_other_text_under_one_path_are_refused(runner):
    nodes, port = [], str(free_port())
    for node, name in enumerate(("train.jsonl", "other.jsonl")):
        (runner.folder / name).mkdir()
        (runner.folder / name / "text.jsonl").symlink_to(runner.base["data.path"].with_name(name))
        env = {"NODE_RANK": str(node), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        nodes.append(
            runner.start("run", "trainer.num_nodes=2", "data.path=text.jsonl", env=env, cwd=runner.folder / name)
        )
    for node in nodes:
        output = node.finish(1)
        assert "Error: Rank 1 has other data or settings than rank 0: data.tokens" in output
        assert "Traceback" not in output
    assert not (runner.folder / "run").exists()


def test_a_killed_rank_is_named_with_the_command_that_resumes(runner):
    kill = meddle("SendSignal", step=12, number=int(signal.SIGKILL), rank=1)
    output = runner.start("run", "trainer.devices=2", kill).finish(1)
    assert "Error: Rank 1 died: it was killed by SIGKILL" in output and "To resume from step 10" in output
    assert "Traceback" not in output and summary(runner.folder / "run")["status"] == "failed"


@pytest.mark.slow
def test_a_rank_that_waits_for_a_dead_one_is_ended(runner):
    """As under NCCL, which raises nothing."""
    kill = meddle("SendSignal", step=12, number=int(signal.SIGKILL), rank=1)
    output = runner.start(
        "run", "trainer.devices=2", "data.batch_size=2", kill, meddle("WaitForSignal", step=12)
    ).finish(1)
    assert "Error: Rank 1 died" in output and summary(runner.folder / "run")["status"] == "failed"


def test_a_time_limit_stops_the_run_and_each_resume_has_the_whole_time(runner, capsys):
    limited = "+trainer.max_time={seconds:0.2}", meddle("Dawdle", each=0.1, pause=0.1), "resume=auto"
    steps = [summary(runner.train("run", *limited))["step"] for _ in range(2)]
    out, said = capsys.readouterr()
    assert 0 < steps[0] < steps[1] < 6 and summary(runner.folder / "run")["status"] == "stopped" and not out
    assert f"Stopped by its time limit at step {steps[1]}. To resume from step {steps[1]}:" in said
    assert summary(runner.train("run", "resume=auto"))["status"] == "finished"


@pytest.mark.slow
def test_a_sweep_keeps_the_user_s_names_and_takes_any_logger(runner):
    def sweep(name, *overrides):
        overrides = runner.overrides(name, "trainer.max_steps=1", *overrides)
        runner.spawn([*TRAIN, "-m", f"--config-dir={runner.folder}", *overrides]).finish()
        return runner.folder / name / "0"

    (runner.folder / "experiment").mkdir()
    mine = "# @package _global_\ndefaults: [smoke, _self_]\nlogger: {group: ours}\n"
    (runner.folder / "experiment/mine.yaml").write_text(mine)
    named = sweep("named", "experiment=mine", "logger=wandb", "logger.name=mine")
    (session,) = wandb_sessions(named)
    assert (session.name, session.group) == ("mine", "ours")
    assert (sweep("stock", "logger=csv") / "csv/version_0/metrics.csv").is_file()


@pytest.mark.parametrize("command", [["train"], ["capstan", "train"], ["capstan", "prepare"]], ids=" ".join)
def test_windows_is_pointed_to_wsl(runner, command):
    (runner.folder / "windows.py").write_text(AS_ON_WINDOWS)
    output = runner.spawn([sys.executable, "windows.py", *command], {"PYTHONPATH": str(RECIPE)}).finish(1)
    assert output.startswith("Error: ") and "WSL" in output and len(output.splitlines()) == 1


def test_an_apple_gpu_is_taken_with_a_warning(monkeypatch, capsys):
    settings = {"accelerator": "mps", "devices": 1, "num_nodes": 1, "precision": "32-true"}
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_hardware(settings).device.type == "mps" and "untried" in capsys.readouterr().err
    with pytest.raises(Refusal, match="one device"):
        choose_hardware(settings | {"devices": 2})
