"""Capstan installed as users get it, and run from a folder whose own files share the recipe's names."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from capstan.config import RECIPE

pytest.importorskip("build")
pytest.importorskip("hatchling")

FOLDERS = ("callbacks", "capstan", "configs", "data", "losses", "model")
FILES = ("train.py", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
EXPERIMENTS = sorted(path.stem for path in (RECIPE / "configs" / "experiment").glob("*.yaml"))
# One process for all of this, as each start takes seconds. Like `python -m`, `-c` puts the working folder on sys.path.
USE_IT = """
import sys
from capstan.__main__ import main
from capstan.config import RECIPE, compose, resolve

assert RECIPE.is_relative_to(sys.prefix), RECIPE
for experiment in sys.argv[1:]:
    assert resolve(compose([f"experiment={experiment}"]))["model"]["layers"]
main(["prepare", "data.path=data"])
main(["eval", "checkpoint=runs/a", "data.path=data"])
main(["generate", "checkpoint=runs/a", "prompt=Installed"])
main(["export", "checkpoint=runs/a", "out=exported"])
main(["report", "runs=runs"])
"""
AS_A_LIBRARY = """
import re, sys, capstan
for example in re.findall(r"(?s)```python\\n(.*?)```", sys.argv[1].replace("outputs/mine", "runs/a")):
    exec(example)
assert all(f"`{name}`" in sys.argv[1] and getattr(capstan, name) for name in capstan.__all__)
assert load is capstan.trained.load and type(trained.decoder) is Decoder and decoder.head_weight.grad.any()
assert not {"model", "data", "losses", "callbacks"} & sys.modules.keys()
try:
    import model
except SystemExit as mine:
    print(mine)

from capstan.config import use_recipe
use_recipe()
import model.gradient_guard, callbacks.checkpoint_io
from model.attention.score_mods import LearnedAlibi
assert model.Decoder is Decoder and type(trained.decoder.blocks[0].attention.score_mod) is LearnedAlibi
assert model.gradient_guard.GradientGuard and callbacks.checkpoint_io is capstan.run.checkpoint_io
"""


def call(*command, cwd=None):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    root = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(RECIPE / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in FILES:
        shutil.copy(RECIPE / file, root)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], [*settings, "commit", "--no-verify", "-m", "Copy"]):
        call("git", *arguments, cwd=root)
    return root


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", out, source)  # by way of the sdist
    return next(out.glob("*.whl"))


def install(folder, *what):
    """Install into a new environment that borrows this one's dependencies. Gives its folder of programs."""
    venv.create(folder, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    call(folder / "bin" / "python", "-m", "pip", "install", *offline, *what, cwd=folder)
    return folder / "bin"


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    (folder / "data").mkdir(parents=True)
    for name in ("model.py", "train.py", "losses.py", "callbacks.py", "data/__init__.py"):
        (folder / name).write_text("raise SystemExit('imported from the working folder')")
    (folder / "data" / "mine.txt").write_text("A line of my own text.\n" * 200)
    return folder


def train(programs, project, *overrides, experiment=("experiment=smoke",)):
    settings = (*experiment, "trainer.max_steps=2", "logger=none", "run_dir=runs/a")
    call(programs / "capstan", "train", *settings, *overrides, cwd=project)
    return json.loads((project / "runs" / "a" / "summary.json").read_text())


def test_the_wheel_claims_one_name_and_holds_the_whole_recipe(source, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [path.relative_to(source) for folder in FOLDERS for path in (source / folder).rglob("*") if path.is_file()]
    assert names == {
        str(file if file.parts[0] == "capstan" else "capstan/_recipe" / file) for file in [*files, Path("train.py")]
    }


def test_every_command_and_experiment_works_from_the_wheel(wheel, project, tmp_path):
    programs = install(tmp_path / "environment", wheel)
    page, mine = (RECIPE / "docs" / "api.md").read_text(), project / "my_configs" / "experiment" / "mine.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1].replace("tiny", "smoke"))
    learned = "+model.attention.score_mod._target_=model.attention.score_mods.LearnedAlibi"
    summary = train(
        programs, project, "data.path=data", learned, experiment=("--config-dir", "my_configs", "experiment=mine")
    )
    assert summary["status"] == "finished" and "health/max_score/layer_2" in summary
    assert summary["code"]["commit"] is None
    assert "imported from the working folder" in call(programs / "python", "-c", AS_A_LIBRARY, page, cwd=project)
    out = call(programs / "python", "-c", USE_IT, *EXPERIMENTS, cwd=project)
    assert all(result in out for result in ('"sha256"', '"bits_per_byte"', "Installed", "| finished"))
    assert (project / "exported" / "modeling_capstan.py").is_file()


def test_it_trains_on_the_built_in_corpus_when_installed_from_git(source, project, tmp_path):
    assert train(install(tmp_path / "environment", f"git+{source.as_uri()}"), project)["step"] == 2


def test_an_editable_install_runs_the_checkout(source, project, tmp_path):
    programs = install(tmp_path / "environment", "--editable", source)
    where = call(programs / "python", "-c", "from capstan.config import RECIPE; print(RECIPE)", cwd=project)
    assert where == f"{source.resolve()}\n"
    assert "experiment" in call(programs / "capstan", "train", "--help", cwd=project)
    with pytest.raises(AssertionError, match=r"model\.py hides the model/ of Capstan's checkout"):
        call(programs / "python", "-c", "from capstan import Decoder", cwd=project)
