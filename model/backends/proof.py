"""How a backend proves that it computes what the plain code does: one small input, the output and every gradient."""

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
def trial(device: torch.device) -> Iterator[None]:
    """Seeded random numbers that leave the caller's untouched, and gradients whatever the caller has turned off."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] * on_gpu), torch.inference_mode(False), torch.enable_grad():
        _seed(device, 0)
        try:
            yield
        except Mismatch:
            raise
        except Exception as error:  # an edit may have changed the shapes or the arguments that a kernel takes
            reason = str(error).strip().partition("\n")[0][:200]
            raise Mismatch(f"it cannot be compared with the plain code ({type(error).__name__}: {reason})") from error


def results(function: Callable[[], Tensor], inputs: Mapping[str, Tensor]) -> Results:
    """The output, and its gradient in each of `inputs`. Every call draws the same random numbers."""
    _seed(next(iter(inputs.values())).device, 1)
    out = function()
    upstream = torch.randn(out.shape, device=out.device).to(out.dtype)
    gradients = torch.autograd.grad(out, list(inputs.values()), upstream, materialize_grads=True)
    return {"output": out.detach()} | {
        f"gradient of {name}": grad for name, grad in zip(inputs, gradients, strict=True)
    }


def errors(fast: Results, plain: Results) -> dict[str, float]:
    """Each difference's norm, as a share of the plain result's."""
    shares = [
        (fast[name].double() - truth).norm() / truth.double().norm().clamp(min=1e-30) for name, truth in plain.items()
    ]
    return dict(zip(plain, torch.stack(shares).tolist(), strict=True))


def compare(fast: Results, plain: Results, tolerance: float) -> None:
    for name, error in errors(fast, plain).items():
        if not error <= tolerance:
            raise Mismatch(f"its {name} differs from the plain code's by {100 * error:.3g}%")


def compare_kernel(twin: Any, kernel: Any, arguments: tuple[Any, ...], inputs: Results, tolerance: float) -> None:
    """Call the module `twin` with `kernel`, and without one."""
    twin.kernel = kernel
    fast = results(lambda: twin(*arguments), inputs)
    twin.kernel = None
    compare(fast, results(lambda: twin(*arguments), inputs), tolerance)


def scramble(module: nn.Module, gain: float) -> dict[str, Tensor]:
    """Give every weight a value that matters, such that a product of unit inputs has the size `gain`. Returns them."""
    for weight in module.requires_grad_().parameters():
        weight.data.normal_(std=gain * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    return dict(module.named_parameters())


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every GPU
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
