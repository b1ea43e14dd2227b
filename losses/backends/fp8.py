"""The pass over the head with its three products in fp8.

The softmax has a known range, so the kernel that makes it writes e5m2 at a fixed scale. The target's own term carries
most of the gradient and two mantissa bits would bias it, so it is left out of the products and added exactly.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from losses.backends.kernel import fp8_softmax, triton_softmax_gradient
from model.backends.fp8 import E4M3_MAX as E4M3_MAX
from model.backends.fp8_kernel import quantize_both_ways

SOFTMAX_SCALE = 2.0**14  # e5m2 then spans probabilities from 1e-9 to 3.5
CHUNKS_PER_SUM = 4  # an fp8 product cannot add to its output, and adding the weight's gradient per chunk is slow


@torch.compile(fullgraph=True, dynamic=False)
def _add_target_terms(
    grad_states: Tensor, grad_weight: Tensor, states: Tensor, weight: Tensor, targets: Tensor, terms: Tensor
) -> None:
    """`terms` is each row's gradient in its target's logit."""
    grad_states.copy_(grad_states + terms[:, None] * weight[targets])
    grad_weight.index_put_((targets,), terms[:, None] * states, accumulate=True)


def fp8_head_pass(
    states: Tensor, weight: Tensor, targets: Tensor, row_weights: Tensor, z: float, chunk_rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `head_pass` in chunked.py. `row_weights` are at most 1 in size."""
    # fp8 products take multiples of 16.
    if weight.shape[0] % 16 or weight.shape[1] % 16:
        raise ValueError(f"fp8 needs a vocabulary and a width in multiples of 16, not {tuple(weight.shape)}.")
    chunk_rows += -chunk_rows % 16
    tokens = len(states)
    padding = -tokens % 16
    if padding:
        states = F.pad(states, (0, 0, 0, padding))
        targets = F.pad(targets, (0, padding))
        row_weights = F.pad(row_weights, (0, padding))

    states = states.detach()
    weight = weight.detach()
    x, x_transposed, x_unit = quantize_both_ways(states)
    w, w_transposed, w_unit = quantize_both_ways(weight)
    softmax_unit = torch.full_like(x_unit, 1 / SOFTMAX_SCALE)
    lse = torch.empty_like(row_weights)
    picked = torch.empty_like(row_weights)
    factors = torch.empty_like(row_weights)  # row_weights * (1 + 2 z lse)
    grad_states = states.new_empty(states.shape)
    grad_weight = None

    rows_per_sum = CHUNKS_PER_SUM * chunk_rows
    for begin in range(0, len(x), rows_per_sum):
        end = min(begin + rows_per_sum, len(x))
        softmax_transposed = x.new_empty(len(w), end - begin, dtype=torch.float8_e5m2)
        for start in range(begin, end, chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = torch._scaled_mm(x[rows], w.T, x_unit, w_unit, out_dtype=states.dtype, use_fast_accum=True)
            triton_softmax_gradient(logits, targets[rows], None, z, lse[rows], picked[rows])
            torch.addcmul(row_weights[rows], row_weights[rows], lse[rows], value=2 * z, out=factors[rows])
            columns = softmax_transposed[:, start - begin :]
            softmax = fp8_softmax(logits, targets[rows], factors[rows] * SOFTMAX_SCALE, lse[rows], columns)
            torch._scaled_mm(
                softmax, w_transposed.T, softmax_unit, w_unit, out_dtype=states.dtype, out=grad_states[rows]
            )
            del logits, softmax, columns  # or they would exist beside the next chunk's

        x_by_column = x_transposed[:, begin:end].contiguous().T
        part = torch._scaled_mm(softmax_transposed, x_by_column, softmax_unit, x_unit, out_dtype=torch.float32)
        grad_weight = part if grad_weight is None else grad_weight.add_(part)
        del softmax_transposed, x_by_column, part

    assert grad_weight is not None
    target_terms = (picked - lse).exp() * factors - row_weights
    _add_target_terms(grad_states, grad_weight, states, weight, targets, target_terms)
    return lse[:tokens], picked[:tokens], grad_states[:tokens], grad_weight
