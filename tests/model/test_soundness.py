"""An edit that undoes what the recipe takes for granted is noticed."""

import pytest
import torch
import torch.nn.functional as F

from model import Decoder, SettingError
from model.checks.soundness import cache_is_exact, doubts
from tests.model.cases import CPU, config


def mixing(change, persistent=None):
    """A decoder that passes its embeddings through `change`."""

    class Edited(Decoder):
        def __init__(self, config):
            super().__init__(config)
            if persistent is not None:
                self.register_buffer("scale", torch.randn(config.width), persistent=persistent)

        def embed(self, *arguments):
            x, context = super().embed(*arguments)
            return change(self, x), context

    return Edited(config())


def test_every_switch_is_sound():
    attention = {"window": [600, None], "chunk_size": 64, "rope_theta": 1e4, "key_shift": True, "value_residual": True}
    decoder = Decoder(config(attention=attention | {"document_mask": False, "dropout": 0.5}))
    assert not doubts(decoder) and cache_is_exact(decoder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda self, x: x + F.pad(x, (0, 0, -1, 1)), "sees later tokens"),
        (lambda self, x: x + F.pad(x, (0, 0, 1, -1)), "neighbours"),
        (lambda self, x: x + torch.arange(x.shape[1])[:, None].sin(), "its place"),
    ],
)
def test_mixing_tokens_outside_attention(change, words):
    decoder = mixing(change)
    assert words in decoder.prepare(CPU, torch.float32).describe()["warning"] and not cache_is_exact(decoder)


def test_random_numbers_must_be_saved():
    assert not doubts(mixing(lambda self, x: x * self.scale, persistent=True))
    with pytest.raises(SettingError, match="persistent buffer"):
        mixing(lambda self, x: x * self.scale, persistent=False).prepare("cpu", torch.float32)
