"""What Flex offers beyond the backends' common ground. On a CPU it has a forward pass only."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from model.attention.backends.flex import block_mask, flex_attention
from model.attention.backends.tanh import approx_tanh
from model.attention.mask import Mask
from model.attention.reference import reference_attention
from model.attention.score_mods import Scoring
from model.backends.paths import build_backend
from tests.model.cases import CPU, CUDA, config


@pytest.mark.parametrize(
    ("order", "queries", "query_offset", "where"),
    [
        pytest.param("alibi_then_cap", 200, None, CPU, marks=pytest.mark.slow),
        ("cap_then_alibi", 50, 117, CPU),
        pytest.param("alibi_then_cap", 200, None, CUDA, marks=pytest.mark.gpu),
        pytest.param("cap_then_alibi", 50, 117, CUDA, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_offsets_slopes_head_bias_and_lse(where, order, queries, query_offset):
    ids = torch.tensor([[1] * 70 + [2] * 130, [1] * 140 + [0] * 60], device=where)
    q, (k, v) = torch.randn(2, 4, queries, 32, device=where), torch.randn(2, 2, 2, 200, 32, device=where)
    slopes, bias = torch.rand(4, device=where), torch.randn(2, 4, device=where)
    scoring = Scoring(0.4, 1.0, True, order, slopes, bias, tanh=approx_tanh if where == CPU else torch.tanh)
    mask = Mask(ids, chunk_size=96, query_offset=query_offset, key_offset=7)
    blocks = block_mask(mask, queries, 200, where, rows=2)
    out, lse = flex_attention(
        q, k, v, scoring, blocks, offset=mask.offset(queries, 200), key_offset=7, return_lse=where == CUDA
    )
    expected = reference_attention(q, k, v, scoring, mask)
    torch.testing.assert_close(out, expected.out, atol=2e-5, rtol=0)
    if where == CUDA:
        torch.testing.assert_close(lse, expected.lse, atol=2e-5, rtol=0)


def test_approx_tanh_is_exact_when_not_compiled():
    x = torch.randn(9, dtype=torch.float64, requires_grad=True)
    assert torch.equal(approx_tanh(x), torch.tanh(x)) and torch.autograd.gradcheck(approx_tanh, x)


@pytest.mark.gpu
@pytest.mark.parametrize("switch", [True, False])
def test_the_instruction_is_there_exactly_when_asked_for(switch):
    options = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32}
    backend = build_backend(
        "flex", config(2, 64, {"approx_tanh": switch, "kernel_options": options}), CUDA, torch.bfloat16
    )
    ids = torch.ones(1, 128, dtype=torch.long, device=CUDA)
    qkv = torch.randn(1, 128, 6, 64, device=CUDA, dtype=torch.bfloat16, requires_grad=True)
    plan = backend.plan(Mask(ids), ids)
    _, sources = run_and_get_code(lambda: backend.attend(qkv, plan, None, 0.0).sum().backward())
    assert ["tanh.approx.f32" in source for source in sources] == [switch, switch]
    assert "BLOCK_M : tl.constexpr = 32" in sources[0]
