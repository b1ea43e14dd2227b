import json
import math

import pytest
import torch

from capstan.inference.scoring import Scorer
from losses import reference_token_logprobs
from model.generation import generator as generation

TEXTS = ["Short.", "Ünïcode ☃ " * 9, "x", "A text of middling length, over one window."]


def by_hand(model, texts, seq_len):
    """(position in the document, loss) of every target, with each window in a row of its own."""
    losses = []
    for text in texts:
        ids = torch.tensor([256, *text.encode(), 256])
        for start in range(0, len(ids) - 1, seq_len):
            window = ids[start : start + seq_len + 1]
            logprobs = reference_token_logprobs(
                model.decoder(window[None, :-1])[0], model.decoder.head_weight, window[1:]
            )
            losses += enumerate((-logprobs).tolist(), start)
    return losses


@pytest.mark.parametrize("given", [True, False], ids=["the file named", "the run's own"])
def test_it_repeats_the_runs_validation(run, capstan, given):
    out, err = capstan("eval", f"checkpoint={run.path}", "device=cpu", *[f"data.path={run.valid}"] * given)
    result = json.loads(out)
    assert result["bits_per_byte"] == pytest.approx(run.summary["val/bits_per_byte"], abs=1e-6)
    assert result["loss"] == pytest.approx(run.summary["val/loss"], abs=1e-6)
    assert "Warning" not in err and result["paths"]["attention"].startswith("reference")


def test_it_says_when_the_validation_text_has_changed_or_gone(run, capstan, refused, jsonl, tmp_path):
    checkpoint = torch.load(run.path / "checkpoints" / "last.ckpt")
    checkpoint["capstan"]["config"]["data"]["valid_path"] = str(other := jsonl("other.jsonl", [{"body": "Other."}]))
    torch.save(checkpoint, path := tmp_path / "moved.ckpt")
    assert "has changed" in capstan("eval", f"checkpoint={path}", "device=cpu").err
    other.unlink()
    assert "data.path" in refused("eval", f"checkpoint={path}", "device=cpu")


def test_every_target_is_scored_once_as_if_alone(saved, switch, capstan, jsonl, monkeypatch):
    monkeypatch.setattr(generation, "QUERIES_AT_ONCE", 16)
    model = saved(switch)
    command = ["eval", f"checkpoint={model.path}", f"data.path={jsonl('a, b=(1).jsonl', TEXTS)}", "device=cpu"]
    result = json.loads(capstan(*command, "data.seq_len=50", "data.batch_size=3").out)
    losses, size = [loss for _, loss in by_hand(model, TEXTS, 50)], len("".join(TEXTS).encode())
    assert (result["tokens"], result["bytes"]) == (size + len(TEXTS), size)
    assert result["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["bits_per_byte"] == pytest.approx(sum(losses) / math.log(2) / size, abs=1e-5)


def test_several_lengths_give_the_loss_by_position(saved, capstan, jsonl, tmp_path):
    model, plot = saved(), tmp_path / "by position.png"
    command = ["eval", f"checkpoint={model.path}", f"data.path={jsonl('a.jsonl', TEXTS)}", "device=cpu"]
    result = json.loads(capstan(*command, "data.seq_len=[12,200]", f"plot={plot}").out)
    assert [each["seq_len"] for each in result["lengths"]] == [12, 200]
    for each in result["lengths"]:
        losses = by_hand(model, TEXTS, each["seq_len"])
        assert sum(part["tokens"] for part in each["by_position"]) == len(losses)
        for part in each["by_position"]:
            inside = [loss for position, loss in losses if part["first"] <= position <= part["last"]]
            assert part["loss"] == pytest.approx(sum(inside) / len(inside), abs=1e-5)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_list_of_sources_is_scored_each_and_together(saved, capstan, jsonl):
    command = ["eval", f"checkpoint={saved().path}", "device=cpu"]
    first, second, both = jsonl("a.jsonl", TEXTS[:2]), jsonl("b.jsonl", TEXTS[2:]), jsonl("c.jsonl", TEXTS)
    result = json.loads(capstan(*command, f"data.path=[{first},{{path:{second},weight:9}}]").out)
    for figures, path in ((result, both), (result["sources"]["b"], second)):
        assert figures["loss"] == pytest.approx(json.loads(capstan(*command, f"data.path={path}").out)["loss"])


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ("data.seq_len=0", "data.seq_len"),
        ("data.seq_len=[8,", "cannot be read"),
        ("data.seq_len=99999999", "limit"),
        ("data.path=nowhere.jsonl", "nowhere.jsonl"),
        ("data.text_field=body", "'text'"),
        ("data.seqlen=8", "Did you mean data.seq_len?"),
        ("limit=3", "tasks"),
        ("plot=curve.txt", ".png"),
        ("precision=fp8", "bf16-mixed"),
        ("device=cuda:99", "cpu"),
        ("words", "key=value"),
    ],
)
def test_a_mistake_is_named(saved, refused, jsonl, bad, named):
    assert named in refused("eval", f"checkpoint={saved().path}", f"data.path={jsonl('a.jsonl', TEXTS)}", bad)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "backend", "tolerance"), [("32-true", "flex", 1e-3), ("bf16-mixed", "triton", 2e-2)]
)
def test_the_gpu_agrees_with_the_cpu(saved, capstan, jsonl, precision, backend, tolerance):
    changes = {"width": 128, "kv_heads": 2, "attention.chunk_size": 40, "attention.approx_tanh": False}
    checkpoint = f"checkpoint={saved(changes, seq_len=128, precision=precision).path}"
    scoring = ["eval", checkpoint, f"data.path={jsonl('a.jsonl', TEXTS * 3)}", "data.batch_size=2"]
    cpu, gpu = (json.loads(capstan(*scoring, f"device={device}").out) for device in ("cpu", "cuda"))
    assert gpu["paths"]["attention"].startswith(backend) and gpu["paths"]["precision"] == precision
    assert gpu["loss"] == pytest.approx(cpu["loss"], abs=tolerance) and gpu["tokens"] == cpu["tokens"]
    for settings in (["temperature=0"], ["top_k=20", "top_p=0.9"]):
        writing = ["generate", checkpoint, "prompt=A", "prompt=A longer one", "max_new_tokens=48", *settings]
        assert capstan(*writing, "device=cuda", "precision=32-true").out == capstan(*writing, "device=cpu").out


def test_short_texts_are_not_packed_into_a_very_long_context(saved, capstan, jsonl, monkeypatch):
    command = [
        "eval",
        f"checkpoint={saved().path}",
        f"data.path={jsonl('a.jsonl', [f'Text {n}.' * n for n in range(1, 9)])}",
    ]
    expected = json.loads(capstan(*command, "data.seq_len=100").out)["loss"]
    widths, states = set(), Scorer.states
    monkeypatch.setattr("capstan.inference.scoring.LONG_ROW", 16)
    monkeypatch.setattr(Scorer, "states", lambda self, x, ids: widths.add(x.shape[1]) or states(self, x, ids))
    assert json.loads(capstan(*command, "data.seq_len=131072").out)["loss"] == pytest.approx(expected, abs=1e-5)
    assert widths == {64}
