"""Score a checkpoint on text or on benchmarks, and print the figures as JSON.

With neither data.path nor tasks, it repeats the run's own validation.
"""

import importlib.util
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capstan.commands.keys import CHECKPOINT, DEVICE, LOADING, PRECISION, SCORE_MOD, Key, parse, say
from capstan.config import planned_length
from capstan.refusal import Refusal, require_integer

if TYPE_CHECKING:
    from capstan.inference.scoring import Scorer
    from capstan.inference.trained import Trained
    from data.store.tokens import Documents

READING = {
    "data.text_field": Key("the field or column that holds the text; the run's by default", kind="name"),
    "data.text_unit": Key("a document of a text file: file, paragraph or line; the run's by default", kind="name"),
    **{
        f"data.{name}": Key("as in training", kind="name")
        for name in ("format", "encoding", "on_error", "subset", "split", "revision")
    },
}
KEYS = {
    "checkpoint": CHECKPOINT,
    "data.path": Key("a file, folder, glob or Hub dataset, or a list of them", kind="name", takes_list=True),
    "data.seq_len": Key("tokens a window, or a list of lengths; the run's by default", takes_list=True),
    "data.batch_size": Key("rows at once; by default 2,048 tokens on a CPU and 16,384 on a GPU"),
    **READING,
    "plot": Key("a .png, .svg or .pdf file for the loss by position in the document", kind="name"),
    "tasks": Key("lm-evaluation-harness tasks: names, task files or folders of them", kind="name", takes_list=True),
    "num_fewshot": Key("examples before each question; the task's own number by default"),
    "limit": Key("score only this many questions of each task"),
    "precision": PRECISION,
    "device": DEVICE,
    "cache_dir": Key("where tokenized text is kept", kind="name"),
    "score_mod": SCORE_MOD,
    **LOADING,
}
MAX_SEQ_LEN = 1 << 20

Texts = dict[str, tuple["Documents", int]]  # by name: documents and their UTF-8 bytes, or 0 if the tokenizer loses some


def main(arguments: list[str]) -> None:
    options = parse("eval", __doc__, KEYS, arguments)
    lengths, tasks = _listed(options["data.seq_len"]), [str(task) for task in _listed(options["tasks"])]
    scores_text = options["data.path"] is not None or options["plot"] is not None or not tasks
    _check(options, lengths, tasks)

    from capstan.inference.scoring import Scorer  # imports torch, which --help has no use for
    from capstan.inference.trained import load

    loading = {key: options[key] for key in LOADING}
    trained = load(options["checkpoint"], options["device"], options["score_mod"], **loading)
    scorer = Scorer(trained, options["precision"], options["data.batch_size"])
    say(f"Step {trained.step:,}: " + ", ".join(f"{part} {path}" for part, path in scorer.paths.items()))
    lengths = lengths or [trained.seq_len]
    if tasks:
        from capstan.inference.harness import HarnessModel, load_tasks, run_tasks, set_examples, task_metrics

        loaded = load_tasks(tasks)  # before any scoring that a wrong name would waste
        set_examples(loaded, options["num_fewshot"])

    result: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    if scores_text:
        texts = _run_validation(trained, options) if options["data.path"] is None else _given_text(trained, options)
        each = [_score(scorer, texts, length) for length in lengths]
        result = {key: value for key, value in each[0].items() if key != "by_position"}
        if len(lengths) > 1 or options["plot"]:
            result["lengths"] = each
        for figures in each:
            name = "+".join(texts) if options["data.path"] else "validation"
            if figures["seq_len"] != trained.seq_len:
                name += f"_length{figures['seq_len']}"
            key = "loss" if figures.get("bits_per_byte") is None else "bits_per_byte"
            if name != "validation":
                metrics[f"eval/{name}/{key}"] = figures[key]
    if tasks:
        model = HarnessModel(trained, scorer, lengths[0])
        result["tasks"] = run_tasks(model, loaded, options["num_fewshot"], options["limit"])
        metrics |= task_metrics(result["tasks"], options["limit"])
    result |= {"step": trained.step, "paths": scorer.paths}
    validated = trained.record.get("metrics", {}).get("val/loss")  # tells this step from one that a resume repeats
    _save(options["checkpoint"], result | {"arguments": arguments, "metrics": metrics, "val/loss": validated})
    try:
        if options["plot"]:
            _plot(result["lengths"], trained.seq_len, Path(options["plot"]).expanduser())
    finally:  # a plot that cannot be written must not cost the figures
        print(json.dumps(_finite(result), indent=2))


