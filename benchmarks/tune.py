"""Time the attention kernels at each tile size, to fill the table in model/attention/backends/tiles.py for a card.

python -m benchmarks.tune CORPUS [--head-dim 128]
"""

import itertools
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.common import batches_on_gpu, corpus_parser, kernel_ms, packed_text, parse_for_a_gpu
from benchmarks.ops import HALF, LAYOUTS, LENGTH, ROWS, WIDTH
from model.attention.backends import triton_backend
from model.attention.backends.tiles import SAFE, Tile
from model.attention.mask import Mask, last_queries

# (the tokens that a program owns, those that it walks over at a time, warps)
SHAPES = [(64, 32, 4), (64, 64, 4), (128, 32, 4), (128, 32, 8), (128, 64, 8)]
STAGES = (2, 3, 4)


def launch_all(kernel, tile):
    for layout in range(LAYOUTS):
        kernel(layout, tile)


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--head-dim", type=int, choices=(64, 128), default=128)
    options = parse_for_a_gpu(parser)
    heads, batches = WIDTH // options.head_dim, batches_on_gpu(packed_text(options.corpus, ROWS, LENGTH), LAYOUTS)
    firsts = [Mask(ids).first_keys(LENGTH, LENGTH, ids.device) for _, _, ids in batches]
    lasts = [last_queries(first, LENGTH) for first in firsts]
    qkv, up = (torch.randn(ROWS, LENGTH, count, options.head_dim, **HALF) for count in (3 * heads, heads))
    shape = triton_backend.Shape(heads, 50.0, alibi=True, cap_first=False, approx_tanh=True)
    saved = [
        triton_backend.Saved(*triton_backend.fused_attention(qkv, *bounds, *shape))
        for bounds in zip(firsts, lasts, strict=True)
    ]
    spare = triton_backend.Saved(*map(torch.zeros_like, saved[0]))
    delta, grad = torch.empty_like(spare.lse), torch.zeros_like(qkv)
    kernels = {
        "forward": lambda n, tile: triton_backend.launch_forward(qkv, firsts[n], spare, shape, tile),
        "grad_q": lambda n, tile: triton_backend.launch_grad_q(qkv, firsts[n], saved[n], up, delta, grad, shape, tile),
        "grad_kv": lambda n, tile: triton_backend.launch_grad_kv(qkv, lasts[n], saved[n], up, delta, grad, shape, tile),
    }
    for name, kernel in kernels.items():
        result = spare.out if name == "forward" else grad
        launch_all(kernel, getattr(SAFE, name))
        times, expected = {}, result.float()
        holds = [False, True] if name == "grad_q" else [False]
        for (own, other, warps), stages, held in itertools.product(SHAPES, STAGES, holds):
            tile = Tile(*((other, own) if name == "grad_kv" else (own, other)), warps, stages, held)
            try:
                ms = kernel_ms(partial(launch_all, kernel, tile)) / LAYOUTS
            except OutOfResources:
                print(f"{name} {tile} does not fit this card")
                continue
            if (result - expected).norm() < 0.01 * expected.norm():
                times[tile] = ms
            else:
                print(f"{name} {tile} gives a wrong result")
        for tile in sorted(times, key=times.get)[:3]:
            print(f"{name} {tile} {times[tile]:.3f} ms", flush=True)


if __name__ == "__main__":
    main()
