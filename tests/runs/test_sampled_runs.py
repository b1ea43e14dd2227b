"""Wherever a run's training loss is shown, it says whether that came from a sampled softmax."""

from capstan import report
from capstan.hub.card import model_card
from capstan.inference.trained import load
from tests.runs.harness import summary


def test_the_label_follows_the_loss(runner, capsys):
    def labelled(run):
        finished = capsys.readouterr().out
        report.main([f"runs={run}"])
        places = finished, capsys.readouterr().err, model_card(load(str(run))), " ".join(summary(run))
        return ["sampled" in text.replace(str(run), "") for text in places]

    assert labelled(runner.train("run", "loss.sampled_softmax=128", "trainer.max_steps=4")) == [True] * 4
    assert labelled(runner.train("run", "resume=auto", "trainer.max_steps=6")) == [False] * 4
