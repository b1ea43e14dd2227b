"""The chunked losses against the plain ones in fp64."""

import pytest
import torch
import torch.nn.functional as F

from losses import (
    LinearCrossEntropy,
    linear_cross_entropy,
    linear_token_logprobs,
    reference_cross_entropy,
    reference_token_logprobs,
)
from tests.accuracy import assert_as_accurate, half_precision, relative_error, with_gradients

PATHS = pytest.mark.parametrize("path", ["torch", pytest.param("triton", marks=pytest.mark.kernel)])


def problem(device, tokens=37, vocab=301, width=24, ignored=0.25, dtype=torch.float32):
    torch.manual_seed(0)
    states, weight = (
        torch.randn(tokens, width, device=device),
        torch.randn(vocab, width, device=device) * 2 * width**-0.5,
    )
    targets = torch.randint(vocab, (tokens,), device=device)
    return [states.to(dtype), weight.to(dtype).float()], targets.masked_fill(
        torch.rand(tokens, device=device) < ignored, -100
    )


def compare(fast, plain, inputs, upstream):
    exact = with_gradients(plain, [x.double() for x in inputs], upstream)
    assert_as_accurate(
        with_gradients(fast, inputs, upstream), with_gradients(plain, inputs, upstream), exact, inputs[0].dtype
    )


@PATHS
@pytest.mark.parametrize("ignored", [0.0, 0.25, 1.0])
@pytest.mark.parametrize(("vocab", "half"), [(301, False), (9001, True), (50257, True), (53249, True)])
def test_cross_entropy_under_an_upstream_gradient(path, ignored, vocab, half, device):
    inputs, targets = problem(
        device,
        37 if vocab < 50000 or device.type == "cuda" else 5,
        vocab=vocab,
        ignored=ignored,
        dtype=half_precision(device) if half else torch.float32,
    )
    compare(
        lambda *t: linear_cross_entropy(*t, targets, 0.01, chunk_rows=16, path=path)[0],
        lambda *t: reference_cross_entropy(*t, targets, 0.01)[0],
        inputs,
        torch.tensor(-3.7, device=device),
    )


@PATHS
@pytest.mark.parametrize("ignored", [0.0, 0.25, 1.0])
def test_logprobs_under_one_upstream_gradient_per_token(path, ignored, device):
    inputs, targets = problem(device, ignored=ignored)
    compare(
        lambda *t: linear_token_logprobs(*t, targets, chunk_rows=16, path=path),
        lambda *t: reference_token_logprobs(*t, targets),
        inputs,
        torch.randn(len(targets), device=device),
    )


