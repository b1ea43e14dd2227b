"""`small` is held to a committed curve of 100 steps, so that no change of the maths goes unnoticed.

After a change that is meant to alter it, copy `train/loss` from the failed run's metrics.jsonl into loss_curve.json.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from capstan.config import compose
from tests.runs.harness import column, summary
from train import train

SETTINGS = (
    *("experiment=small", "data=default", "data.tokenizer=bytes", "data.global_batch_size=8", "data.batch_size=8"),
    *("optim.lr=2e-4", "trainer.max_steps=100", "trainer.log_every_n_steps=1", "trainer.devices=1", "logger=none"),
    *("trainer.limit_val_batches=0", "callbacks.checkpoints=null", "callbacks.samples=null"),
)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flex", "triton"])
def test_small_follows_its_committed_loss_curve(backend, tmp_path):
    torch.compiler.reset()
    train(
        compose([*SETTINGS, f"model.attention.backend={backend}", f"run_dir={tmp_path}/run", f"cache_dir={tmp_path}"])
    )
    assert not any("left" in name for name in summary(tmp_path / "run")["paths"].values())
    expected = json.loads(Path(__file__).with_name("loss_curve.json").read_text())
    distance = np.abs(np.subtract(column(tmp_path / "run", "train/loss"), expected))
    print(f"distance from the curve: {distance.max():.4f} at most, {distance.mean():.4f} on average")
    assert distance.max() < 0.02 and distance.mean() < 0.005, tmp_path / "run"
