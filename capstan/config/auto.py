"""`experiment=auto`: choose a run from the text and the device. docs/sizing.md says where the rules were tried.

Where the text is too much to repeat, they give `scaled`. The more often it is repeated, the more they regularise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from omegaconf import DictConfig
from rich.filesize import decimal

from capstan.config import resolve
from capstan.config.choices import Choices
from capstan.config.measure import MUCH_BYTES, Machine, count_bytes, count_tokens, measure_machine, open_corpus
from capstan.config.scaled import block_parameters, decay_timescale, derive, nearest_power_of_2, rounded
from capstan.refusal import Refusal, say
from capstan.run.parallel.strategy import choose_hardware
from model import DecoderConfig, SettingError, choose_paths
from model.backends.hardware import is_hopper

LEAST_BYTES = 10_000
VALID_BYTES = 200_000  # held out, as long as that is 1% to 10% of the text
BYTES_PER_TOKEN = 3.5  # until there is a tokenizer
LARGEST_VOCABULARY = 32_768
SAMPLED_CLASSES = 12_288  # as in `speedrun`
USUAL_MINUTES = {"cuda": 30, "cpu": 5, "mps": 5}
SPARE_LENGTH = 1.5  # with `minutes` the clock ends the run, also on a device that is this much faster than estimated
SCORE_FLOPS = 1500  # what one score of the reference attention costs, forward and backward
GPU_STEP_SECONDS = 0.01  # the host takes this long to launch a step
TABLES_STEP_SECONDS = 0.028  # and a slow host this long, with `speedrun`'s tables
LEAST_FP8_WIDTH = 512
FP8_SPEED = 1.2  # on Hopper

LEAST_TOKENS_PER_PARAMETER = 1.5
FEW_TOKENS_PER_PARAMETER = 4
MOST_TOKENS_PER_PARAMETER = 16  # as in `scaled`
NEAR = 1.25  # a factor that counts as no miss
SHORTEST_CONTEXT = 128
LEAST_ROWS = 160  # in one pass
LEAST_STEPS = 2400
LEAST_BATCH_TOKENS = 1024  # below this, Muon costs more than the gradient
FRESH_PASSES = 1.5  # up to here, a run is not regularised
SCARCE_PASSES = 6  # from here, the text limits a run more than the time does
DEEPER = 1.75  # times the layers of `scaled`
TABLE_PASSES = 2  # lookup tables learn the text by heart after this many
DECAY_PASSES = 0.7  # the weights forget over at most this many passes
LEAST_DECAY_STEPS = 14
FEW_PAGES_TOKENS = 22_000

BACKEND_KEYS = ("trainer.precision", "model.compile", "model.attention.backend", "model.fp8", "data.num_workers")


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    mlp_width: int
    context: int
    parameters: int
    token_seconds: float  # without fp8
    fp8_speed: float

    def tokens_in(self, seconds: float, text_tokens: float) -> float:
        """fp8 counts only as far as a run keeps it, which is while the text is fresh."""
        tokens = seconds / self.token_seconds
        return max(tokens, min(self.fp8_speed * tokens, FRESH_PASSES * text_tokens))


def with_choices(cfg: DictConfig) -> DictConfig:
    """`cfg` with a value for each key that experiment=auto leaves open. Rank 0 says what they are, and why."""
    if "derived" not in cfg:
        return cfg
    choices = Choices(cfg)
    may_undo_learning = cfg.init_from is not None and "optim.lr" in choices.open_keys
    if choices.open_keys:
        machine = measure_machine(resolve(cfg)["trainer"])
        _choose_run(choices, machine)
    elif cfg.resume is not None and "trainer.precision" in cfg.derived:
        machine = measure_machine(resolve(cfg)["trainer"])
        if _trains(choices, machine):
            return cfg
        choices.reopen(BACKEND_KEYS)
        _choose_backends(choices, machine, fp8_pays=False)
        choices.explain("device", f"{machine.name} cannot run the backends that the run began with")
    else:
        return cfg
    if machine.is_rank_zero:
        say(choices.describe())
        if may_undo_learning:
            say(
                "Warning: these rates are for a model that starts from nothing, and can undo what init_from has "
                "learned. Add +recipe=finetune for gentle ones."
            )
    return choices.cfg


def _choose_run(choices: Choices, machine: Machine) -> None:
    if "depth" in choices.cfg or "tokens_per_parameter" in choices.cfg:
        raise Refusal("depth and tokens_per_parameter are for experiment=scaled. Set model.layers or total_tokens.")
    text_bytes = count_bytes(resolve(choices.cfg))
    if text_bytes < LEAST_BYTES:
        raise Refusal(
            f"data.path has {text_bytes:,} bytes of text, which is too little to learn a language from.\n"
            f"Give at least {decimal(LEAST_BYTES)}, or fine-tune a published model: +recipe=finetune init_from=NAME"
        )
    seconds = 60 * (choices["minutes"] or USUAL_MINUTES[machine.device.type])
    vocabulary, text_tokens = _choose_tokens(choices, machine, seconds, text_bytes)

    size = _best_size(choices, machine, seconds, text_tokens, vocabulary)
    choices.set("model.layers", size.layers)
    choices.set("model.width", size.width)
    choices.set("model.heads", size.heads)
    choices.set("model.mlp.width", size.mlp_width)
    choices.set("model.init_std", derive("model.init_std", choices.__getitem__))
    tokens = _planned_tokens(choices, size, seconds, text_tokens)
    choices.explain(
        "model", f"its {size.parameters / 1e6:.3g}M parameters get {tokens / size.parameters:.3g} tokens each"
    )

    batch = _choose_batch(choices, machine, size, tokens, text_tokens)
    tokens = batch * (choices["trainer.max_steps"] or max(1, int(tokens / batch)))
    passes = tokens / text_tokens
    _choose_switches(choices, machine, passes)
    _choose_regularisation(choices, machine, passes, text_tokens)
    _choose_rates(choices, size, tokens, batch, text_tokens)
    _choose_backends(choices, machine, fp8_pays=passes <= FRESH_PASSES and size.width >= LEAST_FP8_WIDTH)
    _model_config(choices)  # refuses what no backend could train
    choices.explain("device", machine.name)
    _choose_length(choices, machine, size, tokens, batch, text_tokens)


def _choose_tokens(choices: Choices, machine: Machine, seconds: float, text_bytes: float) -> tuple[int, float]:
    """Settle what tokenizing needs, by a guess at the run. Returns the vocabulary and the tokens of one pass."""
    choices.set("data.valid_fraction", rounded(min(max(VALID_BYTES / text_bytes, 0.01), 0.1)))
    amount = f"over {decimal(MUCH_BYTES)}" if math.isinf(text_bytes) else decimal(int(text_bytes))
    choices.explain("text", f"{amount}. Unless there is a validation set, a share of it is held out")

    text_tokens = text_bytes / BYTES_PER_TOKEN
    size = _best_size(choices, machine, seconds, text_tokens, vocabulary=2048)
    tokens = _planned_tokens(choices, size, seconds, text_tokens)
    # Longer tokens cover the text sooner, but rare ones are learned by heart when it is repeated.
    passes = tokens / text_tokens if math.isfinite(text_tokens) else 1
    haste = min(max(_most_passes(text_tokens) / passes, 1), 4)
    vocabulary = min(haste * text_bytes**0.5, 64 * size.width, LARGEST_VOCABULARY)
    is_own = choices["data.tokenizer"] == "bpe"
    choices.set("data.vocab_size", nearest_power_of_2(max(vocabulary, 512)) if is_own else None)
    for_enough_rows = max(text_tokens / LEAST_ROWS, SHORTEST_CONTEXT)
    choices.set("data.seq_len", nearest_power_of_2(min(size.context, for_enough_rows)))
    corpus = open_corpus(resolve(choices.cfg), None if choices["epochs"] else 2 * tokens)

    vocabulary = corpus.tokenizer.vocab_size
    choices.set("loss.sampled_softmax", SAMPLED_CLASSES if vocabulary > 16_384 else None)
    choices.explain("tokens", "less text gets a smaller vocabulary; a long context pays only on a fast GPU")
    return vocabulary, count_tokens(corpus)


def _sizes(choices: Choices, machine: Machine, vocabulary: int, text_tokens: float, scarce: bool) -> Iterator[Size]:
    """Those of `scaled`, in finer steps at the small end, with whatever the user has fixed.

    Where the text is `scarce` and the time is not, they are deeper and see further, which learns more but is slower.
    Where one pass gives a model few tokens for its size, it may lack a layer, as `speedrun` does.
    """
    for depth in range(1, 65):
        size = _size(choices, machine, vocabulary, depth, round(DEEPER * depth) if scarce else depth, scarce)
        is_short_run = text_tokens < FEW_TOKENS_PER_PARAMETER * size.parameters
        if machine.fast and is_short_run and not scarce:
            yield _size(choices, machine, vocabulary, depth, depth - 1, scarce)
        yield size


def _size(choices: Choices, machine: Machine, vocabulary: int, depth: int, layers: int, scarce: bool) -> Size:
    shape = {"depth": depth}
    shape["model.layers"] = choices.get("model.layers", max(2, layers))
    width = 64 * depth if depth < 4 else derive("model.width", shape.get)
    multiple = 16 * choices.get("model.heads", 1)
    shape["model.width"] = choices.get("model.width", multiple * math.ceil(width / multiple))
    shape["model.mlp.width"] = choices.get("model.mlp.width", derive("model.mlp.width", shape.get))
    layers, width = shape["model.layers"], shape["model.width"]
    parameters = block_parameters(shape.get)
    heads = choices.get("model.heads", derive("model.heads", shape.get))
    context = 2048 if machine.fast else min(max(width, SHORTEST_CONTEXT), 512)
    context = choices.get("data.seq_len", 2 * context if scarce and machine.fast else context)

    flops = 6 * (parameters + width * min(vocabulary, SAMPLED_CLASSES))
    if not machine.fast:
        flops += SCORE_FLOPS * layers * heads * context
    fp8_speed = FP8_SPEED if is_hopper(machine.device) and width >= LEAST_FP8_WIDTH else 1
    return Size(layers, width, heads, shape["model.mlp.width"], context, parameters, flops / machine.flops, fp8_speed)


def _best_size(choices: Choices, machine: Machine, seconds: float, text_tokens: float, vocabulary: int) -> Size:
    """A model wants one pass, within limits on its tokens per parameter. Take the one that gets nearest to that."""
    given = _given_tokens(choices, text_tokens)
    most = given or _most_passes(text_tokens) * text_tokens

    def misfit(size: Size) -> tuple[float, float]:
        least_wanted = LEAST_TOKENS_PER_PARAMETER * size.parameters
        most_wanted = MOST_TOKENS_PER_PARAMETER * size.parameters
        wanted = min(max(text_tokens, least_wanted), most_wanted)
        in_time = min(most, size.tokens_in(seconds, text_tokens))
        off_time = abs(math.log(in_time / wanted))
        if not given or choices["minutes"]:
            return 0, off_time
        off_length = max(least_wanted / given, given / most_wanted, NEAR)
        return off_length, off_time  # the usual time only chooses among the sizes that suit a given length

    deeper = min(_sizes(choices, machine, vocabulary, text_tokens, scarce=True), key=misfit)
    if min(most, deeper.tokens_in(seconds, text_tokens)) > SCARCE_PASSES * text_tokens:
        return deeper
    return min(_sizes(choices, machine, vocabulary, text_tokens, scarce=False), key=misfit)


def _most_passes(text_tokens: float) -> float:
    """More gain next to nothing. Less text can be repeated more often."""
    return max(4.0, 17 * (text_tokens / 1e6) ** -0.15 / _weight_of_a_pass(text_tokens))


def _weight_of_a_pass(text_tokens: float) -> float:
    """A pass over a few pages counts as several, since it ends before the decay has had time to work."""
    return max(1.0, FEW_PAGES_TOKENS / text_tokens)


def _given_tokens(choices: Choices, text_tokens: float) -> float | None:
    """The run's length, if the user has set one."""
    steps = choices["trainer.max_steps"]
    rows = choices.get("data.global_batch_size", None)
    if steps and rows:
        return steps * rows * choices.get("data.seq_len", 2048)
    if steps:
        batch = derive("data.global_batch_size", {"trainer.max_steps": steps, "data.seq_len": 1}.get)
        return min(steps * batch, _most_passes(text_tokens) * text_tokens)
    if choices["epochs"]:
        return choices["epochs"] * text_tokens
    return choices.get("total_tokens", None)


