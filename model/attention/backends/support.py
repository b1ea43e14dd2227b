"""What each attention backend can compute. The refusals, the table in the docs and the tests all read `SUPPORT`."""

import pkgutil
from dataclasses import dataclass
from functools import partial

import torch

from model.attention.backend import Backend
from model.backends.hardware import has_capability, triton_obstacle
from model.config import DecoderConfig
from model.settings import SettingError, offer


@dataclass(frozen=True)
class Support:
    """Every backend takes ALiBi, documents, padding, chunks, windows, RoPE and grouped queries. These differ."""

    softcap: bool = False
    score_mod: bool = False
    dropout: bool = False
    kernel_options: bool = False
    cpu: bool = False  # trains there
    fp32: bool = False
    triton: bool = False  # needs it on a GPU
    capability: int = 0  # the oldest CUDA generation
    head_dims: range | None = None
    code: str = ""  # module.Class, imported only when it is chosen: some load Triton, and some Inductor


SUPPORT = {
    "flex": Support(
        code="backends.flex.Flex",
        softcap=True, score_mod=True, kernel_options=True, fp32=True, triton=True, head_dims=range(16, 257),
    ),
    "triton": Support(
        code="backends.triton_backend.Triton", softcap=True, triton=True, capability=8, head_dims=range(32, 129, 8)
    ),
    "sdpa/cudnn": Support(code="backends.sdpa.SDPA", dropout=True, capability=8, head_dims=range(8, 129, 8)),
    "sdpa/flash": Support(code="backends.flash.Flash", capability=8, head_dims=range(8, 185, 8)),
    "sdpa/efficient": Support(code="backends.sdpa.SDPA", dropout=True, fp32=True, head_dims=range(8, 257, 8)),
    "sdpa/math": Support(code="backends.sdpa.SDPA", dropout=True, cpu=True, fp32=True),
    "inductor": Support(code="backends.inductor.Inductor", dropout=True, cpu=True, fp32=True, triton=True),
    "reference": Support(code="reference.Reference", softcap=True, score_mod=True, dropout=True, cpu=True, fp32=True),
}  # fmt: skip
SETTINGS = ("softcap", "score_mod", "dropout", "kernel_options")


def build_backend(name: str, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend for a key of `SUPPORT`."""
    if name not in SUPPORT:
        raise SettingError(f"There is no attention backend {name}.")
    kind = partial(pkgutil.resolve_name(f"{__package__.removesuffix('.backends')}.{SUPPORT[name].code}"))
    return offer(kind, kernel=name.partition("/")[2])(config, device, dtype)


def obstacle(name: str, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend `name` cannot train this model here, or None if it can."""
    support = SUPPORT[name]
    for setting in SETTINGS:
        if getattr(config.attention, setting) and not getattr(support, setting):
            return f"has no {setting}; model.attention.{setting}=null turns that off"
    if device.type != "cuda" and not support.cpu:
        return f"trains only on a CUDA GPU, and this run is on the {device.type.upper()}"
    if dtype not in (torch.bfloat16, torch.float16) and not support.fp32:
        return "needs half precision: trainer.precision=bf16-mixed or 16-mixed"
    if (sizes := support.head_dims) and config.head_dim not in sizes:
        return (
            f"takes heads of {sizes[0]} to {sizes[-1]} channels in steps of {sizes.step}, "
            f"and model.width / model.heads is {config.head_dim}"
        )
    if device.type == "cuda":
        if not has_capability(device, (support.capability, 0)):
            return f"needs a GPU of compute capability {support.capability}.0 or more"
        if support.triton and (reason := triton_obstacle(device)):
            return f"needs Triton, {reason}"
    return None


def choose_attention(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> str:
    """The key of `SUPPORT` that the settings ask for. Of several SDPA kernels, it is the first that can do the job."""
    backend, kernels = config.attention.backend, config.attention.sdpa_backends
    on_gpu = device.type == "cuda"
    if kernels is not None and backend != "sdpa":
        raise SettingError(
            f"model.attention.sdpa_backends is set, but model.attention.backend={backend} would ignore it.\n"
            "Use experiment=sdpa, or set model.attention.backend=sdpa or model.attention.sdpa_backends=null."
        )
    if backend == "sdpa":
        wanted = [f"sdpa/{kernel}" for kernel in kernels or (["cudnn", "flash", "efficient"] if on_gpu else ["math"])]
    elif backend == "auto":
        wanted = ["flex" if on_gpu else "reference"]
    else:
        wanted = [backend]

    obstacles = {name: obstacle(name, config, device, dtype) for name in (*wanted, *SUPPORT)}
    for name in wanted:
        if obstacles[name] is None:
            return name
    lines = [f"The attention backend {name} {obstacles[name]}." for name in wanted]
    if able := [name for name in SUPPORT if obstacles[name] is None]:
        lines.append(f"These settings do train here with: {_overrides(able[0], kernels is not None)}")
    raise SettingError("\n".join(lines))


def _overrides(name: str, kernels_are_set: bool) -> str:
    backend, _, kernel = name.partition("/")
    if kernel:
        return f"model.attention.backend=sdpa 'model.attention.sdpa_backends=[{kernel}]'"
    return f"model.attention.backend={backend}" + " model.attention.sdpa_backends=null" * kernels_are_set
