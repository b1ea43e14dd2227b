"""`experiment=scaled`: a whole run from its depth. Each rule reads the settings in force, overrides included."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from capstan.text import flatten

# The run that the rules pass through: `speedrun`.
WIDTH, TOKENS, BATCH_TOKENS, LR, EMBEDDING_LR, TABLE_LR = 640, 98_304_000, 32_768, 1.7e-3, 4e-3, 0.08
# The best batch grows as tokens^0.383 ("Power Lines", arXiv 2505.13738).
BATCH_POWER = 0.383


def derive(key: str, setting: Callable[[str], Any]) -> Any:
    """The value of `key`, given a way to read the other settings."""

    def parameters() -> int:  # in the blocks' matrices, so that the tokenizer plays no part
        width = setting("model.width")
        return setting("model.layers") * width * (4 * width + 3 * setting("model.mlp.width"))

    def batch_tokens() -> int:
        return setting("data.global_batch_size") * setting("data.seq_len")

    def tokens() -> float:
        steps = setting("trainer.max_steps")
        return steps * batch_tokens() if steps else setting("total_tokens") or derive("total_tokens", setting)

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
            return _rounded(0.02 * (WIDTH / setting("model.width")) ** 0.5)
        case "model.attention.value_embeddings":  # speedrun's four tables, evenly spread: more would fill the memory
            layers = setting("model.layers")
            chosen = sorted({math.ceil(layers * quarter / 4) - 1 for quarter in (1, 2, 3, 4)} - {0})
            return [("bigram", "token")[chosen.index(n) % 2] if n in chosen else None for n in range(layers)]
        case "total_tokens":
            return round(setting("tokens_per_parameter") * parameters())
        case "data.global_batch_size":  # the nearest power of 2
            if steps := setting("trainer.max_steps"):  # the same rule, with tokens = steps * batch
                growth = (steps * BATCH_TOKENS / TOKENS) ** (BATCH_POWER / (1 - BATCH_POWER))
            else:
                growth = (tokens() / TOKENS) ** BATCH_POWER
            return 2 ** max(0, round(math.log2(BATCH_TOKENS * growth / setting("data.seq_len"))))
        case "optim.lr":
            # The root of the batch, as in nanochat. Our Muon's update grows as the root of the width, which muP takes
            # out again. The power of the tokens lies between nanochat's 0 and the -0.395 that Marin fitted.
            scale = batch_tokens() / BATCH_TOKENS * WIDTH / setting("model.width")
            return _rounded(LR * scale**0.5 * (tokens() / TOKENS) ** -0.2)
        case "optim.embedding_lr":
            return _rounded(setting("optim.lr") * EMBEDDING_LR / LR)
        case "optim.value_embedding_lr":
            return _rounded(setting("optim.lr") * TABLE_LR / LR)
        case "optim.weight_decay":
            # Power Lines: weights should forget over this share of the run. Cautious decay spares about half of them.
            timescale = 1.084 * (tokens() / parameters()) ** -0.527
            return _rounded(2 * batch_tokens() / (setting("optim.lr") * tokens() * timescale))
    raise KeyError(f"There is no rule for {key}")


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def interpolate(key: str, *, _root_: DictConfig) -> Any:
    """What `${scaled:KEY}` stands for. `${scaled:derived}` lists the keys that nothing overrides."""
    if key == "derived":
        written: Any = OmegaConf.to_container(_root_)
        ruled = [name for name, value in flatten(written).items() if value == f"${{scaled:{name}}}" and name != key]
        return ListConfig(ruled)

    def setting(name: str) -> Any:
        value = OmegaConf.select(_root_, name)
        whole = name not in ("total_tokens", "tokens_per_parameter", "optim.lr")
        if value is None and name in ("total_tokens", "trainer.max_steps"):
            return None
        if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
            raise InterpolationResolutionError(
                f"{name} must be a {'whole ' * whole}number above 0. Got {name}={value}."
            )
        return value

    value = derive(key, setting)
    return ListConfig(value) if isinstance(value, list) else value  # `--cfg job --resolve` takes no plain list


def at_depth(config: Mapping[str, Any], depth: int) -> Any:
    """A scaled run's resolved config, as the same command would have made it at another depth."""
    other = OmegaConf.create({**config, "depth": depth})
    for key in config["derived"]:
        OmegaConf.update(other, key, f"${{scaled:{key}}}", merge=False)
    return OmegaConf.to_container(other, resolve=True)


def describe_derived(config: Mapping[str, Any]) -> list[str]:
    """For a run's opening summary: what it derived, if anything."""
    values = flatten(config)
    derived = (f"{key}={values[key]}".replace("None", "null") for key in config.get("derived", ()))
    words = " ".join(word.replace("'", "").replace(" ", "") for word in derived)
    return [f"Derived from depth={config['depth']}: {words}"] if words else []
