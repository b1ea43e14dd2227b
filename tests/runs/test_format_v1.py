"""A checkpoint of format version 1, which every later release must open and resume.

`python -m tests.runs.test_format_v1` wrote the files in format_v1/. Never write them again to make this test pass:
users hold checkpoints like this one.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from capstan.config import compose
from capstan.run.storage.checkpoint_io import read_checkpoint
from data import Tokenizer
from model import Decoder, DecoderConfig
from tests.runs.harness import column
from train import train

FIXTURE = Path(__file__).with_name("format_v1").resolve()
PROMPT = "The capstan turns"
OVERRIDES = [
    *("experiment=smoke", "logger=none", "cache_dir=cache", "run_dir=run", "trainer.max_steps=12", "optim.lr=0.01"),
    *("model.layers=2", "model.width=16", "model.heads=2", "model.mlp.width=16", "optim.name=muon"),
    *("data.path=text.txt", "data.valid_path=text.txt", "data.text_unit=line", "data.seq_len=16"),
    *("callbacks.checkpoints.keep_every_n_steps=6", "callbacks.local_metrics.plot=false"),
]


def next_token_logits(path):
    checkpoint = read_checkpoint(path)
    decoder = Decoder(DecoderConfig.from_dict(checkpoint["capstan"]["model"]))
    decoder.load_state_dict({key.removeprefix("decoder."): w for key, w in checkpoint["state_dict"].items()})
    tokens = torch.tensor([Tokenizer.from_state(checkpoint["capstan"]["tokenizer"]).encode(PROMPT)])
    return (decoder(tokens)[0, -1] @ decoder.head_weight.T)[ord("a") : ord("k")].tolist()


def test_its_weights_compute_what_they_did():
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert next_token_logits(FIXTURE / "step-6.ckpt") == pytest.approx(expected["logits"], abs=1e-5)


def test_it_resumes_on_the_same_tokens_with_the_same_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURE / "text.txt", tmp_path)
    shutil.copy(FIXTURE / "step-6.ckpt", tmp_path)
    train(compose([*OVERRIDES, "resume=step-6.ckpt"]))
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert column(tmp_path / "run", "train/loss") == pytest.approx(expected["losses"][6:], abs=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copy(FIXTURE / "text.txt", folder)
        train(compose(OVERRIDES))
        shutil.copy("run/checkpoints/keep-000006.ckpt", FIXTURE / "step-6.ckpt")
        expected = {"logits": next_token_logits(FIXTURE / "step-6.ckpt"), "losses": column(Path("run"), "train/loss")}
        (FIXTURE / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
