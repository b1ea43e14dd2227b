"""A run folder is claimed before any work, and nothing in it goes unless a setting asks for that."""

import shutil

import pytest
import torch

from capstan.config import compose, resolve, start
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from data import TextDataModule
from tests.runs.harness import assert_identical, column, rows
from tests.runs.test_resume import files
from train import train

EACH = "trainer.max_steps=6", "callbacks.checkpoints.every_n_steps=1"
ALL_KEPT = *EACH, "callbacks.checkpoints.keep_last=10"


def numbered(run):
    return sorted(int(path.stem[5:]) for path in run.glob("checkpoints/step-??????.ckpt"))


def put(source, path):
    path.unlink(missing_ok=True)  # it is one of several names of its file
    shutil.copy(source, path)


def test_the_folder_is_held_while_the_data_is_prepared(runner, monkeypatch):
    prepare, outputs = TextDataModule.prepare, []

    def slowly(data):
        if not outputs:
            outputs.append(runner.start("run", *EACH).finish(1))
        prepare(data)

    monkeypatch.setattr(TextDataModule, "prepare", slowly)
    assert len(rows(runner.train("run", *EACH))) == 6 and "Another process is training" in outputs[0]


@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_that_ends_between_the_look_and_the_claim_is_left_alone(runner, monkeypatch, resumed):
    if resumed:
        runner.train_until(2, "run", *EACH)
    find, left = start.find_start, {}

    def overtaken(*arguments, **named):
        found = find(*arguments, **named)
        monkeypatch.setattr(start, "find_start", find)
        left.update(files(runner.train("run", *EACH, "resume=auto")))
        return found

    monkeypatch.setattr(start, "find_start", overtaken)
    with pytest.raises(Refusal, match="has just trained" if resumed else "already holds a run"):
        runner.train("run", *EACH, "resume=auto")
    assert files(runner.folder / "run") == left


def test_a_resume_deletes_checkpoints_only_when_asked_and_says_so(runner, capsys):
    run = runner.train("run", *ALL_KEPT)
    runner.train("run", *EACH[1:], "trainer.max_steps=7", "resume=auto")
    assert numbered(run) == [1, 2, 3, 4, 5, 6, 7]
    train(compose([f"resume={run}", "callbacks.checkpoints.keep_last=2"]))
    assert len(numbered(run)) == 7 and "will delete the oldest 6 checkpoints" in capsys.readouterr().err
    train(compose([f"resume={run}", "callbacks.checkpoints.keep_last=2", "trainer.max_steps=8"]))
    assert numbered(run) == [7, 8]


def test_a_live_run_that_saves_while_it_is_read_is_not_branched(runner, monkeypatch):
    live, read = runner.start("run", *EACH[1:], "trainer.max_steps=100000"), start.read_newest_checkpoint
    run = runner.folder / "run"
    live.wait_until(lambda: numbered(run))

    def slowly(*arguments, **named):
        path, checkpoint = read(*arguments, **named)
        live.wait_until(lambda: max(numbered(run)) > checkpoint["global_step"])
        return path, checkpoint

    monkeypatch.setattr(start, "read_newest_checkpoint", slowly)
    with pytest.raises(Refusal, match="Another process is training"):
        start.find_start(resolve(compose([f"resume={run}"])), None, timestamped=False)


def test_text_under_a_name_that_the_run_writes_is_left_alone(runner):
    (run := runner.folder / "run").mkdir()
    text = shutil.copy(runner.base["data.path"], run / "samples.jsonl")
    for setting in (f"data.path={text}", f"data.path=[{{path:{text},weight:1}}]"):
        with pytest.raises(Refusal, match=r"writes its own samples\.jsonl"):
            runner.train("run", setting)
    assert list(run.iterdir()) == [text]


def test_an_edited_config_is_kept_and_said_to_have_no_effect(runner, capsys):
    run = runner.train("run", *EACH)
    for _ in range(2):
        train(compose([f"resume={run}"]))
    assert not (run / "config.1.yaml").exists()
    (run / "config.yaml").write_text(edited := (run / "config.yaml").read_text().replace("steps: 6", "steps: 9"))
    train(compose([f"resume={run}"]))
    assert (run / "config.1.yaml").read_text() == edited and "not from config.yaml" in capsys.readouterr().err


def test_a_time_limit_without_a_unit_is_refused(runner):
    with pytest.raises(Refusal, match="DD:HH:MM:SS"):
        runner.train("run", "+trainer.max_time=3600")


@pytest.mark.parametrize("replace", [put, shutil.copy], ids=["as a new file", "into its file"])
def test_an_older_checkpoint_put_in_place_of_the_last_is_a_branch(runner, monkeypatch, replace):
    run = runner.train("run", *ALL_KEPT)
    for step in (3, 4, 5):
        (run / f"checkpoints/step-00000{step}.ckpt").unlink()
    replace(run / "checkpoints/step-000002.ckpt", run / "checkpoints/last.ckpt")
    before = files(run)
    with pytest.raises(Refusal, match="holds checkpoints after step 2"):
        runner.train("run", *ALL_KEPT, "resume=auto")
    monkeypatch.chdir(runner.folder)
    train(compose([f"resume={run}"]))
    (branch,) = (runner.folder / "outputs").iterdir()
    assert files(run) == before and column(branch, "train/loss") == column(run, "train/loss")


def test_the_fallback_passes_over_an_abandoned_history(runner, capsys):
    """As release 0.1 left a run that was rolled back, and then stopped at step 3."""
    run, unbroken = runner.train_until(3, "run", *ALL_KEPT), runner.train("unbroken", *ALL_KEPT)
    other = runner.train("other", *ALL_KEPT, "optim.lr=0.01") / "checkpoints/step-000006.ckpt"
    shutil.copy(other, run / "checkpoints")
    put(run / "summary.json", run / "checkpoints/last.ckpt")
    runner.train("run", *ALL_KEPT, "resume=auto")
    assert "step-000003.ckpt, step 3" in capsys.readouterr().err
    assert_identical(run, unbroken)
    assert (run / "checkpoints/step-000006.1.ckpt").read_bytes() == other.read_bytes()


def test_a_fresh_start_sets_earlier_files_aside(runner, capsys):
    run = runner.train("run", *EACH)
    shutil.rmtree(run / "checkpoints")
    before = {name: (run / name).read_bytes() for name in ("metrics.jsonl", "samples.jsonl", "config.yaml")}
    runner.train("run", "trainer.max_steps=2", "resume=auto")
    assert "is now metrics.1.jsonl" in capsys.readouterr().err and len(rows(run)) == 2
    assert all((run / name.replace(".", ".1.")).read_bytes() == content for name, content in before.items())


def test_the_file_that_is_named_is_the_one_that_is_read(runner, capsys):
    run = runner.train("run", *ALL_KEPT)
    put(run / "checkpoints/step-000004.ckpt", run / "last.ckpt")
    assert column(runner.train("other", *EACH, f"resume={run}/last.ckpt"), "step") == [5, 6]


@pytest.mark.parametrize("use", ["resume", "init_optimizer=true init_from"])
def test_a_checkpoint_without_optimizer_state_points_to_init_from(runner, use):
    checkpoint = read_checkpoint(runner.train("source", "trainer.max_steps=1"))
    del checkpoint["optimizer_states"]
    torch.save(checkpoint, file := runner.folder / "weights.ckpt")
    with pytest.raises(Refusal, match=r"no optimizer state.\n.*init_from=CHECKPOINT"):
        runner.train("run", *f"{use}={file}".split())
    assert len(rows(runner.train("run", f"init_from={file}", "trainer.max_steps=1"))) == 1
