"""A Capstan model for EleutherAI's lm-evaluation-harness. Its requests are packed into rows, as training text is."""

import difflib
import random
import re
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks.manager import TaskDict, TaskManager

from capstan.inference.scoring import Scorer, progress, row_length
from capstan.inference.trained import Trained
from capstan.refusal import Refusal, say
from data import pack_sequences
from data.errors import first_line
from losses import IGNORE_INDEX
from model.generation.generator import Generator, Sampling, sees_its_place

PACKED_AT_ONCE = 8192  # windows; it bounds the memory that a large task takes
LOGIT_ROWS = 1024
BOOTSTRAP_ITERATIONS = 1000  # for standard errors that have no formula; the harness's 100,000 take minutes

Window = tuple[list[int], list[int]]  # inputs and targets


class HarnessModel(TemplateLM):
    """Every context starts as a document does in training. It sees at most `max_length` tokens."""

    def __init__(self, trained: Trained, scorer: Scorer, max_length: int) -> None:
        super().__init__()
        self.trained, self.scorer, self.max_length = trained, scorer, max_length

    @property
    def eot_token_id(self) -> int:
        return self.trained.tokenizer.end_of_text

    @property
    def prefix_token_id(self) -> int:
        return self.trained.begin("")[-1]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return self.trained.tokenizer.encode(string) if add_special_tokens is False else self.trained.begin(string)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        before, after = super()._encode_pair(context, continuation)
        # A continuation that merges into the context's last token would otherwise be scored as certain.
        return (before, after) if after else (before, self.trained.tokenizer.encode(continuation))

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        if cut := sum(len(context) + len(rest) - 1 > self.max_length for _, context, rest in requests):
            say(f"{cut:,} of {len(requests):,} requests exceed data.seq_len={self.max_length} and lose early context.")
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        pairs = [(self.trained.begin(""), self.trained.tokenizer.encode(request.args[0])) for request in requests]
        return [logprob for logprob, _ in self._score(pairs)]

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        owned = [(number, window) for number, pair in enumerate(pairs) for window in self._windows(*pair)]
        results = [(0.0, True)] * len(pairs)
        at_once = 1 if sees_its_place(self.scorer.decoder) else PACKED_AT_ONCE
        for first in progress(range(0, len(owned), at_once), "Scoring requests"):
            numbers, windows = zip(*owned[first : first + at_once], strict=True)
            for number, (logprob, greedy) in zip(numbers, self._score_windows(list(windows)), strict=True):
                results[number] = (results[number][0] + logprob, results[number][1] and greedy)
        return results

    def _windows(self, context: list[int], continuation: list[int]) -> list[Window]:
        """Cover the continuation in windows, each with as much of what came before as fits."""
        tokens, windows = context + continuation, []
        for start in range(len(context), len(tokens), self.max_length):
            stop = min(start + self.max_length, len(tokens))
            first = max(0, stop - 1 - self.max_length)
            windows.append((tokens[first : stop - 1], [IGNORE_INDEX] * (start - 1 - first) + tokens[start:stop]))
        return windows

    @torch.no_grad()
    def _score_windows(self, windows: list[Window]) -> list[tuple[float, bool]]:
        scorer = self.scorer
        length = row_length(self.max_length, max(len(inputs) for inputs, _ in windows))
        rows = scorer.rows(length)
        packed, places = pack_sequences(windows, length)
        logprobs = torch.zeros(packed["targets"].shape, dtype=torch.float64)
        missed = torch.zeros(packed["targets"].shape, dtype=torch.bool)
        for first in range(0, len(logprobs), rows):
            batch = slice(first, first + rows)
            targets = packed["targets"][batch]
            spare = rows - len(targets) if scorer.backend == "flex" else 0  # one shape, so one compile
            inputs, ids = (F.pad(packed[key][batch], (0, 0, 0, spare)) for key in ("inputs", "document_ids"))
            states, scored = scorer.states(inputs, ids)[: len(targets)], targets != IGNORE_INDEX
            logprobs[batch] = scorer.logprobs(states, targets)
            parts = states[scored.to(states.device)].split(LOGIT_ROWS)
            likeliest = torch.cat([scorer.decoder.logits(part).argmax(1) for part in parts]).cpu()
            missed[batch][scored] = likeliest != targets[scored]
        spans = [(row, slice(at, at + len(inputs))) for (row, at), (inputs, _) in zip(places, windows, strict=True)]
        return [(logprobs[span].sum().item(), not missed[span].any()) for span in spans]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Requests that sample alike are decoded in batches, the longest prompts first."""
        groups: dict[Sampling, list[tuple[list[int], list[str], int]]] = defaultdict(list)
        for number, request in enumerate(requests):
            settings: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1]))
            if (count := settings["max_gen_toks"]) >= self.max_length:
                raise Refusal(f"A task generates {count} tokens, which needs a data.seq_len above that.")
            temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
            sampling = Sampling(count, temperature, settings.get("top_k") or None, settings.get("top_p"))
            prompt = self.trained.begin(request.args[0])[count - self.max_length :]
            groups[sampling].append((prompt, [stop for stop in settings["until"] if stop], number))
        generator, texts = Generator(self.scorer.decoder), [""] * len(requests)
        size = self.scorer.rows(self.max_length)
        batches = []
        for sampling, group in groups.items():
            group.sort(key=lambda each: -len(each[0]))
            batches += [(replace(sampling, seed=at), group[at : at + size]) for at in range(0, len(group), size)]
        for sampling, batch in progress(batches, "Generating"):
            prompts, stops, numbers = zip(*batch, strict=True)
            streams = [self.trained.tokenizer.stream(prompt) for prompt in prompts]
            ended: set[int] = set()
            for row, token in generator.stream(prompts, self.trained.stop_ids, sampling, size, ended):
                text = texts[numbers[row]] + streams[row].add(token)
                if found := [text.index(stop) for stop in stops[row] if stop in text]:
                    text = text[: min(found)]
                    ended.add(row)
                texts[numbers[row]] = text
        say(f"Generated with {generator.describe()}")
        return texts


def load_tasks(names: list[str]) -> TaskDict:
    """The harness's own tasks by name, and the user's by their YAML files. This reads or downloads their data."""
    specs = [str(Path(name).expanduser()) for name in names]
    files = [Path(spec) for spec in specs if Path(spec).is_file()]
    if missing := [spec for spec in specs if spec.endswith((".yaml", ".yml")) and Path(spec) not in files]:
        raise Refusal(f"The task file {missing[0]} does not exist.")
    say("Loading the tasks")
    # Indexing the harness's thousands of tasks takes seconds. A lone task file needs no index; a group names others.
    groups = [file.parent for file in files if re.search(rb"(?m)^group:", file.read_bytes())]
    manager = TaskManager(include_path=[*groups], include_defaults=bool(groups) or len(files) < len(specs))
    for spec in specs:
        if Path(spec) not in files and spec not in manager.all_tasks:
            near = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(spec, manager.all_tasks, 1))
            raise Refusal(f"{spec} is neither a task nor a file.{near}\n`lm-eval ls tasks` lists the tasks.")
    try:
        with redirect_stdout(sys.stderr):
            loaded = manager.load(specs)
    except Exception as error:  # YAML, template, network and dataset errors share no base class
        raise Refusal(
            f"The harness cannot load {', '.join(names)}: {type(error).__name__}: {first_line(error)}\n"
            "Check the task file and its data. A task of the harness needs the network the first time."
        ) from error
    if unsafe := [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
        raise Refusal(f"{unsafe[0]} runs code that the model writes. Export the model, and use `lm-eval` for that.")
    return loaded


def set_examples(loaded: TaskDict, num_fewshot: int | None) -> None:
    """Apply the few-shot rule and seed of the `lm-eval` command. Refuse more examples than a task can draw."""
    for name, task in loaded["tasks"].items():
        own = task.get_config("num_fewshot")
        task.set_config("num_fewshot", shots := (own or 0) if num_fewshot is None or own == 0 else num_fewshot)
        try:
            if shots:
                task.fewshot_context(task.eval_docs[0], shots)
        except (AssertionError, ValueError, TypeError) as error:
            raise Refusal(
                f"num_fewshot={shots} does not work for {name}, which has {len(task.sampler.df):,} examples to draw "
                f"from ({first_line(error)}).\nLower num_fewshot, or give the task a fewshot_split with more."
            ) from error
        task.set_fewshot_seed(1234)


def task_metrics(results: dict[str, Any], limit: int | None) -> dict[str, float]:
    """Results as a run logs them: eval/TASK/METRIC. TASK says if it had examples, or only some of its questions."""
    metrics: dict[str, float] = {}
    for name, row in results.items():
        name += f"_{row['num_fewshot']}shot" if row.get("num_fewshot") else ""
        name += f"_first{limit}" if limit else ""
        scores = (key for key in row if key not in ("questions", "num_fewshot") and "_stderr" not in key)
        metrics |= {f"eval/{name}/{key}": row[key] for key in scores if row[key] is not None}
    return metrics


def run_tasks(
    model: HarnessModel, loaded: TaskDict, num_fewshot: int | None, limit: int | None, standard_errors: bool = True
) -> dict[str, Any]:
    """Each task's and group's metrics, with the seeds of the `lm-eval` command.

    For some standard errors the harness forks a pool, which it cannot end in a process that handles SIGTERM.
    """
    iterations = BOOTSTRAP_ITERATIONS if standard_errors else 0
    random.seed(0)
    set_examples(loaded, num_fewshot)
    with redirect_stdout(sys.stderr):
        report: Any = evaluate(model, loaded, limit=limit, bootstrap_iters=iterations, log_samples=False)
    results = {}
    for name, row in report["results"].items():
        metrics = {key.removesuffix(",none"): value for key, value in row.items() if "," in key}
        results[name] = {key: float(value) if isinstance(value, Real) else None for key, value in metrics.items()}
        if name in loaded["tasks"]:
            results[name] |= {
                "questions": report["n-samples"][name]["effective"],
                "num_fewshot": report["n-shot"][name],
            }
    return results
