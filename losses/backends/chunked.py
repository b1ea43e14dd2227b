"""One pass over the head, a chunk of rows at a time: logits, their softmax, and both gradients.

Row r contributes `row_weights[r] * (lse - logit[target] + z * lse^2)`, whose gradient in the logits is
`row_weights[r] * (softmax * (1 + 2 z lse) - one_hot(target))`. That overwrites the chunk's logits, and two products
turn it into the gradients of the states and of the weight.
"""

import torch
from torch import Tensor

from losses.backends import BACKENDS, load
from losses.backends.products import add_product


def softmax_gradient(
    logits: Tensor, targets: Tensor, row_weights: Tensor | None, z: float, lse: Tensor, picked: Tensor
) -> None:
    """Fill `lse` and `picked`, the targets' logits. With `row_weights`, turn `logits` into their gradient."""
    wide = logits.to(lse.dtype)
    torch.logsumexp(wide, -1, out=lse)
    picked.copy_(wide.gather(1, targets[:, None])[:, 0])
    if row_weights is None:
        return
    softmax = wide.sub_(lse[:, None]).exp_()
    factors = row_weights * (1 + 2 * z * lse)
    gradient = softmax.mul_(factors[:, None])
    gradient.scatter_add_(1, targets[:, None], -row_weights[:, None])
    logits.copy_(gradient)


@torch.library.custom_op("capstan::head_pass", mutates_args=())
def head_pass(
    states: Tensor, weight: Tensor, targets: Tensor, row_weights: Tensor | None, z: float, chunk_rows: int, path: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's lse and target logit, then the gradients of states and weight (empty without `row_weights`)."""
    backend = BACKENDS[path]
    if backend.training_pass and row_weights is not None:
        training_pass = load(backend.training_pass)
        return training_pass(states, weight, targets, row_weights, z, chunk_rows)

    softmax = load(backend.softmax)
    lse, picked, grad_states, grad_weight = _new_outputs(states, weight, targets, row_weights)
    with torch.autocast(states.device.type, enabled=False):
        weight = weight.to(states.dtype)
        buffer = states.new_empty(min(chunk_rows, len(states)), len(weight))
        for start in range(0, len(states), chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunk = states[rows]
            chunk_weights = None if row_weights is None else row_weights[rows]
            logits = torch.mm(chunk, weight.T, out=buffer[: len(chunk)])
            softmax(logits, targets[rows], chunk_weights, z, lse[rows], picked[rows])
            if row_weights is not None:
                grad_logits = logits
                torch.mm(grad_logits, weight, out=grad_states[rows])
                add_product(grad_weight, grad_logits.T, chunk)
    return lse, picked, grad_states, grad_weight


@head_pass.register_fake
def _new_outputs(
    states: Tensor, weight: Tensor, targets: Tensor, row_weights: Tensor | None, *settings: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wide = torch.promote_types(states.dtype, torch.float32)
    lse = states.new_empty(len(states), dtype=wide)
    picked = torch.empty_like(lse)
    if row_weights is None:
        return lse, picked, states.new_empty(0), lse.new_empty(0)
    return lse, picked, states.new_empty(states.shape), lse.new_zeros(weight.shape)
