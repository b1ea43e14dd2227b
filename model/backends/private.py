"""PyTorch's private functions, under names of our own. tests/model/test_private.py fails by name when one is gone.

Those that hook into the compiler are in compiling.py, and in tanh.py and inductor.py among attention's backends.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def add_each(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    """`tensor += other` for each pair, in few launches."""
    torch._foreach_add_(list(tensors), list(others))


def copy_each(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(tensors), list(sources))


def multiply_each(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    torch._foreach_mul_(list(tensors), factor)


def divide_each(tensors: Sequence[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(list(tensors), divisor)


def lerp_each(tensors: Sequence[Tensor], targets: Sequence[Tensor], share: float) -> None:
    """`tensor += share * (target - tensor)` for each pair."""
    torch._foreach_lerp_(list(tensors), list(targets), share)


def scaled_product(a: Tensor, b: Tensor, a_unit: Tensor, b_unit: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """(a * a_unit) @ (b * b_unit) of fp8 matrices. `fast` sums in less than fp32."""
    return torch._scaled_mm(a, b, a_unit, b_unit, out_dtype=dtype, use_fast_accum=fast)


def update_loss_scale(scale: Tensor, good_steps: Tensor, overflowed: Tensor, steps_to_double: int) -> None:
    """GradScaler's rule, in place: halve the scale at an overflow, and double it after enough steps without one."""
    torch._amp_update_scale_(scale, good_steps, overflowed, 2.0, 0.5, steps_to_double)


class SkipsOnDevice(Optimizer):
    """An optimizer that, like fused AdamW, reads two 0-d tensors in its own pass, so that the host need not wait.

    It divides the gradients by `grad_scale`, and changes nothing when `found_inf` is 1.
    """

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    _step_supports_amp_scaling = True


def skips_on_device(optimizer: Optimizer) -> bool:
    """Whether it behaves as `SkipsOnDevice` describes. PyTorch's fused optimizers do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def allow_compiles(count: int) -> None:
    """Let Dynamo compile a function at least `count` times. By default it gives up after 8."""
    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, count)


def stop_compile_workers() -> None:
    """Inductor's processes, which take most of a second to end. A later compile starts new ones."""
    if "torch._inductor.async_compile" in sys.modules:
        torch._inductor.async_compile.shutdown_compile_workers()


def mark_length_dynamic(tensor: Tensor) -> None:
    """Compiled code that reads `tensor` then serves every length of its first dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def hide_from_ddp(module: nn.Module, weights: Sequence[Tensor]) -> None:
    """DDP will neither wait for the gradients of these weights nor send them. Call it before DDP wraps `module`."""
    hidden = set(weights)
    names = [name for name, weight in module.named_parameters() if weight in hidden]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
