"""`experiment=scaled`, and what `report` makes of its ladders."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from capstan.config import compose, flatten, resolve
from capstan.config.ladder import ladder_record
from capstan.config.scaled import at_depth, rounded
from capstan.refusal import Refusal
from capstan.report.fit import fit
from model import Decoder, DecoderConfig
from model.checks.flops import sequence_flops
from model.linear import Linear
from train import train

ON_A_CPU = (
    *("trainer.accelerator=cpu", "trainer.precision=32-true", "model.compile=false", "model.fp8=false"),
    *("model.attention.backend=auto", "data.path=null", "data.tokenizer=bytes", "data.num_workers=0", "logger=none"),
)


EDITED = {"commit": "abc", "dirty": False, "fingerprint": [1.0], "fingerprint_at_depth_3": [1.0]}


def scaled(*overrides):
    return resolve(compose(["experiment=scaled", *overrides]))


def changed(*overrides):
    before, after = flatten(scaled()), flatten(scaled(*overrides))
    return {key: after[key] for key in after if after[key] != before[key] and key != "derived"}


def test_every_depth_gives_a_valid_model_and_a_longer_run():
    base, budgets = scaled(), []
    for depth in range(2, 33):
        config = at_depth(base, depth)
        model = DecoderConfig.from_dict(config["model"] | {"vocab_size": 50257})
        assert (model.layers, model.head_dim % 8, model.width % 128, model.mlp.width % 128) == (depth, 0, 0, 0)
        assert model.head_dim <= 128 and sum(map(bool, model.attention.value_embeddings)) == min(depth - 1, 4)
        assert 5e-4 < config["optim"]["lr"] < 6e-3 and config["optim"]["lr"] * config["optim"]["weight_decay"] < 0.02
        budgets.append(config["total_tokens"])
    assert budgets == sorted(set(budgets)) and at_depth(base, 12) == scaled("depth=12")


def test_at_speedruns_width_and_budget_the_rules_give_its_model_and_its_rates_for_16_rows():
    ours, theirs = scaled("model.width=640", "total_tokens=98304000"), resolve(compose(["experiment=speedrun"]))
    assert (ours["data"]["global_batch_size"], theirs["data"]["global_batch_size"]) == (16, 20)
    decay_per_row = theirs["optim"].pop("weight_decay") * theirs["optim"]["lr"] / 20
    assert ours["optim"].pop("weight_decay") * ours["optim"]["lr"] / 16 == pytest.approx(decay_per_row, rel=0.05)
    for rate in ("lr", "embedding_lr", "value_embedding_lr"):  # its larger batch takes rates that are 8% higher
        assert theirs["optim"].pop(rate) == rounded(1.08 * ours["optim"].pop(rate))
    assert ours["model"]["attention"].pop("value_embeddings") == 2 * theirs["model"]["attention"].pop(
        "value_embeddings"
    )
    assert all(ours[group] == theirs[group] for group in ("model", "optim"))


def test_the_rest_follows_an_override():
    rates = {"optim.lr", "optim.embedding_lr", "optim.value_embedding_lr", "optim.weight_decay"}
    assert changed("total_tokens=2e10").keys() == {"total_tokens", "data.global_batch_size", *rates}
    base, doubled = scaled()["optim"], changed(f"optim.lr={2 * scaled()['optim']['lr']}")
    assert doubled.keys() == rates
    assert doubled["optim.embedding_lr"] == pytest.approx(2 * base["embedding_lr"], rel=0.01)
    assert doubled["optim.weight_decay"] == pytest.approx(base["weight_decay"] / 2, rel=0.01)
    assert [scaled(f"model.width={width}")["model"]["heads"] for width in (704, 1024)] == [4, 8]
    assert changed("data.seq_len=512") == {"data.seq_len": 512, "data.global_batch_size": 128}
    by_steps, by_tokens = scaled("trainer.max_steps=3000"), scaled("total_tokens=98304000")
    assert (by_steps["optim"], by_steps["data"]) == (by_tokens["optim"], by_tokens["data"])
    assert scaled("optim.embedding_lr=${optim.lr}")["optim"]["embedding_lr"] == base["lr"]


@pytest.mark.parametrize(
    "override",
    [
        "seed=0",
        "model.kv_heads=1",
        "model.attention.head_dim=32",
        "model.mlp.activation=relu2",
        "model.mlp.activation={_target_:torch.nn.SiLU}",
        "model.mlp.activation={_target_:torch.nn.GLU}",
    ],
)
def test_the_tokens_follow_the_matrices_that_the_blocks_have(override):
    config = scaled("depth=12", override)
    with torch.device("meta"):
        decoder = Decoder(DecoderConfig.from_dict(config["model"] | {"vocab_size": 1}))
    matrices = sum(part.weight.numel() for part in decoder.blocks.modules() if isinstance(part, Linear))
    assert config["total_tokens"] == 16 * matrices


@pytest.mark.parametrize("override", ["depth=0", "depth=2.5", "depth=null", "tokens_per_parameter=-1", "optim.lr=x"])
def test_a_bad_number_is_named(override):
    with pytest.raises(OmegaConfBaseException, match=f"{override.partition('=')[0]} must be a"):
        scaled(override)


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaled")
    sizes = "depth=2", "total_tokens=4096", "data.seq_len=64", "model.attention.bigram_rows=512"
    places = f"run_dir={folder}/run", f"cache_dir={folder}", "callbacks.samples=null", "trainer.log_every_n_steps=1"
    saves = "callbacks.checkpoints.every_n_steps=5"
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setattr("sys.stderr", log)
        train(compose(["experiment=scaled", *ON_A_CPU, *sizes, *places, "loss.sampled_softmax=128", saves]))
    return folder


def test_a_run_says_what_it_derived_and_what_it_cost(small_run):
    log, summary = (small_run / "log").read_text(), json.loads((small_run / "run" / "summary.json").read_text())
    derived = next(line for line in log.splitlines() if line.startswith("Derived from depth=2"))
    assert (
        "model.width=128" in derived and "value_embeddings=[null,bigram]" in derived and "total_tokens" not in derived
    )
    assert "sampled softmax of 128" in summary["paths"]["loss"] and "sampled loss" in log
    matrices, vectors = 2 * 128 * (4 * 128 + 3 * 512), 5 * 128 + 1 + 3 * 4 * 16
    assert summary["parameters_without_tables"] == matrices + vectors
    assert summary["parameters"] == matrices + vectors + (384 + 512) * 128
    assert summary["flops"] == 4096 * (6 * (matrices + 128 * 128) + 12 * 2 * 128 * 65 / 2)


def test_a_resume_is_exact_with_every_switch_of_speedrun(small_run, tmp_path):
    (earlier,) = (small_run / "run" / "checkpoints").glob("step-*5.ckpt")
    train(compose([f"resume={earlier}", f"run_dir={tmp_path}/run"]))
    ends = [torch.load(folder / "run" / "checkpoints" / "last.ckpt") for folder in (small_run, tmp_path)]
    torch.testing.assert_close(*(end["state_dict"] for end in ends), atol=0, rtol=0)
    assert ends[1]["global_step"] > 5


def law(flops):
    return 0.8 + 12 * flops**-0.09


def flops_of(config):
    model = DecoderConfig.from_dict(config["model"] | {"vocab_size": 257})
    return sequence_flops(model, 64, 128) * (config["total_tokens"] // 64)


@pytest.fixture
def ladder(small_run, tmp_path):
    """Write runs whose loss follows `law` at `worth` times their compute."""
    base = OmegaConf.to_container(OmegaConf.load(small_run / "run" / "config.yaml"))
    base["derived"].append("total_tokens")

    def write(name, depths, worth=1.0, settings=(), **outcome):
        for depth in depths:
            config, folder = at_depth(base, depth) | dict(settings), tmp_path / name / str(depth)
            flops = flops_of(config)
            summary = json.loads((small_run / "run" / "summary.json").read_text())
            summary |= {"flops": flops, "val/bits_per_byte": law(worth * flops), "perf/train_seconds": flops / 1e10}
            folder.mkdir(parents=True)
            OmegaConf.save(config, folder / "config.yaml")
            (folder / "summary.json").write_text(json.dumps(summary | {"devices": 2} | outcome))

    write.flops = lambda depth: flops_of(at_depth(base, depth))
    return write


def test_a_ladder_predicts_a_larger_depth(ladder, capstan, tmp_path):
    ladder("a", (4, 6, 8))
    out, _ = capstan("report", f"runs={tmp_path}", "predict=12", "x=flops")
    (found,) = json.loads((tmp_path / "ladder.json").read_text())["ladders"]
    goal, flops = found["prediction"], ladder.flops(12)
    assert (goal["flops"], goal["loss"]) == pytest.approx((flops, law(flops)), rel=1e-3)
    assert goal["loss_interval"][0] < law(flops) < goal["loss_interval"][1] < goal["loss_interval"][0] + 0.1
    assert goal["gpu_hours"] == pytest.approx(2 * flops / 1e10 / 3600, rel=1e-3)
    assert f"{goal['loss']:.4f}" in out and "model.width" not in out and (tmp_path / "ladder.png").is_file()


def test_the_interval_covers_most_true_losses():
    flops, random = [1e15, 1e16, 5e16, 2e17], np.random.default_rng(0)
    hits = 0
    for _ in range(12):
        *losses, truth = np.array([*map(law, [*flops, 2e18])]) + random.normal(0, 0.002, 5)
        low, high = fit(flops, losses).interval(2e18)
        hits += low < truth < high < low + 0.05
    assert hits >= 10


def test_the_interval_allows_for_a_floor_that_only_the_smallest_run_suggests():
    flops = [1e13, 1e15, 1e16]
    losses = [2 * each**-0.02 * (1.3 if each == 1e13 else 1) for each in flops]
    found = fit(flops, losses)
    assert found.interval(1e17)[0] < 2 * 1e17**-0.02 + 1e-4 < found.law.loss(1e17) - 0.02


@pytest.mark.parametrize(
    "other",
    [{"settings": {"init_from": "idea"}}, {"code": EDITED}],
    ids=["a setting", "the code"],
)
def test_two_ladders_are_compared_at_equal_loss(ladder, capstan, tmp_path, other):
    ladder("a", (4, 6, 8))
    ladder("b", (4, 6, 8), worth=2, **other)
    out, err = capstan("report", f"runs={tmp_path}", "format=csv")
    (pair,) = json.loads((tmp_path / "ladder.json").read_text())["comparisons"]
    assert pair["compute_share"] == pytest.approx(0.5, rel=0.01) and pair["ladders"][0].startswith("Ladder 2")
    assert pair["compute_share_interval"][0] < 0.5 < pair["compute_share_interval"][1] < 0.7
    assert "saves 50% of the compute" in err and len(list(csv.DictReader(out.splitlines()))) == 6


def test_a_ladder_leaves_out_a_depth_whose_code_was_edited_and_keeps_one_of_another_commit(
    ladder, small_run, capstan, tmp_path
):
    code = json.loads((small_run / "run" / "summary.json").read_text())["code"]
    deeper = scaled("depth=12", "model.attention.bigram_rows=512") | {"run_dir": "a ${user's} text"}
    assert ladder_record(deeper) == {key: code[key] for key in code if key.endswith("_at_depth_3")}
    ladder("a", (4, 6))
    ladder("later", (8,), code=code | {"commit": "def"})
    ladder("edited", (10,), code=EDITED)
    capstan("report", f"runs={tmp_path}")
    assert [each["depths"] for each in json.loads((tmp_path / "ladder.json").read_text())["ladders"]] == [[4, 6, 8]]


def test_what_a_resume_overrides_no_longer_counts_as_derived(small_run):
    resume = f"resume={small_run}/run"
    before, after = (resolve(compose([resume, *extra]))["derived"] for extra in ([], ["optim.lr=1e-3"]))
    assert set(before) - set(after) == {"optim.lr"}
    with pytest.raises(Refusal, match="give total_tokens"):
        compose([resume, "+tokens_per_parameter=20"])


def test_the_derived_values_can_be_resolved_in_place():
    """As `--cfg job --resolve` does."""
    OmegaConf.resolve(config := compose(["experiment=scaled", "depth=5"]))
    assert OmegaConf.to_container(config.model) == scaled("depth=5")["model"]


@pytest.mark.slow
def test_what_cannot_be_fitted_or_compared_is_declined(ladder, capstan, refused, tmp_path):
    ladder("short", (4, 6))
    ladder("short/failed", (8,), status="failed")
    ladder("short/diverged", (10,), **{"val/loss": math.nan})
    ladder("flat", (4, 6, 8), **{"val/bits_per_byte": 1.0})
    ladder("apart/a", (4, 6, 8))
    ladder("apart/b", (4, 6, 8), valid_data="other")
    ladder("far/a", (4, 6, 8))
    ladder("far/b", (4, 6, 8), worth=1e4, settings={"init_from": "idea"})
    expected = {"short": "too few points", "flat": "does not fall", "apart": "sets differ", "far": "do not overlap"}
    for name, words in expected.items():
        out = capstan("report", f"runs={tmp_path / name}").out
        assert words in out and "saves" not in out and ("Predicted" in out) == (name in ("apart", "far"))
    assert "predict" in refused("report", f"runs={tmp_path}", "predict=0")
