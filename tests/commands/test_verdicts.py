"""`report baseline=...`: the verdicts, their intervals and costs, and when there is none."""

import json
import math
import tracemalloc
import warnings

import numpy as np
import pytest
from omegaconf import OmegaConf
from scipy import stats

from capstan.report.compare import compare
from capstan.report.paired import estimate
from capstan.report.plots import differences_along, plot_curves
from capstan.report.runs import Run, find_runs, group_seeds, group_variants
from capstan.text import escape
from tests.runs.harness import Runner

SEED_LUCK = (0.0, 0.3, -0.2, 0.1, 0.25)  # far larger than any difference here, so that only pairs can find those
BASE = "baseline=optim.lr=0.003"


@pytest.fixture
def sweep(tmp_path):
    """Write a run for each seed, whose bits per byte lie `differences[seed]` above the baseline's."""

    def write(name, differences=(0, 0, 0), settings=(), first_seed=0, **outcome):
        for seed, difference in enumerate(differences, first_seed):
            config = OmegaConf.create({"seed": seed, "total_tokens": 1000, "optim": {"lr": 0.003}})
            for key, value in ({"model.mixer": "attention"} | dict(settings)).items():
                OmegaConf.update(config, key, escape(value), merge=False)
            bits = 2 + SEED_LUCK[seed] + difference
            last = {"step": 20, "tokens": config.total_tokens, "perf/train_seconds": config.total_tokens / 100}
            last |= {"train/loss": bits, "val/loss": bits * 2, "val/bits_per_byte": bits}
            first = last | {"step": 10, "tokens": config.total_tokens // 2, "val/loss": 5.0, "val/bits_per_byte": 2.5}
            summary = last | {"status": "finished", "valid_data": "text", "vocab_size": 257, "parameters": 100}
            summary |= {"perf/peak_memory_mib": 50, "code": {"commit": "a" * 40, "fingerprint": [1.0]}}
            folder = tmp_path / name / str(seed)
            folder.mkdir(parents=True)
            OmegaConf.save(config, folder / "config.yaml")
            (folder / "summary.json").write_text(json.dumps(summary | outcome))
            (folder / "metrics.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(last)}\n")

    return write


@pytest.fixture
def report(capstan, tmp_path, monkeypatch):
    """Gives the entries of comparison.json by variant, and all that was printed. Plots are drawn but not rendered."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments: None)

    def call(*arguments):
        out, err = capstan("report", f"runs={tmp_path}", *arguments)
        entries = json.loads((tmp_path / "comparison.json").read_text())
        return {entry["variant"]: entry for entry in entries}, out + err

    return call


def seeds_by_row(folder):
    return sorted([run.name for run in group] for group in group_seeds(find_runs(folder)))


def test_the_interval_is_the_paired_t_interval(sweep, capstan, tmp_path):
    sweep("base")
    sweep("idea", (-0.02, -0.03, -0.025), {"optim.lr": 0.01})
    out, _ = capstan("report", f"runs={tmp_path}", f"baseline={tmp_path}/base/1")
    (entry,) = json.loads((tmp_path / "comparison.json").read_text())
    expected = stats.ttest_1samp([-0.02, -0.03, -0.025], 0).confidence_interval(0.95)
    assert (entry["variant"], entry["seeds"], entry["verdict"]) == ("optim.lr=0.01", 3, "better")
    assert (entry["difference"], entry["low"], entry["high"]) == pytest.approx((-0.025, *expected))
    assert "optim.lr=0.01 is better: over 3 seeds its loss is 0.0250 lower (bits per byte)" in out
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_each_kind_of_verdict(sweep, report):
    sweep("base")
    sweep("worse", (0.1, 0.101, 0.102), {"optim.lr": 1})
    sweep("noisy", (-0.02, 0.01, -0.03), {"optim.lr": 2})
    sweep("rounding", (1e-6, 1e-6, 1e-6), {"optim.lr": 3})
    sweep("one seed", (-0.5,), {"optim.lr": 4})
    found, text = report(BASE)
    worse, noisy, rounding, one = (found[f"optim.lr={rate}"] for rate in (1, 2, 3, 4))
    assert [each["verdict"] for each in (worse, noisy, rounding, one)] == ["worse", "unclear", "unclear", "unclear"]
    three_variants = stats.ttest_1samp([0.1, 0.101, 0.102], 0).confidence_interval(1 - 0.05 / 3)
    assert (worse["low"], worse["high"]) == pytest.approx(three_variants)
    assert f"About {noisy['seeds_needed']} seeds in all would settle it" in text
    assert rounding["low"] > 0 and "too little to matter" in text
    assert (one["seeds"], one["low"], one["high"]) == (1, None, None) and "with one seed that may be luck" in text


def test_the_advised_number_of_seeds_usually_settles_it():
    needed = estimate(np.array([-0.03, -0.01, 0.01]), variants=1).seeds_needed  # mean -0.01, deviation 0.02
    trials = np.random.default_rng(0).normal(-0.01, 0.02, (500, needed))
    assert np.mean([estimate(trial, variants=1).verdict == "better" for trial in trials]) == pytest.approx(
        0.8, abs=0.06
    )


def false_alarm_rate(variants, seeds, reports):
    random = np.random.default_rng([variants, seeds])
    alarms = 0
    for _ in range(reports):
        losses = 2 + random.normal(0, 0.02, seeds) + random.normal(0, 0.01, (1 + variants, seeds))
        runs = [
            Run(
                f"{idea}/{seed}",
                {"seed": seed, "idea": idea},
                {"status": "finished", "step": 1, "val/loss": loss},
                [],
                "",
            )
            for (idea, seed), loss in np.ndenumerate(losses)
        ]
        groups = group_variants(runs)
        alarms += any(each.record()["verdict"] != "unclear" for each in compare(groups, groups[0]))
    return alarms / reports


@pytest.mark.parametrize("reports", [300, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("variants", [1, 8])
def test_without_a_true_difference_one_report_in_twenty_has_a_verdict(variants, reports):
    rates = [false_alarm_rate(variants, seeds, reports) for seeds in (2, 3, 4, 5)]
    print(f"{variants} variant(s), 2 to 5 seeds: {rates}")
    assert max(rates) <= stats.binom.ppf(0.999, reports, 0.05) / reports
    assert 0.025 < np.mean(rates) <= stats.binom.ppf(0.999, 4 * reports, 0.05) / (4 * reports)


UNFAIR = {
    "is unfinished: stopped at step 7": {"status": "stopped", "step": 7},
    "is unfinished: running": {"status": "running"},
    "diverged: its loss is not finite": {"val/loss": None, "val/bits_per_byte": None},
    "far worse than guessing": {"val/loss": 40.0},
    "the model sees later tokens": {"paths": {"warning": "the model sees later tokens"}},
    "different validation sets": {"valid_data": "other"},
}


@pytest.mark.parametrize("words", UNFAIR)
@pytest.mark.parametrize("side", ["base", "idea"])
def test_one_bad_seed_on_either_side_means_no_verdict(sweep, report, words, side):
    settings = {"base": {}, "idea": {"optim.lr": 1}}
    sweep("base")
    sweep("idea", (-0.1, -0.101, -0.102), settings["idea"])
    sweep(side, (0,), settings[side], first_seed=3, **UNFAIR[words])
    found, text = report(BASE)
    (entry,) = found.values()
    assert entry["verdict"] is entry["difference"] is None and words in entry["reason"]
    assert f"optim.lr=1 gets no verdict, because {entry['reason']}." in text


def test_seeds_without_a_partner_are_named(sweep, report):
    sweep("base")
    sweep("shifted", (0.1, 0.1, 0.1), {"optim.lr": 1}, first_seed=1)
    sweep("apart", (0.1, 0.1), {"optim.lr": 2}, first_seed=3)
    found, text = report(BASE)
    assert found["optim.lr=1"]["seeds"] == 2 and "Only one side has seed 3, 0" in text
    assert found["optim.lr=2"]["verdict"] is None and "no seed in common" in text


def test_a_run_with_a_warning_is_marked_and_last_and_each_has_its_best_step(sweep, capstan, tmp_path):
    sweep("cheat", (-1,), {"optim.lr": 1}, paths={"warning": "the model sees later tokens"})
    sweep("recorded", (0,), best_step=15, best_val_loss=3.5)
    sweep("older, and overfitted", (1,), {"optim.lr": 2})
    rows = json.loads(capstan("report", f"runs={tmp_path}", "format=json").out)
    shown = [(row["best_step"], row["best_val_loss"], row["warning"]) for row in rows]
    assert shown == [(15, 3.5, None), (10, 5.0, None), (20, 2.0, "the model sees later tokens")]


def test_a_variant_that_overfitted_is_judged_by_its_last_loss_and_says_so(sweep, report):
    sweep("base")
    sweep("idea", (1, 1, 1), {"optim.lr": 1})
    found, text = report(BASE)
    assert found["optim.lr=1"]["difference"] == pytest.approx(1)
    assert "It ended clearly above its best" in text and "The baseline ended" not in text


def test_seeds_that_were_given_a_time_share_a_row_whatever_their_steps(sweep, capstan, tmp_path):
    sweep("a", (0,), {"minutes": 1}, step=20)
    sweep("a", (0,), {"minutes": 1}, first_seed=1, step=22)
    (row,) = json.loads(capstan("report", f"runs={tmp_path}", "format=json").out)
    assert (row["seeds"], row["step"]) == ([0, 1], 21)


def test_costs_and_what_a_gain_is_worth(sweep, report):
    sweep("base")
    sweep("long", [-0.1 * math.log(2)] * 3, {"total_tokens": 2000})
    costs = {"perf/train_seconds": 12.5, "perf/peak_memory_mib": 75, "parameters": 110}
    sweep("idea", [-0.1 * math.log(1.5)] * 3, {"model.mixer": {"_target_": "mine.Conv"}}, **costs)
    found, text = report('baseline="model.mixer=attention"')
    idea = found["model.mixer._target_=mine.Conv"]
    ratios = {"step_time": 1.25, "memory": 1.5, "parameters": 1.1, "tokens": 1, "training_time": 1.25}
    assert idea["ratios"] == pytest.approx(ratios) and idea["worth_in_time"] == pytest.approx(1.5 / 1.25)
    assert "1.25x the time a step, 1.50x the memory, 1.10x the parameters" in text and "1.20x as long" in text
    assert found["total_tokens=2000"]["worth_in_time"] is None
    assert "unequal: it had 2.00x the tokens and 2.00x the training time" in text


def test_a_short_runs_speed_in_the_table_agrees_with_its_time_a_step(sweep, report, capstan, tmp_path):
    sweep("base", (0,), **{"perf/tokens_per_s": 90})
    sweep("idea", (0.1,), {"optim.lr": 1}, **{"perf/tokens_per_s": 90, "perf/train_seconds": 12.5})
    base, idea = json.loads(capstan("report", f"runs={tmp_path}", "format=json").out)
    ratios = report(BASE)[0]["optim.lr=1"]["ratios"]
    assert base["tokens/s"] / idea["tokens/s"] == ratios["step_time"] == 1.25


@pytest.mark.parametrize(
    "edit",
    [{"training_fingerprint": [2.0]}, {"training_source": {"losses/": "new"}}, {"edited_at_steps": [10]}],
    ids=lambda edit: next(iter(edit)),
)
def test_an_edit_to_training_gets_a_row_of_its_own(sweep, tmp_path, edit):
    code = {"commit": "a" * 40, "fingerprint": [1.0], "training_fingerprint": [1.0], "training_source": {"losses/": ""}}
    sweep("base", (0,), code=code)
    sweep("same", (0,), first_seed=1, code=code | {"commit": "b" * 40, "training_fingerprint": [1.000001]})
    sweep("edited", (0,), first_seed=2, code=code | edit)
    assert seeds_by_row(tmp_path) == [["base/0", "same/1"], ["edited/2"]]


def test_two_runs_of_one_seed_never_share_a_row(sweep, report, tmp_path):
    """As with runs that recorded no more than their commit and the model's fingerprint."""
    sweep("a", (0, 0))
    sweep("again", (0, 0, 0))
    sweep("edited", (0.1, 0.101, 0.102), code={"commit": "a" * 40, "dirty": True, "fingerprint": [1.0]})
    sweep("killed", (0,), status="running")
    assert [len(row) for row in seeds_by_row(tmp_path)] == [2, 3, 3, 1]
    found, text = report("baseline=again")
    verdicts = {entry["runs"][0]: entry["verdict"] for entry in found.values()}
    assert verdicts == {"a/0": "unclear", "edited/0": "worse", "killed/0": None} and "the same seed" in text


def test_a_baseline_that_is_not_one_variant_is_refused(sweep, refused, report, tmp_path):
    sweep("a")
    sweep("b", settings={"optim.lr": 0.01})
    sweep("c", settings={"optim.lr": 0.01, "model.mixer": ["delta", "attention"]})
    (tmp_path / "empty").mkdir()
    expected = {
        "model.mixer=attention": "differ in optim.lr",
        "optim.lr=5": "optim.lr=0.003",
        "optim.lr=1,2": "several values",
        "optim.lr=[1": "cannot be read",
        "nowhere": "neither a folder nor a setting",
        "empty": "none of the runs",
    }
    for baseline, words in expected.items():
        assert words in refused("report", f"runs={tmp_path}", f"baseline={baseline}")
    assert "runs b/0" in report("baseline=model.mixer=attention,optim.lr=1e-2")[1]
    assert "runs c/0" in report("baseline=model.mixer=[delta,attention] optim.lr=1e-2")[1]


def test_the_plot_follows_the_difference_where_both_have_trained(sweep, tmp_path):
    sweep("base", (0, 0))
    sweep("idea", (0.1, 0.2), {"total_tokens": 1500})
    base, idea = group_variants(find_runs(tmp_path))
    pairs = list(zip(idea, base, strict=True))
    steps, differences = differences_along(pairs, "step", "val/bits_per_byte")
    assert steps.tolist() == [10, 20] and differences == pytest.approx(np.array([[0, 0.1], [0, 0.2]]))
    assert differences_along(pairs, "tokens", "val/loss")[0].tolist() == [750, 1000]


def test_a_damaged_line_is_skipped_and_its_file_is_named(sweep, capstan, tmp_path):
    sweep("a", (0,))
    log = tmp_path / "a" / "0" / "metrics.jsonl"
    first, last = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(first + last[:30] + last + b"\0\xff\n[1]\n" + last)
    out, err = capstan("report", f"runs={tmp_path}", "format=json")
    assert json.loads(out)[0]["best_step"] == 20
    assert f"skipped 3 damaged line(s) of {log}. The first is line 2." in err


def test_only_the_columns_in_use_are_kept(sweep, tmp_path):
    sweep("a", (0,))
    row = {"step": 1, "train/loss": 1.5} | {f"health/{number}": number / 7 for number in range(20)}
    (tmp_path / "a" / "0" / "metrics.jsonl").write_text(f"{json.dumps(row)}\n" * 5000)
    tracemalloc.start()
    (run,) = find_runs(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 200 and len(run.curve("step", "train/loss")[0]) == 5000
    assert run.rows[-1] == row


def test_a_legend_takes_any_letters_without_a_warning_for_each(sweep, tmp_path):
    sweep("a", (0,))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plot_curves([find_runs(tmp_path)], ["data.path=日本語 한국어 ⌚"], "step", tmp_path / "report.png")


@pytest.mark.slow
def test_on_smoke_a_low_rate_is_worse_and_another_micro_batch_is_no_difference(report, tmp_path):
    base = {"experiment": "smoke", "logger": "none", "cache_dir": tmp_path / "cache"}
    runner = Runner(base, tmp_path)
    for seed in range(3):
        for name, setting in (("base", "optim.lr=3e-3"), ("low", "optim.lr=3e-4"), ("split", "data.batch_size=4")):
            runner.train(
                f"{name}/{seed}", setting, f"seed={seed}", "~callbacks.samples", "callbacks.local_metrics.plot=false"
            )
    found, text = report("baseline=base/0")
    print(text)
    assert found["optim.lr=0.0003"]["verdict"] == "worse"
    assert found["data.batch_size=4"]["verdict"] == "unclear" and "too little to matter" in text
