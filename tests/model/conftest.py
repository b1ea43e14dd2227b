import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Each test may compile its own model, and the `inductor` backend turns TF32 on."""
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    torch.set_float32_matmul_precision("highest")
