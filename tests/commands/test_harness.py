"""The adapter against the harness's own `hf` model on the export."""

import json
from types import SimpleNamespace

import pytest

from capstan.inference.scoring import Scorer
from capstan.inference.trained import load
from model.generation.generator import Sampling, generate

harness = pytest.importorskip("capstan.inference.harness", reason="needs the eval extra")

PAIRS = [("", "From nothing"), ("Ends in a space ", "here"), ("Far too long " * 9, " to fit"), ("Å", "☃")]
PAIRS += [(f"Question {n}:" + "?" * n, f" answer {n}") for n in range(12)]


def requests(arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def adapter(path, length=32, **keys):
    trained = load(path, **keys)
    return harness.HarnessModel(trained, Scorer(trained, batch_size=3), length)


@pytest.fixture
def theirs(exported):
    from lm_eval.models.huggingface import HFLM

    def build(path, **settings):
        export = exported(path)
        return HFLM(export.model, tokenizer=export.tokenizer, backend="causal", batch_size=4, **settings)

    return build


@pytest.fixture
def task(tmp_path, jsonl, monkeypatch):
    """A multiple-choice task in local files."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    rows = [{"query": f"{n} and {n}:", "choices": [str(n), "two", f"{n} {n}"], "gold": n % 3} for n in range(12)]
    settings = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(jsonl("sums.jsonl", rows))}, "cache_dir": str(tmp_path / "sets")},
        **{"test_split": "test", "output_type": "multiple_choice"},
        **{"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(settings))
    return SimpleNamespace(path=tmp_path / "sums.yaml", rows=rows)


def assert_same(got, expected):
    assert [logprob for logprob, _ in got] == pytest.approx([logprob for logprob, _ in expected], abs=1e-4)
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]


def test_packed_log_likelihoods_equal_those_of_the_hf_model(saved, theirs, monkeypatch):
    monkeypatch.setattr(harness, "PACKED_AT_ONCE", 14)
    changes = {"attention.chunk_size": 9, "tie_embeddings": False}
    model = saved(changes, edit=lambda decoder: decoder.head_weight[32:127].mul_(3))
    greedy = model.tokenizer.decode(generate(model.decoder, [[256, 65]], 256, Sampling(4))[0])
    asked = requests([*PAIRS, ("A", greedy)])
    got = adapter(model.path).loglikelihood(asked)
    assert_same(got, theirs(model.path).loglikelihood(asked))
    assert got[-1][1] and not got[0][1]


def test_rolling_log_likelihoods_equal_those_of_the_hf_model(saved, theirs):
    path, asked = saved().path, requests([("Short",), ("x" * 32,), ("Over several windows. " * 4,)])
    expected = theirs(path, add_bos_token=False).loglikelihood_rolling(asked)  # it adds an end-of-text of its own
    assert adapter(path).loglikelihood_rolling(asked) == pytest.approx(expected, abs=1e-4)


def test_generation_equals_that_of_the_hf_model(saved, theirs):
    path = saved({"tie_embeddings": False}, edit=lambda decoder: decoder.head_weight[32:127].mul_(3)).path
    ours, contexts = adapter(path), ["A", "Far too long " * 9]
    whole = ours.generate_until(requests([(text, {"until": [], "max_gen_toks": 12}) for text in contexts]))
    asked = requests([(text, {"until": [whole[0][5:7]], "max_gen_toks": 12}) for text in contexts])
    got = ours.generate_until(asked)
    assert got == theirs(path).generate_until(asked) and len(got[0]) < len(whole[0])


def test_generation_in_a_batch_stops_each_request_at_its_own_words(saved):
    path = saved({"tie_embeddings": False}, edit=lambda decoder: decoder.head_weight[32:127].mul_(3)).path
    ours, contexts = adapter(path), ["A", "Far too long " * 9, "Two words"]
    whole = ours.generate_until(requests([(text, {"until": [], "max_gen_toks": 12}) for text in contexts]))
    stops = [whole[0][2:4], whole[1][8:10], "never"]
    asked = [(text, {"until": [stop], "max_gen_toks": 12}) for text, stop in zip(contexts, stops, strict=True)]
    cut = [text.partition(stop)[0] for text, stop in zip(whole, stops, strict=True)]
    assert ours.generate_until(requests([*asked, ("A", {"until": [], "max_gen_toks": 5})])) == [*cut, whole[0][:5]]


def test_requests_do_not_share_a_row_under_a_score_mod_that_reads_its_place(saved, own_score_mod):
    ours = adapter(saved(own_score_mod.changes).path, score_mod=own_score_mod.target)
    assert_same(ours.loglikelihood(requests(PAIRS)), [ours.loglikelihood(requests([pair]))[0] for pair in PAIRS])


def test_eval_runs_a_local_task_file(saved, capstan, task):
    path = saved().path
    result = json.loads(capstan("eval", f"checkpoint={path}", f"tasks=[{task.path}]", "limit=9", "device=cpu").out)
    right = 0
    for row in task.rows[:9]:
        scores = adapter(path).loglikelihood(requests([(row["query"], f" {choice}") for choice in row["choices"]]))
        right += scores.index(max(scores)) == row["gold"]
    assert result["tasks"]["sums"]["acc"] == pytest.approx(right / 9) and result["tasks"]["sums"]["questions"] == 9


def test_a_missing_or_broken_task_file_is_refused(saved, refused, task):
    command = ["eval", f"checkpoint={saved().path}"]
    assert "does not exist" in refused(*command, "tasks=nowhere.yaml")
    task.path.with_suffix(".jsonl").unlink()
    assert "sums.jsonl" in refused(*command, f"tasks={task.path}")
    task.path.write_text("task: [")
    assert "cannot load" in refused(*command, f"tasks={task.path}")
