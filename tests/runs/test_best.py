"""The best checkpoint: it is never lost, a run that ends above it says so, and `best=true` opens it."""

import shutil

import pytest
import torch

from capstan.config import compose
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import CheckpointError, read_checkpoint
from tests.runs.harness import column, meddle, summary, weights
from train import train

SHORT = "trainer.max_steps=16", "trainer.val_check_interval=4"


@pytest.fixture
def worsened(runner):
    """Its best step is 4."""
    return runner.train("run", *SHORT, meddle("Wreck", step=6), "callbacks.checkpoints.keep_last=1")


@pytest.mark.parametrize("change", ["file", "limit"])
def test_a_changed_validation_set_leaves_the_best_model_under_another_name(runner, worsened, capsys, change):
    best = (worsened / "checkpoints/best.ckpt").read_bytes()
    valid = shutil.copy(runner.base["data.valid_path"], runner.folder / "valid.jsonl")
    with valid.open("a") as file:
        file.write('{"text": "one more rope"}\n')
    setting = f"data.valid_path={valid}" if change == "file" else "trainer.limit_val_batches=1"
    runner.train("run", "resume=auto", "trainer.max_steps=17", setting)
    assert "is now best.1.ckpt" in capsys.readouterr().err
    assert (worsened / "checkpoints/best.1.ckpt").read_bytes() == best
    assert read_checkpoint(worsened / "checkpoints/best.ckpt")["global_step"] == summary(worsened)["best_step"] == 17


@pytest.mark.parametrize("limit", ["null", "1"])
def test_another_batch_size_changes_the_validation_text_only_under_a_limit(runner, limit):
    settings = *SHORT, f"trainer.limit_val_batches={limit}"
    run = runner.train("run", *settings)
    runner.train("run", *settings, "resume=auto", "trainer.max_steps=17", "data.batch_size=1")
    assert (run / "checkpoints/best.1.ckpt").exists() == (limit == "1")


def test_a_run_that_ends_above_its_best_says_so_and_best_opens_that(runner, capsys, request, monkeypatch):
    run = request.getfixturevalue("worsened")
    said = capsys.readouterr().err
    assert "the run overfitted" in said and "best=true" in said and "experiment=auto" in said
    assert (summary(run)["best_step"], summary(run)["best_val_loss"]) == (4, column(run, "val/loss")[0])

    new = runner.train("new", f"init_from={run}", "best=true", "trainer.max_steps=1", "optim.lr=1e-12")
    torch.testing.assert_close(weights(new), weights(run / "checkpoints/best.ckpt"), rtol=0, atol=1e-9)
    assert "overfitted" not in capsys.readouterr().err
    branch = runner.train("branch", *SHORT, f"resume={run}", "best=true", "trainer.max_steps=5")
    assert column(branch, "step") == [1, 2, 3, 4, 5]
    train(compose([f"resume={branch}", "trainer.max_steps=6"]))
    assert "Resuming at step 5" in capsys.readouterr().err

    (run / "checkpoints/best.ckpt").unlink()
    with pytest.raises(CheckpointError, match=r"has no best\.ckpt"):
        compose([f"init_from={run}", "best=true"])
    with pytest.raises(Refusal, match="resume=RUN or init_from=RUN"):
        compose(["best=true"])


@pytest.mark.parametrize(
    ("tables", "epochs", "warned"), [("[null,token]", 3, 1), ("[null,token]", 2, 0), ("null", 3, 0)]
)
def test_lookup_tables_with_more_than_two_passes_get_a_warning(runner, capsys, tables, epochs, warned):
    settings = f"model.attention.value_embeddings={tables}", "trainer.max_steps=null", f"epochs={epochs}"
    runner.train_until(1, "run", *settings)
    assert capsys.readouterr().err.count("by heart.\nUse experiment=auto") == warned
