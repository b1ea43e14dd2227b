"""What every test shares: no W&B traffic, and Triton's interpreter where there is no GPU."""

import importlib.util
import os

import pytest
import torch
from hypothesis import settings

os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("kernel") and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")


@pytest.fixture
def device():
    """Where kernels run: the GPU if there is one, else the CPU through the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def fp8_rounding(monkeypatch):
    """The interpreter loses the carry when it rounds to fp8. Give it PyTorch's rounding, which is the GPU's."""
    from triton.runtime import interpreter

    def convert(values, source, target, mode):
        dtype = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}[target.name]
        return torch.tensor(values).to(dtype).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
