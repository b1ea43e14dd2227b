"""A run says what memory and disk it needs, and a card that is too small is told what fits."""

import re
from types import SimpleNamespace

import pytest
import torch

from capstan.config import compose, resolve
from capstan.config.fit import GIB, fit_batch
from capstan.refusal import Refusal
from capstan.run.parallel.strategy import Hardware
from model import DecoderConfig
from tests.runs.harness import summary


@pytest.fixture
def fit(monkeypatch):
    """Fit an experiment to a card of that many GiB. Gives the batch size and the summary's line."""

    def call(gib, *overrides):
        config, card = resolve(compose(overrides)), SimpleNamespace(total_memory=gib * GIB)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        model, data = (
            DecoderConfig.from_dict(config["model"] | {"vocab_size": 50257}),
            SimpleNamespace(**config["data"]),
        )
        hardware = Hardware(torch.device("cuda"), torch.bfloat16, [0], None)
        line = fit_batch(model, config["optim"]["name"], data, hardware, False, data.batch_size == "auto")
        return data.batch_size, line

    return call


def test_a_small_card_is_told_the_batch_size_that_fits(fit, capsys):
    with pytest.raises(Refusal, match=r"needs about 9\.\d+ GiB a device, and the GPU has 8\.0 GiB") as refusal:
        fit(8, "experiment=small")
    (advice,) = re.findall(r"data\.batch_size=\d+", str(refusal.value))
    assert 8 <= fit(8, "experiment=small", advice)[0] == fit(8, "experiment=small", "data.batch_size=auto")[0] < 16
    assert fit(24, "experiment=small")[0] == 16 and not capsys.readouterr().err
    assert fit(10, "experiment=small")[0] == 16 and "memory may run out" in capsys.readouterr().err
    assert fit(80, "experiment=small", "data.batch_size=auto")[0] == 128
    with pytest.raises(Refusal, match="Not even one sequence fits"):
        fit(8, "experiment=large", "data.batch_size=auto")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_opening_lines_give_memory_and_disk(runner, capsys, optimizer):
    settings = "data.batch_size=auto", "model.width=128", "model.mlp.width=512", f"optim.name={optimizer}"
    run = runner.train("run", "trainer.max_steps=1", *settings)
    said = capsys.readouterr().err
    assert re.search(r"\nmemory +at least 0\.0\d GiB a device with data.batch_size=8\n", said)
    (megabytes,) = re.findall(r"\ndisk +up to 5 checkpoints of ([\d.]+) MB", said)
    assert float(megabytes) * 1e6 == pytest.approx((run / "checkpoints/last.ckpt").stat().st_size, rel=0.03)
    assert "Warning" not in said and summary(run)["status"] == "finished"


def test_checkpoints_that_will_fill_the_disk_get_a_warning(runner, capsys, monkeypatch):
    runner.train("cached", "trainer.max_steps=1")
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**6))
    runner.train("run", "trainer.max_steps=1")
    assert "the checkpoints will fill the disk" in capsys.readouterr().err
