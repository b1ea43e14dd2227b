"""The changes of docs/changing.md, each made on a copy of the source, and what becomes of older checkpoints there."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from capstan.config import RECIPE
from tests.runs.harness import Process

PAGE = (RECIPE / "docs" / "changing.md").read_text()
SITU_GLU = "    return (cap(gate, gate_cap) * torch.sigmoid(gate) * cap(up, up_cap)).to(gate_up.dtype)"
EDITS = {
    "situ_glu": ("model/mlp/layer.py", SITU_GLU, "    return (gate.relu().square() * up).to(gate_up.dtype)"),
    "prefix": ("model/attention/mask.py", "(j <= i)\n", "((j <= i) | (j - document_starts(ids)[:, None] < 8))\n"),
}
# Trains, then prints the loss of one text by each way that there is to compute it.
EVERY_WAY = """
import contextlib, io, json, sys
import torch, transformers
from capstan.__main__ import main
from capstan.config import compose
from capstan.inference.trained import load
from model.checks.flops import training_flops
from model.generation.generator import Sampling, generate
from model.checks.probe import probe
from train import train

def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([arguments[0], "checkpoint=run", *arguments[1:]])
    return out.getvalue()

found = {"validation": train(compose([*sys.argv[1:], "run_dir=run"]))}
found["eval"] = json.loads(command("eval", "data.path=valid.txt"))["loss"]
trained, text = load("run"), open("valid.txt").read()
tokens = torch.tensor([trained.begin(text) + [256]])
logits = trained.decoder.logits(trained.decoder(tokens[:, :-1]))
found["plain"] = torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]).item()
command("export", "out=export")
theirs = transformers.AutoModelForCausalLM.from_pretrained("export", trust_remote_code=True)
found["export"] = theirs(tokens, labels=tokens).loss.item()

health = probe(trained.decoder, tokens[:, :-1], torch.ones_like(tokens[:, :-1]))["log_partition"]
torch.testing.assert_close(health, logits.logsumexp(-1).mean())
uncached = generate(trained.decoder, [trained.begin(text)], 256, Sampling(12), cached=False)[0]
assert theirs.generate(tokens[:, :-1], max_new_tokens=12)[0, -12:].tolist() == uncached
written = command("generate", f"prompt={text}", "max_new_tokens=12", "temperature=0")
assert written == text + trained.tokenizer.decode(uncached) + "\\n"
print(json.dumps(found | {"flops": training_flops(trained.decoder.config, torch.ones(1, 64))}))
"""
AFTER_AN_EDIT = """
import contextlib, io, json, sys
from capstan.__main__ import main
from capstan.config import compose
from capstan.refusal import refusals
from train import train

def attempt(name, *arguments):
    with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.suppress(SystemExit), refusals():
        train(compose([*sys.argv[1:], *arguments])) if name == "train" else main([name, "checkpoint=run", *arguments])
    return err.getvalue()

