"""What a device can run."""

import importlib.util

import torch

# The compute dtype of each precision, by its name in Lightning.
DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on `device`, as a clause, or None if they can."""
    if device.type != "cuda":
        return "which runs only on a CUDA GPU"
    if importlib.util.find_spec("triton") is None:
        return "which is not installed"
    if not has_capability(device, (7, 5)):
        return "which needs a GPU of compute capability 7.5 or more"
    return None


def has_capability(device: torch.device, least: tuple[int, int]) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= least


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def is_hopper(device: torch.device) -> bool:
    return is_nvidia(device) and torch.cuda.get_device_capability(device)[0] == 9


def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter gets two."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def shared_memory_kib(device: torch.device) -> int:
    """The most shared memory that one thread block can have."""
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 65536) // 1024
