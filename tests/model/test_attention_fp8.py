"""The attention layer with its projection in fp8: its accuracy, when it is chosen, and the edits that it refuses."""

import dataclasses
import os
import random
import subprocess
import sys

import pytest
import torch

from model import Decoder, SettingError
from model.attention.backends import projection
from model.attention.backends.support import SUPPORT, build_backend
from model.attention.key_shift import follows, shift_keys
from model.attention.layer import Attention
from model.attention.mask import Mask
from tests.accuracy import relative_error, with_gradients
from tests.model.cases import CPU, CUDA, config, layout

SWITCHES = {
    "key_shift": True,
    "value_residual": True,
    "output_gate": True,
    "value_embeddings": ["token", "bigram", None],
}


def half(device):
    return torch.bfloat16 if device == CUDA else torch.float32


@pytest.mark.kernel
@pytest.mark.parametrize("switched", [False, True])
@pytest.mark.parametrize(
    ("length", "width", "head_dim", "kv_heads", "gradient", "out_size"),
    [
        (128, 64, 32, 2, 1.0, 1.0),
        (77, 160, 48, 1, 1e-7, 1e-4),
        pytest.param(96, 256, 128, 2, 1e4, 30.0, marks=pytest.mark.gpu),
    ],
)
def test_it_stays_within_its_rounding_at_any_size_of_gradient_and_weight(
    length, width, head_dim, kv_heads, gradient, out_size, switched, device, gpu_rounding
):
    """e4m3 rounds by 2.7% RMS and e5m2 by 5.3%. A score takes four of the one, and a gradient adds three and one."""
    from model.attention.backends.fp8 import fp8_attention

    settings = config(2, head_dim, kv_heads=kv_heads)
    ids = layout(random.Random(length), 2, length).to(device)
    x, upstream = torch.randn(2, 2, length, width, device=device).to(half(device))
    to_qkv = torch.randn((2 + 2 * kv_heads) * head_dim, width, device=device) / width**0.5
    to_out = torch.randn(width, 2 * head_dim, device=device) / width**0.5
    inputs, upstream = [x, to_qkv, to_out * out_size], upstream * gradient
    if switched:
        inputs += [
            torch.randn(2, length, kv_heads, head_dim, device=device),
            2 * torch.rand_like(x[..., :2, None]).float(),
        ]

    def switches(*tensors):
        return projection.Switches(follows(ids) if switched else None, *tensors)

    fast, plain = (build_backend(name, settings, device, x.dtype) for name in ("triton", "reference"))
    plan = fast.plan(Mask(ids), ids)
    torch.compiler.reset()
    compiler = "inductor" if device == CUDA else "aot_eager"
    compiled = torch.compile(fullgraph=True, dynamic=False, backend=compiler)
    function = compiled(lambda *t: fp8_attention(*t[:3], fast, plan, switches(*t[3:])))
    exact = with_gradients(
        lambda *t: projection.unrounded(*t[:3], plain, plain.plan(Mask(ids), ids), switches(*t[3:])),
        [t.double() for t in inputs],
        upstream,
    )
    assert max(map(relative_error, with_gradients(function, inputs, upstream), exact)) < 0.1


@pytest.mark.kernel
@pytest.mark.parametrize(("length", "head_dim"), [(1, 16), (129, 48), (256, 128)])
def test_the_key_shifts_gradient_is_exact_in_both_layouts(length, head_dim, device, gpu_rounding):
    from model.attention.backends.shift_kernel import shift_back

    ids = (torch.rand(3, length, device=device) < 0.3).cumsum(1)
    grad = torch.randn(3, length, 4 + 2 * 2, head_dim, device=device).to(torch.float8_e5m2)
    transposed = grad.view(3 * length, -1).T.clone(memory_format=torch.contiguous_format)
    expected, k = grad.float(), torch.zeros(3, length, 2, head_dim, device=device, requires_grad=True)
    expected[:, :, 4:6] = torch.autograd.grad(shift_keys(k, follows(ids)), k, expected[:, :, 4:6])[0]

    shift_back(grad, transposed, follows(ids), heads=4)
    assert torch.equal(grad.float(), expected.to(grad.dtype).float())
    assert torch.equal(transposed.float().T, grad.float().view(3 * length, -1))


