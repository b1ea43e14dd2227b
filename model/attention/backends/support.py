"""What each attention backend can compute. The refusals, the table in the docs and the tests all read `SUPPORT`."""

from dataclasses import dataclass
from functools import partial

import torch

from model.attention.backend import Backend
from model.attention.reference import Reference
from model.backends.choice import Needs, first_unmet, load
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
    code: str = ""  # module.Class in this folder


SUPPORT = {
    "flex": Support(
        code="flex.Flex",
        softcap=True,
        score_mod=True,
        kernel_options=True,
        fp32=True,
        triton=True,
        head_dims=range(16, 257),
    ),
    "triton": Support(
        code="triton_backend.Triton", softcap=True, triton=True, capability=8, head_dims=range(32, 129, 8)
    ),
    "sdpa/cudnn": Support(code="sdpa.SDPA", dropout=True, capability=8, head_dims=range(8, 129, 8)),
    "sdpa/flash": Support(code="flash.Flash", capability=8, head_dims=range(8, 185, 8)),
    "sdpa/efficient": Support(code="sdpa.SDPA", dropout=True, fp32=True, head_dims=range(8, 257, 8)),
    "sdpa/math": Support(code="sdpa.SDPA", dropout=True, cpu=True, fp32=True),
    "inductor": Support(code="inductor.Inductor", dropout=True, cpu=True, fp32=True, triton=True),
    "reference": Support(softcap=True, score_mod=True, dropout=True, cpu=True, fp32=True),
}
SETTINGS = ("softcap", "score_mod", "dropout", "kernel_options")


def build_backend(name: str, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend for a key of `SUPPORT`."""
    if name not in SUPPORT:
        raise SettingError(f"There is no attention backend {name}.")
    code = SUPPORT[name].code
    kind = load(__package__, code) if code else Reference
    _, _, sdpa_kernel = name.partition("/")
    return offer(partial(kind), kernel=sdpa_kernel)(config, device, dtype)


def obstacle(name: str, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend `name` cannot train this model here, or None if it can."""
    return first_unmet(_needs(SUPPORT[name], config, device, dtype))


def _needs(support: Support, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    """Each in words that follow the backend's name."""
    needs: Needs = {}
    for setting in SETTINGS:
        if getattr(config.attention, setting):
            needs[f"has no {setting}; model.attention.{setting}=null turns that off"] = getattr(support, setting)
    if device.type != "cuda":
        needs[f"trains only on a CUDA GPU, and this run is on the {device.type.upper()}"] = support.cpu
    if dtype not in (torch.bfloat16, torch.float16):
        needs["needs half precision: trainer.precision=bf16-mixed or 16-mixed"] = support.fp32
    if support.head_dims:
        sizes = support.head_dims
        key = "model.attention.head_dim" if config.attention.head_dim else "model.width / model.heads"
        takes = f"takes heads of {sizes[0]} to {sizes[-1]} channels in steps of {sizes.step}"
        needs[f"{takes}, and {key} is {config.head_dim}"] = config.head_dim in sizes
    if device.type == "cuda":
        oldest = support.capability
        needs[f"needs a GPU of compute capability {oldest}.0 or more"] = has_capability(device, (oldest, 0))
        if support.triton:
            no_triton = triton_obstacle(device)
            needs[f"needs Triton, {no_triton}"] = not no_triton
    return needs


def choose_attention(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> str:
    """The key of `SUPPORT` that the settings ask for. Of several SDPA kernels, it is the first that can do the job."""
    wanted = _wanted(config, device)
    obstacles = {name: obstacle(name, config, device, dtype) for name in SUPPORT}
    for name in wanted:
        if obstacles[name] is None:
            return name

    lines = [f"The attention backend {name} {obstacles[name]}." for name in wanted]
    able = [name for name in SUPPORT if obstacles[name] is None]
    if able:
        lines.append(f"This attention does train here with: {_overrides(able[0], config)}")
    raise SettingError("\n".join(lines))


def _wanted(config: DecoderConfig, device: torch.device) -> list[str]:
    backend, kernels = config.attention.backend, config.attention.sdpa_backends
    on_gpu = device.type == "cuda"
    if backend == "sdpa":
        usual = ["cudnn", "flash", "efficient"] if on_gpu else ["math"]
        return [f"sdpa/{kernel}" for kernel in kernels or usual]
    if kernels is not None:
        raise SettingError(
            f"model.attention.sdpa_backends is set, but model.attention.backend={backend} would ignore it.\n"
            "Use experiment=sdpa, or set model.attention.backend=sdpa or model.attention.sdpa_backends=null."
        )
    if backend == "auto":
        return ["flex" if on_gpu else "reference"]
    return [backend]


def _overrides(name: str, config: DecoderConfig) -> str:
    backend, _, kernel = name.partition("/")
    if kernel:
        return f"model.attention.backend=sdpa 'model.attention.sdpa_backends=[{kernel}]'"
    if config.attention.sdpa_backends is not None:
        return f"model.attention.backend={backend} model.attention.sdpa_backends=null"
    return f"model.attention.backend={backend}"
