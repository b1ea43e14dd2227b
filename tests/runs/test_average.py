"""The running average of the weights."""

import pytest
import torch

from capstan.inference.trained import load
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from tests.runs.harness import assert_identical, assert_same_losses, column, meddle, summary, weights

SHORT = "trainer.max_steps=12", "trainer.val_check_interval=5", "trainer.average_span=0.5"
ALWAYS = *SHORT, "trainer.average_weights=true"
IF_BETTER = *SHORT, "trainer.average_weights=if_better"


def test_the_average_is_validated_and_saved_and_leaves_training_and_a_resume_exact(runner):
    plain = runner.train("plain", *SHORT, meddle("KeepWeights"))
    average = torch.load(plain / "1.pt")
    for step in range(2, 13):
        average += (torch.load(plain / f"{step}.pt") - average) / (0.5 * step)

    run = runner.train("run", *ALWAYS)
    assert column(run, "train/loss") == column(plain, "train/loss")
    assert all(ours != theirs for ours, theirs in zip(column(run, "val/loss"), column(plain, "val/loss"), strict=True))
    torch.testing.assert_close(load(run).decoder.embedding.weight.detach(), average)
    torch.testing.assert_close(read_checkpoint(run)["latest_weights"], dict(weights(plain)), rtol=0, atol=0)

    runner.train_until(5, "stopped", *ALWAYS)  # a step that validates
    stopped = runner.train_until(8, "stopped", *ALWAYS, "resume=auto")
    without = runner.train("without", *SHORT, f"resume={stopped}")
    torch.testing.assert_close(weights(without), weights(plain), rtol=0, atol=0)
    assert_identical(runner.train("stopped", *ALWAYS, "resume=auto"), run)


@pytest.mark.parametrize("kept", ["latest", "average"])
def test_a_run_can_end_with_whichever_validates_better(runner, capsys, kept):
    harm = [meddle("Wreck", step=12)] if kept == "average" else []
    runner.train_until(7, "run", *IF_BETTER)
    run = runner.train("run", *IF_BETTER, *harm, "resume=auto")
    result = summary(run)
    assert f"Keeping the {kept}" in capsys.readouterr().err
    assert result["val/loss"] == result[f"val/loss_of_{kept}"] == runner.returned
    assert result["val/loss"] == min(result["val/loss_of_latest"], result["val/loss_of_average"])
    same = runner.train("same", *(ALWAYS if kept == "average" else SHORT), *harm)
    torch.testing.assert_close(weights(run), weights(same), rtol=0, atol=0)
    assert result["val/bits_per_byte"] == summary(same)["val/bits_per_byte"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("mode", [ALWAYS, IF_BETTER], ids=["true", "if_better"])
def test_two_ranks_keep_the_average_of_one_across_a_resume(runner, strategy, mode):
    ranks = *mode, "trainer.devices=2", f"trainer.strategy={strategy}"
    runner.start("ranks", *ranks, meddle("SendSignal", step=7, number=15)).finish(128 + 15)
    runner.start("ranks", *ranks, "resume=auto").finish()
    runs = runner.folder / "ranks", runner.train("alone", *mode)
    assert_same_losses(*runs)
    for key in ("state_dict", "latest_weights" if mode == ALWAYS else "average_weights"):
        ours, theirs = (dict(read_checkpoint(run)[key]) for run in runs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "setting",
    [
        "trainer.average_weights=sometimes",
        "trainer.average_span=0",
        "+callbacks.ema._target_=lightning.pytorch.callbacks.EMAWeightAveraging",
    ],
)
def test_an_average_that_cannot_work_is_refused(runner, setting):
    with pytest.raises(Refusal, match=r"trainer\.average_"):
        runner.train("run", "trainer.average_weights=true", setting)
