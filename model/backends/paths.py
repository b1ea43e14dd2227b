"""Choose each op's backend once, at set-up, and have it prove itself against the plain code."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from model.attention.backends import projection
from model.attention.backends.proof import prove
from model.attention.backends.support import build_backend, choose_attention
from model.attention.score_mods import build_score_mod
from model.backends import norm as norm_backends
from model.backends.compiling import compile_blocks
from model.backends.hardware import has_capability, is_nvidia, triton_obstacle
from model.backends.proof import Mismatch
from model.checks.soundness import doubts
from model.config import DecoderConfig
from model.mlp import backends as mlp_backends
from model.mlp.layer import MLP, build_activation
from model.norm import RMSNorm
from model.settings import SettingError


@dataclass(frozen=True)
class Paths:
    attention: str = "reference"
    norm: str = "torch"
    mlp: str = "torch"
    attention_note: str = ""
    compiled: bool = False
    cuda_graph: bool = False  # as far as the model can tell; the trainer has a say too
    left: dict[str, str] = field(default_factory=dict, compare=False)  # by op: the backend that it left, and why
    warning: str = ""  # about the model itself
    projection: str = "torch"  # to q, k and v

    def describe(self) -> dict[str, str]:
        names = {"attention": self.attention + f" ({self.attention_note})" * bool(self.attention_note)}
        others = {"projection": self.projection} if self.projection != "torch" or "projection" in self.left else {}
        for op, name in (others | {"norm": self.norm, "mlp": self.mlp}).items():
            names[op] = name + " (compiled)" * (self.compiled and name.startswith("torch"))
        names = {op: f"{name}; {self.left[op]}" if op in self.left else name for op, name in names.items()}
        return names | ({"warning": self.warning} if self.warning else {})


def choose_paths(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Paths:
    """What should train `config` on `device` in `dtype`. It runs no kernel, and raises SettingError if nothing can."""
    if device.type == "cuda":
        if dtype == torch.bfloat16 and not has_capability(device, (8, 0)):
            raise SettingError(
                f"{torch.cuda.get_device_name(device)} has no bf16.\n"
                "experiment=fp16 trains on it, with loss scaling and without Triton."
            )
        if config.compile and (no_triton := triton_obstacle(device)):
            raise SettingError(f"model.compile=true needs Triton, {no_triton}.\nexperiment=fp16 trains without Triton.")
    with torch.random.fork_rng(devices=[]):
        build_activation(config.mlp)
        if config.attention.score_mod:
            build_score_mod(config.attention.score_mod, config.heads)
    attention, norm = choose_attention(config, device, dtype), norm_backends.choose(config, device)[0]
    paths = _paths(config, device, dtype, attention, norm, mlp_backends.choose(config, device, dtype)[0], {})
    return replace(paths, projection=projection.choose(config, device, dtype, attention)[0])


def prepare(decoder: Any, device: torch.device, dtype: torch.dtype, strict: bool) -> Paths:
    """See `Decoder.prepare`."""
    config, left = decoder.config, {}
    wanted, warning = choose_paths(config, device, dtype), doubts(decoder)

    def settle(op: str, use: Callable[[str], None], fast: str, setting: str | None, plain: str) -> str:
        try:
            use(fast)
            return fast
        except Mismatch as mismatch:
            if setting and strict:
                key = setting.partition("=")[0]
                raise SettingError(
                    f"{setting} is refused: {fast} does not compute this model's {op}, since {mismatch}.\n"
                    f"Set {key}={'false' if key == 'model.fp8' else 'auto'} to train on the plain code."
                ) from mismatch
            left[op] = f"left {fast}, since {mismatch}"
            use(plain)
            return plain

    def use_attention(name: str) -> None:
        backend = build_backend(name, config, device, dtype)
        if name != "reference":
            prove(backend, decoder)
        decoder.backend = backend

    def use_in_all(kind: type[MLP | RMSNorm], name: str) -> None:
        for part in decoder.modules():
            if isinstance(part, kind):
                part.use(name, device, dtype)

    def use_norm(name: str) -> None:
        if norm_backends.BACKENDS[name].folds:
            norm_backends.prove_folding(decoder)
        use_in_all(RMSNorm, name)

    named = None if config.attention.backend == "auto" else f"model.attention.backend={config.attention.backend}"
    attention = settle("attention", use_attention, wanted.attention, named, "reference")
    use_projection = partial(projection.switch, decoder, device=device, dtype=dtype)
    projected = settle("projection", use_projection, *projection.choose(config, device, dtype, attention), "torch")
    norm = settle("norm", use_norm, *norm_backends.choose(config, device), "torch unfolded")
    mlp = settle("mlp", lambda name: use_in_all(MLP, name), *mlp_backends.choose(config, device, dtype), "torch")
    if device.type == "cuda" and config.mlp.backend == "auto" and config.mlp.activation != "situ_glu":
        left["mlp"] = "the kernels compute only situ_glu"
    decoder.compute_dtype = dtype
    if config.compile:
        compile_blocks(decoder)
    return replace(_paths(config, device, dtype, attention, norm, mlp, left), warning=warning, projection=projected)


def _paths(
    config: DecoderConfig, device: torch.device, dtype: torch.dtype, attention: str, norm: str, mlp: str, left: Any
) -> Paths:
    note = ""
    if config.attention.softcap:
        approximate = config.attention.approx_tanh and attention in ("flex", "triton") and is_nvidia(device)
        note = "approximate tanh" if approximate else "exact tanh"
    if attention == "inductor":
        note = "rewritten to SDPA" + ", TF32" * (device.type == "cuda" and dtype == torch.float32)
    return Paths(attention, norm, mlp, note, config.compile, _cuda_graph(config, device, attention), left)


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