def _planned_tokens(choices: Choices, size: Size, seconds: float, text_tokens: float) -> float:
    in_time = size.tokens_in(seconds, text_tokens)
    given = _given_tokens(choices, text_tokens)
    if given:
        return min(given, in_time) if choices["minutes"] else given
    return min(in_time, _most_passes(text_tokens) * text_tokens)


def _choose_batch(choices: Choices, machine: Machine, size: Size, tokens: float, text_tokens: float) -> int:
    """Returns the tokens of a step."""
    context = choices["data.seq_len"]
    as_scaled = derive("data.global_batch_size", choices.at_length(tokens))
    steps = choices["trainer.max_steps"] or LEAST_STEPS
    for_enough_steps = nearest_power_of_2(max(tokens / steps, LEAST_BATCH_TOKENS) / context)
    rows = max(min(as_scaled, for_enough_steps), machine.ranks)

    # As in `speedrun`, a quarter more rows learn as much from a token, and give the host time to launch the next step.
    step_seconds = rows * context * size.token_seconds / size.fp8_speed
    if _is_like_speedrun(machine, tokens / text_tokens) and machine.ranks == 1 and step_seconds < TABLES_STEP_SECONDS:
        rows += rows // 4
    choices.set("data.global_batch_size", max(1, int(min(rows, text_tokens / context))))
    batch = choices["data.global_batch_size"] * context
    choices.explain("batch", f"{batch:,} tokens a step, few enough to leave a short run many steps")
    return batch


