"""flash-linear-attention's fused RMSNorm, wrapped as custom ops because its own wrapper breaks a compiled graph."""

from typing import Any

import torch
from fla.modules.norm.layernorm import layer_norm_bwd, layer_norm_fwd
from torch import Tensor


@torch.library.custom_op("capstan::fla_rms_norm", mutates_args=())
def _forward(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, _, inverse_rms, _ = layer_norm_fwd(x.contiguous(), gain, None, eps, is_rms_norm=True)
    return out, inverse_rms


@_forward.register_fake
def _empty_outputs(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(len(x), dtype=torch.float32)


@torch.library.custom_op("capstan::fla_rms_norm_backward", mutates_args=())
def _backward(grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    grads = layer_norm_bwd(grad.contiguous(), x.contiguous(), gain, None, rstd=inverse_rms, is_rms_norm=True)
    grad_x, grad_gain = grads[:2]
    return grad_x, grad_gain


@_backward.register_fake
def _empty_gradients(grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), torch.empty_like(gain)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    x, gain, _ = inputs
    _, inverse_rms = output
    ctx.save_for_backward(x, gain, inverse_rms)


def _differentiate(ctx: Any, grad: Tensor, grad_inverse_rms: Tensor) -> tuple[Tensor, Tensor, None]:
    grad_x, grad_gain = _backward(grad, *ctx.saved_tensors)
    return grad_x, grad_gain, None


_forward.register_autograd(_differentiate, setup_context=_save)


def fla_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    gain = 1 + weight.float()
    out, _ = _forward(x.reshape(-1, x.shape[-1]), gain, eps)
    return out.view(x.shape)
