"""Every Triton kernel compiles for real cards, and fits their shared memory. No GPU is needed for that."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("capability", "shared_kib"), [(90, 227), (86, 99)])
def test_kernels_build(capability, shared_kib):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.build_for_gpu", str(capability)]
    kernels = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib * 1024
    assert not any(kernel["miscompiled"] for kernel in kernels)
    on_hopper = {"activation", "gradient", "situ_glu", "situ_glu_backward"}
    approximate = {"forward", "grad_q", "grad_kv"} | (on_hopper if capability == 90 else set())
    assert {kernel["name"].removesuffix("_kernel") for kernel in kernels if kernel["approx"]} == approximate


@pytest.mark.slow
@pytest.mark.kernel
def test_flex_fits_a_consumer_card_without_spilling():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.build_flex", "89"]
    kernels = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))
    assert kernels.keys() == {"flex_attention", "flex_attention_backward"}
    assert all(kernel["shared"] <= 99 * 1024 and not kernel["stack"] for kernel in kernels.values())
