"""The real `datasets` and `huggingface_hub` clients, in a process of their own, against a stand-in on loopback."""

import gzip
import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data import DataError, load_tokenizer
from tests.data.helpers import jsonl, prose, write
from tests.data.stand_in_hub import StandInHub, fetch, point_client_at, prepare, sides

SHARDS = [prose(60, seed, longest=400) for seed in range(10)]  # about 60 kB each
TEXTS = [text for shard in SHARDS for text in shard]
CARD = b"""---
configs:
- config_name: web
  data_files: [{split: train, path: web/*}]
- config_name: small
  data_files: [{split: train, path: small/a.jsonl.gz}, {split: validation, path: small/b.jsonl.gz}]
---
"""


def parquet(texts):
    file = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), file, row_group_size=25)
    return file.getvalue()


def dataset(shards):
    small = {"small/a.jsonl.gz": ["007", "NA", "x" * 99], "small/b.jsonl.gz": ["held"]}
    web = {f"web/{number}.parquet": parquet(shard) for number, shard in enumerate(shards)}
    return {"README.md": CARD} | web | {name: gzip.compress(jsonl(texts).encode()) for name, texts in small.items()}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with StandInHub() as hub:
        setup = hub.url, str(tmp_path_factory.mktemp("hf"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), point_client_at, setup) as client:
            yield hub, lambda *call: client.submit(*call).result()
        hub.shutdown()


@pytest.fixture
def hub(served):
    hub, _ = served
    hub.publish("lab/corpus", dataset(SHARDS))
    hub.requests.clear()
    hub.drops.clear()
    hub.limits.clear()
    hub.page_size = 1000
    return hub


@pytest.fixture
def run(served, cache):
    defaults = {"path": "lab/corpus:web", "seq_len": 64, "cache_dir": cache}
    return lambda **settings: served[1](prepare, defaults | settings)


def test_streams_only_what_the_budget_needs_and_then_opens_offline(hub, run):
    result = run(total_tokens=50_000)
    assert len(result["rows"]) * 64 >= 50_000
    assert result["stored"] == TEXTS[: len(result["stored"])]
    assert "0.parquet" in hub.downloads()
    assert not {f"{number}.parquet" for number in range(4, 10)} & set(hub.downloads())
    hub.requests.clear()
    assert run(total_tokens=50_000) == result
    assert hub.requests == []


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_longer_budget_continues_the_same_commit_and_the_same_rows(hub, run, packing):
    short = run(total_tokens=100_000, packing=packing)
    hub.publish("lab/corpus", dataset(SHARDS[::-1]))
    hub.requests.clear()
    long = run(total_tokens=10**9, packing=packing)
    assert long["stored"] == TEXTS
    assert "0.parquet" not in hub.downloads()
    assert long["rows"][: len(short["rows"])] == short["rows"]
    assert long["content"] == short["content"]
    again = run(total_tokens=100_000, packing=packing)
    assert (again["rows"], again["valid"]) == (short["rows"], short["valid"])


def test_subset_split_and_revision(hub, run):
    hub.publish("lab/corpus", dataset(SHARDS[3:4]), branch="v1")
    assert run(revision="v1")["stored"] == SHARDS[3]
    commit, _ = hub.revisions["lab/corpus", "v1"]
    assert commit in run(revision=commit)["content"] == run(revision="v1")["content"]
    result = run(path="lab/corpus", subset="small", valid_path="lab/corpus")
    assert (result["stored"], result["valid"]) == (["007", "NA", "x" * 99], ["held"])


def test_a_dropped_connection_is_retried(hub, run):
    hub.drops["web/2.parquet"] = 2
    assert run()["stored"] == TEXTS
    assert hub.drops["web/2.parquet"] == 0


def test_a_connection_that_stays_down_loses_nothing(hub, run):
    hub.drops["web/7.parquet"] = 10**6
    with pytest.raises(DataError, match=r"(?s)download of .*7\.parquet failed.*Run again"):
        run(total_tokens=500_000)
    hub.drops.clear()
    hub.requests.clear()
    assert run()["stored"] == TEXTS
    assert "0.parquet" not in hub.downloads()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "lab/typo"}, "lab/typo is not a local path"),
        ({"revision": "v9"}, "404"),
        ({"path": "lab/corpus"}, "'web', 'small'"),
        ({"subset": "news"}, "'web', 'small'"),
        ({"split": "test"}, "no split test. Its splits: train"),
        ({"text_field": "body"}, "'id', 'text'"),
    ],
)
def test_refusals(hub, run, settings, message):
    with pytest.raises(DataError, match=message):
        run(**settings)


