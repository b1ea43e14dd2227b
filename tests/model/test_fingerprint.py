"""The fingerprint changes with what the code computes, and with nothing else."""

import pytest
import torch

from model import DecoderConfig
from model.attention.mask import Mask
from model.checks.fingerprint import fingerprint, same_function
from model.mlp import layer
from tests.model.cases import config

RELEASED = [
    *(0.458437, 0.855702, -1.399561, -0.105295, -0.301819, -0.588659, -0.743331, 2.093128),
    *(2.781629, 0.396916, -0.376349, -0.445614, -0.372479, 0.970592, -0.140434, 1.218706),
    0.093344,
]


def test_the_default_model_has_the_fingerprint_that_checkpoints_hold():
    assert same_function(fingerprint(DecoderConfig(50257)), RELEASED)


def test_it_depends_on_no_seed_or_backend_and_draws_no_random_number():
    first = fingerprint(config())
    state = torch.manual_seed(5).get_state()
    assert fingerprint(config(attention={"backend": "triton"}, compile=True, init_std=1.0, vocab_size=999)) == first
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("cap", "same"),
    [
        (lambda x, c: (c * (2 * torch.sigmoid(2 * x.float() / c) - 1)).to(x.dtype), True),
        (lambda x, c: 1.01 * c * torch.tanh(x / (1.01 * c)), False),
        (lambda x, c: c * torch.tanh(x.clamp(max=10) / c), False),
    ],
    ids=["rewritten in fp32", "caps 1% wider", "a clamp on large values"],
)
def test_an_edit_of_the_cap(cap, same, monkeypatch):
    settings = DecoderConfig(50257, layers=32)
    before = fingerprint(settings)
    monkeypatch.setattr(layer, "cap", cap)
    assert same_function(fingerprint(settings), before) == same


def test_an_edit_of_the_mask_far_from_the_query(monkeypatch):
    before, visible = fingerprint(config()), Mask.visible
    monkeypatch.setattr(Mask, "visible", lambda *arguments: visible(*arguments).triu(-1500))
    assert not same_function(fingerprint(config()), before)


def test_code_with_a_size_of_its_own_gets_the_true_widths(monkeypatch):
    monkeypatch.setitem(layer.ACTIVATIONS, "fixed", lambda x: x[..., :96] * torch.linspace(0, 1, 96))
    assert len(fingerprint(config(mlp={"width": 96, "activation": "fixed"}))) == 17
