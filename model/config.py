"""The model's settings. An annotation is the rule that checks its value; configs/model/default.yaml explains each."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal, Self, get_args

from model.settings import Count, Fraction, Positive, Rule, SettingError, Settings, Target

Order = Literal["alibi_then_cap", "cap_then_alibi"]
AttentionBackend = Literal["auto", "flex", "triton", "sdpa", "inductor", "reference"]
SDPAKernel = Literal["cudnn", "flash", "efficient", "math"]
TableKind = Literal["token", "bigram"]
Cap = Annotated[Positive | None, Rule("a number above 0, or null to turn it off")]
ORDERS, ATTENTION_BACKENDS, SDPA_KERNELS = map(get_args, (Order, AttentionBackend, SDPAKernel))
VOCAB_MULTIPLE = 128
_BY_LAYER = "or null to turn it off, or a list of those that repeats over the layers"

# Keys that choose how the model is computed or initialised, not what given weights compute.
_NOT_ARCHITECTURE = {
    *("init_std", "compile", "cuda_graph", "activation_checkpointing", "fp8", "norm.backend", "mlp.backend"),
    *("attention.backend", "attention.sdpa_backends", "attention.approx_tanh", "attention.kernel_options"),
    "attention.fp8",
}


@dataclass(frozen=True)
class AttentionConfig(Settings):
    prefix = "model.attention."

    backend: AttentionBackend = "auto"
    sdpa_backends: Sequence[SDPAKernel] | None = None
    softcap: Cap = 50.0
    alibi: bool = True
    order: Order = "alibi_then_cap"
    approx_tanh: bool = True
    document_mask: bool = True
    chunk_size: Count | None = None
    window: Annotated[Count | Sequence[Count | None] | None, Rule(f"a whole number above 0, {_BY_LAYER}")] = None
    rope_theta: Annotated[Positive | Sequence[Positive | None] | None, Rule(f"a number above 0, {_BY_LAYER}")] = None
    value_residual: bool = False
    key_shift: bool = False
    score_mod: Target | None = None
    dropout: Fraction | None = 0.0
    kernel_options: Mapping[str, Any] | None = None
    value_embeddings: Annotated[
        TableKind | Sequence[TableKind | None] | None, Rule(f"token or bigram, {_BY_LAYER}")
    ] = None
    bigram_rows: Count = 131072
    output_gate: bool = False
    fp8: Literal["auto"] | bool = "auto"

    def kind(self, layer: int) -> tuple[int | None, float | None]:
        """That layer's window and RoPE base. Layers of one kind share their mask, rotation and compiled code."""
        return _at_layer(self.window, layer), _at_layer(self.rope_theta, layer)

    def value_embedding(self, layer: int) -> TableKind | None:
        return _at_layer(self.value_embeddings, layer)


@dataclass(frozen=True)
class MLPConfig(Settings):
    prefix = "model.mlp."

    width: Count = 2048
    gate_cap: Cap = 4.0
    up_cap: Cap = 25.0
    backend: Literal["auto", "triton", "torch"] = "auto"
    activation: str | Target = "situ_glu"


@dataclass(frozen=True)
class NormConfig(Settings):
    prefix = "model.norm."

    eps: Positive = 1e-6
    backend: Literal["auto", "fla", "torch"] = "auto"


@dataclass(frozen=True)
class DecoderConfig(Settings):
    prefix = "model."

    vocab_size: Count
    layers: Count = 12
    width: Count = 768
    heads: Count = 6
    kv_heads: Count | None = None
    tie_embeddings: bool = True
    init_std: Positive = 0.02
    compile: bool = False
    cuda_graph: Literal["auto"] | bool = "auto"
    activation_checkpointing: bool = False
    fp8: bool = False
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    mlp: MLPConfig = field(default_factory=MLPConfig)
    norm: NormConfig = field(default_factory=NormConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_divisor("heads", self.heads, "width", self.width)
        _require_divisor("kv_heads", self.key_heads, "heads", self.heads)
        if any(theta for _, theta in self.kinds) and self.head_dim % 2:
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

    @property
    def kinds(self) -> dict[tuple[int | None, float | None], int]:
        """Each kind of layer, and the first layer of that kind."""
        return {self.attention.kind(layer): layer for layer in reversed(range(self.layers))}

    @property
    def value_tables(self) -> set[TableKind]:
        return {kind for layer in range(self.layers) if (kind := self.attention.value_embedding(layer))}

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
            attention=replace(self.attention, backend="reference", sdpa_backends=None, kernel_options=None, fp8=False),
            mlp=replace(self.mlp, backend="torch"),
            norm=replace(self.norm, backend="torch"),
        )


def _at_layer(setting: Any, layer: int) -> Any:
    return setting[layer % len(setting)] if isinstance(setting, list | tuple) else setting


def _require_divisor(key: str, value: int, of: str, number: int) -> None:
    if number % value:
        some = ", ".join(str(n) for n in range(1, min(number, 32) + 1) if number % n == 0)
        raise SettingError(f"model.{key} must be a divisor of model.{of}={number}, such as {some}. Got {value}.")
