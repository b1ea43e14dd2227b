"""The formula for GPU memory against measurements. tests/runs/test_sharding.py measures state and traffic."""

import pytest
import torch

from capstan.config import RECIPE, compose, resolve
from model import Decoder, DecoderConfig
from model.checks.footprint import bytes_sent, gpu_memory, state_memory

# `perf/peak_memory_mib` on an H200, in GiB: overrides, sequences of 2,048, further arguments.
MEASURED = [
    ("experiment=small", 16, {}, 8.8),
    ("experiment=small", 32, {}, 15.3),
    ("experiment=small model.fp8=true", 16, {}, 9.7),
    ("experiment=sdpa model.attention.backend=reference", 4, {}, 13.3),
    ("experiment=sdpa model.attention.sdpa_backends=[math]", 4, {}, 8.8),
    ("experiment=medium", 16, {}, 22.7),
    ("experiment=large", 8, {}, 26.7),
    ("experiment=large", 8, {"micro_batches": 2, "sharded": True}, 30.8),
    ("experiment=xl", 4, {"micro_batches": 2, "sharded": True}, 66.2),
]


def decoder_of(overrides):
    model = resolve(compose(overrides.split()))["model"]
    with torch.device("meta"):
        return Decoder(DecoderConfig.from_dict(model | {"vocab_size": 50257}))


@pytest.mark.parametrize("overrides, sequences, arguments, gib", MEASURED)
def test_the_formula_gives_the_measured_memory(overrides, sequences, arguments, gib):
    assert gpu_memory(decoder_of(overrides), sequences * 2048, **arguments) / 2**30 == pytest.approx(gib, rel=0.05)


def test_the_table_in_the_manual_is_the_formula():
    decoder, data, lines = decoder_of("experiment=xl"), compose(["experiment=xl"]).data, []
    for strategy, sharded in (("fsdp2", True), ("ddp", False)):
        for ranks in (1, 8, 64):
            micro_batches = data.global_batch_size // data.batch_size // ranks
            split = {"micro_batches": micro_batches, "ranks": ranks, "sharded": sharded}
            state = state_memory(decoder, ranks=ranks, sharded=sharded) / 2**30
            peak = gpu_memory(decoder, data.batch_size * data.seq_len, **split) / 2**30
            sent = bytes_sent(decoder, **split) / 2**30
            lines.append(f"| `{strategy}` | {ranks} | {micro_batches} | {state:.1f} | {peak:.1f} | {sent:.0f} |")
    table = "\n".join(lines)
    assert table in (RECIPE / "docs/scaling.md").read_text(), table
