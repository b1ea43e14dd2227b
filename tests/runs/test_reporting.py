"""What a run tells its user: the folder, the terminal, W&B, health, speed and the profile."""

import json
import math
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from data.batches import TrainingSteps
from tests.runs.harness import TRAIN, assert_identical, column, logged_steps, meddle, rows, summary, weights
from tests.runs.wandb_files import wandb_sessions


def test_on_a_terminal_a_run_shows_a_bar_never_prompts_and_saves_at_ctrl_c(runner, without_login):
    ours, theirs = pty.openpty()
    overrides = runner.overrides("", "logger=wandb", "trainer.max_steps=100000", "callbacks.local_metrics.plot=true")
    env = {**without_login, "TERM": "xterm", "COLUMNS": "120"}
    process = runner.spawn([*TRAIN, *overrides], env, log=Path(os.ttyname(theirs)))
    screen, pressed = b"", False
    while process.poll() is None or select.select([ours], [], [], 0)[0]:
        if select.select([ours], [], [], 0.05)[0]:
            screen += os.read(ours, 4096)
        if not pressed and b"val loss" in screen:
            process.signal_group(signal.SIGINT)
            pressed = True
    os.close(ours)
    os.close(theirs)
    assert process.wait() == 128 + signal.SIGINT, screen.decode()
    screen, (run,) = screen.decode(), (runner.folder / "outputs").iterdir()
    for expected in ("parameters", "epochs", "attention   reference", "━", "tokens/s", "left", "Stopped by SIGINT"):
        assert expected in screen
    assert screen.count("W&B") == 1 and "no login found" in screen and "wandb:" not in screen
    assert "Traceback" not in screen and "Warning" not in screen
    assert read_checkpoint(run)["global_step"] == summary(run)["step"] == logged_steps(run)
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert OmegaConf.load(run / "config.yaml").trainer.max_steps == 100000
    assert wandb_sessions(run)[0].exit_codes == [128 + signal.SIGINT]


def test_wandb_gets_one_run_with_every_row_and_the_exit_code_of_each_process(runner):
    logger = "logger=wandb", r"logger.name='a \${name}, [é]'", "resume=auto"
    with pytest.raises(RuntimeError, match="a planted bug"):
        runner.train("run", *logger, meddle("Crash", step=14))
    run = runner.train("run", *logger)
    crashed, resumed = sorted(wandb_sessions(run), key=lambda session: session.history[0]["step"])
    assert crashed.id == resumed.id and (crashed.exit_codes, resumed.exit_codes) == ([1], [0])
    assert resumed.name == "a ${name}, [é]" and resumed.config["optim"]["lr"] == 0.003 and resumed.axes["*"] == "step"
    assert [row["step"] for row in crashed.history] == list(range(1, 14))
    sent = [{key: value for key, value in row.items() if not key.startswith("_")} for row in resumed.history]
    assert sent == rows(run)[10:]  # steps 11 to 13 are repeated, and not dropped
    assert column(run, "step") == list(range(1, 25))
    panels = sent[-1].keys() - resumed.hidden
    assert {"train/loss", "val/loss", "lr", "health/max_score"} <= panels and len(panels) < 14
    assert {"health/max_score/layer_1", "parameters", "flops"} <= resumed.hidden

    longer = "logger=wandb", f"resume={run}", "trainer.max_steps=25"
    assert wandb_sessions(runner.train("moved", *longer))[0].id == resumed.id
    assert wandb_sessions(runner.train("job", *longer, "logger.name=lr"))[0].id != resumed.id


@pytest.mark.skipif(sys.platform != "linux", reason="finds W&B's helper with ps --ppid")
def test_a_run_is_saved_when_a_scheduler_s_signal_ends_wandb_too(runner):
    process, run = runner.start("run", "logger=wandb", meddle("WaitForSignal", step=4)), runner.folder / "run"
    process.wait_until((run / "waiting").exists)
    children = subprocess.check_output(["ps", "--ppid", str(process.pid), "-o", "pid=,comm="], text=True)
    (helper,) = (int(line.split()[0]) for line in children.splitlines() if "wandb" in line)
    os.kill(helper, signal.SIGKILL)
    process.terminate()
    assert "To resume from step 4" in process.finish(128 + signal.SIGTERM)
    assert summary(run)["status"] == "stopped"


def test_a_login_without_a_server_logs_offline(runner, monkeypatch, capsys):
    import wandb

    def init(real=wandb.init, **options):
        if options["mode"] == "online":
            raise wandb.errors.CommError("timed out")
        return real(**options)

    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", init)
    run = runner.train("run", "logger=wandb", "logger.mode=online")
    assert "could not connect (timed out), so logging offline" in capsys.readouterr().err
    assert len(wandb_sessions(run)[0].history) == 24


