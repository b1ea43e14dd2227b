"""The manual is held to the product: its commands run, its examples work, and its reference is the configs."""

import json
import re
import shlex
import sys

import pytest
from omegaconf import OmegaConf

from capstan.__main__ import main
from capstan.config import RECIPE, compose, flatten, resolve
from model import Decoder, DecoderConfig
from model.checks.soundness import doubts
from tests.runs.harness import Process
from train import train

PAGES = [RECIPE / "README.md", *sorted((RECIPE / "docs").glob("*.md"))]
REFERENCE = (RECIPE / "docs" / "config.md").read_text()
SHORTER = {"minutes=2": "total_tokens=2048", "total_tokens=5e5": "total_tokens=2048", "seed=0,1,2": "seed=0,1"}


def code(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (RECIPE / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(code(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("python ")]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Run a page's commands, shortened, in a folder that has `my_texts/`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_texts").mkdir()
    for number in range(40):
        lines = (f"Call me number {number * line}, of the ship {line}.\n" for line in range(30))
        (tmp_path / "my_texts" / f"{number}.txt").write_text("".join(lines))

    def run(listed):
        for words in listed:
            program, *arguments = (SHORTER.get(word, word) for word in words)
            if "experiment=auto" in arguments and "total_tokens=2048" not in arguments:
                arguments.append("total_tokens=2048")
            if program == "-m":
                main(arguments[1:])
            elif arguments[0] == "-m":
                command = [sys.executable, RECIPE / program, *arguments, "logger=none", "callbacks.samples=null"]
                Process(command, tmp_path / "log", {"PYTHONPATH": str(tmp_path)}, tmp_path).finish()
            else:
                train(compose([*arguments, "logger=none"]))

    return run


def verdicts(folder):
    return [(each["seeds"], each["verdict"]) for each in json.loads((folder / "comparison.json").read_text())]


def test_the_commands_of_the_readme_run(follow, tmp_path, capsys):
    follow(commands("README.md")[:-2])
    out, err = capsys.readouterr()
    assert "This run has done its" in err and '"bits_per_byte"' in out and "\nCall me" in out
    assert (tmp_path / "my-model" / "model.safetensors").is_file()


@pytest.mark.slow  # the tutorial has the same two commands
def test_the_comparison_of_the_readme_runs(follow, tmp_path):
    follow(commands("README.md")[-2:])
    assert verdicts(tmp_path / "outputs" / "idea") in ([(2, each)] for each in ("better", "worse", "unclear"))


def test_the_tutorial_ends_with_a_verdict_on_its_layer(follow, tmp_path, capsys):
    (layer,) = code("docs/tutorial.md", "python")
    (tmp_path / "my_layers.py").write_text(layer)
    follow(commands("docs/tutorial.md"))
    assert verdicts(tmp_path / "outputs" / "idea") in ([(2, each)] for each in ("better", "worse", "unclear"))
    assert "my_layers.ShortConv" in capsys.readouterr().out

    (tmp_path / "leaky.py").write_text(layer.replace(" * in_document", ""))
    assert "later tokens" in doubts(Decoder(DecoderConfig(9, 1, 16, 1, mixer={"_target_": "leaky.ShortConv"})))


def test_the_example_of_the_layers_page_works(follow, tmp_path, capsys):
    (tmp_path / "sparse.py").write_text(code("docs/layers.md", "python")[0])
    follow(commands("docs/layers.md")[1:])
    summary = json.loads((tmp_path / "outputs" / "sparse" / "summary.json").read_text())
    assert summary["train/sparsity"] > 0 and 0 < summary["train/active"] < 1
    assert "\nThe" in capsys.readouterr().out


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
