"""The model's settings, checked when they are made. configs/model/default.yaml explains each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

ORDERS = ("alibi_then_cap", "cap_then_alibi")
ATTENTION_BACKENDS = ("auto", "flex", "triton", "sdpa", "inductor", "reference")
SDPA_KERNELS = ("cudnn", "flash", "efficient", "math")
VOCAB_MULTIPLE = 128

# Keys that choose how the model is computed or initialised, not what given weights compute.
_NOT_ARCHITECTURE = {
    *("init_std", "compile", "cuda_graph", "activation_checkpointing", "fp8", "norm.backend", "mlp.backend"),
    *("attention.backend", "attention.sdpa_backends", "attention.approx_tanh", "attention.kernel_options"),
}


class SettingError(ValueError):
    """A setting that cannot work. The message names the cause and the fix."""


@dataclass(frozen=True)
class AttentionConfig:
    backend: str = "auto"
    sdpa_backends: Sequence[str] | None = None
    softcap: float | None = 50.0
    alibi: bool = True
    order: str = "alibi_then_cap"
    approx_tanh: bool = True
    document_mask: bool = True
    chunk_size: int | None = None
    window: int | None = None
    rope_theta: float | None = None
    value_residual: bool = False
    key_shift: bool = False
    score_mod: Mapping[str, Any] | None = None
    dropout: float | None = 0.0
    kernel_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check = _Checker(self, "model.attention")
        check.one_of("backend", ATTENTION_BACKENDS)
        check.one_of("order", ORDERS)
        check.flags("alibi", "approx_tanh", "document_mask", "value_residual", "key_shift")
        check.positive("softcap", "rope_theta", nullable=True)
        check.positive("chunk_size", "window", whole=True, nullable=True)
        if self.dropout is not None and not (type(self.dropout) in (int, float) and 0 <= self.dropout < 1):
            raise check.error("dropout", "at least 0 and below 1")
        kernels = self.sdpa_backends
        if kernels is not None and not (
            isinstance(kernels, list | tuple) and kernels and all(name in SDPA_KERNELS for name in kernels)
        ):
            raise check.error("sdpa_backends", f"a list out of {', '.join(SDPA_KERNELS)}, such as [flash,math]")
        if self.score_mod is not None and not (isinstance(self.score_mod, Mapping) and "_target_" in self.score_mod):
            raise check.error("score_mod", "a mapping whose _target_ names an nn.Module class")
        if self.kernel_options is not None and not isinstance(self.kernel_options, Mapping):
            raise check.error("kernel_options", "a mapping, such as {BLOCK_M:64}")


@dataclass(frozen=True)
class MLPConfig:
    width: int = 2048
    gate_cap: float | None = 4.0
    up_cap: float | None = 25.0
    backend: str = "auto"

    def __post_init__(self) -> None:
        check = _Checker(self, "model.mlp")
        check.positive("width", whole=True)
        check.positive("gate_cap", "up_cap", nullable=True)
        check.one_of("backend", ("auto", "triton", "torch"))


@dataclass(frozen=True)
class NormConfig:
    eps: float = 1e-6
    backend: str = "auto"

    def __post_init__(self) -> None:
        check = _Checker(self, "model.norm")
        check.positive("eps")
        check.one_of("backend", ("auto", "fla", "torch"))


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    layers: int = 12
    width: int = 768
    heads: int = 6
    kv_heads: int | None = None
    tie_embeddings: bool = True
    init_std: float = 0.02
    compile: bool = False
    cuda_graph: bool | str = "auto"
    activation_checkpointing: bool = False
    fp8: bool = False
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    mlp: MLPConfig = field(default_factory=MLPConfig)
    norm: NormConfig = field(default_factory=NormConfig)

    def __post_init__(self) -> None:
        check = _Checker(self, "model")
        check.positive("vocab_size", "layers", "width", "heads", whole=True)
        check.positive("kv_heads", whole=True, nullable=True)
        check.positive("init_std")
        check.flags("tie_embeddings", "compile", "activation_checkpointing", "fp8")
        if self.cuda_graph != "auto" and not isinstance(self.cuda_graph, bool):
            raise check.error("cuda_graph", "auto, true or false")
        if self.width % self.heads:
            raise check.error("heads", f"a divisor of model.width={self.width}, such as {_divisors(self.width)}")
        if self.heads % self.key_heads:
            raise check.error("kv_heads", f"a divisor of model.heads={self.heads}, such as {_divisors(self.heads)}")
        if self.attention.rope_theta and self.head_dim % 2:
            raise SettingError(
                f"RoPE rotates pairs of channels, but the heads have {self.head_dim}.\n"
                "Change model.width or model.heads, or set model.attention.rope_theta=null."
            )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        parts = {"attention": AttentionConfig, "mlp": MLPConfig, "norm": NormConfig}
        built = {name: _build(part, values.get(name, {}), f"model.{name}") for name, part in parts.items()}
        return _build(cls, {**values, **built}, "model")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def architecture(self) -> dict[str, Any]:
        """The settings that decide what given weights compute, by dotted key."""
        flat = self.to_dict()
        for part in ("attention", "mlp", "norm"):
            flat |= {f"{part}.{key}": value for key, value in flat.pop(part).items()}
        flat |= {"kv_heads": self.key_heads, "attention.dropout": self.attention.dropout or 0.0}
        return {key: value for key, value in flat.items() if key not in _NOT_ARCHITECTURE}

    def portable(self) -> Self:
        """The same model in plain PyTorch, which runs on any device."""
        return replace(
            self,
            compile=False,
            cuda_graph=False,
            fp8=False,
            attention=replace(self.attention, backend="reference", sdpa_backends=None, kernel_options=None),
            mlp=replace(self.mlp, backend="torch"),
            norm=replace(self.norm, backend="torch"),
        )


def _build(kind: type, values: Any, prefix: str) -> Any:
    known = [item.name for item in fields(kind)]
    if not isinstance(values, Mapping):
        raise SettingError(f"{prefix} is a group of settings ({', '.join(known)}), not {values!r}.")
    if unknown := [key for key in values if key not in known]:
        raise SettingError(f"{prefix}.{unknown[0]} is not a setting.\n{prefix} has: {', '.join(known)}.")
    return kind(**values)


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 32) + 1) if number % n == 0)


@dataclass
class _Checker:
    config: Any
    prefix: str

    def error(self, key: str, expected: str) -> SettingError:
        return SettingError(f"{self.prefix}.{key}={getattr(self.config, key)} cannot work: it must be {expected}.")

    def one_of(self, key: str, choices: Sequence[str]) -> None:
        if getattr(self.config, key) not in choices:
            raise self.error(key, f"one of {', '.join(choices)}")

    def flags(self, *keys: str) -> None:
        for key in keys:
            if not isinstance(getattr(self.config, key), bool):
                raise self.error(key, "true or false")

    def positive(self, *keys: str, whole: bool = False, nullable: bool = False) -> None:
        for key in keys:
            value = getattr(self.config, key)
            if value is None and nullable:
                continue
            if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
                expected = "a whole number above 0" if whole else "a number above 0"
                raise self.error(key, expected + (", or null to turn it off" if nullable else ""))
