import csv
import json
import re
import shutil

import pytest
from omegaconf import OmegaConf

from capstan.config import escape


@pytest.fixture
def add(run, tmp_path):
    """Copy the real run's files under `tmp_path`, with other settings and another outcome."""

    def copy(name, settings=(), **outcome):
        folder, config = tmp_path / name, OmegaConf.load(run.path / "config.yaml")
        for key, value in {"run_dir": str(folder), "logger.name": name, **dict(settings)}.items():
            OmegaConf.update(config, key, escape(value))
        folder.mkdir(parents=True)
        OmegaConf.save(config, folder / "config.yaml")
        summary = run.summary | {key.replace("val_", "val/"): value for key, value in outcome.items()}
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "metrics.jsonl").write_bytes((run.path / "metrics.jsonl").read_bytes())
        return folder

    return copy


def table(text):
    header, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in text.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_seeds_share_a_row_and_only_differing_settings_get_a_column(add, capstan, run, tmp_path):
    for job, (rate, seed, loss) in enumerate([(0.1, 0, 3.0), (0.1, 1, 3.2), (0.2, 0, 2.0), (0.2, 1, 2.0)], 8):
        add(f"sweep/{job}", {"optim.lr": rate, "seed": seed}, val_loss=loss)
    out, err = capstan("report", f"runs={tmp_path}")
    best, other = table(out)
    assert list(best)[:2] == ["optim.lr", "seeds"] and "Warning" not in err
    assert (best["optim.lr"], best["seeds"], best["runs"]) == ("0.2", "0, 1", "sweep/10, sweep/11")
    assert (best["val/loss"], other["val/loss"]) == ("2.0000 +- 0.0000", "3.1000 +- 0.1414")
    assert best["tokens/s"] == f"{run.summary['perf/mean_tokens_per_s']:,.0f} +- 0"
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_runs_that_cannot_be_compared_are_not_averaged(add, capstan, tmp_path):
    add("a", val_loss=1.0)
    add("b", {"seed": 1}, val_loss=2.0, valid_data="other")
    add("c", {"seed": 2}, val_loss=None, status="failed", step=7)
    out, err = capstan("report", f"runs={tmp_path}", "x=seconds")
    shown = [(row["val/loss"], row["validation set"], row["status"]) for row in table(out)]
    assert shown == [("1.0000", "1", "finished"), ("2.0000", "2", "finished"), ("nan", "1", "failed")]
    assert "2 different validation sets" in err


def test_a_killed_run_is_read_from_its_rows_and_a_broken_one_is_named(add, capstan, run, tmp_path):
    killed = add("killed")
    (killed / "summary.json").unlink()
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "train/lo')
    (add("broken") / "config.yaml").write_text("a: [")
    out, err = capstan("report", f"runs={tmp_path}")
    [row] = table(out)
    assert (row["step"], row["status"], row["val/loss"]) == ("20", "running", f"{run.summary['val/loss']:.4f}")
    assert f"left out {tmp_path / 'broken'}" in err


def test_settings_stay_text(add, capstan, tmp_path):
    paths = [r"$\frac{$ [bold] \${oc.env:HOME}", "a|b\nc"]
    for number, path in enumerate(paths):
        add(f"_{number}", {"data.path": path})
    assert [row["data.path"] for row in table(capstan("report", f"runs={tmp_path}").out)] == [paths[0], r"a\|b\nc"]


def test_a_folder_without_runs_is_refused(refused, tmp_path):
    for folder in (tmp_path, tmp_path / "nowhere"):
        assert "no run" in refused("report", f"runs={folder}")


def test_csv_and_json_hold_the_table_as_numbers(add, capstan, run, tmp_path):
    add("a", {"data.path": "=1+1"}, val_loss=3.0)
    add("b", {"data.path": "=1+1", "seed": 1}, val_loss=3.2)
    add("c", {"data.path": 'x,"y"'}, val_loss=None)
    both, diverged = json.loads(capstan("report", f"runs={tmp_path}", "format=json").out)
    assert (both["val/loss"], both["val/loss_std"]) == pytest.approx((3.1, 0.02**0.5))
    assert (both["parameters"], both["flops"]) == (run.summary["parameters"], run.summary["flops"])
    assert (both["data.path"], both["seeds"], diverged["val/loss"]) == ("=1+1", [0, 1], None)
    lines = list(csv.DictReader(capstan("report", f"runs={tmp_path}", "format=csv", "x=flops").out.splitlines()))
    assert list(lines[0]) == list(both) and float(lines[0]["flops"]) == both["flops"]
    assert [(line["data.path"], line["val/loss"]) for line in lines] == [("'=1+1", "3.1"), ('x,"y"', "")]


def test_runs_of_other_code_are_not_seeds_of_one_model(add, capstan, run, tmp_path):
    code = run.summary["code"]
    add("a", val_loss=1.0)
    add("b", {"seed": 1}, val_loss=1.0, code=code | {"commit": "f" * 40, "fingerprint": moved(code, 1e-6)})
    add("c", {"seed": 2}, val_loss=2.0, code=code | {"fingerprint": moved(code, 0.01)})
    add("d", {"seed": 3}, val_loss=3.0, code={})
    out, err = capstan("report", f"runs={tmp_path}")
    assert [row["seeds"] for row in table(out)] == ["0, 1", "2", "3"] and "not the same code" in err
    assert len({row["code"] for row in table(out)}) == 3


def moved(code, by):
    return [number + by for number in code["fingerprint"]]


def test_what_eval_finds_is_kept_and_shown(capstan, run, jsonl, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "runs" / "a", ignore=shutil.ignore_patterns("evals.jsonl", "wandb"))
    text = jsonl("poems.jsonl", [{"body": "Ship 1 sails"}])
    result = json.loads(capstan("eval", f"checkpoint={folder}/checkpoints/last.ckpt", f"data.path={text}").out)
    assert json.loads((folder / "evals.jsonl").read_text()).items() >= result.items()
    (row,) = json.loads(capstan("report", f"runs={folder}", "format=json").out)
    assert row["eval/poems/bits_per_byte"] == result["bits_per_byte"]
    (folder / "summary.json").write_text(json.dumps(run.summary | {"val/loss": 1.0}))  # as after training it again
    assert "eval/" not in capstan("report", f"runs={folder}").out
