"""One pass over the head, a chunk of rows at a time: logits, their softmax, and both gradients.

Row r contributes `row_weights[r] * (lse - logit[target] + z * lse^2)`, whose gradient in the logits is
`row_weights[r] * (softmax * (1 + 2 z lse) - one_hot(target))`. That overwrites the chunk's logits, and two products
turn it into the gradients of the states and of the weight.
"""

import torch
from torch import Tensor


def softmax_gradient(
    logits: Tensor, targets: Tensor, row_weights: Tensor | None, z: float, lse: Tensor, picked: Tensor
) -> None:
    """Fill `lse` and `picked`, the targets' logits. With `row_weights`, turn `logits` into their gradient."""
    wide = logits.to(lse.dtype)
    torch.logsumexp(wide, -1, out=lse)
    picked.copy_(wide.gather(1, targets[:, None])[:, 0])
    if row_weights is not None:
        wide.sub_(lse[:, None]).exp_().mul_((row_weights * (1 + 2 * z * lse))[:, None])
        logits.copy_(wide.scatter_add_(1, targets[:, None], -row_weights[:, None]))


@torch.library.custom_op("capstan::head_pass", mutates_args=())
def head_pass(
    states: Tensor, weight: Tensor, targets: Tensor, row_weights: Tensor | None, z: float, chunk_rows: int, path: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's lse and target logit, then the gradients of states and weight (empty without `row_weights`)."""
    if path == "triton fp8" and row_weights is not None:
        from losses.fp8 import fp8_head_pass

        return fp8_head_pass(states, weight, targets, row_weights, z, chunk_rows)
    if path == "triton fused" and row_weights is not None:
        from losses.fused import fused_head_pass

        return fused_head_pass(states, weight, targets, row_weights, z, chunk_rows)
    lse, picked, grad_states, grad_weight = outputs = _outputs(states, weight, targets, row_weights)
    gradient = softmax_gradient
    if path != "torch":
        from losses.kernel import triton_softmax_gradient as gradient  # Triton exists on Linux only

    with torch.autocast(states.device.type, enabled=False):
        weight = weight.to(states.dtype)
        buffer = states.new_empty(min(chunk_rows, len(states)), len(weight))
        for start in range(0, len(states), chunk_rows):
            rows = slice(start, start + chunk_rows)
            x = states[rows]
            logits = torch.mm(x, weight.T, out=buffer[: len(x)])
            gradient(
                logits, targets[rows], None if row_weights is None else row_weights[rows], z, lse[rows], picked[rows]
            )
            if row_weights is not None:
                torch.mm(logits, weight, out=grad_states[rows])
                add_product(grad_weight, logits.T, x)
    return outputs


@head_pass.register_fake
def _outputs(
    states: Tensor, weight: Tensor, targets: Tensor, row_weights: Tensor | None, *settings: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wide = torch.promote_types(states.dtype, torch.float32)
    lse, picked = (states.new_empty(len(states), dtype=wide) for _ in range(2))
    if row_weights is None:
        return lse, picked, states.new_empty(0), lse.new_empty(0)
    return lse, picked, states.new_empty(states.shape), lse.new_zeros(weight.shape)


def add_product(total: Tensor, a: Tensor, b: Tensor, keep: bool = True) -> None:
    """total = total * keep + a @ b, in total's dtype. Summed in bf16, the error would grow with each chunk."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(keep), out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(keep))
