"""The formula for GPU memory against measurements. tests/runs/test_sharding.py measures state and traffic."""

import pytest
import torch

from capstan.config import compose, resolve
from model import Decoder, DecoderConfig
from model.footprint import gpu_memory

# `perf/peak_memory_mib` on an H200, in GiB: overrides, sequences of 2,048, further arguments.
MEASURED = [
    ("experiment=small", 16, {}, 8.8),
    ("experiment=small", 32, {}, 15.3),
    ("experiment=small model.fp8=true", 16, {}, 9.7),
    ("experiment=sdpa model.attention.backend=reference", 4, {}, 13.3),
    ("experiment=sdpa model.attention.sdpa_backends=[math]", 4, {}, 8.8),
    ("experiment=medium", 16, {}, 22.7),
    ("experiment=large", 8, {}, 26.7),
]


def decoder_of(overrides):
    model = resolve(compose(overrides.split()))["model"]
    with torch.device("meta"):
        return Decoder(DecoderConfig.from_dict(model | {"vocab_size": 50257}))


@pytest.mark.parametrize("overrides, sequences, arguments, gib", MEASURED)
def test_the_formula_gives_the_measured_memory(overrides, sequences, arguments, gib):
    assert gpu_memory(decoder_of(overrides), sequences * 2048, **arguments) / 2**30 == pytest.approx(gib, rel=0.05)
