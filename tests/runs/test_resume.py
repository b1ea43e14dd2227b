"""Resuming, branching, extending and starting from another run's weights."""

import os
import shlex
import shutil
import signal

import pytest
import torch
from omegaconf import OmegaConf

from capstan.config import compose, text_override
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import CheckpointError, read_checkpoint
from model.attention.score_mods import LearnedAlibi
from tests.runs.harness import assert_identical, column, meddle, rows, summary, weights
from train import train

EVERY_FIVE = "callbacks.checkpoints.every_n_steps=5", "callbacks.checkpoints.keep_last=9"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "settings",
    [
        ("model.attention.dropout=0.1", "data.batch_size=3", "data.num_workers=2"),
        ("optim.name=muon", "optim.schedule=cosine", "optim.spike_factor=1.01", "data.packing=concat"),
    ],
    ids=["dropout-accumulation-workers", "muon-spikes-concat"],
)
def test_a_run_stopped_twice_is_identical_to_one_never_stopped(runner, capsys, settings):
    unbroken = runner.train("unbroken", *settings)
    (epochs,) = (float(line.split()[1]) for line in capsys.readouterr().err.splitlines() if line.startswith("epochs"))
    assert 7 < 24 / epochs < 20  # the first epoch ends between the two stops
    runner.train_until(7, "stopped", *settings, number=signal.SIGUSR1)
    runner.train_until(20, "stopped", *settings, "resume=auto", number=signal.SIGINT)  # a step that validates
    assert summary(runner.folder / "stopped")["status"] == "stopped"
    stopped = runner.train("stopped", *settings, "resume=auto")
    assert_identical(stopped, unbroken)
    seconds = column(stopped, "perf/train_seconds")
    assert seconds[20] > seconds[19] and seconds[7] > seconds[6]


def test_the_printed_command_resumes_a_folder_with_an_awkward_name(runner, capsys):
    folder = runner.folder / 'it\'s a "run", [é] ${seed} $HOME'
    overrides = [*runner.overrides(None, meddle("SendSignal", step=4, number=15)), text_override("run_dir", folder)]
    with pytest.raises(SystemExit):
        train(compose(overrides), ["python", "train.py", *overrides])
    *_, said, command = capsys.readouterr().err.splitlines()
    assert said == "Stopped by SIGTERM at step 4. To resume from step 4:"
    train(compose(shlex.split(command)[2:]))
    assert column(folder, "step") == list(range(1, 25))
    assert OmegaConf.load(folder / "config.yaml").run_dir == str(folder)


def test_resume_goes_on_in_the_run_s_folder_and_a_finished_run_is_left_as_it_is(runner, capsys):
    run = runner.train_until(4, "run")
    runner.train("", f"resume={run}")
    before, loss = rows(run), runner.returned
    assert len(before) == 24
    runner.train("run", "resume=auto")
    assert "has done its 24 steps" in capsys.readouterr().err
    assert rows(run) == before and runner.returned == loss == summary(run)["val/loss"]


def test_an_older_checkpoint_branches_into_a_new_folder(runner, monkeypatch):
    run = runner.train("run", *EVERY_FIVE)
    before, older = files(run), f"resume={run}/checkpoints/step-000010.ckpt"
    with pytest.raises(Refusal, match="holds checkpoints after step 10"):
        runner.train("run", older)
    monkeypatch.chdir(runner.folder)
    runner.train("", older)
    (branch,) = (runner.folder / "outputs").iterdir()
    assert_identical(branch, run)
    assert files(run) == before


