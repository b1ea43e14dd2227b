"""`experiment=scaled`: a whole run from its depth. Each rule reads the settings in force, overrides included."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from capstan.text import flatten

# The run that the rules pass through: `speedrun`, as tuned at 16 sequences a step.
WIDTH = 640
TOKENS = 98_304_000
BATCH_TOKENS = 32_768
LR = 1.7e-3
EMBEDDING_LR = 4e-3
TABLE_LR = 0.08
# The best batch grows as tokens^0.383 ("Power Lines", arXiv 2505.13738).
BATCH_POWER = 0.383

# Known by name, since a config may come from anyone's run, and asking a class would import it.
_UNGATED = re.compile(r"relu2|gelu|torch\.nn\.(functional\.)?(?!glu$|GLU$)\w+")
_MAY_BE_NULL = ("total_tokens", "trainer.max_steps", "model.kv_heads", "model.attention.head_dim")
_MAY_BE_FRACTIONS = ("total_tokens", "tokens_per_parameter", "optim.lr")

Setting = Callable[[str], Any]


class BlockForm(NamedTuple):
    """What decides the size of a block's matrices, beside its widths and heads."""

    kv_heads: int | None = None
    head_dim: int | None = None
    gated: bool = True


USUAL_BLOCK = BlockForm()


def derive(key: str, setting: Setting, form: BlockForm = USUAL_BLOCK) -> Any:
    """The value of `key`, given a way to read the other settings."""

    def batch_tokens() -> int:
        return setting("data.global_batch_size") * setting("data.seq_len")

    def tokens() -> float:
        steps = setting("trainer.max_steps")
        if steps:
            return steps * batch_tokens()
        return setting("total_tokens") or derive("total_tokens", setting, form)

    match key:
        case "model.layers":
            return setting("depth")
        case "model.width":  # as in nanochat: 64 a layer, in multiples of 128
            return 128 * math.ceil(setting("depth") / 2)
        case "model.heads":  # of 128 channels, but at least four, since each has one of ALiBi's slopes
            width = setting("model.width")
            return next((heads for heads in range(max(4, width // 128), 1, -1) if width % (8 * heads) == 0), 1)
        case "model.mlp.width":  # Llama's 8/3, in multiples of 256
            return 256 * math.ceil(setting("model.width") / 96)
        case "model.init_std":  # the variance falls as 1 / width (CompleteP, arXiv 2505.01618)
            return rounded(0.02 * (WIDTH / setting("model.width")) ** 0.5)
        case "model.attention.value_embeddings":  # speedrun's four tables, evenly spread: more would fill the memory
            layers = setting("model.layers")
            chosen = sorted({math.ceil(layers * quarter / 4) - 1 for quarter in (1, 2, 3, 4)} - {0})
            return [("bigram", "token")[chosen.index(n) % 2] if n in chosen else None for n in range(layers)]
        case "total_tokens":
            return round(setting("tokens_per_parameter") * block_parameters(setting, form))
        case "data.global_batch_size":  # the nearest power of 2
            steps = setting("trainer.max_steps")
            if steps:  # the same rule, with tokens = steps * batch
                growth = (steps * BATCH_TOKENS / TOKENS) ** (BATCH_POWER / (1 - BATCH_POWER))
            else:
                growth = (tokens() / TOKENS) ** BATCH_POWER
            return nearest_power_of_2(BATCH_TOKENS * growth / setting("data.seq_len"))
        case "optim.lr":
            # The root of the batch, as in nanochat. Our Muon's update grows as the root of the width, which muP takes
            # out again. The power of the tokens lies between nanochat's 0 and the -0.395 that Marin fitted.
            scale = batch_tokens() / BATCH_TOKENS * WIDTH / setting("model.width")
            return rounded(LR * scale**0.5 * (tokens() / TOKENS) ** -0.2)
        case "optim.embedding_lr":
            return rounded(setting("optim.lr") * EMBEDDING_LR / LR)
        case "optim.value_embedding_lr":
            return rounded(setting("optim.lr") * TABLE_LR / LR)
        case "optim.weight_decay":  # cautious decay spares about half of the weights
            timescale = decay_timescale(tokens(), block_parameters(setting, form))
            return rounded(2 * batch_tokens() / (setting("optim.lr") * timescale))
    raise KeyError(f"There is no rule for {key}")


def block_parameters(setting: Setting, form: BlockForm = USUAL_BLOCK) -> int:
    """In the blocks' matrices, so that the tokenizer plays no part. Another layer counts as the one it replaces."""
    width = setting("model.width")
    query_channels = key_channels = width
    if form.kv_heads or form.head_dim:
        heads = setting("model.heads")
        head_dim = form.head_dim or width // heads
        query_channels = heads * head_dim
        key_channels = (form.kv_heads or heads) * head_dim
    attention = 2 * width * (query_channels + key_channels)
    mlp = (3 if form.gated else 2) * width * setting("model.mlp.width")
    return setting("model.layers") * (attention + mlp)


def decay_timescale(tokens: float, parameters: int) -> float:
    """The tokens over which the weights should forget ("Power Lines")."""
    return tokens * 1.084 * (tokens / parameters) ** -0.527


def nearest_power_of_2(number: float) -> int:
    return 2 ** max(0, round(math.log2(number)))


def rounded(number: float) -> float:
    return float(f"{number:.3g}")


def interpolate(key: str, *, _root_: DictConfig) -> Any:
    """What `${scaled:KEY}` stands for. `${scaled:derived}` lists the keys that nothing overrides."""
    if key == "derived":
        written: Any = OmegaConf.to_container(_root_)
        ruled = [name for name, value in flatten(written).items() if value == f"${{scaled:{name}}}" and name != key]
        return ListConfig(ruled)

    def setting(name: str) -> Any:
        value = OmegaConf.select(_root_, name)
        if value is None and name in _MAY_BE_NULL:
            return None
        kinds, words = ((int, float), "number") if name in _MAY_BE_FRACTIONS else ((int,), "whole number")
        if type(value) not in kinds or not 0 < value < math.inf:
            raise InterpolationResolutionError(f"{name} must be a {words} above 0. Got {name}={value}.")
        return value

    form = BlockForm(setting("model.kv_heads"), setting("model.attention.head_dim"), _is_gated(_root_))
    value = derive(key, setting, form)
    return ListConfig(value) if isinstance(value, list) else value  # `--cfg job --resolve` takes no plain list


def _is_gated(cfg: DictConfig) -> bool:
    activation = OmegaConf.select(cfg, "model.mlp.activation")
    name = activation.get("_target_") if isinstance(activation, DictConfig) else activation
    return not _UNGATED.fullmatch(str(name))


def at_depth(config: Mapping[str, Any], depth: int) -> Any:
    """A scaled run's resolved config, as the same command would have made it at another depth."""
    other = OmegaConf.create({**config, "depth": depth})
    for key in config["derived"]:
        OmegaConf.update(other, key, f"${{scaled:{key}}}", merge=False)
    return OmegaConf.to_container(other, resolve=True)


def describe_derived(config: Mapping[str, Any]) -> list[str]:
    """For the opening summary of a scaled run: what it derived, if anything."""
    if "depth" not in config or not config.get("derived"):
        return []
    values = flatten(config)
    overrides = " ".join(as_override(key, values[key]) for key in config["derived"])
    return [f"Derived from depth={config['depth']}: {overrides}"]


def as_override(key: str, value: object) -> str:
    """As a user would type it."""
    spelled = str(value).replace("None", "null").replace("True", "true").replace("False", "false")
    return f"{key}={spelled}".replace("'", "").replace(" ", "")
