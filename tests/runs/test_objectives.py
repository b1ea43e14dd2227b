"""Whole runs with another objective than the default, and with a sampled softmax at several splits."""

import shutil

import pytest
import torch

from capstan.config import RECIPE, compose
from data.tokenizer.encoding import train_bpe
from model import Output
from tests.runs.harness import Runner, assert_identical, assert_same_losses, column, summary, weights
from tests.test_docs import code, commands
from train import train

SHORT = "trainer.max_steps=6", "callbacks.samples=null"


@pytest.fixture(scope="module")
def teacher(base_overrides, tmp_path_factory):
    runner = Runner(base_overrides, tmp_path_factory.mktemp("teacher"))
    return runner.train("run", "model.width=48", "optim.lr=1e-2", "callbacks.samples=null")


def test_a_student_nears_its_teacher_and_resumes_only_with_the_same_one(teacher, runner, capsys):
    own = shutil.copytree(teacher, runner.folder / "teacher")
    distill = *SHORT, "+recipe=distill", f"teacher={own}", "loss.distill.weight=1"
    unbroken = runner.train("unbroken", *distill)
    assert f"The teacher is {own} at step 24" in capsys.readouterr().err
    kl = column(unbroken, "train/kl")
    assert kl[-1] < 0.8 * kl[0] and "distill, weight 1" in summary(unbroken)["paths"]["objective"]
    assert sum(weight.numel() for weight in weights(unbroken).values()) == summary(unbroken)["parameters"]

    stopped = runner.train_until(3, "stopped", *distill)
    moved = own.rename(runner.folder / "moved")
    with pytest.raises(ValueError, match=r"The teacher .* does not exist"):
        runner.train("stopped", *distill, "resume=auto")
    shutil.copytree(unbroken, own)
    with pytest.raises(ValueError, match=r"(?s)has other weights.*checkpoint of step 24"):
        runner.train("stopped", *distill, "resume=auto")
    runner.train("stopped", *distill, "resume=auto", f"teacher={moved}")
    assert_identical(stopped, unbroken)
    assert "Changed" not in capsys.readouterr().err

    runner.train("stopped", *distill, "resume=auto", f"teacher={unbroken}", "trainer.max_steps=7")
    assert f"Changed: the teacher was {moved}, and now has other weights" in capsys.readouterr().err


def test_a_teacher_with_another_tokenizer_is_refused(teacher, runner):
    train_bpe(["the rope winds round"], 260).backend.save(str(runner.folder / "tokenizer.json"))
    with pytest.raises(ValueError, match=r"(?s)another tokenizer.*data\.tokenizer=bytes"):
        runner.train("run", "+recipe=distill", f"teacher={teacher}", f"data.tokenizer={runner.folder}/tokenizer.json")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss.objective=distil", "loss.objective must be one of next_token, distill"),
        ("loss.objective={_target_:no_such.Class}", "cannot be imported"),
        ("loss.objective={_target_:tests.accuracy.relative_error}", "must name a torch.nn.Module"),
        ("loss.objective={_target_:losses.objectives.NextToken,colour:1}", "colour"),
        ("+recipe=distill", "needs a teacher"),
        ("teacher=somewhere", r"Add \+recipe=distill"),
        ("+recipe=distill teacher=nowhere", "does not exist"),
        ("+recipe=distill loss.distill.weight=2", "loss.distill.weight must be a number from 0 to 1"),
        ("+loss.distill.alpha=1", "loss.distill.alpha is not a setting"),
    ],
)
def test_bad_settings_are_refused_before_the_data_is_read(overrides, message, runner):
    with pytest.raises(ValueError, match=message):
        runner.train("run", "data.path=missing.jsonl", *overrides.split())


def test_the_objective_in_the_manual_trains_the_same_at_any_split(runner, monkeypatch):
    (source,) = code(RECIPE / "docs/objectives.md", "python")
    (runner.folder / "contrast.py").write_text(source)
    monkeypatch.syspath_prepend(runner.folder)
    objective = commands("docs/objectives.md")[-1][-1]
    whole = runner.train("whole", *SHORT, objective)
    split = runner.train("split", *SHORT, objective, "data.batch_size=3")
    assert_same_losses(whole, split)
    assert column(whole, "train/similarity") == pytest.approx(column(split, "train/similarity"), abs=1e-5)
    plain = runner.train("plain", *SHORT)
    assert column(plain, "train/loss")[0] == column(whole, "train/loss")[0]
    assert not torch.equal(*(weights(run)["decoder.embedding.weight"] for run in (plain, whole)))


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_distillation_with_a_sampled_softmax_is_the_same_on_two_ranks_in_micro_batches(strategy, teacher, runner):
    settings = *SHORT, "+recipe=distill", f"teacher={teacher}", "loss.sampled_softmax=128"
    ranks = runner.start("ranks", *settings, "trainer.devices=2", f"trainer.strategy={strategy}", "data.batch_size=3")
    alone = runner.train("alone", *settings)
    ranks.finish()
    assert_same_losses(runner.folder / "ranks", alone)
    assert column(runner.folder / "ranks", "train/kl") == pytest.approx(column(alone, "train/kl"), abs=1e-5)


def test_a_teacher_with_own_layers_needs_trust_at_every_start(runner):
    layers = "model.mixer={_target_:tests.model.own_layers.Conv}", "model.mlp.layer=[experts,dense]"
    own = runner.train("teacher", *SHORT, *layers, "trainer.max_steps=1")
    distill = *SHORT, "+recipe=distill", f"teacher={own}", "trainer.precision=bf16-mixed"
    with pytest.raises(ValueError, match=r"trust=.*tests\.model\.own_layers"):
        runner.train("run", *distill)
    run = runner.train("run", *distill, "trust=[tests.model.own_layers]", "trainer.max_steps=1")
    with pytest.raises(ValueError, match="trust="):
        train(compose([f"resume={run}", "trainer.max_steps=2"]))
    assert column(run, "train/kl") and not column(run, "train/balance")


def test_a_teacher_that_sees_later_tokens_gives_the_run_its_warning(runner):
    one_step = *SHORT, "trainer.max_steps=1"
    peeking = runner.train("teacher", *one_step, "model.mixer={_target_:tests.model.own_layers.Peek}")
    run = runner.train("run", *one_step, "+recipe=distill", f"teacher={peeking}", "trust=[tests.model.own_layers]")
    paths = summary(run)["paths"]
    assert paths["warning"].startswith("the teacher is unsound: the model sees later tokens")
    assert "later tokens" not in paths["objective"]


class Imitate(torch.nn.Module):
    def __init__(self, loss, teacher, width, vocab_size):
        super().__init__()
        self.loss, self.teacher = loss, teacher
        self.projection = torch.nn.Linear(width, teacher.config.width)
        assert vocab_size == 257

    def forward(self, decoder, batch):
        states = decoder(batch.inputs, batch.document_ids)
        objective, cross_entropy, _ = self.loss(states, decoder.head_weight, batch.targets)
        distance = (self.projection(states) - self.teacher(batch.inputs, batch.document_ids)).square().mean()
        return Output(objective, {"distance": distance}, {"loss": cross_entropy})


def test_an_own_objective_gets_what_it_asks_for_and_the_same_weights_at_a_resume(teacher, runner):
    settings = *SHORT, f"loss.objective={{_target_:{__name__}.Imitate}}", f"teacher={teacher}"
    stopped = runner.train_until(3, "stopped", *settings)
    runner.train("stopped", *settings, "resume=auto")
    assert_identical(stopped, runner.train("unbroken", *settings))
    assert len(column(stopped, "train/distance")) == 6
