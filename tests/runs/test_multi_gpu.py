"""`make test-multi-gpu`: all GPUs of this machine against one of them. `make test-slow` does so on two CPU ranks."""

import signal
from dataclasses import dataclass

import pytest
import torch

from tests.runs import recorder
from tests.runs.harness import Runner, column, meddle, summary

pytestmark = pytest.mark.slow

STRATEGIES = ("ddp", "fsdp2")
SMALL_ON_BYTES = (
    *("model.layers=12", "model.width=768", "model.heads=6", "model.mlp.width=2048", "model.compile=true"),
    *("trainer.precision=bf16-mixed", "data.path=null", "data.valid_path=null", "data.seq_len=2048"),
    *("data.batch_size=8", "data.num_workers=2", "optim.lr=3e-4", "trainer.max_steps=40"),
)


@dataclass
class Machine:
    accelerator: str
    devices: int
    runner: Runner

    def run(self, name, strategy, *settings, code=0):
        """On all devices, or on one if there is no strategy."""
        ranks = (f"trainer.devices={self.devices}", f"trainer.strategy={strategy}") if strategy else ()
        everywhere = f"trainer.accelerator={self.accelerator}", "rank_timeout_minutes=5"
        output = self.runner.start(name, *everywhere, *ranks, *settings, env=recorder.ENVIRONMENT).finish(code)
        assert "Traceback" not in output, output
        return self.runner.folder / name


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, base_overrides, tmp_path_factory):
    runner = Runner(base_overrides, tmp_path_factory.mktemp(request.param))
    yield Machine(request.param, torch.cuda.device_count() if request.param == "cuda" else 2, runner)
    runner.kill_all()


def test_several_devices_train_as_one_does_through_a_stop_and_a_resume(machine):
    """In fp32, with two micro-batches a step on each."""
    settings = "trainer.max_steps=6", "data.batch_size=2", f"data.global_batch_size={4 * machine.devices}"
    settings += ("model.attention.backend=reference",)  # the others would compile
    settings += ("optim.name=muon" if machine.accelerator == "cpu" else "optim.name=adamw",)  # on a GPU, Muon is bf16
    stop = meddle("SendSignal", step=3, number=int(signal.SIGTERM), rank=machine.devices - 1)
    alone = machine.run("alone", None, *settings)

    for strategy in STRATEGIES:
        run = machine.run(strategy, strategy, *settings, recorder.callback("Record"), stop, code=128 + signal.SIGTERM)
        assert summary(run)["step"] == 3
        recorder.assert_left_together(run, machine.devices)
        machine.run(strategy, strategy, *settings, recorder.callback("Record"), "resume=auto")
        recorder.assert_left_together(run, machine.devices)

        keys = "train/loss", "val/loss", "grad_norm"
        difference = max(abs(a - b) for key in keys for a, b in zip(column(run, key), column(alone, key), strict=True))
        print(f"{strategy} on {machine.devices} devices: losses and gradient norms within {difference:.1e} of one's")
        assert difference < 1e-4


def test_scaling_efficiency(machine):
    """The speed of N devices over N times that of one, at the same global batch. On GPUs it is compiled, in bf16."""
    settings = "callbacks=none", "trainer.limit_val_batches=0"
    if machine.accelerator == "cuda":
        settings += *SMALL_ON_BYTES, f"data.global_batch_size={16 * machine.devices}"
    else:
        settings += ("trainer.max_steps=12",)
    alone = summary(machine.run("speed-alone", None, *settings))
    speed = alone["perf/mean_tokens_per_s"]
    print(f"one device: {speed:,.0f} tokens/s")

    for strategy in STRATEGIES:
        together = summary(machine.run(f"speed-{strategy}", strategy, *settings))
        efficiency = together["perf/mean_tokens_per_s"] / (machine.devices * speed)
        print(
            f"{strategy} on {machine.devices} devices: {together['perf/mean_tokens_per_s']:,.0f} tokens/s, "
            f"scaling efficiency {efficiency:.0%}"
        )
        assert together["tokens"] == alone["tokens"]
        assert together["train/loss"] == pytest.approx(alone["train/loss"], rel=0.05)
