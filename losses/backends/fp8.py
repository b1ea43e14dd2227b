"""The pass over the head with its three products in fp8.

The softmax has a known range, so the kernel that makes it writes e5m2 at a fixed scale. The target's own term carries
most of the gradient and two mantissa bits would bias it, so it is left out of the products and added exactly.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from losses.backends.kernel import fp8_softmax, triton_softmax_gradient

E4M3_MAX = 448.0
SOFTMAX_SCALE = 2.0**14  # e5m2 then spans probabilities from 1e-9 to 3.5
CHUNKS_PER_SUM = 4  # an fp8 product cannot add to its output, and adding the weight's gradient per chunk is slow


@torch.compile(fullgraph=True, dynamic=False)
def _quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x as e4m3, its transpose, and the unit that both count in."""
    unit = x.abs().amax(-1).amax().float().clamp(min=1e-30) / E4M3_MAX
    values = (x.float() * unit.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return values, values.T.contiguous(), unit


@torch.compile(fullgraph=True, dynamic=False)
def _add_target_terms(
    grad_states: Tensor, grad_weight: Tensor, states: Tensor, weight: Tensor, targets: Tensor, terms: Tensor
) -> None:
    grad_states.copy_(grad_states + terms[:, None] * weight[targets])
    grad_weight.index_put_((targets,), terms[:, None] * states, accumulate=True)


def fp8_head_pass(
    states: Tensor, weight: Tensor, targets: Tensor, row_weights: Tensor, z: float, chunk_rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `head_pass` in chunked.py. `row_weights` are at most 1 in size."""
    tokens, chunk_rows = len(states), chunk_rows + -chunk_rows % 16  # fp8 products take multiples of 16
    if weight.shape[0] % 16 or weight.shape[1] % 16:
        raise ValueError(f"fp8 needs a vocabulary and a width in multiples of 16, not {tuple(weight.shape)}.")
    if padding := -tokens % 16:
        states = F.pad(states, (0, 0, 0, padding))
        targets, row_weights = F.pad(targets, (0, padding)), F.pad(row_weights, (0, padding))
    states, weight = states.detach(), weight.detach()
    (x, x_t, x_unit), (w, w_t, w_unit) = _quantize(states), _quantize(weight)
    softmax_unit = torch.full_like(x_unit, 1 / SOFTMAX_SCALE)
    lse, picked, factors = (torch.empty_like(row_weights) for _ in range(3))
    grad_states, grad_weight = states.new_empty(states.shape), None

    for begin in range(0, len(x), CHUNKS_PER_SUM * chunk_rows):
        end = min(begin + CHUNKS_PER_SUM * chunk_rows, len(x))
        softmax_t = x.new_empty(len(w), end - begin, dtype=torch.float8_e5m2)
        for start in range(begin, end, chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = torch._scaled_mm(x[rows], w.T, x_unit, w_unit, out_dtype=states.dtype, use_fast_accum=True)
            triton_softmax_gradient(logits, targets[rows], None, z, lse[rows], picked[rows])
            torch.addcmul(row_weights[rows], row_weights[rows], lse[rows], value=2 * z, out=factors[rows])
            softmax = fp8_softmax(
                logits, targets[rows], factors[rows] * SOFTMAX_SCALE, lse[rows], softmax_t[:, start - begin :]
            )
            torch._scaled_mm(softmax, w_t.T, softmax_unit, w_unit, out_dtype=states.dtype, out=grad_states[rows])
            del logits, softmax
        part = torch._scaled_mm(
            softmax_t, x_t[:, begin:end].contiguous().T, softmax_unit, x_unit, out_dtype=torch.float32
        )
        grad_weight = part if grad_weight is None else grad_weight.add_(part)
        del softmax_t, part

    assert grad_weight is not None
    _add_target_terms(grad_states, grad_weight, states, weight, targets, (picked - lse).exp() * factors - row_weights)
    return lse[:tokens], picked[:tokens], grad_states[:tokens], grad_weight
