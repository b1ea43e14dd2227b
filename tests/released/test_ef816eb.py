"""What the release ef816eb wrote, and the names that it offered. Every later release must take them as they are.

That release wrote the files in ef816eb/. Never write them again to make a test pass: users hold files like these.
"""

import inspect
import json
import pkgutil
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from capstan.trained import load
from data.sources import LocalSource
from model.fingerprint import fingerprint, same_function

from capstan.config import compose
from data.corpus import Corpus
from model import DecoderConfig
from tests.runs.harness import column
from train import train

FIXTURE = Path(__file__).with_name("ef816eb").resolve()
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def copied(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


@pytest.mark.parametrize(("file", "documents"), [("text.jsonl", 60), ("chats.jsonl", 40)])
def test_its_token_stores_are_found_and_whole(file, documents, copied, monkeypatch):
    monkeypatch.setattr(LocalSource, "read", lambda *_: pytest.fail("tokenized again"))
    (store,) = Corpus(file, cache_dir="cache").stores()
    store.verify()
    assert store.manifest.documents == documents


@pytest.mark.parametrize("run", EXPECTED)
def test_its_weights_compute_what_they_did(run):
    trained = load(FIXTURE / run)
    states = trained.decoder(torch.tensor([trained.begin("the capstan")]))
    logits = trained.decoder.logits(states)[0, -1, ord("a") : ord("k")]
    assert logits.tolist() == pytest.approx(EXPECTED[run]["logits"], abs=1e-5)


@pytest.mark.parametrize("whole_command", [False, True])
@pytest.mark.parametrize("run", EXPECTED)
def test_its_stopped_runs_end_with_the_losses_that_they_would_have_had(run, whole_command, copied):
    overrides = [*EXPECTED[run]["command"], f"run_dir={run}", "resume=auto"] if whole_command else [f"resume={run}"]
    train(compose(overrides))
    for key in ("train/loss", "val/loss"):
        assert column(Path(run), key) == pytest.approx(EXPECTED[run][key], abs=1e-4)


@pytest.mark.parametrize("case", json.loads((FIXTURE / "fingerprints.json").read_text()))
def test_its_models_keep_their_fingerprints(case):
    assert same_function(fingerprint(DecoderConfig.from_dict(case["model"])), case["fingerprint"])


def takes(function, listed):
    """Whether a call that gives the `listed` arguments, by position up to a `*` or by name, still fits."""
    parameters = inspect.signature(function).parameters
    positional, _, named = (part.replace(",", " ").split() for part in listed.partition("*"))
    added = [each for name, each in parameters.items() if name not in positional + named]
    optional = all(
        each.default is not each.empty or each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in added
    )
    return list(parameters)[: len(positional)] == positional and set(named) <= set(parameters) and optional


@pytest.mark.skipif(
    not all(map(find_spec, ("triton", "fla", "lm_eval", "gguf", "hatchling"))), reason="needs the extras"
)
def test_its_names_import_from_their_old_paths_and_take_their_arguments():
    broken = []
    for line in (FIXTURE / "names.txt").read_text().splitlines():
        name, _, listed = line.rstrip(")").partition("(")
        module, _, attribute = name.partition(":")
        try:
            __import__(module, fromlist=[attribute.partition(".")[0]])
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            broken.append(f"{line}: {error}")
            continue
        if listed and not takes(found, listed):
            broken.append(f"{line} is now {inspect.signature(found)}")
    assert not broken, "\n".join(broken)


def test_the_size_of_a_sampled_group_is_found_where_it_was():
    from losses.cross_entropy import GROUP_TOKENS

    assert pkgutil.resolve_name("losses.sampled:GROUP_TOKENS") == GROUP_TOKENS