def _is_like_speedrun(machine: Machine, passes: float) -> bool:
    return machine.fast and passes <= FRESH_PASSES  # on other devices, the tables would take most of a step


def _choose_switches(choices: Choices, machine: Machine, passes: float) -> None:
    as_speedrun = _is_like_speedrun(machine, passes)
    tables = derive("model.attention.value_embeddings", choices.__getitem__) if as_speedrun else None
    choices.set("model.attention.value_embeddings", tables)
    choices.set("model.attention.window", [512, None] if as_speedrun else None)
    choices.set("optim.vector_lr_factor", 3.0 if as_speedrun else 1.0)
    choices.explain("switches", "those of `speedrun` pay only on a fast GPU, with text that is hardly repeated")


def _choose_regularisation(choices: Choices, machine: Machine, passes: float, text_tokens: float) -> None:
    repetition = passes / FRESH_PASSES * _weight_of_a_pass(text_tokens) if passes > FRESH_PASSES else 1
    choices.set("model.dropout", round(0.045 * math.log2(min(repetition, 64)), 2))
    choices.set("optim.cautious_decay", passes <= FRESH_PASSES)
    choices.set("trainer.average_weights", False if _is_like_speedrun(machine, passes) else "if_better")
    repeats = "the text is repeated, and must not be learned by heart"
    choices.explain("regularise", repeats if passes > FRESH_PASSES else "most of the text is seen only once")