def test_health_gives_the_true_norms_and_leaves_the_run_unchanged(runner):
    every = "callbacks.checkpoints.every_n_steps=1", "trainer.max_steps=9", "model.attention.dropout=0.1"
    run = runner.train("run", "callbacks.health.every_n_steps=4", "model.attention.softcap=0.05", *every)
    measured = [row for row in rows(run) if "health/log_partition" in row]
    assert [row["step"] for row in measured] == [4, 8, 9]
    row, before, after = measured[1], *(weights(run / f"checkpoints/step-00000{step}.ckpt") for step in (7, 8))
    for name, prefix in (("all", ""), ("layer_1", "decoder.blocks.1.")):
        update = torch.cat([(after[key] - before[key]).flatten() for key in after if key.startswith(prefix)])
        assert row[f"health/update_norm/{name}"] == pytest.approx(update.norm().item(), rel=1e-4)
    parts = [value for key, value in row.items() if key.startswith("health/grad_norm/")]
    assert len(parts) == 3 and math.hypot(*parts) == pytest.approx(row["grad_norm"], rel=1e-5)
    for layer in ("layer_0", "layer_1"):
        assert row[f"health/max_score/{layer}"] > 0.05 and 0.3 < row[f"health/scores_near_cap/{layer}"] < 1
        assert row[f"health/gates_near_cap/{layer}"] == 0
    assert row["health/log_partition"] == pytest.approx(row["train/z_loss"] ** 0.5, rel=0.05)

    unwatched = runner.train("unwatched", "callbacks.health=null", "model.attention.softcap=0.05", *every)
    torch.testing.assert_close(weights(run), weights(unwatched), rtol=0, atol=0)


def test_throughput_counts_every_step_s_time_and_no_pause(runner, monkeypatch):
    """On a clock that only the sleeps advance: 0.1 s a step, and 50 s for the first, each validation and each save."""
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    monkeypatch.setattr("callbacks.throughput.peak_flops", lambda device, dtype: 1e10)
    settings = "data.packing=concat", "trainer.log_every_n_steps=4", "callbacks.checkpoints.every_n_steps=7"
    run = runner.train("run", *settings, meddle("Dawdle", each=0.1, pause=50))
    assert column(run, "step") == [4, 8, 10, 12, 16, 20, 24]
    assert column(run, "perf/tokens_per_s") == pytest.approx([5120] * 7)
    assert column(run, "perf/train_seconds") == pytest.approx([0.1 * step for step in column(run, "step")])
    last = summary(run)
    assert (last["perf/mean_tokens_per_s"], last["perf/warmup_seconds"]) == pytest.approx((5120, 49.9))
    assert last["tokens"] == 24 * 512 and last["perf/peak_memory_mib"] > 100
    assert last["perf/mfu"] == pytest.approx(6 * last["parameters"] * 5120 / 1e10, rel=0.2)  # attention is the rest


def test_the_wait_for_data_is_measured(runner, monkeypatch):
    clock, fetch = [0.0], TrainingSteps.__getitem__
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    monkeypatch.setattr(TrainingSteps, "__getitem__", lambda self, step: time.sleep(0.1) or fetch(self, step))
    run = runner.train("run", "trainer.max_steps=6", meddle("Dawdle", each=0.3, pause=0.3))
    assert summary(run)["perf/data_wait_share"] == pytest.approx(0.25)


def test_the_profiler_traces_the_chosen_steps(runner):
    run = runner.train("run", "trainer.max_steps=6", "callbacks.profiler.first_step=3", "callbacks.profiler.steps=2")
    events = json.loads((run / "profile/steps-3-4-rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#DecoderOptimizer.step" for event in events) == 2
    assert "aten::mm" in (run / "profile/steps-3-4-rank-0.txt").read_text()


@pytest.mark.slow
def test_callbacks_and_validation_can_be_switched_off(runner, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)  # as if it were not installed
    bare = runner.train("bare", "callbacks=none", "trainer.limit_val_batches=0")
    assert {path.name for path in bare.iterdir()} - {"code.diff"} == {".lock", "config.yaml", "summary.json"}
    assert math.isnan(runner.returned) and summary(bare)["perf/mean_tokens_per_s"] > 0
    assert summary(bare)["paths"].keys() == {"attention", "norm", "mlp", "loss"}

    untimed = runner.train("untimed", "callbacks.throughput=null", "callbacks.progress=null")
    assert summary(untimed)["train/loss"] == summary(bare)["train/loss"] and "tokens" not in summary(untimed)
    assert_identical(untimed, runner.train("unchecked", "callbacks.throughput=null", "+trainer.num_sanity_val_steps=1"))
    with pytest.raises(Refusal, match="logger=none"):
        runner.train("logged", "logger=wandb")


def test_validation_is_reported_by_source_and_bits_per_byte_only_for_whole_sets(runner):
    parts = [runner.base["data.path"].with_name(name) for name in ("train.jsonl", "other.jsonl")]
    mixture = f"data.path=[{{path:{parts[0]},weight:1}},{{path:{parts[1]},weight:1}}]"
    settings = mixture, "data.valid_path=null", "data.valid_fraction=0.2", "trainer.max_steps=2"
    last = summary(runner.train("whole", *settings))
    for metric in ("loss", "bits_per_byte"):
        low, high = sorted(value for key, value in last.items() if key.count("/") == 2 and key.endswith(f"/{metric}"))
        assert low < last[f"val/{metric}"] < high
    part = summary(runner.train("part", *settings, "trainer.limit_val_batches=1"))
    assert "val/loss" in part and "val/bits_per_byte" not in part