@pytest.mark.gpu
def test_the_transposed_gradient_is_exact_under_tritons_own_assembler(tmp_path):
    program = """
import torch
from model.attention.backends.fp8 import _gradients, triton_attention
qkv, shape = torch.randn(2, 256, 6, 128, device="cuda", dtype=torch.bfloat16), (2, 50.0, True, False, True)
first = torch.zeros(2, 256, dtype=torch.int32, device="cuda")
saved = triton_attention(qkv, first, first + 255, *shape)
grad, transposed = _gradients(torch.randn_like(saved[0]), qkv, first, first + 255, *saved, *shape)
assert torch.equal(grad.view(torch.uint8), transposed.view(torch.uint8).T) and grad.float().std() > 0.01
"""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_PTXAS_PATH"}
    subprocess.run([sys.executable, "-c", program], env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, check=True)


@pytest.mark.parametrize(
    ("settings", "backend", "need"),
    [
        ({}, "triton", None),
        ({}, "flex", "backend=triton"),
        ({"rope_theta": [None, 1e4]}, "triton", "without RoPE"),
        ({"qk_norm": True}, "triton", "without qk_norm"),
        (SWITCHES, "triton", None),
    ],
)
def test_auto_takes_it_with_fp8_where_it_can_and_true_insists(settings, backend, need, monkeypatch):
    monkeypatch.setattr(projection, "has_capability", lambda *_: True)

    def choice(own, fp8):
        return projection.choose(config(attention=settings | {"fp8": own}, fp8=fp8), CUDA, torch.bfloat16, backend)[0]

    assert [choice("auto", True), choice("auto", False), choice(False, True)] == ["torch" if need else "fp8"] + 2 * [
        "torch"
    ]
    if need:
        with pytest.raises(SettingError, match=f"model.attention.fp8=true needs.*{need}"):
            choice(True, False)
    else:
        assert choice(True, False) == "fp8"


@pytest.fixture
def prepare(device, monkeypatch, gpu_rounding):
    if device == CPU:
        monkeypatch.setitem(SUPPORT, "triton", dataclasses.replace(SUPPORT["triton"], cpu=True))
        monkeypatch.setattr(projection, "choose", lambda *_: ("fp8", "model.attention.fp8=true"))

    dtype = torch.bfloat16 if device == CUDA else torch.float16

    def prepared(strict=True, layers=2, **attention):
        settings = config(
            1, 32, {"backend": "triton", "fp8": True} | attention, norm={"backend": "torch"}, layers=layers
        )
        decoder = Decoder(settings).to(device)
        return decoder, decoder.prepare(device, dtype, strict).describe()

    return prepared


@pytest.mark.kernel
@pytest.mark.parametrize("settings", [{}, SWITCHES | {"layers": 3, "bigram_rows": 64}], ids=["plain", "switches"])
def test_a_run_names_it_and_validates_without_it(settings, prepare, device):
    decoder, paths = prepare(**settings)
    tokens = torch.randint(100, (1, 32), device=device)
    training = decoder(tokens)
    with torch.no_grad():
        validation = decoder(tokens)
        projection.switch(decoder, "torch", device, half(device))
        assert torch.equal(decoder(tokens), validation)
    assert paths["projection"] == "fp8" and 0.005 < relative_error(training, validation) < 0.1


@pytest.mark.kernel
def test_an_edit_that_is_smaller_than_the_rounding_is_not_lost(prepare, monkeypatch):
    project = Attention.project
    monkeypatch.setattr(Attention, "project", lambda *arguments: 1.01 * project(*arguments))
    with pytest.raises(SettingError, match="fp8=true is refused"):
        prepare()
    decoder, paths = prepare(strict=False)
    assert paths["projection"].startswith("torch; left fp8") and decoder.blocks[0].attention.kernel is None


@pytest.mark.kernel
def test_a_wrong_kernel_is_refused(prepare, monkeypatch):
    from model.attention.backends import fp8

    gradients = fp8._attend_backward
    monkeypatch.setattr(fp8, "_attend_backward", lambda grad, *rest: gradients(1.3 * grad, *rest))
    with pytest.raises(SettingError, match=r"fp8=true is refused.*gradient"):
        prepare()
