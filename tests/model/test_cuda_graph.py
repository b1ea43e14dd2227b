import random as randomness

import pytest
import torch

from losses import LinearCrossEntropy
from model import Decoder
from model.backends.cuda_graph import GraphedStep
from tests.accuracy import relative_error
from tests.model.cases import CUDA, config, layout, select


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flex", "triton"])
def test_replays_follow_new_batches_and_weights_and_accumulate(backend):
    decoder, loss = Decoder(config(4, 64, select(backend), kv_heads=2, compile=True)).cuda(), LinearCrossEntropy()
    decoder.prepare(CUDA, torch.bfloat16)

    def step(tokens, ids, divisor):
        objective = loss(decoder(tokens, ids), decoder.head_weight, tokens.roll(-1, 1), divisor)[0]
        objective.backward()
        return objective.detach()

    graphed, random = GraphedStep(step, decoder.parameters()), randomness.Random(0)
    for count in (1, 3, 2):
        batches = [
            (torch.randint(100, (2, 256)).cuda(), layout(random, 2, 256).cuda(), 9.0 * count) for _ in range(count)
        ]
        results = []
        for function in (graphed, step):
            decoder.zero_grad()
            losses = torch.stack([function(*batch) for batch in batches])
            results.append((losses, torch.cat([weight.grad.flatten() for weight in decoder.parameters()])))
        assert max(map(relative_error, *results)) < 1e-4
        decoder.head_weight.data *= 1.5
