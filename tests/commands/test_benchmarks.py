"""Harness tasks during training, and what else a run shows as it goes."""

import json

import pytest
import torch

from callbacks.local_metrics import Curves, read_metrics
from capstan.config import compose
from capstan.refusal import Refusal
from tests.commands.test_harness import task as task
from train import train


@pytest.fixture
def smoke(tmp_path):
    def run(name, *overrides):
        settings = f"run_dir={tmp_path / name}", "logger=none", "trainer.max_steps=5", "callbacks.samples=null"
        train(compose(["experiment=smoke", *settings, "callbacks.local_metrics.plot=false", *overrides]))
        return read_metrics(tmp_path / name)

    return run


def weights(folder):
    return torch.load(folder / "checkpoints" / "last.ckpt")["state_dict"]


@pytest.mark.slow
def test_tasks_and_a_first_validation_are_logged_and_change_nothing(smoke, task, capstan, tmp_path):
    keys = f"tasks=[{task.path}]", "every_n_steps=2", "num_fewshot=1"
    watched = "trainer.validate_at_start=true", *(f"callbacks.benchmarks.{key}" for key in keys)
    rows = smoke("run", "model.attention.dropout=0.1", *watched)
    plain = smoke("plain", "model.attention.dropout=0.1")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "plain"), atol=0, rtol=0)
    assert [row["step"] for row in rows if "eval/sums_1shot/acc" in row] == [2, 4, 5]
    assert [row["step"] for row in rows] == [0, *(row["step"] for row in plain)]
    assert rows[0]["val/loss"] == pytest.approx(plain[0]["train/loss"], abs=0.1) and rows[0]["flops"] == 0
    assert rows[0]["val/bits_per_byte"] > rows[-1]["val/bits_per_byte"]

    result = json.loads(capstan("eval", f"checkpoint={tmp_path}/plain", f"tasks={task.path}", "num_fewshot=1").out)
    shown = json.loads(capstan("report", f"runs={tmp_path}", "format=json").out)
    assert {row["eval/sums_1shot/acc"] for row in shown} == {result["tasks"]["sums"]["acc"]}

    resumed = smoke("run", "model.attention.dropout=0.1", *watched, "resume=auto", "trainer.max_steps=6")
    assert [row["step"] for row in resumed] == list(range(7))


def test_a_chat_run_scores_as_eval_does_and_starts_no_pool(smoke, task, chat_tokenizer, jsonl, capstan, monkeypatch):
    """The harness bootstraps the standard error of a perplexity in a pool."""
    scored = {"output_type": "loglikelihood", "doc_to_choice": None, "doc_to_target": "{{gold}}!"}
    scored["metric_list"] = [{"metric": "perplexity"}]
    task.path.write_text(json.dumps(json.loads(task.path.read_text()) | scored))
    chats = jsonl("chats.jsonl", [{"prompt": f"Hi {n}", "completion": "Aye"} for n in range(200)])
    with monkeypatch.context() as patch:
        patch.delattr("multiprocessing.Pool")
        rows = smoke(
            "run", f"callbacks.benchmarks.tasks={task.path}", f"data.path={chats}", f"data.tokenizer={chat_tokenizer}"
        )
    monkeypatch.setattr("capstan.inference.harness.BOOTSTRAP_ITERATIONS", 0)
    result = json.loads(capstan("eval", f"checkpoint={chats.parent}/run", f"tasks={task.path}").out)
    assert rows[-1]["eval/sums/perplexity"] == pytest.approx(result["tasks"]["sums"]["perplexity"], rel=1e-5)


def test_a_run_that_stops_early_ends_with_its_tasks(smoke, task):
    stop = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,stopping_threshold:100}"
    rows = smoke(
        "run", f"callbacks.benchmarks.tasks={task.path}", f"+callbacks.stop={stop}", "trainer.val_check_interval=2"
    )
    assert [row["step"] for row in rows if "eval/sums/acc" in row] == [2] == [rows[-1]["step"]]


def test_too_many_examples_are_refused_before_any_work(smoke, task, saved, refused, tmp_path):
    message = refused("eval", f"checkpoint={saved().path}", f"tasks={task.path}", "num_fewshot=13")
    assert "num_fewshot=13" in message and "12 examples" in message
    with pytest.raises(Refusal, match="num_fewshot=50"):
        smoke("run", f"callbacks.benchmarks.tasks={task.path}", "callbacks.benchmarks.num_fewshot=50")
    assert not (tmp_path / "run").exists()


def test_the_smoothed_loss_follows_the_trend_and_not_the_noise():
    curves = Curves()
    curves.add({"step": n, "train/loss": None if n == 150 else 3 + 20 / n + 0.3 * (-1) ** n} for n in range(1, 301))
    late = [abs(loss - 3 - 20 / step) for step, loss in curves.points["smoothed"] if step > 200]
    assert len(late) == 100 and max(late) < 0.03
