"""Known answers from independent implementations. The file's metadata lists the cases, so another can replace it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from losses import linear_cross_entropy, linear_token_logprobs, reference_cross_entropy, reference_token_logprobs
from model.attention.mask import Mask, last_queries
from model.attention.reference import reference_attention
from model.attention.score_mods import Scoring
from model.mlp import situ_glu
from model.norm import normalize, rms_norm

GOLDEN = Path(__file__).with_name("golden.safetensors")
with safe_open(GOLDEN, "pt") as file:
    CASES = json.loads(file.metadata()["cases"])
    TENSORS = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
INPUTS = ("q", "k", "v", "x", "weight", "gate_up", "states")


def scoring_and_mask(case, t):
    order = case.get("order", "alibi_then_cap")
    scoring = Scoring(case.get("scale"), case["softcap"], case["alibi"], order, t.get("slopes"), t.get("head_bias"))
    return scoring, Mask(t.get("document_ids"), case["causal"], case.get("chunk_size"), case.get("window"))


def attention(case, t, base2=False):
    bounds = {name: t.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    layout = case.get("layout", "bhsd")
    result = reference_attention(
        t["q"], t["k"], t["v"], *scoring_and_mask(case, t), layout=layout, base2=base2, **bounds
    )
    return {"out": result.out, "lse": result.lse}


def triton_attention(case, t):
    from model.attention.backends.triton_backend import triton_attention

    scoring, mask = scoring_and_mask(case, t)
    (_, heads, queries, _), keys = t["q"].shape, t["k"].shape[2]
    q = torch.nn.functional.pad(t["q"], (0, 0, keys - queries, 0))  # the kernel takes as many queries as keys
    qkv = torch.cat([q, t["k"], t["v"]], 1).transpose(1, 2)
    first = mask.first_keys(keys, keys, qkv.device)
    settings = (scoring.softcap or 0.0, scoring.alibi, scoring.order == "cap_then_alibi", False)
    out, *_ = triton_attention(qkv, first, last_queries(first, keys), heads, *settings)
    return {"out": out.transpose(1, 2)[:, :, keys - queries :]}


def triton_situ_glu(case, t):
    from model.mlp.backends.glu import situ_glu_backward, situ_glu_forward

    gate_up, caps = t["gate_up"].detach(), (case["gate_cap"] or 0.0, case["up_cap"] or 0.0)
    return {
        "out": situ_glu_forward(gate_up, *caps),
        "grad_gate_up": situ_glu_backward(gate_up, t["grad_out"], *caps)[0],
    }


def fla_norm(case, t):
    from model.backends.norm_fla import fla_rms_norm

    return {"out": fla_rms_norm(t["x"], t["weight"], case["eps"])}


def cross_entropy(function, **options):
    def compute(case, t):
        results = function(t["states"], t["weight"], t["targets"], case["z_loss_coefficient"], **options)
        return dict(zip(("objective", "cross_entropy", "z_loss"), results, strict=True))

    return compute


def logprobs(function, **options):
    return lambda case, t: {"out": function(t["states"], t["weight"], t["targets"], **options)}


REFERENCE_ATTENTION = {"reference": attention, "base2": lambda case, t: attention(case, t, base2=True)}
IMPLEMENTATIONS = {
    "attention": REFERENCE_ATTENTION | {"triton": triton_attention},
    "attention_layout": REFERENCE_ATTENTION,
    "rms_norm": {
        "reference": lambda case, t: {"out": rms_norm(t["x"], t["weight"], case["eps"])},
        "factored": lambda case, t: {"out": normalize(t["x"], case["eps"]) * (1 + t["weight"])},
        "fla": fla_norm,
    },
    "situ_glu": {
        "reference": lambda case, t: {"out": situ_glu(t["gate_up"], case["gate_cap"], case["up_cap"])},
        "triton": triton_situ_glu,
    },
    "linear_cross_entropy": {
        "reference": cross_entropy(reference_cross_entropy),
        "chunked": cross_entropy(linear_cross_entropy, chunk_rows=7, path="torch"),
        "triton": cross_entropy(linear_cross_entropy, chunk_rows=7, path="triton"),
    },
    "linear_token_logprobs": {
        "reference": logprobs(reference_token_logprobs),
        "chunked": logprobs(linear_token_logprobs, chunk_rows=7, path="torch"),
        "triton": logprobs(linear_token_logprobs, chunk_rows=7, path="triton"),
    },
}
MARKS = {"triton": pytest.mark.kernel, "fla": pytest.mark.gpu}


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(name, implementation, marks=MARKS.get(implementation, ()))
        for name, case in CASES.items()
        for implementation in IMPLEMENTATIONS[case["op"]]
    ],
)
def test_golden(name, implementation, device):
    case = CASES[name]
    t = {key.split("/")[1]: value.to(device, copy=True) for key, value in TENSORS.items() if key.split("/")[0] == name}
    inputs = {key: t[key].requires_grad_() for key in INPUTS if f"grad_{key}" in t}
    results = IMPLEMENTATIONS[case["op"]][implementation](case, t)
    if missing := {key: value for key, value in inputs.items() if f"grad_{key}" not in results}:
        grads = torch.autograd.grad(
            results.get("objective", results.get("out")), list(missing.values()), t.get("grad_out")
        )
        results |= {f"grad_{key}": grad for key, grad in zip(missing, grads, strict=True)}
    for key, result in results.items():
        torch.testing.assert_close(
            result, t[key], atol=case["atol"], rtol=0, msg=lambda text, key=key: f"{key}: {text}"
        )