uses = [
    ("generate", "prompt=a"), ("eval", "data.path=valid.txt"), ("export", "out=again"),
    ("train", "init_from=run", "run_dir=new"), ("train", "resume=run", "trainer.max_steps=9"),
]
print(json.dumps([[attempt(*use), attempt(*use, "allow_code_change=true")] for use in uses]))
"""
SETTINGS = (
    *("experiment=smoke", "logger=none", "cache_dir=cache", "trainer.max_steps=8"),
    *("data.path=train.txt", "data.valid_path=valid.txt", "data.text_unit=line"),
)


class Checkout:
    def __init__(self, root):
        self.root = root
        for name in ("callbacks", "capstan", "configs", "data", "losses", "model"):
            shutil.copytree(RECIPE / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("train.py", ".gitignore"):
            shutil.copy(RECIPE / name, root)
        (root / "train.txt").write_text("".join(f"Ship {n} sails on day {n % 7}, as it must.\n" for n in range(99)))
        (root / "valid.txt").write_text("Ship 100 sails on day 2, as it")
        for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "Copy"]):
            self.git(*arguments)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
        return subprocess.check_output(command, cwd=self.root, env=environment, text=True, stderr=subprocess.DEVNULL)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert text.count(old) == 1, old
        (self.root / name).write_text(text.replace(old, new))

    def follow(self, heading):
        """Do as that section of the page says. Gives the overrides of its command."""
        section = re.search(rf"(?s)## {heading}\n(.*?)\n## ", PAGE)[1]
        for name, lines in re.findall(r"(?m)^--- (\S+)\n((?:(?!--- )[-+ ].*\n)+)", section):
            sides = ("".join(line[1:] for line in lines.splitlines(True) if line[0] != other) for other in "+-")
            self.edit(name, *sides)
        for name, text in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", section):
            (self.root / name).write_text(text)
        return shlex.split(re.search(r"```sh\npython train.py(.*)", section)[1])

    def run(self, program, *overrides):
        (self.root / "outputs").mkdir(exist_ok=True)
        (self.root / "outputs" / "program.py").write_text(program)
        own = {
            "PYTHONPATH": str(self.root),
            "HF_MODULES_CACHE": str(self.root / "cache"),
            "XDG_CACHE_HOME": str(self.root / "cache"),
        }
        command = [sys.executable, "-m", "outputs.program", *SETTINGS, *overrides]
        return json.loads(Process(command, self.root / "log", own, self.root).finish().splitlines()[-1])

    def summary(self):
        return json.loads((self.root / "run" / "summary.json").read_text())


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("unchanged"))
    checkout.found = checkout.run(EVERY_WAY)
    return checkout


@pytest.mark.parametrize(
    "heading",
    [
        "A gate on attention's output",
        "A new mask",
        *(pytest.param(edit, marks=pytest.mark.slow) for edit in ("A new activation", "A new optimizer", *EDITS)),
    ],
)
def test_a_change_in_one_file_reaches_everything(heading, tmp_path, unchanged):
    checkout, overrides = Checkout(tmp_path), []
    if heading in EDITS:
        checkout.edit(*EDITS[heading])
    else:
        overrides = checkout.follow(heading)
    (changed,) = (line[3:] for line in checkout.git("status", "--porcelain").splitlines())
    found = checkout.run(EVERY_WAY, *overrides)
    for way in ("validation", "eval", "export"):
        assert found[way] == pytest.approx(found["plain"], abs=1e-4), way
    assert abs(found["plain"] - unchanged.found["plain"]) > 2e-4  # or the change could hide in that tolerance

    summary, gate = checkout.summary(), 2 * 2 * 32 * ("gate" in heading)
    assert summary["parameters"] == unchanged.summary()["parameters"] + gate
    unseen = 2 * sum(range(64 - 19)) * ("mask" in heading)  # in two layers, past 16 + 4 keys
    ahead = 2 * sum(range(8)) * (heading == "prefix")
    assert found["flops"] == unchanged.found["flops"] + 6 * 64 * gate + 12 * 32 * (ahead - unseen)
    assert ("sees later tokens" in summary["paths"].get("warning", "")) == bool(ahead)
    assert summary["code"]["dirty"] and summary["code"]["commit"] == checkout.git("rev-parse", "HEAD").strip()
    assert checkout.git("apply", "--reverse", "--numstat", "run/code.diff").split()[2:] == [changed]
    assert unchanged.summary()["code"]["dirty"] is False and not (unchanged.root / "run" / "code.diff").exists()


def test_a_checkpoint_is_refused_under_code_that_computes_something_else(tmp_path, unchanged):
    checkout = Checkout(tmp_path)
    shutil.copytree(unchanged.root / "run", tmp_path / "run")
    checkout.edit("model/mlp/layer.py", "torch.sigmoid(gate)", "torch.sigmoid(1.1 * gate)")
    for refused, allowed in checkout.run(AFTER_AN_EDIT):
        assert refused.startswith("Error: The model's code has changed") and "allow_code_change=true" in refused
        assert unchanged.summary()["code"]["commit"][:12] in refused
        assert "code has changed" in allowed and "Error" not in allowed
    assert checkout.summary()["step"] == 9


@pytest.mark.slow
def test_a_refactor_is_not_refused(tmp_path, unchanged):
    checkout = Checkout(tmp_path)
    shutil.copytree(unchanged.root / "run", tmp_path / "run")
    checkout.edit("model/mlp/layer.py", "torch.sigmoid(gate)", "(0.5 + 0.5 * torch.tanh(gate.float() / 2))")
    for first, _ in checkout.run(AFTER_AN_EDIT):
        assert "Error" not in first and "code has changed" not in first
