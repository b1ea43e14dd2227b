"""The pass over the head without a pass for the softmax: the logits' own product writes their exponentials.

A softmax needs its row's sum, which no tile of that product knows. But the logits' gradient is a factor per row times
`exp(logits - shift)`, once the target's entry is adjusted, and that factor can go on the narrow side of the two
gradient products. bf16 has the range of fp32, so the shift need not be the row's maximum. It is the target's logit,
which is known beforehand. A chunk in which a token's loss passes 50 nats is made again with a higher shift.
"""

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from losses.backends.fused_kernel import finish_kernel, powers_kernel, scale_rows_kernel, target_logit_kernel
from losses.backends.products import add_product

TILE = (128, 256, 64, 8, 4)  # rows, columns, depth, warps, stages: among the fastest on an H200
FINISH_ROWS = 16


def fused_head_pass(
    states: Tensor, weight: Tensor, targets: Tensor, row_weights: Tensor, z: float, chunk_rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `head_pass` in chunked.py."""
    (tokens, width), vocab = states.shape, len(weight)
    if padding := -width % 8:  # tensor descriptors step by 16 bytes
        states, weight = F.pad(states, (0, padding)), F.pad(weight, (0, padding))
        lse, picked, grad_states, grad_weight = fused_head_pass(states, weight, targets, row_weights, z, chunk_rows)
        return lse, picked, grad_states[:, :width].contiguous(), grad_weight[:, :width].contiguous()

    states, weight = states.contiguous(), weight.to(states.dtype).contiguous()
    lse, picked, factors = (torch.empty_like(row_weights) for _ in range(3))
    grad_states, grad_weight = torch.empty_like(states), lse.new_empty(weight.shape)
    lifts, overflows = torch.zeros(2, tokens, dtype=torch.int32, device=states.device)
    buffer = states.new_empty(min(chunk_rows, tokens), vocab + -vocab % 8)[:, :vocab]
    target_logit_kernel[(tokens,)](states, weight, targets, picked, vocab, width, triton.next_power_of_2(width))
    for start in range(0, tokens, chunk_rows):
        rows = slice(start, start + chunk_rows)
        x = states[rows]
        powers = buffer[: len(x)]
        masses = _make_powers(x, weight, powers, picked[rows], lifts[rows], overflows[rows])
        finish_kernel[(triton.cdiv(len(x), FINISH_ROWS),)](
            *(powers, masses, picked[rows], lifts[rows], targets[rows], row_weights[rows], lse[rows], factors[rows]),
            *(z, len(x), vocab, powers.stride(0), len(masses), FINISH_ROWS),
        )
        add_product(grad_weight, powers.T, _scale_rows(x, factors[rows], grad_states[rows]), keep=start > 0)
        torch.mm(powers, weight, out=grad_states[rows])
    return lse, picked, _scale_rows(grad_states, factors, grad_states), grad_weight if tokens else grad_weight.zero_()


def _make_powers(x: Tensor, weight: Tensor, powers: Tensor, picked: Tensor, lifts: Tensor, overflow: Tensor) -> Tensor:
    """Fill `powers` and `lifts`. Returns the row sums, in parts: [parts, rows]."""
    rows, columns, depth, warps, stages = TILE
    masses = picked.new_empty(triton.cdiv(len(weight), columns), len(x))
    blocks = (x, [rows, depth]), (weight, [columns, depth]), (powers, [rows, columns // 2])
    tiled = [TensorDescriptor.from_tensor(*pair) for pair in blocks]
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    for again in (False, True):
        powers_kernel[(programs,)](
            *(*tiled, masses, picked, lifts, overflow, len(x), *weight.shape, rows, columns, depth, again),
            num_warps=warps,
            num_stages=stages,
        )
    return masses


def _scale_rows(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    scale_rows_kernel[(len(x),)](x, factors, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out
