"""A run says what memory and disk it needs, and a card that is too small is told what fits."""

import re
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
        line = fit_batch(model, config["optim"]["name"], data, hardware, False, data.batch_size == "auto", config)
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


@pytest.mark.parametrize(
    "setting",
    ["loss.chunk_rows=32768", "trainer.average_weights=true", "trainer.strategy=ddp_find_unused_parameters_true"],
)
def test_what_else_takes_memory_leaves_a_smaller_batch(fit, setting):
    roomy = "experiment=medium", "data.batch_size=auto", "data.global_batch_size=1024"
    assert fit(24, *roomy, setting)[0] < fit(24, *roomy)[0]


SMALL = (
    *("trainer.accelerator=cuda", "trainer.precision=bf16-mixed", "model.compile=true"),
    *("model.layers=8", "model.width=640", "model.heads=5", "model.mlp.width=1792", "model.attention.backend=triton"),
    *("data.path=null", "data.valid_path=null", "data.seq_len=2048", "data.batch_size=8", "data.global_batch_size=8"),
    *("trainer.max_steps=4", "trainer.limit_val_batches=0", "callbacks=none"),
)
OWN_MIXER = "model.mixer={_target_:tests.model.test_footprint.Gated,hidden:1024}"
PEAKS = {
    "ddp with accumulation": ("trainer.strategy=ddp", "data.global_batch_size=16"),
    "large chunks of the loss": ("loss.chunk_rows=16384",),
    "sampled softmax and sparse tables": (
        "loss.sampled_softmax=4096",
        "model.attention.value_embeddings=[null,token]",
        "optim.sparse_tables=true",
    ),
    "delta": ("model.mixer=delta", "model.attention.backend=auto"),
    "experts and a user's mixer": ("model.mlp.layer=experts", OWN_MIXER, "model.attention.backend=auto"),
}


def large_tokenizer(folder):
    """Bytes, and unused words up to the size of GPT-2's vocabulary."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"unused{n}" for n in range(50_000))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return f"data.tokenizer={folder / 'tokenizer.json'}"


@pytest.mark.gpu
@pytest.mark.parametrize("case", PEAKS)
def test_the_estimate_is_near_the_measured_peak(runner, case):
    output = runner.start("run", *SMALL, large_tokenizer(runner.folder), *PEAKS[case]).finish()
    estimate = float(re.search(r"\nmemory +about ([\d.]+) GiB", output)[1])
    peak = summary(runner.folder / "run")["perf/peak_memory_mib"] / 1024
    print(f"{case}: estimate {estimate:.2f} GiB, peak {peak:.2f} GiB, {estimate / peak - 1:+.1%}")
    assert estimate == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_opening_lines_give_memory_and_disk(runner, capsys, optimizer):
    settings = "data.batch_size=auto", "model.width=128", "model.mlp.width=512", f"optim.name={optimizer}"
    run = runner.train("run", "trainer.max_steps=1", *settings)
    said = capsys.readouterr().err
    assert re.search(r"\nmemory +at least 0\.0\d GiB a device with data.batch_size=8\n", said)
    (megabytes,) = re.findall(r"\ndisk +up to \d checkpoints of ([\d.]+) MB", said)
    assert float(megabytes) * 1e6 == pytest.approx((run / "checkpoints/last.ckpt").stat().st_size, rel=0.03)
    assert "Warning" not in said and summary(run)["status"] == "finished"


def test_checkpoints_that_will_fill_the_disk_get_a_warning(runner, capsys, monkeypatch):
    runner.train("cached", "trainer.max_steps=1")
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**6))
    runner.train("run", "trainer.max_steps=1")
    assert "the checkpoints will fill the disk" in capsys.readouterr().err


@pytest.mark.slow
def test_a_runs_opening_lines_count_the_chunks_of_the_loss(runner, capsys):
    def estimate(chunk_rows):
        sizes = ("data.seq_len=256", "data.batch_size=64", "data.global_batch_size=64", f"loss.chunk_rows={chunk_rows}")
        one_step = ("data.path=null", "trainer.max_steps=1", "callbacks=none", "trainer.limit_val_batches=0")
        runner.train(str(chunk_rows), *sizes, *one_step)
        return float(re.search(r"([\d.]+) GiB a device", capsys.readouterr().err)[1])

    assert estimate(16) < estimate(32768)
