"""Choose each op's backend once, at set-up, and have it prove itself against the plain code."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch

from model.attention.backends import projection
from model.attention.backends.proof import prove
from model.attention.backends.support import build_backend, choose_attention
from model.attention.score_mods import build_score_mod
from model.backends import norm as norm_backends
from model.backends.choice import Choice, Settled, settle
from model.backends.compiling import compile_blocks
from model.backends.hardware import has_capability, is_nvidia, triton_obstacle
from model.backends.layers import prepare_layers
from model.block import other_layers
from model.checks.soundness import examine
from model.config import DecoderConfig
from model.decoder import Decoder, outline
from model.layer import require_device
from model.mlp import backends as mlp_backends
from model.mlp.layer import MLP, build_activation
from model.norm import RMSNorm
from model.settings import SettingError

UNUSED = "none"  # the backend of an op that the model does not have


@dataclass(frozen=True)
class Paths:
    """The backend of each op, and what else a run says about how it computes."""

    attention: str = "reference"
    norm: str = "torch"
    mlp: str = "torch"
    attention_note: str = ""
    compiled: bool = False
    cuda_graph: bool = False  # as far as the model can tell; the trainer has a say too
    left: dict[str, str] = field(default_factory=dict, compare=False)  # by op: the backend that it left, and why
    warning: str = ""  # about the model itself
    projection: str = "torch"  # to q, k and v
    notes: dict[str, str] = field(default_factory=dict, compare=False)  # on the other layers, and on the checks

    def describe(self) -> dict[str, str]:
        backends = {"attention": self.attention, "projection": self.projection, "norm": self.norm, "mlp": self.mlp}
        if self.projection == "torch" and "projection" not in self.left:
            del backends["projection"]

        lines = {}
        for op, name in backends.items():
            if name == UNUSED:
                continue
            lines[op] = name
            if op == "attention" and self.attention_note:
                lines[op] += f" ({self.attention_note})"
            if self.compiled and name.startswith("torch"):
                lines[op] += " (compiled)"
            if op in self.left:
                lines[op] += f"; {self.left[op]}"
        lines |= self.notes
        if self.warning:
            lines["warning"] = self.warning
        return lines


def choose_paths(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Paths:
    """What should train `config` on `device` in `dtype`. It runs no kernel, and raises SettingError if nothing can."""
    _check_device(config, device, dtype)
    choices = _choose(config, device, dtype, _check_parts(config, device))
    return _paths(config, device, dtype, {op: Settled(choice.name) for op, choice in choices.items()})


def prepare(decoder: Decoder, device: torch.device, dtype: torch.dtype, strict: bool, seq_len: int = 64) -> Paths:
    """See `Decoder.prepare`."""
    config = decoder.config
    _check_device(config, device, dtype)
    _check_parts(config, device)
    choices = _choose(config, device, dtype, decoder.has_attention)
    if not any(isinstance(part, MLP) for part in decoder.modules()):
        choices["mlp"] = Choice(UNUSED)
    findings = examine(decoder)

    def switch_attention(name: str) -> None:
        if name == UNUSED:
            return
        backend = build_backend(name, config, device, dtype)
        if name != "reference":
            prove(backend, decoder)
        decoder.backend = backend

    def switch_all(kind: type[MLP | RMSNorm], name: str) -> None:
        for part in decoder.modules():
            if isinstance(part, kind):
                part.use(name, device, dtype)

    def switch_norm(name: str) -> None:
        if norm_backends.BACKENDS[name].folds:
            norm_backends.prove_folding(decoder)
        switch_all(RMSNorm, name)

    switch_projection = partial(projection.switch, decoder, device=device, dtype=dtype)
    settled = {"attention": settle("attention", choices["attention"], switch_attention, "reference", strict)}
    if settled["attention"].left:
        choices["projection"] = projection.choose(config, device, dtype, "reference")
    settled["projection"] = settle("projection", choices["projection"], switch_projection, "torch", strict)
    settled["norm"] = settle("norm", choices["norm"], switch_norm, "torch unfolded", strict)
    settled["mlp"] = settle("mlp", choices["mlp"], partial(switch_all, MLP), "torch", strict)
    if device.type == "cuda" and config.mlp.backend == "auto" and config.mlp.activation != "situ_glu":
        settled["mlp"] = settled["mlp"]._replace(left="the kernels compute only situ_glu")
    layers = prepare_layers(decoder, device, dtype, seq_len)

    decoder.compute_dtype = dtype
    if config.compile:
        compile_blocks(decoder)
    paths = _paths(config, device, dtype, settled)
    notes = layers.lines | ({"checks": findings.unchecked} if findings.unchecked else {})
    warning = layers.warning or findings.warning
    return replace(paths, cuda_graph=paths.cuda_graph and layers.capturable, notes=notes, warning=warning)


def _check_device(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda":
        return
    if dtype == torch.bfloat16 and not has_capability(device, (8, 0)):
        raise SettingError(
            f"{torch.cuda.get_device_name(device)} has no bf16.\n"
            "experiment=fp16 trains on it, with loss scaling and without Triton."
        )
    no_triton = triton_obstacle(device)
    if config.compile and no_triton:
        raise SettingError(f"model.compile=true needs Triton, {no_triton}.\nexperiment=fp16 trains without Triton.")


def _check_parts(config: DecoderConfig, device: torch.device) -> bool:
    """Build what the config names by class, to refuse a wrong name or argument. Tells whether any layer attends."""
    with torch.random.fork_rng(devices=[]):
        build_activation(config.mlp)
        if config.attention.score_mod:
            build_score_mod(config.attention.score_mod, config.heads)
    if (config.mixer, config.mlp.layer) == ("attention", "dense"):
        return True
    decoder = outline(config)
    for block in decoder.blocks:
        for layer in other_layers(block).values():
            require_device(layer, device)
    return decoder.has_attention


def _choose(config: DecoderConfig, device: torch.device, dtype: torch.dtype, has_attention: bool) -> dict[str, Choice]:
    choices = {"attention": Choice(UNUSED), "projection": Choice("torch")}
    if has_attention:
        named = config.attention.backend
        setting = None if named == "auto" else f"model.attention.backend={named}"
        choices["attention"] = Choice(choose_attention(config, device, dtype), setting)
    choices["norm"] = norm_backends.choose(config, device)
    choices["mlp"] = mlp_backends.choose(config, device, dtype)
    if has_attention:
        choices["projection"] = Choice(*projection.choose(config, device, dtype, choices["attention"].name))
    return choices


def _paths(config: DecoderConfig, device: torch.device, dtype: torch.dtype, settled: dict[str, Settled]) -> Paths:
    attention = settled["attention"].name
    return Paths(
        attention=attention,
        projection=settled["projection"].name,
        norm=settled["norm"].name,
        mlp=settled["mlp"].name,
        attention_note=_attention_note(config, device, dtype, attention),
        compiled=config.compile,
        cuda_graph=_uses_cuda_graph(config, device, attention),
        left={op: each.left for op, each in settled.items() if each.left},
    )


def _attention_note(config: DecoderConfig, device: torch.device, dtype: torch.dtype, attention: str) -> str:
    if attention == "inductor":
        uses_tf32 = device.type == "cuda" and dtype == torch.float32
        return "rewritten to SDPA, TF32" if uses_tf32 else "rewritten to SDPA"
    if not config.attention.softcap:
        return ""
    approximate = config.attention.approx_tanh and attention in ("flex", "triton") and is_nvidia(device)
    return "approximate tanh" if approximate else "exact tanh"


def _uses_cuda_graph(config: DecoderConfig, device: torch.device, attention: str) -> bool:
    possible = device.type == "cuda" and attention != "sdpa/flash" and not config.activation_checkpointing
    if config.cuda_graph == "auto":
        # Wider blocks hide their launches, and a graph's second copy of the gradients grows with them.
        pays = config.compile and config.width <= 1024 and attention in ("flex", "triton", UNUSED)
        return possible and pays and is_nvidia(device) and not config.attention.score_mod
    if config.cuda_graph and not possible:
        raise SettingError(
            "model.cuda_graph=true needs a CUDA GPU, no activation checkpointing, and an attention kernel other than "
            "flash.\nSet model.cuda_graph=false."
        )
    return bool(config.cuda_graph)
