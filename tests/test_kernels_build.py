"""Every Triton kernel compiles for real cards, and fits their shared memory. No GPU is needed for that."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from capstan.config import compose, resolve
from model import DecoderConfig, SettingError, choose_paths
from model.backends.hardware import DTYPES

ROOT = Path(__file__).parents[1]


def kernels_in_the_source():
    source = "".join(file.read_text() for folder in ("losses", "model") for file in (ROOT / folder).rglob("*.py"))
    return set(re.findall(r"@triton.jit.*\ndef (\w+_kernel)\(", source))


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux")
def test_the_kernels_are_built_with_the_triton_that_users_get():
    """Beside a torch for the CPU, nothing else would keep pip from taking the newest."""
    pinned = dict(re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text()))
    assert "triton" in pinned
    if version("torch").partition("+")[0] != pinned["torch"]:
        pytest.skip("this environment was not made by `make setup`")
    assert version("triton") == pinned["triton"]


@pytest.mark.parametrize(
    ("capability", "shared_kib"),
    [(90, 227), *(pytest.param(*card, marks=pytest.mark.slow) for card in ((80, 163), (86, 99), (89, 99)))],
)
def test_kernels_build(capability, shared_kib):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.build_for_gpu", str(capability)]
    kernels = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib * 1024
    assert not any(kernel["miscompiled"] for kernel in kernels)
    approximate = {"forward", "grad_q", "grad_kv"}
    if capability >= 89:
        approximate |= {"situ_glu", "situ_glu_backward"}
    if capability == 90:
        approximate |= {"activation", "gradient", "fp8_activation"}
        assert {kernel["name"] for kernel in kernels} == kernels_in_the_source()
    assert {kernel["name"].removesuffix("_kernel") for kernel in kernels if kernel["approx"]} == approximate


@pytest.mark.slow
@pytest.mark.kernel
def test_flex_fits_a_consumer_card_without_spilling():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.build_flex", "89"]
    kernels = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    assert kernels.keys() == {"flex_attention", "flex_attention_backward"}
    assert all(kernel["shared"] <= 99 * 1024 and not kernel["stack"] for kernel in kernels.values())


@pytest.mark.parametrize("experiment", ["small", "speedrun", "sdpa", "fp16"])
def test_a_card_without_bf16_is_refused_it_and_told_what_trains(monkeypatch, experiment):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    card = SimpleNamespace(shared_memory_per_block_optin=64 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)

    def choose(experiment, *overrides):
        config = resolve(compose([f"experiment={experiment}", *overrides]))
        model = DecoderConfig.from_dict(config["model"] | {"vocab_size": 50257})
        return choose_paths(model, torch.device("cuda"), DTYPES[config["trainer"]["precision"]])

    with pytest.raises(SettingError, match=r"Tesla T4 has no bf16\.\nexperiment=fp16"):
        choose(experiment, "trainer.precision=bf16-mixed")
    assert choose("fp16")