def _choose_rates(choices: Choices, size: Size, tokens: int, batch: int, text_tokens: float) -> None:
    setting = choices.at_length(tokens)
    steps = max(tokens / batch, 100)
    to_leave_init = 4.5 * choices["model.init_std"] / steps**0.5  # `scaled` moves the weights too little in few steps
    choices.set("optim.lr", max(derive("optim.lr", setting), rounded(to_leave_init)))
    choices.set("optim.embedding_lr", derive("optim.embedding_lr", setting))
    has_tables = bool(choices["model.attention.value_embeddings"])
    choices.set("optim.value_embedding_lr", derive("optim.value_embedding_lr", setting) if has_tables else None)

    timescale = min(decay_timescale(tokens, size.parameters), DECAY_PASSES * text_tokens)
    timescale = max(timescale, LEAST_DECAY_STEPS * batch)
    decay_per_step = batch / timescale
    decayed_share = 0.5 if choices["optim.cautious_decay"] else 1
    choices.set("optim.weight_decay", rounded(decay_per_step / decayed_share / choices["optim.lr"]))
    repeated_share = 0 if has_tables else max(0, 1 - FRESH_PASSES * text_tokens / tokens)
    embedding_lr = choices["optim.embedding_lr"] or choices["optim.lr"]
    choices.set("optim.embedding_weight_decay", rounded(repeated_share * decay_per_step / embedding_lr))
    choices.explain(
        "rates", f"those of `scaled`, or more for few steps; decay forgets in {timescale / batch:,.0f} steps"
    )