def _save(checkpoint: str, entry: dict[str, Any]) -> None:
    """Add a line to evals.jsonl in the checkpoint's run folder, if it has one."""
    path = Path(checkpoint).expanduser().absolute()
    folder = next((each.parent for each in (path, path.parent) if each.name == "checkpoints"), path)
    if (folder / "config.yaml").is_file():
        try:
            with (folder / "evals.jsonl").open("a") as file:
                file.write(json.dumps(_finite(entry)) + "\n")
        except OSError as error:
            say(f"Warning: the result is not saved in {folder}: {error.strerror}.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _check(options: dict[str, Any], lengths: list[Any], tasks: list[str]) -> None:
    for length in lengths:
        require_integer("data.seq_len", length)
        if length > MAX_SEQ_LEN:
            raise Refusal(f"data.seq_len={length} is over the limit of {MAX_SEQ_LEN:,}.")
    for key, least in (("data.batch_size", 1), ("limit", 1), ("num_fewshot", 0)):
        if options[key] is not None:
            require_integer(key, options[key], least)
    for needed, keys in (("data.path", READING), ("tasks", ("limit", "num_fewshot"))):
        for key in keys:
            if options[key] is not None and options[needed] is None:
                raise Refusal(f"{key} applies to {needed}, which is not given.")
    if tasks and len(lengths) > 1:
        raise Refusal("tasks are scored at one length. Give data.seq_len a single number.")
    if tasks and importlib.util.find_spec("lm_eval") is None:
        raise Refusal("tasks need lm-evaluation-harness. Install Capstan's `eval` extra, or: pip install lm-eval")
    if options["plot"] is not None:
        plot = Path(options["plot"]).expanduser()
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
            raise Refusal(f"plot={plot} cannot work. Name a .png, .svg or .pdf file in a folder that exists.")


def _given_text(trained: "Trained", options: dict[str, Any]) -> Texts:
    """All of `data.path`. A mixture's weights play no part."""
    from data.corpus import Corpus

    run = trained.record["config"]["data"]
    inherited = ("text_field", "text_unit", "prefer_conversations")
    settings: dict[str, Any] = {"split": None} | {key: run[key] for key in inherited if key in run}
    settings |= {key.removeprefix("data."): options[key] for key in READING if options[key] is not None}
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in _listed(options["data.path"])]
    entries = [entry | {"weight": 1} for entry in entries]
    corpus = Corpus(entries, valid_split=None, tokenizer=trained.tokenizer, cache_dir=options["cache_dir"], **settings)
    stores = {part.name: store for part, store in zip(corpus.parts, corpus.stores(), strict=False)}
    return {
        name: (store.documents(), 0 if corpus.loses_text else store.manifest.bytes) for name, store in stores.items()
    }


def _run_validation(trained: "Trained", options: dict[str, Any]) -> Texts:
    from data import DataError
    from data.corpus import Corpus, valid_identity

    record, config = trained.record, trained.record["config"]
    if record.get("published"):
        raise Refusal("A published model has no validation set. Name the text with data.path, or name tasks.")
    settings = {key: value for key, value in config["data"].items() if key not in Corpus.FOR_THE_LOADER}
    cache_dir = options["cache_dir"]
    if cache_dir is None and config.get("cache_dir") and Path(config["cache_dir"], "tokens").expanduser().is_dir():
        cache_dir = config["cache_dir"]
    settings |= {"tokenizer": trained.tokenizer, "cache_dir": cache_dir, "total_tokens": planned_length(config)[1]}
    say("Repeating the run's own validation, on the whole set")
    try:
        corpus = Corpus(**settings, seed=config["seed"], resumed=record.get("data"), training=False)
        sets = corpus.validation()
    except DataError as error:
        raise Refusal(f"The run's own data cannot be read from here. Name the text with data.path.\n{error}") from error
    if valid_identity(sets, trained.seq_len) != record.get("valid_data"):
        say("Warning: the validation text has changed since the run, so the figures are not the run's.")
    return {name: (held.documents, 0 if corpus.loses_text else held.bytes) for name, held in sets.items()}


def _score(scorer: "Scorer", texts: Texts, seq_len: int) -> dict[str, Any]:
    from capstan.inference.scoring import Score, score_documents

    scores = {name: score_documents(scorer, documents, size, seq_len) for name, (documents, size) in texts.items()}
    total = sum(scores.values(), Score(0))
    sources = {"sources": {name: score.figures() for name, score in scores.items()}} if len(scores) > 1 else {}
    return total.figures() | {"seq_len": seq_len} | sources | {"by_position": total.by_position()}


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _plot(lengths: list[dict[str, Any]], trained_at: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xlabel": "position in the document", "ylabel": "cross-entropy (nats per token)"}
    )
    for each in lengths:
        bins = [part for part in each["by_position"] if part["first"]]  # position 0 has no place on a log scale
        edges = [1, *(part["last"] + 1 for part in bins)]
        axes.stairs([part["loss"] for part in bins], edges, baseline=None, label=f"windows of {each['seq_len']:,}")
    axes.axvline(trained_at, color="gray", linestyle=":", label="training length")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}.") from error
    say(f"Wrote {path}")
