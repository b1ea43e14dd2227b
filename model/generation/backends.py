"""The decoder as decoding runs it: the same modules, with weights in the compute dtype and a few kernels.

On a GPU, a step's time is the number of its kernels. The plain norm, activation and attention take about 9, 12 and 40,
and here each takes one, once it has computed what the plain code does. Nothing is compiled but two small kernels.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.attention.layer import Attention
from model.attention.reference import Reference
from model.attention.score_mods import ScoreMod
from model.backends.choice import Choice, settle
from model.backends.copying import sharing_copy
from model.backends.hardware import triton_obstacle
from model.backends.proof import Mismatch, compare, trial
from model.decoder import Decoder
from model.linear import Linear
from model.mlp.layer import MLP
from model.norm import RMSNorm

# Both sides work in fp32 and round once; the norm rounds its gain too.
TOLERANCES = {torch.bfloat16: 0.008, torch.float16: 0.001}
KEY_TILE_ELEMENTS = 16384
WARPS = 8


def for_decoding(decoder: Decoder, dtype: torch.dtype) -> tuple[Decoder, dict[str, str]]:
    """The decoder to run, and what runs each op. `decoder` stays as it is."""
    device = decoder.head_weight.device
    paths = {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
    paths |= {op: plain for op, (_, plain, _) in KERNELS.items()}
    if device.type != "cuda" and dtype == decoder.dtype == decoder.head_weight.dtype:
        return decoder, paths
    copied = _twin(decoder, dtype)
    if dtype != torch.float64 and not triton_obstacle(device):
        paths |= use_kernels(copied)
    return copied, paths


def _twin(decoder: Decoder, dtype: torch.dtype) -> Decoder:
    """A copy in plain PyTorch that shares every weight but the matrices, which training casts for each product."""
    matrices = [part.weight for part in decoder.modules() if isinstance(part, Linear)]
    matrices.append(decoder.head_weight)
    cast = {id(weight): nn.Parameter(weight.detach().to(dtype), requires_grad=False) for weight in matrices}
    copied = sharing_copy(decoder, {**cast, id(decoder.backend): decoder.reference}).eval()
    copied.config = decoder.config.portable()
    copied.compute_dtype = dtype
    for part in copied.modules():
        if isinstance(part, Attention | MLP | RMSNorm):
            part.kernel = None
        if isinstance(part, RMSNorm):
            part.folds = False
    return copied


def use_kernels(twin: Decoder) -> dict[str, str]:
    """Switch each op of such a copy to its kernel, if that passes its trial. Gives what runs each."""

    def switch(op: str, name: str) -> None:
        fast, _, use = KERNELS[op]
        if name == fast:
            with trial(twin.head_weight.device), torch.no_grad():
                use(twin)

    paths = {}
    for op, (fast, plain, _) in KERNELS.items():
        name, left = settle(op, Choice(fast), partial(switch, op), plain, strict=False)
        paths[op] = f"{name} ({left})" if left else name
    return paths


def _compare(fast: Tensor, plain: Tensor) -> None:
    compare({"output": fast}, {"output": plain}, TOLERANCES.get(plain.dtype, 1e-4))


def _random(decoder: Decoder, size: float, *shape: int) -> Tensor:
    return (size * torch.randn(shape, device=decoder.head_weight.device)).to(decoder.dtype)


class OneQuery(Reference):
    """The reference for a prompt, and the kernel for each token after it."""

    def attend_split(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Tensor, custom: ScoreMod | None, dropout: float, column: Any = None
    ) -> Tensor:
        if column is None:
            return super().attend_split(q, k, v, plan, custom, dropout)
        from model.generation.attention_kernel import one_query_kernel

        batch, heads, _, head_dim = q.shape
        _, key_heads, span, _ = k.shape
        q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
        visible = plan.expand(batch, 1, 1, span).contiguous().view(torch.uint8)
        out = q.new_empty(batch, 1, heads, head_dim)
        strides = (*q.stride()[:2], *k.stride()[:3], *v.stride()[:3])
        channels = 1 << (head_dim - 1).bit_length()
        one_query_kernel[batch, heads](
            *(q, k, v, visible, column, out, span, *strides),
            HEADS=heads,
            GROUP=heads // key_heads,
            DIM=head_dim,
            CAP=float(self.settings.softcap or 0),
            ALIBI=self.settings.alibi,
            CAP_FIRST=self.settings.order == "cap_then_alibi",
            KEYS=min(256, KEY_TILE_ELEMENTS // channels),
            CHANNELS=channels,
            num_warps=WARPS,
        )
        return out


def _use_attention(decoder: Decoder) -> None:
    config, device = decoder.config, decoder.head_weight.device
    if config.attention.score_mod:
        raise Mismatch("it takes no score mod")
    kernel = OneQuery(config, device, decoder.dtype)
    span = 384
    column = torch.tensor([span - 100], device=device)
    at_the_cap = ((config.attention.softcap or 2) / 2) ** 0.5
    for size in (1.2, at_the_cap):
        q = _random(decoder, size, 2, config.heads, 1, config.head_dim)
        k, v = _random(decoder, size, 2, 2, config.key_heads, span, config.head_dim)
        visible = (torch.rand(2, 1, 1, span, device=device) < 0.8) & (torch.arange(span, device=device) <= column)
        fast = kernel.attend_split(q, k, v, visible, None, 0.0, column)
        _compare(fast, decoder.reference.attend_split(q, k, v, visible, None, 0.0, column))
    decoder.reference = kernel


def _fused_norm(gain: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain.to(x.dtype), eps)


def _use_norm(decoder: Decoder) -> None:
    def switch(norm: RMSNorm) -> None:
        norm.kernel = partial(_fused_norm, (1 + norm.weight).to(decoder.dtype))

    plain = copy.deepcopy(decoder.norm)
    plain.weight.normal_(std=0.5)
    fast = copy.deepcopy(plain)
    switch(fast)
    for size in (1.0, plain.eps**0.5):
        x = _random(decoder, size, 2, 4, len(plain.weight)) + size
        _compare(fast(x), plain(x))
    for part in decoder.modules():
        if type(part) is RMSNorm:
            switch(part)


def _situ_glu(gate_up: Tensor, gate_cap: float | None, up_cap: float | None) -> Tensor:
    from model.mlp.backends.glu import TILE, launch, situ_glu_kernel

    out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    caps = (float(gate_cap or 0), float(up_cap or 0))
    launch(situ_glu_kernel, gate_up.flatten(0, -2), (out,), caps, 1.0, TILE)
    return out


def _use_activation(decoder: Decoder) -> None:
    if decoder.config.mlp.activation != "situ_glu":
        raise Mismatch("it computes only situ_glu")
    mlps = [part for part in decoder.modules() if isinstance(part, MLP)]
    if not mlps:
        raise Mismatch("it serves only the dense MLP")
    for mlp in mlps:
        at_the_caps = max(mlp.gate_cap or 4.0, mlp.up_cap or 4.0)
        for size in (1.5, at_the_caps):
            gate_up = _random(decoder, size, 1, 1, mlp.gate_up.out_features)
            _compare(_situ_glu(gate_up, **mlp.options), mlp.activation(gate_up, **mlp.options))
    for mlp in mlps:
        mlp.activation = _situ_glu


# By op: the kernel's name, the plain code's, and the function that tries the kernel and switches to it.
KERNELS: dict[str, tuple[str, str, Callable[[Decoder], None]]] = {
    "attention": ("triton", "reference", _use_attention),
    "norm": ("torch fused", "torch", _use_norm),
    "mlp": ("triton", "torch", _use_activation),
}
