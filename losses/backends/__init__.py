"""The ways to make a pass over the head. Each computes reference.py's loss, a chunk of tokens at a time."""

import importlib.util
from typing import Any, NamedTuple

import torch

from model.backends import choice
from model.backends.choice import Choice, first_able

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
        if device.type != "cuda" or not HAS_TRITON:
            return False
        if self.bf16_on_nvidia and (dtype != torch.bfloat16 or torch.version.hip):
            return False
        oldest, too_new = self.capabilities
        return oldest <= torch.cuda.get_device_capability(device) < too_new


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


def choose(device: torch.device, dtype: torch.dtype | None, backend: str = "auto", fp8: bool = False) -> Choice:
    """The backend that `loss.backend` and `loss.fp8` ask for. Without a dtype, it is one for scoring alone."""
    if fp8:
        names, setting = ["triton fp8"], "loss.fp8=true"
    elif backend != "auto":
        names, setting = [backend], f"loss.backend={backend}"
    else:
        names, setting = ["triton fused", "triton", "torch"], None
    candidates = {name: {BACKENDS[name].needs: BACKENDS[name].runs(device, dtype)} for name in names}
    if fp8:
        candidates["triton fp8"]["loss.backend=auto"] = backend != "torch"
    return first_able(candidates, setting)


def default_path(device: torch.device, dtype: torch.dtype | None = None) -> str:
    return choose(device, dtype).name


def load(code: str) -> Any:
    return choice.load(__package__, code)
