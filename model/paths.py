"""Choose each implementation once, at set-up, or refuse the settings."""

import importlib.util
from dataclasses import dataclass

import torch

from model.attention.backend import Backend
from model.attention.reference import Reference
from model.attention.score_mods import build_score_mod
from model.attention.support import choose_attention
from model.config import DecoderConfig, SettingError
from model.hardware import is_hopper, is_nvidia, triton_obstacle


@dataclass(frozen=True)
class Paths:
    attention: str = "reference"
    norm: str = "torch"
    mlp: str = "torch"
    attention_note: str = ""
    compiled: bool = False
    cuda_graph: bool = False  # as far as the model can tell; the trainer has a say too

    def describe(self) -> dict[str, str]:
        plain = "torch (compiled)" if self.compiled else "torch"
        return {
            "attention": f"{self.attention} ({self.attention_note})" if self.attention_note else self.attention,
            "norm": plain if self.norm == "torch" else self.norm,
            "mlp": plain if self.mlp == "torch" else self.mlp,
        }


def choose_paths(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Paths:
    """What will train `config` on `device` in `dtype`. It is quick, and raises SettingError if nothing can."""
    no_triton = triton_obstacle(device)
    if device.type == "cuda":
        if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
            raise SettingError(
                f"{torch.cuda.get_device_name(device)} has no bf16.\n"
                "experiment=fp16 trains on it, with loss scaling and without Triton."
            )
        if config.compile and no_triton:
            raise SettingError(f"model.compile=true needs Triton, {no_triton}.\nexperiment=fp16 trains without Triton.")
    if config.attention.score_mod:
        with torch.random.fork_rng(devices=[]):
            build_score_mod(config.attention.score_mod, config.heads)

    attention, note = choose_attention(config, device, dtype), ""
    if config.attention.softcap:
        approximate = config.attention.approx_tanh and attention in ("flex", "triton") and is_nvidia(device)
        note = "approximate tanh" if approximate else "exact tanh"
    if attention == "inductor":
        note = "rewritten to SDPA" + ", TF32" * (device.type == "cuda" and dtype == torch.float32)
    norm, mlp = _norm(config, no_triton), _mlp(config, device, dtype, no_triton)
    return Paths(attention, norm, mlp, note, config.compile, _cuda_graph(config, device, attention))


def _cuda_graph(config: DecoderConfig, device: torch.device, attention: str) -> bool:
    possible = device.type == "cuda" and attention != "sdpa/flash" and not config.activation_checkpointing
    if config.cuda_graph == "auto":
        # Wider blocks hide their launches, and a graph's second copy of the gradients grows with them.
        pays = config.compile and config.width <= 1024 and attention in ("flex", "triton")
        return possible and pays and is_nvidia(device) and not config.attention.score_mod
    if config.cuda_graph and not possible:
        raise SettingError(
            "model.cuda_graph=true needs a CUDA GPU, no activation checkpointing, and an attention kernel other than "
            "flash.\nSet model.cuda_graph=false."
        )
    return bool(config.cuda_graph)


def _norm(config: DecoderConfig, no_triton: str | None) -> str:
    missing = None if importlib.util.find_spec("fla") else "flash-linear-attention, which is not installed"
    needs = f"Triton, {no_triton}" if no_triton else missing
    if config.norm.backend == "fla" and needs:
        raise SettingError(f"model.norm.backend=fla needs {needs}.\nSet model.norm.backend=auto.")
    if config.norm.backend == "auto":
        # Compiled, Inductor fuses the plain norm with the residual add, and wins. Uncompiled, FLA wins.
        return "torch" if config.compile or needs else "fla"
    return config.norm.backend


def _mlp(config: DecoderConfig, device: torch.device, dtype: torch.dtype, no_triton: str | None) -> str:
    settings = config.mlp
    if settings.backend == "triton" and no_triton:
        raise SettingError(f"model.mlp.backend=triton needs Triton, {no_triton}.\nSet model.mlp.backend=auto.")
    if not config.fp8:
        if settings.backend == "torch" or no_triton:
            return "torch"
        fits = is_hopper(device) and dtype == torch.bfloat16 and config.width % 8 == settings.width % 8 == 0
        return "triton fused" if settings.backend == "auto" and fits else "triton"

    needs = {
        "a GPU of compute capability 8.9 or more, and Triton": not no_triton
        and torch.cuda.get_device_capability(device) >= (8, 9),
        "trainer.precision=bf16-mixed": dtype == torch.bfloat16,
        "model.mlp.backend=auto": settings.backend != "torch",
        "both MLP caps, which bound the values that it casts": settings.gate_cap and settings.up_cap,
        "model.width and model.mlp.width in multiples of 16": config.width % 16 == settings.width % 16 == 0,
    }
    for need, met in needs.items():
        if not met:
            raise SettingError(f"model.fp8=true needs {need}.\nChange that, or set model.fp8=false.")
    return "triton fp8"


def build_backend(name: str, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend for a key of `SUPPORT`. Each is imported only here: some load Triton, and some Inductor."""
    match name.split("/"):
        case ["flex"]:
            from model.attention.flex import Flex

            return Flex(config, device, dtype)
        case ["triton"]:
            from model.attention.triton_backend import Triton

            return Triton(config, device, dtype)
        case ["sdpa", "flash"]:
            from model.attention.flash import Flash

            return Flash(config, device, dtype)
        case ["sdpa", kernel]:
            from model.attention.sdpa import SDPA

            return SDPA(config, device, dtype, kernel)
        case ["inductor"]:
            from model.attention.inductor import Inductor

            return Inductor(config, device, dtype)
        case ["reference"]:
            return Reference(config, device, dtype)
    raise SettingError(f"There is no attention backend {name}.")
