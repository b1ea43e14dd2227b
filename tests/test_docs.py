"""The manual is held to the product: its commands run, its examples work, and its reference is the configs."""

import json
import re
import shlex
import sys

import pytest
from omegaconf import OmegaConf

from capstan.__main__ import main
from capstan.config import RECIPE, compose, flatten, resolve
from tests.runs.harness import Process
from train import train

PAGES = [RECIPE / "README.md", *sorted((RECIPE / "docs").glob("*.md"))]
REFERENCE = (RECIPE / "docs" / "config.md").read_text()
ON_A_CPU = {"experiment=small": "experiment=smoke", "total_tokens=2e8": "total_tokens=2048"}


def code(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (RECIPE / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(code(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("python ")]


def test_the_commands_of_the_readme_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "my_texts").mkdir()
    for number in range(20):
        (tmp_path / "my_texts" / f"{number}.txt").write_text(f"Call me number {number}. " * 30)
    for words in commands("README.md"):
        program, *arguments = (ON_A_CPU.get(word, word) for word in words)
        if program == "-m":
            main(arguments[1:])
        elif arguments[0] == "-m":
            Process(
                [sys.executable, RECIPE / program, *arguments, "logger=none"], tmp_path / "log", {}, tmp_path
            ).finish()
        else:
            train(compose([*arguments, "logger=none"]))
    out, err = capsys.readouterr()
    assert "has done its 4 steps" in err and '"bits_per_byte"' in out and "\nCall me" in out
    assert out.count("| finished") == 2 and (tmp_path / "my-model" / "model.safetensors").is_file()


def test_the_examples_of_the_architecture_page_work(tmp_path, monkeypatch):
    library, score_mod = code("docs/architecture.md", "python")
    names = {}
    exec(library, names)
    assert all(weight.grad.any() for weight in names["decoder"].parameters())

    (tmp_path / "my_mods.py").write_text(score_mod)
    monkeypatch.syspath_prepend(tmp_path)
    ((_, override),) = commands("docs/architecture.md")
    train(compose(["experiment=smoke", "logger=none", f"run_dir={tmp_path}/run", f"cache_dir={tmp_path}", override]))
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["parameters"] == 32928 + 2 * 2 and summary["val/loss"] < 4  # two layers of two heads


def test_the_reference_lists_every_key_with_its_default():
    defaults = flatten(OmegaConf.to_container(compose(["~experiment"])))
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| `([^`]+)` \|", REFERENCE)
    listed = flatten(OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={value}" for key, value in rows])))
    assert listed == {key: value for key, value in defaults.items() if not key.endswith("_target_")}


def test_the_reference_lists_every_choice_and_each_composes():
    groups = dict(re.findall(r"(?m)^\| `(\+?\w+)=` \| (.*) \|$", REFERENCE))
    for folder in (RECIPE / "configs").iterdir():
        choices = {path.stem for path in folder.glob("*.yaml")}
        if choices - {"default"}:
            group = folder.name if folder.name in groups else f"+{folder.name}"
            assert set(re.findall(r"`(\w+)`", groups[group])) == choices
            assert all(resolve(compose([f"{group}={choice}"])) for choice in choices)


def test_the_llama_ablation_is_the_llama_experiment():
    assert compose(["experiment=small", "+ablation=llama"]) == compose(["experiment=llama"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
