"""Small models and document layouts for the tests."""

import torch

from model import DecoderConfig

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LEARNED = {"_target_": "model.attention.score_mods.LearnedAlibi"}


def config(heads=4, head_dim=16, attention=None, **settings):
    defaults = {"vocab_size": 100, "layers": 2, "init_std": 0.1, "mlp": {"width": 96}}
    return DecoderConfig.from_dict(
        defaults | {"width": heads * head_dim, "heads": heads, "attention": attention or {}} | settings
    )


def select(name):
    """The attention settings that ask for a key of SUPPORT."""
    backend, _, kernel = name.partition("/")
    return {"backend": backend, "sdpa_backends": [kernel] if kernel else None}


def layout(random, rows, length):
    """Document ids that differ from row to row, with padding at either end, or nothing but padding."""
    ids = torch.zeros(rows, length, dtype=torch.long)
    for row in range(rows):
        if row and random.random() < 0.25:
            continue
        at = random.choice([0, 0, random.randrange(length)]) if row else 0
        stop, document = random.choice([length, random.randint(at + 1, length)]), 1
        while at < stop:
            size = random.choice([1, random.randint(1, 20), random.randint(1, length), length])
            ids[row, at : min(at + size, stop)] = document
            at, document = at + size, document + 1
    return ids
