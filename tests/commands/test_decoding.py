"""The fixed step, its kernels and its CUDA graph, against computing the whole text again."""

import copy
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from capstan.inference.scoring import Scorer
from capstan.inference.trained import Trained
from model import Decoder, norm
from model.attention import score_mods
from model.attention.mask import document_starts
from model.decoder import new_columns
from model.generation import backends, step
from model.generation.generator import Generator, Sampling, _random_streams
from model.generation.sampling import draw
from model.mlp import layer

PROMPTS = [[256, *text.encode()] for text in ("", "A longer prompt than one chunk", "Åh")]
DRAWN = Sampling(12, temperature=1.0, top_k=40, top_p=0.9)


@pytest.fixture
def with_kernels(device):
    """A generator as a GPU gets it. Without one, the kernels run in Triton's interpreter."""

    def build(decoder, dtype=torch.float32):
        generator = Generator(decoder.to(device), dtype)
        if device.type == "cpu":
            generator.decoder = backends._twin(decoder, dtype)
            generator.paths |= backends.use_kernels(generator.decoder)
        return generator

    return build


@pytest.mark.kernel
def test_the_kernels_give_the_uncached_tokens(saved, switch, with_kernels, device):
    decoder, sampling = saved(switch).decoder, Sampling(40 if device.type == "cuda" else 3)
    expected = Generator(decoder).generate(PROMPTS[:2], (), sampling, cached=False)
    generator = with_kernels(decoder)
    assert generator.generate(PROMPTS[:2], (), sampling) == expected and generator.fixed
    left = {op for op, path in generator.paths.items() if "left" in path}
    assert left == {
        op for op, key in (("attention", "attention.score_mod"), ("mlp", "mlp.activation")) if key in switch
    }
    assert generator.paths["step"] == ("CUDA graph" if device.type == "cuda" else "eager")


@pytest.mark.kernel
@pytest.mark.parametrize("op", ["attention", "norm", "mlp"])
def test_a_kernel_gives_way_to_edited_code(saved, with_kernels, monkeypatch, op):
    if op == "attention":
        monkeypatch.setattr(score_mods, "alibi_slope", lambda head, heads, dtype: 0.5 + head.to(dtype))
    elif op == "norm":
        monkeypatch.setattr(norm, "_inverse_rms", lambda x, eps: 1 / (x.abs().mean(-1, keepdim=True) + eps))
    else:
        monkeypatch.setattr(layer, "cap", lambda x, limit: x.clamp(-limit, limit))
    decoder = saved().decoder
    expected = Generator(decoder).generate(PROMPTS[1:2], (), Sampling(4), cached=False)
    generator = with_kernels(decoder)
    assert [name for name, path in generator.paths.items() if "differs from the plain code's" in path] == [op]
    assert generator.generate(PROMPTS[1:2], (), Sampling(4)) == expected


def test_the_step_never_reads_a_value_on_the_host(saved, switch):
    fixed = step.Step(saved(switch).decoder, 3, 40, DRAWN)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # a fake tensor has no value to read
        fixed.column, fixed.tokens, fixed.document_ids = map(
            mode.from_tensor, (fixed.column, fixed.tokens, fixed.document_ids)
        )
        fixed._step(32)
    assert fixed.caches[0]._store.shape[3] == fixed.capacity


def test_a_generator_keeps_its_cache_and_no_trace_of_earlier_texts(saved, device):
    decoder = saved({"attention.key_shift": True}).decoder.to(device)
    generator = Generator(decoder)
    generator.generate(PROMPTS[1:], (), DRAWN)
    store = generator._idle.caches[0]._store.fill_(math.nan)
    assert generator.generate(PROMPTS[::2], (), DRAWN) == generator.generate(PROMPTS[::2], (), DRAWN, cached=False)
    assert generator._idle.caches[0]._store is store


def test_two_streams_of_one_generator_can_take_turns(saved, device):
    generator = Generator(saved().decoder.to(device))
    alone = [generator.generate([prompt], (), DRAWN)[0] for prompt in PROMPTS]
    turns = zip(*(generator.stream([prompt], (), DRAWN) for prompt in PROMPTS), strict=True)
    assert [[token for _, token in tokens] for tokens in zip(*turns, strict=True)] == alone


