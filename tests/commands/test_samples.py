import json

import pytest
import torch

from callbacks.samples import Samples
from capstan.config import compose
from capstan.refusal import Refusal
from model.generation.generator import Sampling, generate, plain_decoder
from train import train

PROMPTS = ["Ship ${x} [b]", "1984"]


def samples(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_bytes().splitlines()]


def test_a_run_logs_samples_and_prints_the_last(run, capstan):
    rows = samples(run.path)
    assert [(row["step"], row["prompt"]) for row in rows] == [(step, text) for step in (8, 16, 20) for text in PROMPTS]
    text = PROMPTS[0] + rows[-2]["continuation"]
    assert f"Sample: {text!r}" in run.stderr
    same = [f"prompt={PROMPTS[0]}", "max_new_tokens=64", "top_k=50", "device=cpu"]
    assert capstan("generate", f"checkpoint={run.path}", *same).out == text + "\n"
    tables = [json.loads(file.read_bytes()) for file in run.path.glob("wandb/*-run-*/files/media/table/samples*")]
    assert [list(row.values()) for row in rows] in [table["data"] for table in tables]


def test_sampling_leaves_training_alone_and_a_resume_keeps_earlier_samples(tmp_path):
    def fit(name, *overrides):
        quiet = ["logger=none", "callbacks.local_metrics.plot=false", "trainer.limit_val_batches=1"]
        settings = ["trainer.max_steps=4", "model.attention.dropout=0.1", "callbacks.samples.max_new_tokens=4"]
        train(compose(["experiment=smoke", f"run_dir={tmp_path / name}", *quiet, *settings, *overrides]))
        return torch.load(tmp_path / name / "checkpoints" / "last.ckpt")["state_dict"]

    often = ["callbacks.samples.every_n_steps=1", "callbacks.checkpoints.every_n_steps=2"]
    torch.testing.assert_close(fit("with", *often), fit("without", "callbacks.samples=null"), atol=0, rtol=0)
    fit("resumed", *often, f"resume={tmp_path}/with/checkpoints/step-000002.ckpt")
    assert samples(tmp_path / "resumed") == samples(tmp_path / "with") and len(samples(tmp_path / "with")) == 4


def test_a_run_on_conversations_answers_its_prompts(tmp_path, jsonl):
    path = jsonl("chats.jsonl", [{"prompt": f"Ship {n}?", "completion": "Aye"} for n in range(200)])
    settings = [
        "trainer.max_steps=40",
        "callbacks.samples.temperature=0",
        'callbacks.samples.prompts=["Ship 7?","???"]',
    ]
    train(compose(["experiment=smoke", "logger=none", f"run_dir={tmp_path}/run", f"data.path={path}", *settings]))
    first, second = samples(tmp_path / "run")
    assert first == {"step": 40, "prompt": "Ship 7?", "continuation": "Aye"} and second["prompt"] == "???"


@pytest.mark.gpu
def test_samples_between_graphed_steps_are_those_of_generate(tmp_path, capstan, capsys):
    settings = ["trainer.accelerator=cuda", "trainer.precision=bf16-mixed", "model.cuda_graph=true"]
    settings += ["model.attention.backend=reference", "callbacks.samples.every_n_steps=5"]
    loss = train(compose(["experiment=smoke", "logger=none", f"run_dir={tmp_path}/run", *settings]))
    paths = "dtype bfloat16, attention triton, norm torch fused, mlp triton, step CUDA graph"
    rows = samples(tmp_path / "run")
    assert loss < 4 and paths in capsys.readouterr().err and [row["step"] for row in rows] == [5, 10, 15, 20]
    out, err = capstan("generate", f"checkpoint={tmp_path}/run", "prompt=The", "max_new_tokens=64", "top_k=50")
    assert paths in err and out == f"The{rows[-1]['continuation']}\n"


def test_the_twin_shares_the_weights_and_touches_no_compiled_code_or_random_state(saved):
    decoder = saved({"compile": True}).decoder.train()
    decoder.prepare(torch.device("cpu"), torch.float32)
    state = torch.get_rng_state()
    with torch.compiler.set_stance("fail_on_recompile"):
        twin = plain_decoder(decoder.config, decoder.state_dict())
        assert len(generate(twin, [[256]], -1, Sampling(3, temperature=1))[0]) == 3
    assert twin.head_weight.data_ptr() == decoder.head_weight.data_ptr()
    assert decoder.training and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("bad", [{"prompts": "The"}, {"prompts": [7]}, {"every_n_steps": 0}, {"top_p": 2}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(Refusal, match=f"callbacks.samples.{next(iter(bad))}"):
        Samples(**{"prompts": ["The"]} | bad)
