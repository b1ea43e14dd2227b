"""How a backend proves that it computes what the plain code does: one small input, the output and every gradient."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from model.settings import SettingError

Results = dict[str, Tensor]


class Mismatch(SettingError):
    """A backend does not compute what the plain code does. The message is a clause that says how."""


@contextmanager
def seeded(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Random numbers that are always the same, and leave the caller's untouched."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        _seed(device, seed)
        yield


@contextmanager
def trial(device: torch.device) -> Iterator[None]:
    """Seeded random numbers, and gradients whatever the caller has turned off. Any error becomes a Mismatch."""
    with seeded(device), torch.inference_mode(False), torch.enable_grad():
        try:
            yield
        except Mismatch:
            raise
        except Exception as error:  # an edit may have changed the shapes or the arguments that a kernel takes
            raise Mismatch(f"it cannot be compared with the plain code ({in_brief(error)})") from error


def in_brief(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def results(function: Callable[[], Tensor], inputs: Mapping[str, Tensor]) -> Results:
    """The output, and its gradient in each of `inputs`. Every call draws the same random numbers."""
    _seed(next(iter(inputs.values())).device, 1)
    out = function()
    upstream = torch.randn(out.shape, device=out.device).to(out.dtype)
    gradients = torch.autograd.grad(out, list(inputs.values()), upstream, materialize_grads=True)
    found = {"output": out.detach()}
    for name, gradient in zip(inputs, gradients, strict=True):
        found[f"gradient of {name}"] = gradient
    return found


def errors(fast: Results, plain: Results) -> dict[str, float]:
    """Each difference's norm, as a share of the plain result's."""
    shares = []
    for name, truth in plain.items():
        difference = (fast[name].double() - truth).norm()
        shares.append(difference / truth.double().norm().clamp(min=1e-30))
    return dict(zip(plain, torch.stack(shares).tolist(), strict=True))


def compare(fast: Results, plain: Results, tolerance: float) -> None:
    for name, error in errors(fast, plain).items():
        if not error <= tolerance:  # a NaN fails too
            raise Mismatch(f"its {name} differs from the plain code's by {100 * error:.3g}%")


def compare_kernel(twin: Any, kernel: Any, arguments: tuple[Any, ...], inputs: Results, tolerance: float) -> None:
    """Call the module `twin` with `kernel` as its attribute of that name, and without one."""
    twin.kernel = kernel
    fast = results(lambda: twin(*arguments), inputs)
    twin.kernel = None
    plain = results(lambda: twin(*arguments), inputs)
    compare(fast, plain, tolerance)


def scramble(module: nn.Module, gain: float) -> dict[str, Tensor]:
    """Give every weight a value that matters, such that a product of unit inputs has the size `gain`. Returns them."""
    for weight in module.requires_grad_().parameters():
        weight.data.normal_(std=telling_size(weight, gain))
    return dict(module.named_parameters())


def telling_size(weight: Tensor, gain: float) -> float:
    return gain * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5


def waits_for_gpu(work: Callable[[], object]) -> bool:
    """Do `work`, and tell whether the host waited in it, as it does for `.item()` or a copy to the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every GPU
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
