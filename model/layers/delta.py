"""Kimi delta attention (arXiv 2510.26692): a mixer whose memory is one matrix a head, whatever the text's length.

    q, k, v = silu(causal_conv(x W)), with q and k of unit length
    S = diag(exp(g)) S            each key channel decays; g = -exp(A) softplus(low_rank(x) + dt)
    S += beta k (v - S^T k)^T     the value under k moves towards v; beta = sigmoid(x w)
    o = S^T q / sqrt(head_dim)
    y = (rms_norm(o) * sigmoid(low_rank(x))) W_out

S and the convolution start from zero in each document.
"""

import functools
import importlib.util
import math
import pkgutil
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.layer import Context, State
from model.linear import Linear
from model.norm import rms_norm
from model.settings import Count, require

EPS = 1e-6


class Delta(nn.Module):
    compilable = False  # the recurrence would be unrolled

    def __init__(self, width: int, heads: int, init_std: float, out_std: float, taps: int = 4) -> None:
        super().__init__()
        require("model.mixer.taps", taps, Count)
        self.heads = heads
        self.taps = taps
        head_dim = width // heads
        channels = heads * head_dim

        self.qkv = Linear(width, 3 * channels, init_std, parts=3)
        self.conv = nn.Parameter(torch.empty(taps * 3 * channels).uniform_(-1, 1) * taps**-0.5)  # flat: no matrix
        self.low_rank = Linear(width, 2 * head_dim, init_std, parts=2)
        self.to_decay = Linear(head_dim, channels, init_std)
        self.to_gate = Linear(head_dim, channels, init_std)
        self.to_beta = Linear(width, heads, init_std)
        self.out_norm = nn.Parameter(torch.zeros(head_dim))
        self.out = Linear(channels, width, out_std)

        # At the start a channel forgets between 0.001 and 1.6 nats a token.
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        step = torch.empty(channels).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(step.expm1().log())  # the inverse of softplus
        self.uses_kernel = False

    def prepare(self, device: torch.device, dtype: torch.dtype) -> str:
        on_ampere_or_later = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        fits = dtype != torch.float64 and len(self.out_norm) <= 256
        self.uses_kernel = self.compilable = bool(on_ampere_or_later and fits and importlib.util.find_spec("fla"))
        if not self.uses_kernel:
            return "torch"
        _tune(self.heads, len(self.out_norm), device, dtype)
        return "fla"

    def forward(self, x: Tensor, context: Context, state: State | None = None) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        convolved = self._convolve(self.qkv(x), context.positions, state)
        mixed = F.silu(convolved.to(wide))
        q, k, v = self._by_head(mixed, 3 * self.heads).chunk(3, 2)
        q = q * torch.rsqrt(q.square().sum(-1, keepdim=True) + EPS)
        k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + EPS)

        for_decay, for_gate = self.low_rank(x).chunk(2, -1)
        step = F.softplus(self.to_decay(for_decay).to(wide) + self.step_bias)
        log_decay = -self.log_rate.exp()[:, None] * self._by_head(step, self.heads)
        beta = torch.sigmoid(self.to_beta(x).to(wide))
        starts = (context.positions == 0)[:, :, None, None]

        if self.uses_kernel and state is None:
            log_decay = log_decay.masked_fill(starts, _FORGET)
            out = _chunked(q.to(x.dtype), k.to(x.dtype), v.to(x.dtype), log_decay, beta)[0]
        else:
            log_decay = log_decay.masked_fill(starts, -math.inf)
            out, memory = recurrence(q, k, v, log_decay, beta, None if state is None else state.get("memory"))
            if state is not None:
                state["memory"] = memory

        gate = torch.sigmoid(self.to_gate(for_gate).to(wide))
        out = rms_norm(out.to(wide), self.out_norm, EPS).flatten(2) * gate
        return self.out(out.to(x.dtype))

    def _convolve(self, x: Tensor, positions: Tensor, state: State | None) -> Tensor:
        """Each channel over its last few tokens in the document."""
        history = torch.cat([state["recent"], x], 1) if state else x
        if state is not None:
            state["recent"] = F.pad(history, (0, 0, self.taps - 1, 0))[:, history.shape[1] :]

        weights = self.conv.view(self.taps, -1)  # by the number of tokens back
        out = x * weights[0]
        for back in range(1, self.taps):
            earlier = history.roll(back, 1)[:, -x.shape[1] :]
            out = out + torch.where(positions[..., None] >= back, earlier, 0) * weights[back]
        return out.to(x.dtype)

    @staticmethod
    def _by_head(x: Tensor, heads: int) -> Tensor:
        return x.unflatten(-1, (heads, -1))


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, memory: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The definition, token by token. Gives the output and the last memory, [batch, heads, key, value].

    `beta` is [batch, length, heads], and the others [batch, length, heads, head_dim].
    """
    batch, _, heads, head_dim = q.shape
    if memory is None:
        memory = q.new_zeros(batch, heads, head_dim, head_dim)
    by_token = (each[..., None].unbind(1) for each in (q * head_dim**-0.5, k, v, log_decay.exp(), beta[..., None]))
    outputs = []
    with torch.autocast(q.device.type, enabled=False):
        for query, key, value, decay, rate in zip(*by_token, strict=True):  # each a column
            memory = decay * memory
            error = value.mT - key.mT @ memory
            memory = memory + (rate * key) @ error
            outputs.append(query.mT @ memory)
    return torch.stack(outputs, 1).squeeze(3), memory


# flash-linear-attention's chunked kernels. Its own wrapper stops torch.compile, so they are custom ops here.
# They are named after this module, since an export's copy of it may be loaded beside it.
_OP = "capstan::" + re.sub(r"\W", "_", __name__)
_CHUNK = 64
_FORGET = -25.0  # a log decay that resets the memory, to 1e-11 of it. The kernels cannot take -inf.


@torch.library.custom_op(f"{_OP}_forward", mutates_args=())
def _chunked(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> list[Tensor]:
    """The output, then what the backward pass reads: the summed decay, and each chunk's q.k and k.k scores."""
    forward = pkgutil.resolve_name("fla.ops.kda.chunk_fwd:chunk_kda_fwd")
    inputs = (each.contiguous() for each in (q, k, v, log_decay, beta))
    with torch.autocast("cuda", enabled=False):
        out, _, summed_decay, qk, kk, *_ = forward(*inputs, q.shape[3] ** -0.5, None, False, chunk_size=_CHUNK)
    return [out.to(q.dtype), summed_decay, qk, kk]


