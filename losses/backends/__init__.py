"""The ways to make a pass over the head. Each computes reference.py's loss, a chunk of tokens at a time."""

import importlib.util
import pkgutil
from typing import Any, NamedTuple

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None


class Backend(NamedTuple):
    computes: str
    needs: str = ""
    softmax: str = "kernel.triton_softmax_gradient"  # module.function, for a chunk of logits
    training_pass: str | None = None  # the same, for one that makes the gradients in its own way
    capabilities: tuple[tuple[int, int], tuple[int, int]] | None = ((7, 5), (99, 0))  # of the GPU: from, and below
    bf16_on_nvidia: bool = False
    tolerances: tuple[float, ...] = (0.01, 0.05)  # in half precision, on ordinary logits and on large ones

    def runs(self, device: torch.device, dtype: torch.dtype | None) -> bool:
        if self.capabilities is None:
            return True
        if device.type != "cuda" or not HAS_TRITON or (self.bf16_on_nvidia and dtype != torch.bfloat16):
            return False
        oldest, too_new = self.capabilities
        return oldest <= torch.cuda.get_device_capability(device) < too_new and not (
            self.bf16_on_nvidia and torch.version.hip
        )


BACKENDS = {
    "triton fp8": Backend(
        "the three products in fp8",
        "Triton, bf16 and a GPU of compute capability 8.9 or more",
        training_pass="fp8.fp8_head_pass",
        capabilities=((8, 9), (99, 0)),
        bf16_on_nvidia=True,
        tolerances=(0.05,),
    ),
    "triton fused": Backend(
        "the softmax inside the logits' product",
        "Triton, bf16 and a Hopper GPU",
        training_pass="fused.fused_head_pass",
        capabilities=((9, 0), (10, 0)),
        bf16_on_nvidia=True,
    ),
    "triton": Backend("the softmax as one kernel between the products", "a CUDA GPU and Triton"),
    "torch": Backend("the softmax in PyTorch", softmax="chunked.softmax_gradient", capabilities=None),
}


def default_path(device: torch.device, dtype: torch.dtype | None = None) -> str:
    return next(name for name, backend in BACKENDS.items() if name != "triton fp8" and backend.runs(device, dtype))


def load(code: str) -> Any:
    """A backend is imported only when it runs, since Triton exists on Linux only."""
    return pkgutil.resolve_name(f"{__package__}.{code}")
