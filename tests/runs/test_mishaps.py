"""What happens to a run's files and settings between two starts, and whether the advice then can be followed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from capstan.config import compose, resolve, start, text_override
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import DamagedCheckpoint, read_checkpoint, write_checkpoint
from model import Decoder
from tests.runs.harness import TRAIN, column, meddle, rows, summary
from train import train

SHORT = "trainer.max_steps=6", "callbacks.checkpoints.every_n_steps=2"


def test_copying_over_the_last_checkpoint_changes_no_other(runner):
    folder = runner.train("run", *SHORT, "callbacks.checkpoints.keep_every_n_steps=6") / "checkpoints"
    shutil.copyfile(folder / "step-000002.ckpt", folder / "last.ckpt")
    for name in ("step-000006.ckpt", "keep-000006.ckpt", "best.ckpt"):
        assert read_checkpoint(folder / name)["global_step"] == 6
        assert not (folder / name).stat().st_mode & 0o222  # these are one file


def test_flops_are_a_running_sum_when_a_resume_changes_a_step_s_cost(runner):
    runner.train_until(3, "run", *SHORT, "loss.sampled_softmax=128")
    run = runner.train("run", *SHORT, "resume=auto")
    flops = torch.tensor([0, *column(run, "flops")], dtype=torch.float64).diff().tolist()
    assert flops == [flops[0]] * 3 + [flops[-1]] * 3 and flops[0] < flops[-1]
    assert summary(run)["flops"] == sum(flops)


def test_rows_that_a_full_disk_refused_are_written_later(runner, capsys):
    run = runner.train("run", "trainer.max_steps=8", meddle("FillDiskBriefly", step=3, last=6))
    assert "metrics.jsonl failed" in capsys.readouterr().err
    assert [row["step"] for row in rows(run)] == list(range(1, 9))


@pytest.mark.parametrize("resumed", [False, True])
def test_a_read_only_folder_is_refused(runner, monkeypatch, resumed):
    run = runner.train_until(1, "run") if resumed else runner.folder / "run"
    run.mkdir(exist_ok=True)
    run.chmod(0o555)
    if os.geteuid() == 0:  # root may write anywhere, so it is given a user's answer
        monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK or Path(path).stat().st_mode & 0o200)
    with pytest.raises(Refusal, match=r"Could not write to .*run: It is read-only.\n.*run_dir"):
        runner.train("run", "resume=auto")
    run.chmod(0o755)


def test_a_flipped_bit_in_the_zip_directory_counts_as_damage_or_changes_nothing(tmp_path):
    whole = {"capstan": {"format_version": 1}, "weight": torch.arange(8.0)}
    write_checkpoint(whole, path := tmp_path / "last.ckpt")
    content = path.read_bytes()
    for place in range(content.index(b"PK\1\2"), len(content)):
        for bit in range(8):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :])
            try:
                torch.testing.assert_close(read_checkpoint(path), whole, rtol=0, atol=0)
            except DamagedCheckpoint:
                continue


@pytest.mark.parametrize("kept", [pytest.param(0.1, marks=pytest.mark.slow), 0.55, "one row"])
def test_a_whole_checkpoint_is_found_although_the_log_is_cut_too(runner, capsys, kept):
    run = runner.train_until(5, "run", *SHORT)
    log = (run / "metrics.jsonl").read_bytes()
    os.truncate(run / "metrics.jsonl", log.index(b"\n") + 1 if kept == "one row" else int(kept * len(log)))
    (run / "summary.json").unlink()  # as after an early kill
    (run / "checkpoints/last.ckpt").unlink()
    (run / "checkpoints/last.ckpt").write_bytes(b"PK")
    runner.train("run", *SHORT, "resume=auto")
    assert "step-000005.ckpt, step 5" in capsys.readouterr().err and summary(run)["step"] == 6


def test_a_changed_training_file_is_named_and_a_copy_of_the_old_one_serves(runner):
    text = shutil.copy(runner.base["data.path"], runner.folder / "mine.jsonl")
    run = runner.train("run", "trainer.max_steps=1", f"data.path={text}")
    with text.open("a") as file:
        file.write(json.dumps({"text": "one more rope"}) + "\n")
    with pytest.raises(Refusal, match=r"The text in .*mine\.jsonl has changed.*\n.*data\.path") as refusal:
        train(compose([f"resume={run}"]))
    assert "Give resume=RUN" not in str(refusal.value)
    train(compose([f"resume={run}", f"data.path={runner.base['data.path']}"]))


def test_a_run_that_was_killed_in_its_first_save_is_told_how_to_start_again(runner):
    run = runner.train("run", "trainer.max_steps=1")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(Refusal, match=r"no checkpoint.\nAdd resume=auto"):
        runner.train("run", "trainer.max_steps=1")
    assert summary(runner.train("run", "trainer.max_steps=1", "resume=auto"))["status"] == "finished"


def test_init_from_names_the_weights_that_do_not_fit(runner, monkeypatch):
    source = runner.train("source", "trainer.max_steps=1")

    def with_one_more(decoder, *arguments, build=Decoder.__init__, **named):
        build(decoder, *arguments, **named)
        decoder.extra = torch.nn.Linear(2, 2)

    monkeypatch.setattr(Decoder, "__init__", with_one_more)
    with pytest.raises(Refusal, match=r"do not fit this model.\n  decoder.extra.weight is not in the checkpoint"):
        runner.train("run", f"init_from={source}", "allow_code_change=true")


def test_a_tuple_as_a_default_equals_the_config_s_list():
    assert not start._differences(
        {"kinds": ("attention",), "new": [{"a": (1,)}]}, {"kinds": ["attention"], "new": [{"a": [1]}]}, "model"
    )
    assert start._differences({"kinds": ("attention",)}, {"kinds": ["delta"]}, "model")


@pytest.mark.parametrize("name", ["[old]", "{a:b}", "[old] 2", "{x}"])
def test_a_folder_s_name_is_never_a_list_or_a_mapping(name):
    assert resolve(compose([f"run_dir={name}"]))["run_dir"] == name


def test_a_sweep_keeps_an_escaped_interpolation_in_its_folder_s_name(runner):
    folder = runner.folder / "sweep ${seed}"
    overrides = runner.overrides(None, "trainer.max_steps=1", text_override("run_dir", folder))
    runner.spawn([*TRAIN, "-m", *overrides]).finish()
    assert summary(folder / "0")["status"] == "finished"
