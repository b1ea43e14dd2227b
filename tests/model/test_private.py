"""Each private name of PyTorch's that model/backends/private.py uses is still there."""

import inspect
import pkgutil
import re

import pytest
import torch
import torch._inductor.async_compile

from model.backends import private

NAMES = sorted(set(re.findall(r"torch[\w.]*\._[\w.]+\w", inspect.getsource(private))))


@pytest.mark.parametrize("name", [*NAMES, "torch._dynamo.config.recompile_limit"])
def test_the_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


def test_fused_optimizers_still_carry_the_mark():
    weights = [torch.nn.Parameter(torch.ones(1))]
    assert private.skips_on_device(torch.optim.AdamW(weights, fused=True))
    assert not private.skips_on_device(torch.optim.AdamW(weights))
