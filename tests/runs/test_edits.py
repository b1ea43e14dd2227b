"""An edit to what training computes keeps its runs apart from the baseline's, and a resume under it says so."""

import sys

import pytest
import torch.nn.functional as F

from capstan.report.runs import find_runs, group_seeds
from capstan.run.edits import training_source
from model.block import Block
from tests.runs.harness import summary
from tests.test_changing import Checkout

OPTIMIZER = '''
import torch

class Mine(torch.optim.SGD):
    """Plain SGD."""

    boost = 1
'''
DROPOUT = """
import torch.nn.functional as F

clean = Block.forward
Block.forward = lambda self, x, *rest, **named: clean(self, F.dropout(x, 0.5, self.training), *rest, **named)
"""
SWEEP = """
import contextlib, io, json, sys
from capstan.__main__ import main
from capstan.config import compose
from train import train

*settings, name = sys.argv[1:]
for seed in range(3):
    train(compose([*settings, "trainer.max_steps=20", f"seed={seed}", f"run_dir=outputs/runs/{name}/{seed}"]))
found = {}
if name == "edited":
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["report", "runs=outputs/runs", "baseline=clean/0", "format=json"])
    with contextlib.redirect_stderr(io.StringIO()) as err:
        train(compose(["resume=outputs/runs/clean/0", "trainer.max_steps=22"]))
    found = {"rows": json.loads(out.getvalue()), "resume": err.getvalue()}
    found["verdicts"] = json.load(open("outputs/runs/comparison.json"))
print(json.dumps(found))
"""


@pytest.fixture
def own_optimizer(tmp_path, monkeypatch):
    path = tmp_path / "my_optimizer.py"
    path.write_text(OPTIMIZER)
    monkeypatch.syspath_prepend(tmp_path)
    yield path
    sys.modules.pop("my_optimizer", None)


def test_only_statements_count_as_source(own_optimizer):
    config = {"optim": {"optimizer": {"_target_": "my_optimizer.Mine"}}, "loss": {"objective": {"_target_": "distill"}}}
    before = training_source(config)
    own_optimizer.write_text("import math\n" + OPTIMIZER.replace("Plain", "Simple").replace("= 1", "=  (1)  # none"))
    assert training_source(config) == before
    own_optimizer.write_text(OPTIMIZER.replace("= 1", "= 2"))
    assert [part for part, digest in training_source(config).items() if digest != before[part]] == ["my_optimizer.Mine"]


@pytest.mark.slow
def test_an_edited_optimizer_gets_its_own_row_and_a_notice_at_a_resume(runner, own_optimizer, capsys):
    settings = ["optim.optimizer={_target_:my_optimizer.Mine}", "trainer.max_steps=4"]
    runner.train("runs/clean", *settings)
    runner.train_until(2, "runs/resumed", *settings, "seed=1")
    own_optimizer.write_text(OPTIMIZER.replace("= 1", "= 2"))
    runner.train("runs/edited", *settings, "seed=2")
    assert "code has changed" not in capsys.readouterr().err
    resumed = runner.train("runs/resumed", *settings, "seed=1", "resume=auto")
    assert "code has changed since this checkpoint, in my_optimizer.Mine." in capsys.readouterr().err
    assert summary(resumed)["code"]["edited_at_steps"] == [2]
    rows = group_seeds(find_runs(runner.folder / "runs"))
    assert len({row[0].code for row in rows}) == 3


def test_dropout_in_a_block_gets_its_own_row_and_a_notice_at_a_resume(runner, monkeypatch, capsys):
    runner.train("runs/clean", "trainer.max_steps=2")
    clean = Block.forward
    monkeypatch.setattr(Block, "forward", lambda self, x, *rest: clean(self, F.dropout(x, 0.5, self.training), *rest))
    runner.train("runs/edited", "trainer.max_steps=2", "seed=1")
    assert len(group_seeds(find_runs(runner.folder / "runs"))) == 2
    runner.train("runs/clean", "trainer.max_steps=3", "resume=auto")
    assert capsys.readouterr().err.count("code has changed since this checkpoint, in the model.") == 1


@pytest.mark.slow
def test_dropout_written_into_a_block_gives_two_rows_and_a_verdict(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.run(SWEEP, "clean")
    with (tmp_path / "model" / "block.py").open("a") as file:
        file.write(DROPOUT)
    found = checkout.run(SWEEP, "edited")
    assert [row["seeds"] for row in found["rows"]] == [[0, 1, 2], [0, 1, 2]]
    assert len({row["code"] for row in found["rows"]}) == 2
    assert [entry["verdict"] for entry in found["verdicts"]] == ["worse"]
    assert "code has changed since this checkpoint, in the model." in found["resume"]