@PATHS
def test_compiled_as_one_graph(path, device):
    def both(states, weight, targets):
        return (
            linear_cross_entropy(states, weight, targets, path=path)[0]
            + linear_token_logprobs(states, weight, targets, path=path).mean()
        )

    def plain(states, weight, targets):
        return (
            reference_cross_entropy(states, weight, targets)[0]
            + reference_token_logprobs(states, weight, targets).mean()
        )

    compiled = torch.compile(both, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for ignored in (0.0, 0.25, 1.0):
        inputs, targets = problem(device, ignored=ignored)
        compare(
            lambda *t, y=targets: compiled(*t, y),
            lambda *t, y=targets: plain(*t, y),
            inputs,
            torch.ones((), device=device),
        )


def test_coefficient_zero_is_plain_cross_entropy_and_z_loss_stays_out_of_it(device):
    (states, weight), targets = problem(device)
    states.requires_grad_()
    plain = F.cross_entropy(states @ weight.T, targets)
    objective, cross_entropy, z_loss = linear_cross_entropy(states, weight, targets, 0.0)
    torch.testing.assert_close((objective, cross_entropy, z_loss), (plain, plain, plain * 0))
    torch.testing.assert_close(linear_cross_entropy(states, weight, targets, 0.5)[1], plain)
    assert objective.requires_grad and not cross_entropy.requires_grad and not z_loss.requires_grad


def test_parts_over_one_divisor_add_up_to_the_mean(device):
    (states, weight), targets = problem(device)
    loss, count = LinearCrossEntropy(0.01), (targets != -100).sum().item()
    parts = [torch.stack(loss(states[rows], weight, targets[rows], count)) for rows in (slice(3), slice(3, None))]
    torch.testing.assert_close(sum(parts), torch.stack(loss(states, weight, targets)))


def test_the_weight_gradients_error_does_not_grow_with_the_chunks(device):
    inputs, targets = problem(device, tokens=1024, vocab=64, dtype=torch.bfloat16)
    one = torch.ones((), device=device)
    exact = with_gradients(lambda *t: reference_cross_entropy(*t, targets)[0], [x.double() for x in inputs], one)[2]
    whole, chunked = (
        relative_error(
            with_gradients(lambda *t, n=rows: linear_cross_entropy(*t, targets, chunk_rows=n)[0], inputs, one)[2], exact
        )
        for rows in (1024, 4)
    )
    assert chunked < 1.1 * whole


@PATHS
def test_fp16_keeps_the_gradient_of_unlikely_tokens(path, device):
    """Their probabilities are near 1e-7, and the divisor is a large batch's. Unscaled, fp16 would hold neither."""
    (states, weight), targets = problem(device, tokens=8, ignored=0.0, dtype=torch.float16)
    states[:, 0], weight[:, 0], weight[200:, 0], targets = 1, 0, -10, targets % 200
    scale = torch.tensor(65536.0, device=device)
    grads = with_gradients(
        lambda *t: linear_cross_entropy(*t, targets, divisor=2**19, path=path)[0], [states, weight], scale
    )
    exact = with_gradients(
        lambda *t: reference_cross_entropy(*t, targets)[0] * 8 / 2**19, [states.double(), weight.double()], scale
    )
    assert relative_error(grads[1], exact[1]) < 0.005 and relative_error(grads[2][200:], exact[2][200:]) < 0.005


@pytest.mark.kernel
def test_fp8_stays_within_its_rounding(device, gpu_rounding):
    """Logits of size 2 from two e4m3 factors are off by about 0.075, and so, relatively, is each probability."""
    inputs, targets = problem(device, 150, 400, 48, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    upstream = torch.tensor(3.0, device=device)
    with torch.compiler.set_stance("default" if device.type == "cuda" else "force_eager"):
        results = with_gradients(
            lambda *t: linear_cross_entropy(*t, targets, 0.01, chunk_rows=32, path="triton fp8")[0], inputs, upstream
        )
    exact = with_gradients(
        lambda *t: reference_cross_entropy(*t, targets, 0.01)[0], [x.double() for x in inputs], upstream
    )
    errors = list(map(relative_error, results, exact))
    assert errors[0] < 0.003 and max(errors) < 0.05, errors


@pytest.mark.gpu
def test_the_last_rows_of_more_than_2_to_the_31_logits(device):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    inputs, targets = problem(device, 32768, 128256, 64, ignored=0.0, dtype=torch.bfloat16)
    upstream = torch.ones(32768, device=device)
    results = with_gradients(lambda *t: linear_token_logprobs(*t, targets, chunk_rows=32768), inputs, upstream)
    last = [inputs[0][-64:], inputs[1]]
    plain, exact = (
        with_gradients(lambda *t: reference_token_logprobs(*t, targets[-64:]), tensors, upstream[-64:])[:2]
        for tensors in (last, [x.double() for x in last])
    )
    assert_as_accurate([x[-64:] for x in results[:2]], plain, exact, torch.bfloat16)


@pytest.mark.parametrize(
    "settings", [{"z_loss_coefficient": -1}, {"backend": "liger"}, {"chunk_rows": 0}, {"fp8": "no"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"loss.{next(iter(settings))}="):
        LinearCrossEntropy(**settings)
