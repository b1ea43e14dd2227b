"""A mistake gets a few lines that name the cause and the fix, before anything is tokenized or written."""

import pytest
import torch

from capstan.config import compose, resolve, text_override
from capstan.refusal import refusals
from tests.runs.harness import meddle

MISTAKES = {
    "model.heads=3": "heads",
    "model.attention.softcap=0": "null",
    "model.mlp.gate_cap=0": "null",
    "model.attention.backend=fast": "reference",
    "model.attention.backend=flex": "CPU",
    "data.path=absent.jsonl": "absent.jsonl",
    "data.seq_len=long": "data.seq_len",
    "+data.colour=red": "colour",
    "loss.z_loss_coefficient=-1": "z_loss_coefficient",
    "+loss.smoothing=0.1": "loss.smoothing is not a setting",
    "experiment=huge": "smoke",
    "optim.rate=1": "optim.rate",
    "optim.lr=fast": "optim.lr must be a number above 0",
    "optim.lr=${nothing}": "nothing",
    "optim.warmup=100": "a share of the run",
    "optim.name=sgd": "adamw, muon",
    "optim.betas=0.9": "two numbers",
    "+totl_tokens=5": "Did you mean total_tokens?",
    "seed=x": "seed",
    "trainer.max_steps=0": "trainer.max_steps",
    "trainer.max_steps=null total_tokens=100": "one step takes 512 tokens",
    "trainer.precision=bf16-true": "bf16-mixed",
    "trainer.accelerator=mps": "cpu, cuda",
    "trainer.devices=0": "trainer.devices",
    "trainer.strategy=fsdp": "ddp",
    "trainer.val_check_interval=0.5": "whole number",
    "trainer.limit_val_batches=-1": "limit_val_batches",
    "+trainer.accumulate_grad_batches=2": "data.batch_size",
    "+trainer.speed=2": "trainer.speed is not a setting",
    "callbacks.checkpoints.keep_last=0": "keep_last",
    "callbacks.health._target_=nowhere.Health": "cannot be loaded",
    "logger=wandb logger.mode=loud": "offline",
    "resume=absent": "does not exist",
    "resume=auto run_dir=null": "Add run_dir",
    "+recipe=anneal": "Add init_from",
}
if not torch.cuda.is_available():
    MISTAKES["experiment=small"] = "needs a CUDA GPU"


def refusal(runner, capsys, name, *overrides):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop, refusals():
        runner.train(name, *overrides)
    assert stop.value.code == 1
    return "Error: " + capsys.readouterr().err.split("Error: ", 1)[1]


@pytest.mark.parametrize(("mistake", "expected"), MISTAKES.items())
def test_a_bad_setting_is_refused_before_any_work(runner, capsys, mistake, expected):
    message = refusal(runner, capsys, "run", f"cache_dir={runner.folder / 'cache'}", *mistake.split())
    assert expected in message and len(message.splitlines()) < 25
    assert not list(runner.folder.iterdir())


def test_the_command_line_refuses_without_a_traceback_and_takes_an_unquoted_name(runner):
    output = runner.start("run", "data.path=café (1).jsonl").finish(1)
    assert output.startswith("Error: ") and "café (1).jsonl" in output and len(output.splitlines()) <= 4


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ValueError, match="invalid literal"), refusals():
        int("x")


def test_out_of_memory_names_the_overrides_that_keep_the_global_batch(runner, capsys):
    message = refusal(runner, capsys, "run", "data.batch_size=5", meddle("ExhaustMemory", step=12))
    assert "Out of memory on cpu at step 12, with micro-batches of 4 x 64" in message
    assert "global batch of 8 rows, add data.batch_size=2" in message and "To resume from step 10" in message


def test_a_folder_in_use_or_out_of_reach_is_refused(runner, capsys):
    process = runner.start("run", meddle("WaitForSignal", step=12))
    process.wait_until((runner.folder / "run/waiting").exists)
    assert "Another process is training" in refusal(runner, capsys, "run", "resume=auto")
    assert "is a file" in refusal(runner, capsys, "run/waiting")
    assert "Could not make" in refusal(runner, capsys, "run/waiting/below")


@pytest.mark.parametrize(
    "text", ["a/b", "007", "null", "a, b=c", 'it\'s "so"', "${seed}", r"\${seed}", "end\\", "é [x]"]
)
def test_text_passes_through_an_override_unchanged(text):
    assert resolve(compose([text_override("run_dir", text)]))["run_dir"] == text
