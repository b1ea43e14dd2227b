import json
import random
import select
import socket

import pytest
import torch

from tests.runs.harness import Runner


@pytest.fixture(scope="session")
def base_overrides(tmp_path_factory):
    """24 steps over two epochs of short documents, so that rows hold uneven padding."""
    folder = tmp_path_factory.mktemp("text")
    draw = random.Random(0)
    words = ["the", "rope", "winds", "round", "a", "capstan", "and", "heavy", "anchor", "rises", "slowly"]
    for name, count in (("train", 100), ("valid", 3), ("other", 60)):
        texts = (" ".join(draw.choices(words, k=20))[: draw.randint(33, 62)] for _ in range(count))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {
        "experiment": "smoke",
        "logger": "none",
        "cache_dir": folder / "cache",
        "data.path": folder / "train.jsonl",
        "data.valid_path": folder / "valid.jsonl",
        "data.packing": "best_fit",
        "trainer.max_steps": 24,
        "callbacks.local_metrics.plot": "false",
        "callbacks.samples.max_new_tokens": 2,
    }


@pytest.fixture
def runner(base_overrides, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the processes that it starts: the order of sums depends on it
    runner = Runner(base_overrides, tmp_path)
    yield runner
    runner.kill_all()
    torch.set_num_threads(threads)


@pytest.fixture
def without_login(runner):
    """W&B's default mode with no key anywhere. Its server is a socket of ours, which must see no connection."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield {
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "",
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}",
            "NETRC": str(runner.folder / "netrc"),
            "WANDB_CONFIG_DIR": str(runner.folder / "wandb-config"),
        }
        assert not select.select([server], [], [], 0)[0]