def test_bf16_leaves_the_weights_alone_and_stays_near_fp32(saved, switch, device):
    if "torch.nn.PReLU" in str(switch):
        switch = {}  # torch has it for one dtype at a time
    decoder = saved(switch).decoder.to(device)
    generator = Generator(decoder, torch.bfloat16)
    (new,) = generator.generate(PROMPTS[1:2], (), Sampling(8))
    assert generator._idle.caches[0]._store.dtype == torch.bfloat16
    assert {weight.dtype for weight in decoder.parameters()} == {torch.float32}
    logits = decoder.logits(decoder(torch.tensor([PROMPTS[1] + new], device=device)))[0, -9:-1, :257]
    assert (logits.amax(1) - logits[range(8), new]).max() < 0.1 * logits.std()  # the best token, or a near tie


def positions(document_ids):
    return (torch.arange(document_ids.shape[1]) - document_starts(document_ids))[..., None].sin()


@pytest.mark.parametrize(
    ("added", "words"),
    [
        (lambda x, ids, column: positions(ids)[:, new_columns(x, column)], "eager"),
        (lambda x, ids, column: positions(ids)[:, -x.shape[1] :], "other results at a fixed shape"),
        (lambda x, ids, column: torch.nn.functional.pad(x, (0, 0, 1, -1)), "other results through a cache"),
    ],
)
def test_an_edit_that_the_cache_cannot_follow_takes_a_slower_step(saved, monkeypatch, added, words):
    def edited(self, tokens, document_ids, alone, backend, column=None, embed=Decoder.embed):
        x, context = embed(self, tokens, document_ids, alone, backend, column)
        return x + added(x, document_ids, column), context

    monkeypatch.setattr(Decoder, "embed", edited)
    monkeypatch.setattr("model.generation.generator.QUERIES_AT_ONCE", 8)
    model = saved()
    decoder, generator = model.decoder, Generator(model.decoder)
    assert generator.describe().endswith(words)
    for prompt, new in zip(PROMPTS, generator.generate(PROMPTS, (), Sampling(12)), strict=True):
        assert decoder.logits(decoder(torch.tensor([prompt + new])))[0, -13:-1, :257].argmax(1).tolist() == new
    scorer = Scorer(Trained(decoder, decoder.config, model.tokenizer, 0, 32, {"config": {}}))
    tokens = torch.tensor(PROMPTS[1:2])
    torch.testing.assert_close(scorer.states(tokens, torch.ones_like(tokens)), decoder(tokens), atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_a_long_text_takes_one_graph_for_each_doubling(saved, monkeypatch):
    monkeypatch.setattr(step, "FIRST_SPAN", 64)
    plain = saved({"attention.rope_theta": 100.0, "attention.key_shift": True}).decoder
    generator = Generator(copy.deepcopy(plain).cuda())
    sampling = Sampling(300, temperature=1.0, top_k=40, top_p=0.9)
    continuations = generator.generate(PROMPTS, (), sampling)
    assert sorted(generator._idle.graphs) == [64, 128, 256, 512]
    for prompt, new, draws in zip(PROMPTS, continuations, draw(_random_streams(PROMPTS, sampling), 300), strict=True):
        logits = plain.logits(plain(torch.tensor([prompt + new])))[0, -301:-1, :257]
        differ = sampling.pick(logits, draws[:, None]) != torch.tensor(new)
        assert differ.sum() <= 1  # among 300 draws, one comes within rounding of a boundary now and then


@pytest.mark.gpu
def test_code_that_reads_a_value_on_the_host_runs_without_a_graph(saved):
    decoder = saved().decoder.cuda()
    decoder.blocks[0].mlp.register_forward_hook(lambda module, inputs, out: out * (out.abs().max().item() > 0))
    generator = Generator(decoder)
    assert generator.generate(PROMPTS, (), DRAWN) == generator.generate(PROMPTS, (), DRAWN, cached=False)
    assert generator.paths["step"].startswith("eager, since")
