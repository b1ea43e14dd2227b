"""How fast paths are judged: against fp64, and allowed twice the error of plain code in the same precision."""

import torch


def with_gradients(function, inputs, upstream):
    """The output of `function`, then its gradient in each input."""
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream.to(out.dtype))]


def assert_as_accurate(results, plain, exact, dtype):
    """Half a rounding of slack covers cases where the plain code happens to be exact; fp32 sums get 1e-5."""
    slack = max(torch.finfo(dtype).eps / 4, 1e-5)
    for index, (result, baseline, truth) in enumerate(zip(results, plain, exact, strict=True)):
        error, allowed = (result.double() - truth).norm(), 2 * (baseline.double() - truth).norm() + slack * truth.norm()
        assert error <= allowed, f"result {index}: error {error:.3g}, allowed {allowed:.3g}, size {truth.norm():.3g}"


def relative_error(result, truth):
    return ((result.double() - truth.double()).norm() / truth.double().norm()).item()


def half_precision(device):
    """Triton's interpreter gets bf16 wrong, so on a CPU kernels are tested in fp16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16