@torch.library.custom_op(f"{_OP}_backward", mutates_args=())
def _chunked_backward(grad: Tensor, saved: list[Tensor]) -> list[Tensor]:
    backward = pkgutil.resolve_name("fla.ops.kda.chunk_bwd:chunk_kda_bwd")
    q, k, v, beta, summed_decay, qk, kk = (each.contiguous() for each in saved)
    grad_q, grad_k, grad_v, grad_beta, grad_decay, *_ = backward(
        q, k, v, beta, qk, kk, q.shape[3] ** -0.5, None, grad.contiguous(), None, summed_decay, output_dtype=q.dtype
    )
    return [grad_q.to(q.dtype), grad_k.to(q.dtype), grad_v.to(q.dtype), grad_decay.float(), grad_beta.float()]


@_chunked.register_fake
def _chunked_shapes(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> list[Tensor]:
    scores = (*q.shape[:3], _CHUNK)
    return [q.new_empty(q.shape), log_decay.new_empty(q.shape), q.new_empty(scores), q.new_empty(scores)]


@_chunked_backward.register_fake
def _gradient_shapes(grad: Tensor, saved: list[Tensor]) -> list[Tensor]:
    q, k, v, beta, summed_decay, *_ = saved
    return [each.new_empty(each.shape) for each in (q, k, v, summed_decay, beta)]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    q, k, v, _, beta = inputs
    ctx.save_for_backward(q, k, v, beta, *output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(_chunked_backward(grads[0], list(ctx.saved_tensors)))


_chunked.register_autograd(_backward, setup_context=_save)


@functools.cache
def _tune(heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
    """The kernels choose their tiles at the first call, whatever its size. So make that one as large as training's."""
    shape = (8, 2048, heads, head_dim)
    q = torch.full(shape, head_dim**-0.5, dtype=dtype, device=device)
    log_decay = torch.full(shape, -0.1, device=device)
    beta = torch.full(shape[:3], 0.5, device=device)
    _, *for_backward = _chunked(q, q, q, log_decay, beta)
    _chunked_backward(q, [q, q, q, beta, *for_backward])
