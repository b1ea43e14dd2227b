import json
import re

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
