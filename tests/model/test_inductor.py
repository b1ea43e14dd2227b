"""The `inductor` backend's attention is rewritten into SDPA, or the compile fails."""

import pytest
import torch

from model.attention.backends.inductor import verifying_options
from model.attention.mask import Mask
from model.backends.paths import build_backend
from tests.model.cases import CPU, CUDA, config


@pytest.mark.parametrize(
    ("where", "dtype"),
    [
        (CPU, torch.float32),
        *(pytest.param(CPU, dtype, marks=pytest.mark.slow) for dtype in (torch.bfloat16, torch.float16)),
        *(pytest.param(CUDA, dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
    ],
    ids=str,
)
def test_rewritten_in_training_and_inference(where, dtype):
    backend = build_backend("inductor", config(2, 32, {"softcap": None}), where, dtype)
    ids = torch.ones(2, 128, dtype=torch.long, device=where)
    qkv, plan = torch.randn(2, 128, 6, 32, dtype=dtype, device=where, requires_grad=True), backend.plan(Mask(ids), ids)
    trained, dropped = backend.attend(qkv, plan, None, 0.0), backend.attend(qkv, plan, None, 0.5)
    (trained + dropped).sum().backward()
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        inferred = backend.attend(qkv, plan, None, 0.0)
    assert any("scaled_dot_product" in event.name for event in profile.events())
    torch.testing.assert_close(inferred, trained, atol=4 * torch.finfo(dtype).eps, rtol=0.01)
    assert qkv.grad.isfinite().all() and not torch.allclose(dropped, trained)


def test_attention_that_is_not_rewritten_fails_to_compile():
    def capped(q, k, v):
        return torch.tanh(q @ k.mT).softmax(-1) @ v

    with pytest.raises(Exception, match="did not rewrite attention"):
        torch.compile(capped, options=verifying_options())(*torch.randn(3, 2, 2, 8, 16))
