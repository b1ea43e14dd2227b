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
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import capstan
from capstan.config import RECIPE

pytest.importorskip("build")
pytest.importorskip("hatchling")

FOLDERS = ("callbacks", "capstan", "configs", "data", "losses", "model")
FILES = ("train.py", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
EXPERIMENTS = sorted(path.stem for path in (RECIPE / "configs" / "experiment").glob("*.yaml"))
# One process for all of this, as each start takes seconds. Like `python -m`, `-c` puts the working folder on sys.path.
USE_IT = """
import contextlib, sys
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
with contextlib.redirect_stderr(sys.stdout):
    for command in ("eval tasks=hellaswag", "export format=gguf out=a.gguf", "chat"):
        with contextlib.suppress(SystemExit):
            main([*command.split(), "checkpoint=runs/a"])
"""
# Imports inside functions too, which only some inputs reach.
MISSING_PACKAGES = """
import ast, importlib.util, pathlib, capstan
names = set()
for file in pathlib.Path(capstan.__file__).parent.rglob("*.py"):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
print(*{name.partition(".")[0] for name in names if not importlib.util.find_spec(name.partition(".")[0])})
"""
# On PYTHONPATH, under the recipe's own names. There is no losses.py, so that name is Capstan's.
OWN_MODULES = {
    "model.py": "MARK = 'my model'",
    "data/texts.py": "MARK = 'my data'",
    "callbacks.py": """
import lightning, model
from data import texts
from losses import LinearCrossEntropy

class Mine(lightning.Callback):
    def on_train_end(self, trainer, module):
        print(model.MARK, texts.MARK, type(module.loss) is LinearCrossEntropy)
""",
}
AS_A_LIBRARY = """
import re, sys, capstan.trained
for example in re.findall(r"(?s)```python\\n(.*?)```", sys.argv[1].replace("outputs/mine", "runs/a")):
    exec(example)
assert all(getattr(capstan, name) for name in capstan.__all__)
assert load is capstan.trained.load and type(trained.decoder) is Decoder and decoder.head_weight.grad.any()
assert not {"model", "data", "losses", "callbacks"} & sys.modules.keys()
try:
    import model
except SystemExit as mine:
    print(mine)

from capstan.config import use_recipe
use_recipe()
import model.gradient_guard, callbacks.checkpoint_io, capstan.run.checkpoint_io
from model.attention.score_mods import LearnedAlibi
assert model.Decoder is Decoder and type(trained.decoder.blocks[0].attention.score_mod) is LearnedAlibi
assert model.gradient_guard.GradientGuard and callbacks.checkpoint_io is capstan.run.checkpoint_io
"""


def call(*command, cwd=None, **variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment | variables, **options)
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
    """Install into a new environment, with links to only the packages that pip would bring. Gives its programs."""
    venv.create(folder, symlinks=True)
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    tools = os.pathsep.join(site.getsitepackages())
    call(folder / "bin" / "python", "-m", "pip", "install", *offline, *what, cwd=folder, PYTHONPATH=tools)

    packages = next(folder.glob("lib/*/site-packages"))
    (installed,) = distributions(path=[str(packages)])
    for needed in dependencies(installed):
        for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(needed.locate_file(name))
    return folder / "bin"


def dependencies(package):
    """This environment's copies of all that `package` needs without extras, however indirectly."""
    found, waiting = {}, [(package, "")]
    while waiting:
        package, extra = waiting.pop()
        for requirement in map(Requirement, package.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            for key in {(requirement.name, each) for each in ("", *requirement.extras)} - found.keys():
                found[key] = distribution(requirement.name)
                waiting.append((found[key], key[1]))
    return found.values()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    (folder / "data").mkdir(parents=True)
    for name in ("model.py", "train.py", "losses.py", "callbacks.py", "data/__init__.py"):
        (folder / name).write_text("raise SystemExit('imported from the working folder')")
    (folder / "data" / "mine.txt").write_text("A line of my own text.\n" * 200)
    return folder


def train(programs, project, *overrides, run="a", **variables):
    """Gives what it printed, and its summary."""
    settings = "trainer.max_steps=2", "logger=none", f"run_dir=runs/{run}"
    out = call(programs / "capstan", "train", *overrides, *settings, cwd=project, **variables)
    return out, json.loads((project / "runs" / run / "summary.json").read_text())


def use_every_command(programs, project):
    """Each works, or names the extra that it needs."""
    page, mine = (RECIPE / "docs" / "api.md").read_text(), project / "my_configs" / "experiment" / "mine.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1].replace("tiny", "smoke"))
    own = project.with_name("own modules")
    for name, text in OWN_MODULES.items():
        (own / name).parent.mkdir(exist_ok=True)
        (own / name).write_text(text)

    settings = "--config-dir", "my_configs", "experiment=mine", "data.path=data"
    learned = "+model.attention.score_mod._target_=model.attention.score_mods.LearnedAlibi"
    out, summary = train(
        programs, project, *settings, learned, "+callbacks.mine._target_=callbacks.Mine", PYTHONPATH=str(own)
    )
    assert "my model my data True" in out
    assert summary["status"] == "finished" and "health/max_score/layer_2" in summary
    assert summary["code"]["commit"] is None

    assert "imported from the working folder" in call(programs / "python", "-c", AS_A_LIBRARY, page, cwd=project)
    out = call(programs / "python", "-c", USE_IT, *EXPERIMENTS, cwd=project)
    assert all(result in out for result in ('"sha256"', '"bits_per_byte"', "Installed", "| finished"))
    assert (project / "exported" / "modeling_capstan.py").is_file()
    assert "`eval` extra" in out and "`gguf` extra" in out and "chat template" in out

    for choice, extra in (("+search=optuna", "optuna"), ("+launcher=slurm", "submitit")):
        with pytest.raises(AssertionError, match=f"^Error: .*`{extra}` extra"):
            call(programs / "capstan", "train", "-m", choice, cwd=project)
    with pytest.raises(AssertionError, match=r"^Error: .*`tensorboard` extra"):
        call(programs / "capstan", "train", "logger=tensorboard", cwd=project)
    missing = set(call(programs / "python", "-P", "-c", MISSING_PACKAGES).split())
    only_for_linux = set() if sys.platform == "linux" else {"fla", "triton"}
    assert missing - only_for_linux == {"gguf", "lm_eval", "hatchling"}  # the last only builds the wheel


def test_the_manual_lists_every_name_of_the_library():
    page = (RECIPE / "docs" / "api.md").read_text()
    assert [name for name in capstan.__all__ if f"`{name}`" not in page] == []


def test_the_wheel_claims_one_name_and_holds_the_whole_recipe(source, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [path.relative_to(source) for folder in FOLDERS for path in (source / folder).rglob("*") if path.is_file()]
    assert names == {
        str(file if file.parts[0] == "capstan" else "capstan/_recipe" / file) for file in [*files, Path("train.py")]
    }


def test_every_command_and_experiment_works_from_the_wheel(wheel, project, tmp_path):
    use_every_command(install(tmp_path / "environment", wheel), project)


def test_from_git_pip_installs_the_same_files(source, wheel, tmp_path):
    install(tmp_path / "environment", f"git+{source.as_uri()}")
    packages = next(tmp_path.glob("environment/lib/*/site-packages"))
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            assert name.endswith("/RECORD") or (packages / name).read_bytes() == archive.read(name), name


@pytest.mark.slow
def test_every_command_works_from_git_and_it_trains_on_the_built_in_corpus(source, project, tmp_path):
    programs = install(tmp_path / "environment", f"git+{source.as_uri()}")
    use_every_command(programs, project)
    assert train(programs, project, "experiment=smoke", run="b")[1]["step"] == 2


def test_an_editable_install_runs_the_checkout(source, project, tmp_path):
    programs = install(tmp_path / "environment", "--editable", source)
    where = call(programs / "python", "-c", "from capstan.config import RECIPE; print(RECIPE)", cwd=project)
    assert where == f"{source.resolve()}\n"
    assert "experiment" in call(programs / "capstan", "train", "--help", cwd=project)
    with pytest.raises(AssertionError, match=r"model\.py hides the model/ of Capstan's checkout"):
        call(programs / "python", "-c", "from capstan import Decoder", cwd=project)
