"""The built-in layers against their definitions, written out here in fp64 for one document at a time."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F

from model import Decoder
from model.backends.proof import waits_for_gpu
from model.checks.miniature import layer_context
from model.generation.generator import Generator, Sampling
from model.layer import run_layer
from model.layers.delta import Delta
from model.layers.experts import Experts
from model.mlp.layer import situ_glu
from tests.accuracy import assert_as_accurate, relative_error
from tests.model.cases import CPU, CUDA, config, layout
from tests.model.own_layers import named


def delta_on_one_text(layer, x):
    heads, kernel = layer.heads, layer.conv.view(4, 1, -1).flip(0).permute(2, 1, 0)
    mixed = F.conv1d(F.pad((x @ layer.qkv.weight.T).T, (3, 0)), kernel, groups=len(kernel)).T
    q, k, v = F.silu(mixed).unflatten(1, (3, heads, -1)).unbind(1)
    q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    for_decay, for_gate = (x @ layer.low_rank.weight.T).chunk(2, 1)
    step = F.softplus(for_decay @ layer.to_decay.weight.T + layer.step_bias).unflatten(1, (heads, -1))
    decay, beta = (-layer.log_rate.exp()[:, None] * step).exp(), torch.sigmoid(x @ layer.to_beta.weight.T)
    memory, outs = x.new_zeros(heads, q.shape[2], q.shape[2]), []
    for t in range(len(x)):
        memory = decay[t][:, :, None] * memory
        error = v[t] - torch.einsum("hkv,hk->hv", memory, k[t])
        memory = memory + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outs.append(torch.einsum("hkv,hk->hv", memory, q[t]) / q.shape[2] ** 0.5)
    out = F.rms_norm(torch.stack(outs), q.shape[2:], 1 + layer.out_norm, 1e-6).flatten(1)
    return (out * torch.sigmoid(for_gate @ layer.to_gate.weight.T)) @ layer.out.weight.T


def delta_definition(layer, x, ids):
    rows = []
    for row, row_ids in zip(x, ids, strict=True):
        lengths = row_ids.unique_consecutive(return_counts=True)[1].tolist()
        rows.append(torch.cat([delta_on_one_text(layer, text) for text in row.split(lengths)]))
    return torch.stack(rows), 0


def experts_definition(layer, x, ids):
    probabilities = (x @ layer.router.T).softmax(-1)
    chosen = probabilities >= probabilities.topk(layer.active).values[..., -1:]
    factors = probabilities * chosen
    if layer.active > 1:
        factors = layer.active * factors / factors.sum(-1, keepdim=True)
    every = torch.einsum("bteh,ewh->btew", situ_glu(torch.einsum("btw,ehw->bteh", x, layer.gate_up), 4, 25), layer.down)
    balance = 0
    for row, real in enumerate(ids != 0):
        if real.any():
            shares = chosen[row, real].double().mean(0) / layer.active
            balance += real.sum() * layer.experts * (shares * probabilities[row, real].mean(0)).sum()
    return (every * factors[..., None]).sum(2), layer.balance * balance / (ids != 0).sum()


def as_a_layer(layer, x, ids):
    output = run_layer(layer, x, layer_context(ids))
    return output.value, sum(output.losses.values())


def in_a_large_batch(layer, x, ids):
    """flash-linear-attention has other kernels for that."""
    out, loss = as_a_layer(layer, x.repeat(10, 1, 1), ids.repeat(10, 1))
    return out[: len(x)], loss


def with_gradients(function, layer, x, ids):
    x = x.detach().requires_grad_()
    out, loss = function(layer, x, ids)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out) * (ids != 0)[..., None]
    gradients = torch.autograd.grad((out * upstream).sum() + 1000 * loss, [x, *layer.parameters()])
    return [out.detach() * (ids != 0)[..., None], *gradients]


def build(name, width):
    torch.manual_seed(0)
    if name == "delta":
        layer = Delta(width, max(2, width // 128), width**-0.5, width**-0.5)
        torch.nn.init.normal_(layer.out_norm, std=0.3)
        return layer, delta_definition
    layer = Experts(width, 2 * width, width**-0.5, width**-0.5, 4.0, 25.0, active=int(name[-1]))
    layer.router.data[3] = -1  # with the inputs below, it gets no token
    return layer, experts_definition


def packed_input(rows, length, width, device):
    return torch.randn(rows, length, width).add(0.5).to(device), layout(random.Random(3), rows, length).to(device)


@pytest.mark.parametrize("name", ["delta", "experts 2", "experts 1"])
def test_the_plain_code_is_the_definition(name):
    layer, definition = build(name, 16)
    x, ids = packed_input(4, 24, 16, CPU)
    found, expected = (with_gradients(side, layer.double(), x.double(), ids) for side in (as_a_layer, definition))
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "backend"), [("delta", "fla"), ("experts 2", "grouped products")])
def test_the_gpu_backend_is_as_accurate_as_plain_bf16(name, backend, compiled):
    plain, definition = build(name, 640)
    x, ids = packed_input(4, 333, 640, CUDA)
    x, fast, exact = x.bfloat16(), copy.deepcopy(plain.cuda()), copy.deepcopy(plain).double()
    if fast.prepare(CUDA, torch.bfloat16) != backend:
        pytest.skip(f"this GPU has no {backend}")
    run = torch.compile(in_a_large_batch, fullgraph=True, dynamic=False) if compiled else as_a_layer
    found, truth = with_gradients(run, fast, x, ids), with_gradients(definition, exact, x.double(), ids)
    rounded = with_gradients(as_a_layer, plain, x, ids)
    for results in (found, rounded):
        print(name, [round(relative_error(*pair), 4) for pair in zip(results, truth, strict=True)])
    assert_as_accurate(found, rounded, truth, torch.bfloat16)
    assert not waits_for_gpu(lambda: run(fast, x.requires_grad_(), ids)[0].sum().backward())
    if name != "delta":
        assert not found[3][3].any() and not found[4][3].any()


def test_experts_report_their_use_and_leave_padding_out():
    layer, _ = build("experts 2", 16)
    layer.router.data.zero_()[:2] = 9  # a positive input chooses these two, and a negative one neither
    x, ids = torch.ones(1, 8, 16), torch.tensor([[1] * 5 + [0] * 3])
    x[:, 5:] = -1
    output = run_layer(layer, x, layer_context(ids))
    assert output.metrics["busiest_expert"] == 4 and output.losses["balance"].item() == pytest.approx(0.04)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"mixer": ["delta", "attention"]}, "CUDA graph"),
        ({"mixer": [named("StatefulConv"), "attention"]}, "CUDA graph"),
        ({"mlp": {"layer": "experts", "width": 64}}, "eager, since the model's code makes the host wait for the GPU"),
    ],
)
def test_cached_generation_equals_uncached_on_the_gpu(settings, step, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    generator = Generator(Decoder(config(layers=4, **settings)).cuda().eval())
    prompts, sampling = [[5], list(range(70))], Sampling(40, temperature=1.0)
    expected = generator.generate(prompts, (), sampling, batch_size=1, cached=False)
    assert generator.generate(prompts, (), sampling) == generator.generate(prompts, (), sampling) == expected
    assert generator.paths["step"] == step
