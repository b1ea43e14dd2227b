"""Set-up catches a backend that computes something else than the plain code, whichever of the two was changed."""

import copy
import dataclasses
import pkgutil
import random

import numpy as np
import pytest
import torch

from losses import LinearCrossEntropy, reference_cross_entropy
from losses.backends import BACKENDS as LOSSES
from model import Decoder, SettingError
from model.attention.backends.support import SUPPORT
from model.attention.mask import Mask
from model.mlp import layer
from tests.model.cases import CPU, CUDA, config, select

IDS = torch.tensor([[1] * 9 + [2] * 20 + [0] * 3])


def wrap(monkeypatch, name, change):
    """Put `change(original, *arguments)` in place of a function."""
    original = pkgutil.resolve_name(name)
    monkeypatch.setattr(name, lambda *arguments, **options: change(original, *arguments, **options))


def too_large(original, *arguments):
    return 1.05 * original(*arguments)


def wrong_gradient(original, *arguments):
    out = original(*arguments)
    return out + 0.1 * (out - out.detach())


@pytest.fixture
def kernels(device, monkeypatch):
    """Let `auto` choose the Triton kernels, on the CPU too. Gives `prepare(**settings) -> (decoder, paths)`."""
    if device == CPU:
        monkeypatch.setattr("model.mlp.backends.triton_obstacle", lambda device: None)
        monkeypatch.setitem(SUPPORT, "triton", dataclasses.replace(SUPPORT["triton"], cpu=True))

    def prepare(attention=None, strict=True, **settings):
        attention = {"backend": "reference"} | (attention or {})
        decoder = Decoder(config(1, 32, attention, **{"layers": 1, "norm": {"backend": "torch"}} | settings)).to(device)
        return decoder, decoder.prepare(device, torch.bfloat16 if device == CUDA else torch.float16, strict)

    return prepare


def computes_the_plain_model(decoder):
    plain, ids = Decoder(decoder.config).to(decoder.head_weight.device), IDS.to(decoder.head_weight.device)
    plain.load_state_dict(decoder.state_dict())
    plain.compute_dtype = decoder.compute_dtype
    return (decoder(ids, ids) - plain(ids, ids)).float().norm() < 0.02 * plain(ids, ids).float().norm()


@pytest.mark.kernel
def test_right_kernels_pass_and_no_random_state_changes(kernels, device):
    decoder, paths = kernels({"backend": "triton", "window": 500})
    assert (paths.attention, paths.norm, paths.left) == ("triton", "torch", {}) and paths.mlp.startswith("triton")

    def states():
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == CUDA else [])]
        return [state.tolist() for state in generators], random.getstate(), np.random.get_state()[1].tolist()

    before, weights = states(), copy.deepcopy(decoder.state_dict())
    with torch.inference_mode():
        decoder.prepare(device, decoder.compute_dtype)
        assert LinearCrossEntropy().prepare(device, decoder.compute_dtype, decoder).endswith("(chunked)")
    assert states() == before and all(weight.grad is None for weight in decoder.parameters())
    torch.testing.assert_close(decoder.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.kernel
@pytest.mark.parametrize("fault", ["output", "gradient", "no cap", "edited definition"])
def test_a_wrong_mlp_kernel(fault, kernels, monkeypatch):
    faults = {"output": too_large, "gradient": wrong_gradient, "no cap": lambda f, *arguments: f(*arguments[:-1], None)}
    if fault in faults:
        for kernel in ("model.mlp.backends.glu.triton_mlp", "model.mlp.backends.fused.fused_mlp"):
            wrap(monkeypatch, kernel, faults[fault])
    else:
        monkeypatch.setitem(layer.ACTIVATIONS, "situ_glu", lambda x: x[..., :96].relu() ** 2 * x[..., 96:])
    decoder, paths = kernels()
    assert paths.mlp == "torch" and "differs from the plain code" in paths.describe()["mlp"]
    assert computes_the_plain_model(decoder)
    if fault != "no cap":  # which changes both, by nearly as much
        assert ("gradient" in paths.left["mlp"]) == (fault == "gradient")
    with pytest.raises(SettingError, match=r"(?s)model.mlp.backend=triton is refused.*model.mlp.backend=auto"):
        kernels(mlp={"width": 96, "backend": "triton"})
    with pytest.raises(SettingError, match="differs"):
        decoder.blocks[0].mlp.use("triton")


def uncapped(original, qkv, first, last, heads, cap, *rest):
    return original(qkv, first, last, heads, 0.0, *rest)


def far_keys_hidden(original, mask, queries, keys, device):
    return original(mask, queries, keys, device).triu(-200)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("model.attention.backends.triton_backend.Triton.attend", too_large, "output"),
        ("model.attention.backends.triton_backend.Triton.attend", wrong_gradient, "gradient"),
        ("model.attention.backends.triton_backend.triton_attention", uncapped, "output"),
        (
            "model.attention.backends.triton_backend.Triton.plan",
            lambda f, self, mask, tokens: f(self, Mask(), tokens),
            "output",
        ),
        ("model.attention.score_mods.alibi_slope", too_large, "differs"),
        ("model.attention.mask.Mask.visible", far_keys_hidden, "Mask.visible"),
    ],
)
def test_a_wrong_attention_kernel(name, change, words, kernels, monkeypatch):
    wrap(monkeypatch, name, (lambda f, *arguments: 2 * f(*arguments)) if "slope" in name else change)
    with pytest.raises(SettingError, match=f"model.attention.backend=triton is refused.*{words}"):
        kernels({"backend": "triton"}, mlp={"width": 96, "backend": "torch"})


