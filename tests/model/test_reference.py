"""The reference attention against weights worked out by hand, and its layouts against each other."""

import math

import pytest
import torch

from model.attention.mask import Mask
from model.attention.reference import reference_attention
from model.attention.score_mods import Scoring


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [3, 8192])
def test_alibi_weights_by_hand(dtype, length):
    q, k = torch.zeros(1, 3, 1, 8, dtype=dtype), torch.zeros(1, 3, length, 8, dtype=dtype)
    weights = reference_attention(q, k, k, Scoring(alibi=True), return_weights=True).probabilities
    for head in range(3):
        ratio = math.exp(-(2 ** (-8 * (head + 1) / 3)))
        own = (1 - ratio) / (1 - ratio**length)
        assert weights[0, head, 0, -3:].tolist() == pytest.approx([own * ratio**2, own * ratio, own], rel=1e-5)


@pytest.mark.parametrize(
    ("order", "far"), [("alibi_then_cap", math.tanh(3 - 0.5)), ("cap_then_alibi", math.tanh(3) - 0.5)]
)
def test_the_two_orders_and_the_mask_comes_last(order, far):
    x = torch.ones(1, 1, 2, 1)
    scoring = Scoring(3.0, softcap=1.0, alibi=True, order=order, slopes=torch.tensor([0.5]))
    scores = reference_attention(x, x, x, scoring, return_weights=True).scores
    assert scores.flatten().tolist() == pytest.approx([math.tanh(3), -math.inf, far, math.tanh(3)])


def test_a_query_without_keys_has_no_output_and_no_gradient():
    q, k, v = qkv = torch.randn(3, 2, 2, 4, 8, requires_grad=True)
    result = reference_attention(q, k, v, Scoring(softcap=1.0), Mask(torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]])))
    (grad,) = torch.autograd.grad(result.out.sum(), qkv)
    assert not result.out[1].any() and not result.out[0, :, 2:].any() and result.lse[1].isneginf().all()
    assert grad.isfinite().all() and not grad[:, 1].any()


def test_offsets_address_a_partly_filled_cache():
    q, k, v = torch.randn(3, 1, 2, 20, 8)
    scoring = Scoring(softcap=2.0, alibi=True)
    whole = reference_attention(q, k, v, scoring, Mask(chunk_size=6))
    part = reference_attention(
        q[:, :, 9:14], k[:, :, 5:], v[:, :, 5:], scoring, Mask(chunk_size=6, query_offset=9, key_offset=5)
    )
    torch.testing.assert_close(part.out, whole.out[:, :, 9:14])


def test_thd_is_the_rows_of_a_batch_laid_end_to_end():
    q, k, v = qkv = torch.randn(3, 2, 5, 4, 8, dtype=torch.float64, requires_grad=True)
    scoring, bounds = Scoring(softcap=2.0, alibi=True, head_bias=torch.randn(2, 4)), torch.tensor([0, 5, 10])
    rows = reference_attention(q, k[:, :, :2], v[:, :, :2], scoring, layout="bshd", return_weights=True)
    flat = [x.flatten(0, 1) for x in (q, k[:, :, :2], v[:, :, :2])]
    packed = reference_attention(
        *flat, scoring, layout="thd", cu_seqlens_q=bounds, cu_seqlens_k=bounds, return_weights=True
    )
    torch.testing.assert_close(packed.out, rows.out.flatten(0, 1))
    torch.testing.assert_close(packed.lse, rows.lse.transpose(1, 2).flatten(0, 1))
    torch.testing.assert_close(packed.probabilities[:, 5:, 5:], rows.probabilities[1])
    torch.testing.assert_close(
        *(torch.autograd.grad(x.out.square().sum(), qkv, retain_graph=True) for x in (packed, rows))
    )
