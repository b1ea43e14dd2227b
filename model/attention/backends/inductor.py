"""Attention written out step by step, which Inductor's pattern matcher rewrites into SDPA.

The matcher fails in silence, and the model then holds every score in memory. So two compiler passes stand around it,
and the second stops the compile unless a rewrite took place.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from model.attention.backends.sdpa import DenseBias
from model.config import DecoderConfig


def written_out(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """These very operations make one of the matcher's patterns."""
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    weights = torch.softmax(scores + bias, dim=-1)
    if dropout:
        weights = torch.dropout(weights, dropout, True)
    return weights @ v


class _CountRewrites(CustomGraphPass):
    """Notes how many attentions Inductor has rewritten so far."""

    count = 0

    def __call__(self, graph: torch.fx.Graph) -> None:
        self.count = counters["inductor"]["fuse_attention"]

    def uuid(self) -> str:
        """Part of the disk cache's key, so a graph found there has passed the check."""
        return type(self).__name__


class _RequireRewrite(_CountRewrites):
    """Raises unless that number has grown since the pass `before`."""

    def __init__(self, before: _CountRewrites) -> None:
        self.before = before

    def __call__(self, graph: torch.fx.Graph) -> None:
        super().__call__(graph)
        if self.count == self.before.count:
            raise RuntimeError(
                f"Inductor (torch {torch.__version__}) did not rewrite attention into SDPA.\n"
                "Set model.attention.backend=sdpa to call it directly."
            )


def verifying_options() -> dict[str, Any]:
    """Options for `torch.compile` under which a graph without a rewritten attention fails to compile."""
    before = _CountRewrites()
    return {"joint_custom_pre_pass": before, "joint_custom_post_pass": _RequireRewrite(before)}


class Inductor(DenseBias):
    def __init__(self, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, device, dtype)
        if device.type == "cuda" and dtype == torch.float32:
            torch.set_float32_matmul_precision("high")  # the matcher leaves fp32 alone unless TF32 is allowed
        self.compile_options = verifying_options()
        self.compiled = torch.compile(written_out, fullgraph=True, dynamic=False, options=self.compile_options)

    def attend_biased(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
        return self.compiled(q.contiguous(), k.contiguous(), v.contiguous(), bias, dropout)
