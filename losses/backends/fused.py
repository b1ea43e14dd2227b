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
    tokens, width = states.shape
    vocab = len(weight)
    padding = -width % 8  # tensor descriptors step by 16 bytes
    if padding:
        states = F.pad(states, (0, padding))
        weight = F.pad(weight, (0, padding))
        lse, picked, grad_states, grad_weight = fused_head_pass(states, weight, targets, row_weights, z, chunk_rows)
        return lse, picked, grad_states[:, :width].contiguous(), grad_weight[:, :width].contiguous()

    states = states.contiguous()
    weight = weight.to(states.dtype).contiguous()
    lse = torch.empty_like(row_weights)
    picked = torch.empty_like(row_weights)
    factors = torch.empty_like(row_weights)  # the logits' gradient is factors[:, None] * powers
    grad_states = torch.empty_like(states)
    grad_weight = lse.new_empty(weight.shape)
    lifts, overflows = torch.zeros(2, tokens, dtype=torch.int32, device=states.device)
    buffer = states.new_empty(min(chunk_rows, tokens), vocab + -vocab % 8)[:, :vocab]

    target_logit_kernel[(tokens,)](states, weight, targets, picked, vocab, width, triton.next_power_of_2(width))
    for start in range(0, tokens, chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk = states[rows]
        powers = buffer[: len(chunk)]
        masses = _make_powers(chunk, weight, powers, picked[rows], lifts[rows], overflows[rows])
        finish_kernel[(triton.cdiv(len(chunk), FINISH_ROWS),)](
            powers, masses, picked[rows], lifts[rows], targets[rows], row_weights[rows], lse[rows], factors[rows],
            z, len(chunk), VOCAB=vocab, STRIDE=powers.stride(0), PARTS=len(masses), ROWS=FINISH_ROWS,
        )  # fmt: skip
        scaled_chunk = _scale_rows(chunk, factors[rows], out=grad_states[rows])  # memory that is free until the next mm
        add_product(grad_weight, powers.T, scaled_chunk, keep=start > 0)
        torch.mm(powers, weight, out=grad_states[rows])
    _scale_rows(grad_states, factors, out=grad_states)
    if not tokens:
        grad_weight.zero_()
    return lse, picked, grad_states, grad_weight


def _make_powers(
    chunk: Tensor, weight: Tensor, powers: Tensor, picked: Tensor, lifts: Tensor, overflow: Tensor
) -> Tensor:
    """Fill `powers` and `lifts`. Returns the row sums, in parts: [parts, rows]."""
    rows, columns, depth, warps, stages = TILE
    vocab, width = weight.shape
    masses = picked.new_empty(triton.cdiv(vocab, columns), len(chunk))
    chunk_tiles = TensorDescriptor.from_tensor(chunk, [rows, depth])
    weight_tiles = TensorDescriptor.from_tensor(weight, [columns, depth])
    power_tiles = TensorDescriptor.from_tensor(powers, [rows, columns // 2])
    programs = torch.cuda.get_device_properties(chunk.device).multi_processor_count if chunk.is_cuda else 2
    for again in (False, True):
        powers_kernel[(programs,)](
            chunk_tiles, weight_tiles, power_tiles, masses, picked, lifts, overflow, len(chunk),
            VOCAB=vocab, WIDTH=width, ROWS=rows, COLUMNS=columns, DEPTH=depth, AGAIN=again,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
    return masses


def _scale_rows(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    rows, width = x.shape
    scale_rows_kernel[(rows,)](x, factors, out, width, triton.next_power_of_2(width))
    return out
