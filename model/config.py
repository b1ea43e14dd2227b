"""The model's settings. An annotation is the rule that checks its value; configs/model/default.yaml explains each."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal, Self, get_args

from model.settings import Count, Fraction, Positive, Rule, SettingError, Settings, Target, require

Order = Literal["alibi_then_cap", "cap_then_alibi"]
AttentionBackend = Literal["auto", "flex", "triton", "sdpa", "inductor", "reference"]
SDPAKernel = Literal["cudnn", "flash", "efficient", "math"]
TableKind = Literal["token", "bigram"]
Cap = Annotated[Positive | None, Rule("a number above 0, or null to turn it off")]

ORDERS = get_args(Order)
ATTENTION_BACKENDS = get_args(AttentionBackend)
SDPA_KERNELS = get_args(SDPAKernel)
VOCAB_MULTIPLE = 128
ROPE_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

_OR_A_LIST = "or a list of those that repeats over the layers"
_BY_LAYER = f"or null to turn it off, {_OR_A_LIST}"
_OR_A_CLASS = f"{{_target_: module.Class, ...its arguments}}, {_OR_A_LIST}"
_Mixer = Literal["attention", "delta"] | Target
_MLP = Literal["dense", "experts"] | Target

# Keys that choose how the model is computed or initialised, not what given weights compute.
_NOT_ARCHITECTURE = {
    "init_std",
    "init_by_name",
    "compile",
    "cuda_graph",
    "activation_checkpointing",
    "fp8",
    "norm.backend",
    "mlp.backend",
    "attention.backend",
    "attention.sdpa_backends",
    "attention.approx_tanh",
    "attention.kernel_options",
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
    head_dim: Count | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    rope_scaling: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_scaling is not None:
            _check_rope_scaling(self.rope_scaling)

    def kind(self, layer: int) -> tuple[int | None, float | None]:
        """That layer's window and RoPE base. Layers of one kind share their mask, rotation and compiled code."""
        return at_layer(self.window, layer), at_layer(self.rope_theta, layer)

    def value_embedding(self, layer: int) -> TableKind | None:
        return at_layer(self.value_embeddings, layer)


@dataclass(frozen=True)
class MLPConfig(Settings):
    prefix = "model.mlp."

    width: Count = 2048
    gate_cap: Cap = 4.0
    up_cap: Cap = 25.0
    backend: Literal["auto", "triton", "torch"] = "auto"
    activation: str | Target = "situ_glu"
    layer: Annotated[_MLP | Sequence[_MLP], Rule(f"dense, experts, {_OR_A_CLASS}")] = "dense"


@dataclass(frozen=True)
class NormConfig(Settings):
    prefix = "model.norm."

    eps: Positive = 1e-6
    backend: Literal["auto", "fla", "torch"] = "auto"


@dataclass(frozen=True)
class LoRAConfig(Settings):
    prefix = "model.lora."

    rank: Count | None = None
    alpha: Positive = 16.0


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
    mixer: Annotated[_Mixer | Sequence[_Mixer], Rule(f"attention, delta, {_OR_A_CLASS}")] = "attention"
    dropout: Fraction = 0.0
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    init_by_name: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention.head_dim is None:
            _require_divisor("heads", self.heads, "width", self.width)
        _require_divisor("kv_heads", self.key_heads, "heads", self.heads)
        if self.has_rope and self.head_dim % 2:
            raise SettingError(
                f"RoPE rotates pairs of channels, but the heads have {self.head_dim}.\n"
                "Change model.width or model.heads, or set model.attention.rope_theta=null."
            )

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim or self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def kinds(self) -> dict[tuple[int | None, float | None], int]:
        """Each kind of attention, by its window and RoPE base, and the first layer of that kind."""
        return {self.attention.kind(layer): layer for layer in reversed(range(self.layers))}

    @property
    def has_rope(self) -> bool:
        return any(theta for _, theta in self.kinds)

    @property
    def value_tables(self) -> set[TableKind]:
        by_layer = map(self.attention.value_embedding, range(self.layers))
        return {table for table in by_layer if table is not None}

    def slots(self, layer: int) -> dict[str, Target]:
        """What fills that block's two slots, by the key that names it, as {_target_: name, ...its arguments}."""
        named = {"model.mixer": at_layer(self.mixer, layer), "model.mlp.layer": at_layer(self.mlp.layer, layer)}
        return {key: {"_target_": each} if isinstance(each, str) else each for key, each in named.items()}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def architecture(self) -> dict[str, Any]:
        """The settings that decide what given weights compute, by dotted key."""
        flat = self.to_dict()
        for group in ("attention", "mlp", "norm", "lora"):
            flat |= {f"{group}.{key}": value for key, value in flat.pop(group).items()}
        flat["kv_heads"] = self.key_heads
        flat["attention.dropout"] = self.attention.dropout or 0.0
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


def at_layer(setting: Any, layer: int) -> Any:
    """A list repeats over the layers. Any other value holds for all."""
    if isinstance(setting, list | tuple):
        return setting[layer % len(setting)]
    return setting


def _require_divisor(key: str, value: int, of: str, number: int) -> None:
    if number % value:
        some = ", ".join(str(n) for n in range(1, min(number, 32) + 1) if number % n == 0)
        raise SettingError(f"model.{key} must be a divisor of model.{of}={number}, such as {some}. Got {value}.")


def _check_rope_scaling(scaling: Mapping[str, float]) -> None:
    key = "model.attention.rope_scaling"
    if set(scaling) != set(ROPE_SCALING_KEYS):
        raise SettingError(f"{key} must be null, or have just these keys: {', '.join(ROPE_SCALING_KEYS)}.")
    for name, value in scaling.items():
        require(f"{key}.{name}", value, Positive)
    if scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        raise SettingError(f"{key}.high_freq_factor must be above its low_freq_factor.")