@pytest.mark.gpu
def test_auto_leaves_flex_for_the_compiled_reference_under_a_new_mask(monkeypatch):
    wrap(monkeypatch, "model.attention.mask.Mask.visible", lambda f, *arguments: f(*arguments).triu(-5))
    decoder = Decoder(config(2, 32, compile=True)).cuda()
    assert decoder.prepare(CUDA, torch.bfloat16).describe()["attention"].startswith("reference (exact tanh); left flex")
    assert computes_the_plain_model(decoder)


def test_the_trials_do_not_depend_on_the_default_device():
    decoder = Decoder(config(attention={"softcap": None} | select("sdpa/math")))
    with torch.device("meta"):
        assert not decoder.prepare(CPU, torch.float32).left
        assert LinearCrossEntropy().prepare(CPU, torch.float32, decoder) == "torch (chunked)"


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("backend", "kernel"),
    [("triton fp8", "fp8_mlp"), pytest.param("triton fused fp8", "fused_fp8_mlp", marks=pytest.mark.hopper)],
)
def test_fp8_passes_its_trial(backend, kernel, device, gpu_rounding):
    mlp = Decoder(config(2, 32)).blocks[0].mlp.to(device)
    mlp.use(backend, dtype=torch.bfloat16 if device == CUDA else torch.float32)
    assert mlp.kernel.__name__ == kernel


def test_a_backend_that_a_command_chose_gives_way(monkeypatch):
    wrap(monkeypatch, "model.attention.backends.sdpa.SDPA.attend_biased", too_large)
    decoder = Decoder(config(attention={"softcap": None} | select("sdpa/math")))
    assert decoder.prepare(CPU, torch.float32, strict=False).attention == "reference"
    assert computes_the_plain_model(decoder)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.norm.normalize", too_large),
        ("model.norm.normalize", wrong_gradient),
        ("model.norm.rms_norm", lambda f, x, weight, eps: f(x - x.mean(-1, keepdim=True), weight, eps)),
        ("model.mlp.layer.MLP.forward", lambda f, self, x, residual: f(self, x, residual) + x.values),
    ],
    ids=["output", "gradient", "edited definition", "a reader that leaves out the gain"],
)
def test_a_wrongly_folded_norm(name, change, monkeypatch):
    wrap(monkeypatch, name, change)
    decoder = Decoder(config())
    for weight in decoder.parameters():
        weight.data += 0.3 * (weight.ndim == 1)
    paths = decoder.prepare(CPU, torch.float32)
    assert paths.norm == "torch unfolded" and "differs" in paths.left["norm"] and computes_the_plain_model(decoder)


@pytest.mark.gpu
@pytest.mark.parametrize("change", [too_large, wrong_gradient, lambda f, x, weight, eps: f(x, weight, 0.0)])
def test_a_wrong_norm_kernel(change, kernels, monkeypatch):
    assert kernels(norm={})[1].norm == "fla"
    wrap(monkeypatch, "model.backends.norm_fla.fla_rms_norm", change)
    assert kernels(norm={})[1].norm == "torch unfolded"
    with pytest.raises(SettingError, match=r"model\.norm\.backend=fla is refused"):
        kernels(norm={"backend": "fla"})


def without_z(original, logits, targets, row_weights, z, *rest):
    return original(logits, targets, row_weights, 0.0, *rest)


def smoothed(original, *arguments):
    logprobs, lse = original(*arguments)
    return 0.99 * logprobs, lse


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("losses.backends.chunked.softmax_gradient", without_z),
        ("losses.reference._scores", smoothed),
        ("model.decoder.Decoder.logits", lambda f, *arguments: 30 * torch.tanh(f(*arguments) / 30)),
    ],
    ids=["gradient", "edited definition", "capped logits"],
)
def test_the_loss_follows_its_definition_and_the_decoders_logits(name, change, monkeypatch):
    wrap(monkeypatch, name, change)
    decoder, loss = Decoder(config()), LinearCrossEntropy(chunk_rows=7)
    assert loss.prepare(CPU, torch.float32, decoder).startswith("reference; left torch, since")
    states, targets = 9 * torch.randn(1, 32, 64), torch.where(IDS > 0, IDS, -100)
    expected = reference_cross_entropy(states, None, targets, head=decoder.logits)
    torch.testing.assert_close(loss(states, decoder.head_weight, targets, divisor=58)[0], expected[0] / 2)
    torch.testing.assert_close(-loss.token_logprobs(states, decoder.head_weight, targets).sum() / 29, expected[1])


@pytest.mark.kernel
def test_a_wrong_loss_kernel(device, monkeypatch):
    monkeypatch.setattr(type(LOSSES["triton"]), "runs", lambda self, *where: not self.bf16_on_nvidia)
    assert LinearCrossEntropy().prepare(device, torch.float16) == "triton (chunked)"
    wrap(monkeypatch, "losses.backends.kernel.triton_softmax_gradient", without_z)
    assert "left triton, since its gradient" in LinearCrossEntropy().prepare(device, torch.float16)
    with pytest.raises(ValueError, match=r"loss\.backend=triton is refused"):
        LinearCrossEntropy(backend="triton").prepare(device, torch.float16)