def test_a_hub_tokenizer_is_fetched_once(hub, served, bpe_file):
    files = {"tokenizer.json": Path(bpe_file).read_bytes(), "tokenizer_config.json": b'{"eos_token": "!"}'}
    hub.publish("lab/model", files)
    tokenizer = served[1](load_tokenizer, "lab/model")
    assert tokenizer.decode([tokenizer.end_of_text]) == "!"
    hub.requests.clear()
    assert served[1](load_tokenizer, "lab/model").fingerprint == tokenizer.fingerprint
    assert hub.requests == []
    with pytest.raises(DataError, match="lab/typo is not a file"):
        served[1](load_tokenizer, "lab/typo")


def test_a_resumed_run_stays_on_its_commit_with_an_empty_cache(hub, run, cache):
    first = run(total_tokens=50_000)
    hub.publish("lab/corpus", dataset(SHARDS[::-1]))
    resumed = {"total_tokens": 50_000, "resumed": {"tokens": [first["content"]], "rules": 2}}
    assert run(**resumed, cache_dir=cache / "empty") == first
    hub.requests.clear()
    assert run(**resumed) == first
    assert hub.requests == []


def test_a_gated_tokenizer_says_how_to_get_in(hub, served):
    hub.gated.add("lab/gated")
    with pytest.raises(DataError, match=r"accept its terms .*lab/gated, then run `hf auth login`"):
        served[1](load_tokenizer, "lab/gated")


def test_a_mixture_trains_on_nothing_that_a_stream_holds_out_at_any_budget(hub, served, tmp_path, cache):
    path = [{"path": write(tmp_path / "a.jsonl", jsonl(TEXTS)), "weight": 1}, {"path": "lab/corpus:web", "weight": 1}]
    settings = {"path": path, "seq_len": 64, "cache_dir": cache, "valid_fraction": 0.1}
    short, long = (served[1](sides, settings | {"total_tokens": tokens}) for tokens in (50_000, 10**9))
    assert short["trained"][0] == long["trained"][0]
    assert short["trained"][1] == long["trained"][1][: len(short["trained"][1])]
    assert len(long["valid"]) > 50 and not set(long["valid"]) & {*long["trained"][0], *long["trained"][1]}


def test_a_mirror_may_answer_for_the_optional_files_with_a_plain_404(hub, served, bpe_file):
    hub.publish("mirror/model", {"tokenizer.json": Path(bpe_file).read_bytes()})
    assert served[1](load_tokenizer, "mirror/model").fingerprint == load_tokenizer(bpe_file).fingerprint
    hub.requests.clear()
    served[1](load_tokenizer, "mirror/model")
    assert hub.requests == []


def test_a_listing_in_pages_gives_every_file(hub, run):
    hub.page_size = 3
    hub.publish("lab/paged", dataset(SHARDS))
    assert run(path="lab/paged:web")["stored"] == TEXTS
    assert sum("/tree/" in path for _, path in hub.requests) >= 4


@pytest.mark.parametrize("part", ["/tree/", "3.parquet"])
def test_a_rate_limit_is_waited_out(hub, run, part):
    name = f"lab/limited{len(part)}"  # the client remembers the listings that it has seen
    hub.publish(name, dataset(SHARDS))
    hub.limits[part] = 2
    assert run(path=f"{name}:web")["stored"] == TEXTS
    assert hub.limits[part] == 0


@pytest.mark.parametrize("part", ["/api/datasets/", "7.parquet"])
def test_a_rate_limit_that_lasts_is_named_and_loses_nothing(hub, run, part):
    hub.limits[part] = 10**6
    with pytest.raises(DataError, match=r"(?s)429.*Run again"):
        run(total_tokens=500_000)
    hub.limits.clear()
    had_begun = "0.parquet" in hub.downloads()
    hub.requests.clear()
    assert run()["stored"] == TEXTS
    assert ("0.parquet" in hub.downloads()) != had_begun


def test_a_cache_with_only_the_tokenizer_json_gets_the_files_beside_it(hub, served, bpe_file):
    files = {
        "tokenizer.json": Path(bpe_file).read_bytes(),
        "special_tokens_map.json": b'{"eos_token": "!"}',
        "chat_template.jinja": b"{{ messages }}",
    }
    hub.publish("lab/half", files)
    served[1](fetch, "lab/half", "tokenizer.json")
    hub.publish("lab/half", files | {"chat_template.jinja": b"of a later commit"})
    hub.gated.add("lab/half")
    with pytest.raises(DataError, match=r"has the tokenizer\.json of lab/half, but not its tokenizer_config"):
        served[1](load_tokenizer, "lab/half")
    hub.gated.clear()
    tokenizer = served[1](load_tokenizer, "lab/half")
    assert (tokenizer.decode([tokenizer.end_of_text]), tokenizer.chat_template) == ("!", "{{ messages }}")
