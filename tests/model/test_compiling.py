"""A later run finds the blocks' whole compile in the cache, and never a backward pass that has since been edited."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import json, types, torch
from torch._dynamo.utils import counters
from model.backends.compiling import compile_blocks
from model.config import DecoderConfig
import registered

class Traced(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, grad: {traced} * grad)

class Block(torch.nn.Module):
    def forward(self, x):
        return registered.copy(Traced.apply(x))

decoder = types.SimpleNamespace(blocks=[Block()], norm=Block(), config=DecoderConfig(1))
decoder.backend = types.SimpleNamespace(compile_options={{}})
compile_blocks(decoder)
x = torch.ones(1, device="{device}", requires_grad=True)
decoder.blocks[0](x).backward()
print(json.dumps([x.grad.item(), counters["aot_autograd"]["autograd_cache_hit"]]))
"""
REGISTERED = """
import torch

@torch.library.custom_op("mine::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

copy.register_fake(torch.empty_like)
copy.register_autograd(lambda ctx, grad: {registered} * grad)
"""


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_cache_is_hit_until_a_backward_pass_is_edited(device, tmp_path):
    def run(traced, registered):
        (tmp_path / "registered.py").write_text(REGISTERED.format(registered=registered))
        (tmp_path / "program.py").write_text(PROGRAM.format(traced=traced, device=device))
        variables = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
        variables |= {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return json.loads(
            subprocess.check_output([sys.executable, tmp_path / "program.py"], env=os.environ | variables)
        )

    assert [run(2, 3), run(2, 3), run(5, 3), run(5, 17)] == [[6, 0], [6, 1], [15, 0], [85, 0]]
