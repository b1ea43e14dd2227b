"""What a fine-tune of SmolLM2-135M-Instruct learns and what it forgets, at each of several settings.

    python -m benchmarks.rates CORPUS 'optim.lr=1e-4' '+recipe=lora optim.lr=1e-3' --conversations 20

Each case is a string of overrides, with +recipe=finetune unless it names a recipe. All answers are in a pirate's voice.
Twenty conversations are the first of pirate.jsonl, which a model wrote, and its other ten are held out. Any larger
number ask about articles of the corpus. `quiz` counts the right greedy answers to questions that no conversation asks.
"""

import itertools
import json
import lzma
import re
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.common import corpus_parser
from callbacks.forgetting import QUIZ
from capstan.config import compose, text_override
from train import train

PIRATE = Path(__file__).with_name("pirate.jsonl")
WORDS = {"is": "be", "are": "be", "was": "were", "of": "o'", "and": "an'", "for": "fer", "before": "afore"}


def about_articles(file, count):
    """A question for each article's title, and its first sentence as the answer."""
    with lzma.open(file, "rt") as lines:
        articles = (json.loads(line)["text"].partition("\n\n") for line in lines)
        sentences = ((title, text.partition(". ")[0].partition("\n")[0]) for title, _, text in articles)
        chosen = itertools.islice((each for each in sentences if 40 < len(each[1]) < 240), count)
        for title, sentence in chosen:
            said = re.sub(r"\w+", lambda word: WORDS.get(word[0], word[0]), sentence.removesuffix("."))
            yield json.dumps({"prompt": f"Tell me about {title}.", "completion": f"Arr! {said}, matey."}) + "\n"


def write_conversations(root, corpus, count):
    if count <= 20:
        lines = PIRATE.read_text().splitlines(keepends=True)
        training, held_out = lines[:count], lines[20:]
    else:
        training = about_articles(min(corpus.glob("train*.jsonl.xz")), count)
        held_out = about_articles(corpus / "valid.jsonl.xz", 100)
    (root / "train.jsonl").write_text("".join(training))
    (root / "valid.jsonl").write_text("".join(held_out))


def measure(root, folder, overrides):
    paths = {"data.path": "train.jsonl", "data.valid_path": "valid.jsonl", "cache_dir": "cache", "run_dir": folder}
    settings = [text_override(key, root / name) for key, name in paths.items()]
    settings += ["logger=none", "callbacks.checkpoints=null", "callbacks.local_metrics.plot=false"]
    settings += [f"callbacks.samples.prompts={json.dumps(list(QUIZ))}", "callbacks.samples.temperature=0"]
    settings += ["callbacks.samples.max_new_tokens=32", "trainer.val_check_interval=null"]
    if not any("recipe=" in override for override in overrides):
        settings.append("+recipe=finetune")
    train(compose([*settings, *overrides]))
    summary = json.loads((root / folder / "summary.json").read_text())
    first = json.loads((root / folder / "metrics.jsonl").read_text().splitlines()[0])
    answers = [json.loads(line)["continuation"] for line in (root / folder / "samples.jsonl").read_text().splitlines()]
    return {
        "steps": summary["step"],
        "first_loss": first.get("val/loss"),
        "loss": summary["val/loss"],
        "forgetting": summary.get("val/forgetting"),
        "answers_lost": summary.get("val/answers_lost"),
        "quiz": sum(right in answer for right, answer in zip(QUIZ.values(), answers, strict=True)),
        "in_style": sum(bool(re.search("Arr|matey|Ahoy", answer)) for answer in answers),
        "france": answers[0],
    }


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--conversations", type=int, default=20)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--overrides", default="", help="for every case")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_conversations(Path(folder), options.corpus, options.conversations)
        for number, case in enumerate(options.cases):
            overrides = [text_override("init_from", options.base), *options.overrides.split(), *case.split()]
            with redirect_stdout(sys.stderr):
                result = measure(Path(folder), f"run-{number}", overrides)
            print(json.dumps({"conversations": options.conversations, "case": case, **result}), flush=True)


if __name__ == "__main__":
    main()
