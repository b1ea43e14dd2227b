"""Tile sizes for the attention kernels: measured ones on Hopper, and small ones that fit any other card."""

from typing import NamedTuple

import torch

from model.backends.hardware import is_hopper, shared_memory_kib


class Tile(NamedTuple):
    """The queries and keys that a program takes at once, and how Triton schedules it."""

    queries: int
    keys: int
    warps: int
    stages: int
    # For dq: the queries stay in registers. ptxas overwrites them there if a tile has as many keys as the head has
    # channels, which tests/test_kernels_build.py looks for.
    held: bool = False


class Tiles(NamedTuple):
    forward: Tile
    grad_q: Tile
    grad_kv: Tile


# By head size rounded up to 64 or 128. Among the fastest on an H200, on packed rows of 2048: see benchmarks/tune.py.
HOPPER = {
    64: Tiles(forward=Tile(64, 32, 4, 3), grad_q=Tile(64, 32, 4, 3), grad_kv=Tile(32, 64, 4, 3)),
    128: Tiles(forward=Tile(64, 32, 4, 3), grad_q=Tile(64, 32, 4, 3, held=True), grad_kv=Tile(32, 64, 4, 3)),
}
# At heads of 128 these take under 64 KiB of shared memory, and fit the registers of sm_86.
SAFE = Tiles(forward=Tile(64, 32, 8, 2), grad_q=Tile(64, 16, 4, 2), grad_kv=Tile(32, 64, 8, 2))


def triton_tiles(device: torch.device, dtype: torch.dtype, head_dim: int) -> Tiles:
    if is_hopper(device) and dtype != torch.float32:
        return HOPPER[64 if head_dim <= 64 else 128]
    return SAFE


def flex_options(block: int, forward: Tile, backward: Tile) -> dict[str, int]:
    """Flex's `kernel_options`. Its one backward kernel takes `backward` for dk and dv, and the transpose for dq."""
    return {
        "SPARSE_Q_BLOCK_SIZE": block,
        "SPARSE_KV_BLOCK_SIZE": block,
        "fwd_BLOCK_M": forward.queries,
        "fwd_BLOCK_N": forward.keys,
        "fwd_num_warps": forward.warps,
        "fwd_num_stages": forward.stages,
        "bwd_BLOCK_M1": backward.queries,
        "bwd_BLOCK_N1": backward.keys,
        "bwd_BLOCK_M2": backward.keys,
        "bwd_BLOCK_N2": backward.queries,
        "bwd_num_warps": backward.warps,
        "bwd_num_stages": backward.stages,
    }


def flex_tiles(device: torch.device, dtype: torch.dtype, head_dim: int) -> dict[str, int]:
    """Flex's `kernel_options` for this card. Empty options leave the tiles to PyTorch."""
    if device.type != "cuda":
        return {}
    usual_heads = dtype != torch.float32 and head_dim <= 128
    if usual_heads and is_hopper(device):
        backward_queries = 64 if head_dim <= 64 else 32
        return flex_options(64, forward=Tile(64, 64, 4, 3), backward=Tile(backward_queries, 64, 4, 3))

    shared_kib = shared_memory_kib(device)
    if shared_kib >= 160 or head_dim <= 64:  # PyTorch's own tiles fit
        return {}
    if usual_heads and shared_kib >= 96:
        # PyTorch's sizes, in two stages. Built for sm_89 by tests/build_flex.py, they take 64 and 69 KiB, and the
        # backward kernel needs 8 warps not to spill. They have not been timed on such a card.
        return flex_options(128, forward=Tile(128, 64, 8, 2), backward=Tile(64, 64, 8, 2))
    return flex_options(128, forward=Tile(32, 32, 4, 1), backward=Tile(16, 32, 4, 1))