def _choose_backends(choices: Choices, machine: Machine, fp8_pays: bool) -> None:
    on_gpu = machine.device.type == "cuda"
    half = "bf16-mixed" if machine.fast else "16-mixed"
    choices.set("trainer.precision", half if on_gpu else "32-true")
    choices.set("model.compile", machine.fast)
    choices.set("data.num_workers", int(on_gpu))

    kernels = ["triton", "flex"] if is_hopper(machine.device) else ["flex"]
    backends = [*kernels, "reference"] if machine.fast and choices["model.compile"] else ["reference"]
    options = [
        {"model.attention.backend": backend, "model.fp8": fp8} for backend in backends for fp8 in (fp8_pays, False)
    ]
    fastest = next((option for option in options if _trains(choices.trying(option), machine)), options[-1])
    for key, value in fastest.items():
        choices.set(key, value)


def _trains(choices: Choices, machine: Machine) -> bool:
    dtype = choose_hardware(resolve(choices.cfg)["trainer"]).dtype
    try:
        choose_paths(_model_config(choices), machine.device, dtype)
    except SettingError:
        return False
    return True


def _model_config(choices: Choices) -> DecoderConfig:
    return DecoderConfig.from_dict({**resolve(choices.cfg)["model"], "vocab_size": 1})


def _choose_length(choices: Choices, machine: Machine, size: Size, tokens: int, batch: int, text_tokens: float) -> None:
    seconds = tokens * size.token_seconds / (size.fp8_speed if choices["model.fp8"] else 1)
    if machine.device.type == "cuda":
        seconds = max(seconds, tokens / batch * GPU_STEP_SECONDS)
    longest = tokens
    if choices["minutes"]:
        seconds = min(seconds, 60 * choices["minutes"])
        passes = TABLE_PASSES if choices["model.attention.value_embeddings"] else _most_passes(text_tokens)
        longest = max(tokens, int(min(SPARE_LENGTH * tokens, passes * text_tokens)))
    choices.set("total_tokens", None if choices["epochs"] else longest)

    amount = f"{tokens:,} tokens"
    if math.isfinite(text_tokens):
        amount += f" ({tokens / text_tokens:.1f} passes)"
    time = f"about {timedelta(seconds=math.ceil(seconds))} of training"
    limit = (
        f"minutes={choices['minutes']} is the most that it takes" if choices["minutes"] else "minutes=N sets a limit"
    )
    if longest > tokens:
        limit += ", and with time left it goes on towards total_tokens"
    choices.explain("length", f"{amount} in {time}. {limit}")
