"""The SiTU-GLU kernels, in half precision and in fp8."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from model.backends.choice import load
from model.mlp import situ_glu
from model.mlp.backends import BACKENDS
from tests.accuracy import assert_as_accurate, half_precision, relative_error, with_gradients


def plain_mlp(caps):
    def mlp(residual, x, gate_up, down):
        return residual + F.linear(situ_glu(F.linear(x, gate_up.to(x.dtype)), *caps), down.to(x.dtype))

    return mlp


def tensors(tokens, width, hidden, device, dtype, gain=1.0):
    residual, x, upstream = torch.randn(3, 1, tokens, width, device=device).to(dtype)
    gate_up = torch.randn(2 * hidden, width, device=device) * gain * width**-0.5
    down = torch.randn(width, hidden, device=device) * hidden**-0.5
    return [residual * 0.1 * min(gain, 1) ** 2, x, gate_up, down], upstream  # the residual must hide no error


def test_without_caps_it_is_swiglu():
    x = torch.randn(3, 8) * 10
    torch.testing.assert_close(situ_glu(x, None, None), F.silu(x[:, :4]) * x[:, 4:])


@pytest.mark.kernel
@pytest.mark.parametrize("caps", [(4.0, 25.0), (None, None), (1.0, None)])
@pytest.mark.parametrize(("tokens", "hidden", "gain"), [(1, 3, 1.0), (13, 521, 0.1), (7, 96, 60.0)])
def test_kernels(caps, tokens, hidden, gain, device):
    from model.mlp.backends.glu import triton_mlp

    dtype = half_precision(device)
    inputs, upstream = tensors(tokens, 24, hidden, device, dtype, gain if caps[1] else min(gain, 5))
    results = with_gradients(lambda *t: triton_mlp(*t, *caps), inputs, upstream)
    exact = with_gradients(plain_mlp(caps), [x.double() for x in inputs], upstream)
    assert_as_accurate(results, with_gradients(plain_mlp(caps), inputs, upstream), exact, dtype)


@pytest.mark.kernel
@pytest.mark.hopper
@pytest.mark.parametrize("caps", [(4.0, 25.0), (None, None), (1.0, None)])
@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "gain"),
    [(1, 8, 8, 1.0), (13, 136, 520, 0.1), (300, 24, 96, 60.0), (40, 64, 72, 1e-3)],
)
def test_fused_products(caps, tokens, width, hidden, gain, device, gpu_rounding):
    """The backward pass divides by the gate's factor, so some gates are exactly 0, and some far below it."""
    from model.mlp.backends.fused import fused_mlp

    inputs, upstream = tensors(tokens, width, hidden, device, torch.bfloat16, gain)
    inputs[2][: hidden // 4] = 0
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    torch.compiler.reset()
    function = torch.compile(lambda *t: fused_mlp(*t, *caps), fullgraph=True, dynamic=False, backend=backend)
    exact = with_gradients(plain_mlp(caps), [x.double() for x in inputs], upstream)
    plain = with_gradients(plain_mlp(caps), inputs, upstream)
    assert_as_accurate(with_gradients(function, inputs, upstream), plain, exact, torch.bfloat16)


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton fp8", pytest.param("triton fused fp8", marks=pytest.mark.hopper)])
@pytest.mark.parametrize(("tokens", "size"), [(77, 1.0), (256, 1e-7)])
def test_fp8_stays_within_its_rounding_at_any_size_of_gradient(tokens, size, backend, device, gpu_rounding):
    """e4m3 rounds by 2.7% RMS and e5m2 by 5.3%. Each result passes through at most six of one and one of the other."""
    fp8_mlp = load("model.mlp.backends", BACKENDS[backend].code)
    inputs, upstream = tensors(tokens, 48, 80, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    function = torch.compile(
        lambda *t: fp8_mlp(*t, 4.0, 25.0), fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    results = with_gradients(function, inputs, upstream * size)
    exact = with_gradients(plain_mlp((4.0, 25.0)), [x.double() for x in inputs], upstream * size)
    assert max(map(relative_error, results, exact)) < 0.1


@pytest.mark.gpu
def test_fp8_transposes_are_exact_under_tritons_own_assembler(tmp_path):
    """A compile switches the process to PyTorch's newer ptxas, so only a run from a warm cache gets Triton's."""
    program = """
import torch
from losses.backends.kernel import fp8_softmax
from model.mlp.backends.fp8 import _activation, _gradients
from model.mlp.backends.fused_fp8 import gate_up_gradient, project_and_gate
from model.backends.fp8_kernel import quantize_both_ways, transpose
def same(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8).T)
x, rows = torch.randn(256, 4096, device="cuda", dtype=torch.bfloat16), torch.ones(256, device="cuda")
grad, activation_t, grad_t = _gradients(x, x[:, :2048], 4.0, 25.0)
assert same(grad, grad_t) and same(_activation(x, 4.0, 25.0), activation_t)
assert same(fp8_softmax(x, rows.long(), rows, rows, grad_t), grad_t)
x8, x8_t, unit = quantize_both_ways(x)
assert same(x8, x8_t) and same(x8, transpose(x8))
if torch.cuda.get_device_capability()[0] == 9:
    activation, activation_t, slopes, _ = project_and_gate(x8, x8, unit * unit / 64, 4.0, 25.0)
    grad, grad_t = gate_up_gradient(x8, x8[:128], unit * unit / 64, slopes)
    assert same(activation, activation_t) and same(grad, grad_t) and grad.float().std() > 0.1
"""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_PTXAS_PATH"}
    subprocess.run([sys.executable, "-c", program], env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, check=True)


@pytest.mark.gpu
@pytest.mark.hopper
def test_fused_products_with_many_tiles_to_a_program(device):
    from model.mlp.backends.fused import fused_mlp

    (inputs, upstream), plain = tensors(5000, 768, 2048, device, torch.bfloat16), plain_mlp((4.0, 25.0))
    results = with_gradients(lambda *t: fused_mlp(*t, 4.0, 25.0), inputs, upstream)
    exact = with_gradients(plain, [x.double() for x in inputs], upstream)
    assert_as_accurate(results, with_gradients(plain, inputs, upstream), exact, torch.bfloat16)
