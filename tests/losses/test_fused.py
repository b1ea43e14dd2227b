"""The loss whose first product writes exponentials, against the plain one in fp64."""

import pytest
import torch

from losses import linear_cross_entropy, linear_token_logprobs, reference_cross_entropy, reference_token_logprobs
from tests.losses.test_cross_entropy import compare, problem

pytestmark = [pytest.mark.kernel, pytest.mark.hopper, pytest.mark.usefixtures("gpu_rounding")]


def check(inputs, targets, z=0.01, chunk_rows=16, wrap=lambda function: function):
    compare(
        wrap(lambda *t: linear_cross_entropy(*t, targets, z, chunk_rows=chunk_rows, path="triton fused")[0]),
        lambda *t: reference_cross_entropy(*t, targets, z)[0],
        inputs,
        torch.tensor(-3.7, device=targets.device),
    )


@pytest.mark.parametrize(
    ("tokens", "vocab", "width", "ignored", "chunk_rows"),
    [
        (37, 301, 24, 0.25, 16),
        (37, 5, 13, 0.0, 7),
        (150, 512, 136, 0.25, 140),
        (9, 301, 8, 1.0, 16),
        (3, 70001, 8, 0, 4),
    ],
)
def test_awkward_shapes(tokens, vocab, width, ignored, chunk_rows, device):
    check(*problem(device, tokens, vocab, width, ignored, torch.bfloat16), chunk_rows=chunk_rows)


@pytest.mark.parametrize(("spread", "offset"), [(1, -300), (1, 300), (10, 0), (500, 0)])
def test_logits_whose_exponentials_leave_every_range(spread, offset, device):
    """Only the middle chunk has them. Columns past the vocabulary read as 0, far above a logit of -300."""
    (states, weight), targets = problem(device, 48, dtype=torch.bfloat16)
    weight[:, 0], states[:, 0] = 1, 0
    states[16:32] *= spread
    states[16:32, 0] = offset
    check([states, weight], targets, z=1e-4)
    logits = states.double() @ weight.double().T
    exact = torch.nn.functional.cross_entropy(logits, targets)
    loss = linear_cross_entropy(states.requires_grad_(), weight, targets, chunk_rows=16, path="triton fused")[1]
    assert loss.item() == pytest.approx(exact.item(), rel=1e-5)  # these logits are never rounded to bf16


def test_targets_that_are_all_but_certain(device):
    (states, weight), targets = problem(device, ignored=0.0, dtype=torch.bfloat16)
    check([(3 * weight[targets]).to(states.dtype), weight], targets, z=0.0)


def test_a_target_outside_the_vocabulary_gives_nan(device):
    (states, weight), targets = problem(device, dtype=torch.bfloat16)
    targets[3] = 10**6
    assert linear_cross_entropy(states.requires_grad_(), weight, targets, path="triton fused")[0].isnan()


def test_logprobs_under_one_upstream_gradient_per_token(device):
    inputs, targets = problem(device, dtype=torch.bfloat16)
    compare(
        lambda *t: linear_token_logprobs(*t, targets, chunk_rows=16, path="triton fused"),
        lambda *t: reference_token_logprobs(*t, targets),
        inputs,
        torch.randn(len(targets), device=device),
    )


def test_compiled_as_one_graph(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    check(*problem(device, dtype=torch.bfloat16), wrap=torch.compile(fullgraph=True, backend=backend))


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [1, 20])
def test_many_tiles_to_a_program(spread, device):
    (states, weight), targets = problem(device, 1500, 50304, 768, dtype=torch.bfloat16)
    check([states * spread, weight], targets, z=1e-4, chunk_rows=1024)