@pytest.mark.parametrize("damage", [pytest.param("truncated", marks=pytest.mark.slow), "flipped bit"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(runner, capsys, damage):
    unbroken, run = runner.train("unbroken"), runner.train_until(17, "run", *EVERY_FIVE)
    last = run / "checkpoints/last.ckpt"
    os.truncate(run / "checkpoints/step-000017.ckpt", 100)  # its copy
    content = bytearray(last.read_bytes())
    content[content.index(weights(last)["decoder.embedding.weight"][5].numpy().tobytes())] ^= 1
    last.write_bytes(content[:5000] if damage == "truncated" else content)
    capsys.readouterr()
    runner.train("run", "resume=auto")
    said = capsys.readouterr().err
    assert "Warning" in said and "last.ckpt is" in said and "step-000015.ckpt, step 15" in said
    assert_identical(run, unbroken)


def test_a_run_with_no_whole_checkpoint_is_not_started_afresh(runner):
    run = runner.train_until(3, "run")
    for path in (run / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="no whole checkpoint"):
        runner.train("run", "resume=auto")
    assert len(rows(run)) == 3


def test_what_cannot_continue_a_run_is_refused_and_changes_nothing(runner):
    run = runner.train_until(6, "run")
    before, other = files(run), runner.base["data.path"].with_name("other.jsonl")
    cases = {
        (): "already holds a run",
        (f"init_from={run}",): "already holds a run",
        (
            "resume=auto",
            "model.layers=3",
            "model.attention.softcap=30",
        ): r"layers was 2, and is now 3\n.*softcap was 50",
        ("resume=auto", f"data.path={other}"): r"data or its order differs.*\n.*data\.path",
        ("resume=auto", "seed=1"): "  seed was 0, and is now 1",
        ("resume=auto", "data.global_batch_size=4"): "data.global_batch_size was 8, and is now 4",
        ("resume=auto", "optim.name=muon"): "Set optim.name=adamw",
        ("resume=auto", "trainer.max_steps=5"): "at step 6, past this run's 5 steps",
        (f"resume={run}", f"init_from={run}"): "Give one of them",
    }
    for overrides, message in cases.items():
        with pytest.raises(Refusal, match=message):
            runner.train("run", *overrides)
    assert files(run) == before


def test_moved_data_and_another_way_to_compute_the_same_model_are_accepted(runner):
    unbroken = runner.train("unbroken")
    runner.train_until(6, "run")
    moved = shutil.copy(runner.base["data.path"], runner.folder / "moved.jsonl")
    assert_identical(
        runner.train("run", "resume=auto", f"data.path={moved}", "model.activation_checkpointing=true"), unbroken
    )


@pytest.mark.slow
def test_the_parameters_of_a_score_mod_train_and_survive_a_checkpoint(runner):
    mod = ("model.attention.alibi=false", "+model.attention.score_mod._target_=model.attention.score_mods.LearnedAlibi")
    key = "decoder.blocks.1.attention.score_mod.log_slopes"
    midway = weights(runner.train_until(9, "stopped", *mod))[key].clone()
    assert_identical(runner.train("stopped", *mod, "resume=auto"), runner.train("unbroken", *mod))
    assert (midway != LearnedAlibi(2).log_slopes).all() and (midway != weights(runner.folder / "stopped")[key]).all()


def test_a_longer_budget_extends_the_run_and_says_what_happens_to_the_schedule(runner, capsys):
    runner.train("run", "trainer.max_steps=10")
    run = runner.train("run", "trainer.max_steps=null", "total_tokens=10300", "optim.weight_decay=0.2", "resume=auto")
    said = capsys.readouterr().err
    assert "20 steps instead of 10" in said and "from 0.00075 at step 10 to 0.003 at the next" in said
    assert "optim.weight_decay was 0.1, and is now 0.2" in said
    assert column(run, "step") == list(range(1, 21))
    assert column(run, "lr")[9:11] == pytest.approx([0.00075, 0.003])


@pytest.mark.slow
def test_the_anneal_recipe_takes_weights_and_optimizer_state_to_other_data(runner, capsys):
    source = runner.train("source", "callbacks.checkpoints.keep_every_n_steps=12") / "checkpoints/keep-000012.ckpt"
    other = f"data.path={runner.base['data.path'].with_name('other.jsonl')}", "trainer.max_steps=6"
    annealed = runner.train("annealed", "+recipe=anneal", f"init_from={source}", *other, "optim.sparse_tables=true")
    assert "optim.sparse_tables was False, and is now True" in capsys.readouterr().err
    assert column(annealed, "lr") == pytest.approx([0.003 * (6 - step) / 6 for step in range(6)])
    assert read_checkpoint(annealed)["optimizer_states"][0]["state"]["embedding.weight"]["step"] == 12 + 6
    assert summary(annealed)["val/loss"] < read_checkpoint(source)["capstan"]["metrics"]["val/loss"]

    # Weights only. With resume=auto, `init_from` applies to the first start alone.
    frozen = f"init_from={source}", "resume=auto", "optim.lr=1e-12", *other
    runner.train_until(2, "frozen", *frozen)
    checkpoint = read_checkpoint(runner.train("frozen", *frozen))
    torch.testing.assert_close(checkpoint["state_dict"], weights(source), rtol=0, atol=1e-9)
    assert checkpoint["optimizer_states"][0]["state"]["embedding.weight"]["step"] == 6

    with pytest.raises(Refusal, match=r"do not fit this model.\n  model.width was 32, and is now 64"):
        runner.train("wider", f"init_from={source}", "model.width=64")


@pytest.mark.slow
def test_init_from_takes_the_checkpoint_s_tokenizer_and_refuses_another(runner):
    source = runner.train("source", "data.tokenizer=bpe", "data.vocab_size=280", "trainer.max_steps=2")
    other = f"init_from={source}", f"data.path={runner.base['data.path'].with_name('other.jsonl')}"
    with pytest.raises(Refusal, match="another tokenizer"):
        runner.train("bytes", *other, "data.tokenizer=bytes")
    named = runner.train("named", *other, f"data.tokenizer={source}/tokenizer.json", "trainer.max_steps=2")
    (source / "tokenizer.json").unlink()
    taken = runner.train("taken", *other, "trainer.max_steps=2")
    runner.train("taken", *other, "resume=auto", "trainer.max_steps=3")
    for run in (named, taken):
        train(compose([f"resume={run}", "trainer.max_steps=4"]))
        assert read_checkpoint(run)["capstan"]["tokenizer"] == read_checkpoint(source)["capstan"]["tokenizer"]
