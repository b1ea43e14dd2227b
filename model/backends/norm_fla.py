"""flash-linear-attention's fused RMSNorm, wrapped as custom ops because its own wrapper breaks a compiled graph."""

from typing import Any

import torch
from fla.modules.norm.layernorm import layer_norm_bwd, layer_norm_fwd
from torch import Tensor


@torch.library.custom_op("capstan::fla_rms_norm", mutates_args=())
def _forward(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, _, inverse_rms, _ = layer_norm_fwd(x.contiguous(), gain, None, eps, is_rms_norm=True)
    return out, inverse_rms


@torch.library.custom_op("capstan::fla_rms_norm_backward", mutates_args=())
def _backward(grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    grads = layer_norm_bwd(grad.contiguous(), x.contiguous(), gain, None, rstd=inverse_rms, is_rms_norm=True)
    return grads[0], grads[1]


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], output[1])


_forward.register_fake(lambda x, gain, eps: (x.new_empty(x.shape), x.new_empty(len(x), dtype=torch.float32)))
_backward.register_fake(lambda grad, x, gain, inverse_rms: (x.new_empty(x.shape), torch.empty_like(gain)))
_forward.register_autograd(lambda ctx, grad, _: (*_backward(grad, *ctx.saved_tensors), None), setup_context=_save)


def fla_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, _ = _forward(x.reshape(-1, x.shape[-1]), 1 + weight.float(), eps)
    return out.view(x.shape)
