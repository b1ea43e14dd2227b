import io
import json
import random
import sys

import pytest
import tokenizers
import torch

from capstan.inference.trained import load
from data.tokenizer.encoding import SubwordTokenizer
from model import SettingError
from model.generation import generator as generation
from model.generation.generator import Sampling, continuation_text, generate

END, NEVER = 256, -1
PROMPTS = [[END, *text.encode()] for text in ("", "A longer prompt than one chunk", "Åh")]


def chain(successors):
    """Make a model whose next token is `successors[last token]`."""

    def edit(decoder):
        for weight in decoder.parameters():
            weight.zero_()
        for channel, (token, successor) in enumerate(successors.items()):
            decoder.embedding.weight[token, channel] = 1
            decoder.head_weight[successor, channel] = 10

    return {"changes": {"tie_embeddings": False}, "edit": edit}


def test_the_cache_and_the_batch_change_nothing_also_past_the_training_length(saved, switch, monkeypatch):
    monkeypatch.setattr(generation, "QUERIES_AT_ONCE", 8)
    model = saved(switch, seq_len=32)
    batched = generate(load(model.path).decoder, PROMPTS, NEVER, Sampling(40))
    assert len({token for tokens in batched for token in tokens}) > 5
    for prompt, new in zip(PROMPTS, batched, strict=True):
        logits = model.decoder.logits(model.decoder(torch.tensor([prompt + new])))[0, len(prompt) - 1 : -1]
        assert logits[:, : END + 1].argmax(1).tolist() == new


def test_the_uncached_reference_agrees(saved):
    decoder = load(saved().path).decoder
    assert generate(decoder, PROMPTS, END, Sampling(40)) == generate(decoder, PROMPTS, END, Sampling(40), cached=False)


def test_a_sample_depends_on_seed_and_prompt_and_not_on_the_batch(saved):
    decoder, sampling = load(saved().path).decoder, Sampling(20, temperature=1.0, top_p=0.9, seed=3)
    state = torch.get_rng_state(), random.getstate()
    *batched, again = generate(decoder, [*PROMPTS, PROMPTS[0]], NEVER, sampling, batch_size=3)
    assert batched == [generate(decoder, [prompt], NEVER, sampling)[0] for prompt in PROMPTS]
    assert again != batched[0]
    assert generate(decoder, PROMPTS, NEVER, Sampling(20, temperature=1.0, top_p=0.9, seed=4)) != batched
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == random.getstate()


def test_a_score_mod_that_reads_its_place_gives_the_same_text_in_a_batch(saved, own_score_mod):
    model = saved(own_score_mod.changes)
    batched = generate(load(model.path, score_mod=own_score_mod.target).decoder, PROMPTS, NEVER, Sampling(12))
    assert batched == [generate(model.decoder, [prompt], NEVER, Sampling(12), cached=False)[0] for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(settings, weights):
    logits, shares = torch.tensor([[1.0, 4, 2, 3]]).log(), torch.tensor(weights).double() / sum(weights)
    sampling, draws = Sampling(**settings), 4000
    torch.testing.assert_close(sampling.probabilities(logits)[0], shares, atol=1e-6, rtol=0)
    counts = sampling.choose(logits.expand(draws, -1), [random.Random(0)] * draws).bincount(minlength=4)
    assert ((counts - draws * shares).abs() <= 4 * (draws * shares * (1 - shares)).sqrt()).all()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_padding_id_is_never_chosen(saved, temperature):
    model = saved(**chain({END: 300}))
    assert model.decoder.logits(model.decoder(torch.tensor([[END]]))).argmax() == 300
    assert generate(model.decoder, [[END]], NEVER, Sampling(1, temperature))[0][0] <= END


def test_each_prompt_stops_at_its_own_end_of_text(saved, capstan):
    path = saved(**chain({97: 98, 98: 99, 99: END, END: 97})).path
    assert capstan("generate", f"checkpoint={path}", "prompt=a", "prompt=c", "prompt=").out == "abc\n---\nc\n---\nabc\n"


def test_it_streams_whole_characters(saved, capstan, monkeypatch):
    first, second, third = "☃".encode()
    path = saved(**chain({ord(">"): first, first: second, second: third, third: first})).path
    pieces = []
    monkeypatch.setattr("capstan.commands.generate._write", pieces.append)
    capstan("generate", f"checkpoint={path}", "prompt=>", "max_new_tokens=8")
    assert [piece for piece in pieces if piece] == [">", "☃", "☃", "\n"]


def test_an_unfinished_character_costs_none_before_it_with_byte_fallback(saved, capstan):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": END}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    first, second, third = "☃".encode()
    path = saved(**chain({third: first, first: second, second: third}), tokenizer=SubwordTokenizer(backend, END)).path
    for count in (6, 7, 8):
        command = ["generate", f"checkpoint={path}", "prompt=☃", f"max_new_tokens={count}"]
        assert capstan(*command).out == "☃☃☃\n"
        assert json.loads(capstan(*command, "format=jsonl").out)["continuation"] == "☃☃"


def test_the_space_before_the_first_new_word_is_kept():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "▁a": 1, "▁b": 2}, "</s>"))
    backend.decoder = tokenizers.decoders.Metaspace()
    assert continuation_text(SubwordTokenizer(backend, 0).decode, [1], [2, 2]) == " b b"


@pytest.mark.parametrize("prompt", ["a, b=c ${oc.env:HOME} [x]", '"Quoted"', "null", "007", " é\\n\n", "<|endoftext|>"])
def test_a_prompt_stays_text_however_it_is_given(saved, capstan, jsonl, monkeypatch, prompt):
    model = saved()
    ids = list(prompt.encode())
    more = continuation_text(model.tokenizer.decode, ids, generate(model.decoder, [[END, *ids]], END, Sampling(8))[0])
    command = ["generate", f"checkpoint={model.path}", "temperature=0", "max_new_tokens=8", "device=cpu"]
    assert capstan(*command, f"prompt={prompt}").out == prompt + more + "\n"
    for extra, encoding in (([], "utf-8"), (["prompt=-"], "utf-16")):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{prompt}\r\n".encode(encoding))))
        assert capstan(*command, *extra).out == prompt + more + "\n"
    listed = capstan(*command, f"prompts={jsonl('prompts.jsonl', [prompt])}", "format=jsonl").out
    assert json.loads(listed) == {"prompt": prompt, "continuation": more}


@pytest.mark.parametrize(
    "bad",
    ["temperature=-1", "temperature=hot", "top_k=0", "top_p=1.5", "max_new_tokens=1000000", "seed=1,2", "format=xml"],
)
def test_a_bad_setting_is_named(saved, refused, bad):
    assert bad in refused("generate", f"checkpoint={saved().path}", "prompt=a", bad)


def test_a_prompt_past_the_limit_is_refused(saved, refused):
    model = saved()
    with pytest.raises(SettingError, match="over the limit"):
        generate(model.decoder, [[0] * generation.MAX_TOKENS], END, Sampling(1))
    assert "over the limit" in refused("generate", f"checkpoint={model.path}", "prompt=" + "a" * 200_000)
    assert "not UTF-8" in refused("generate", f"checkpoint={model.path}", "prompt=caf\udce9")


def test_short_prompts_do_not_pay_for_a_long_one(saved):
    decoder, fed = saved().decoder, []
    prompts = [[END, n] for n in range(7)] + [[END] * 1000] + [[END, n] for n in range(7, 15)]
    alone = [generate(decoder, [prompt], NEVER, Sampling(2, 0.0))[0] for prompt in prompts[6:9]]
    generator = generation.Generator(decoder)
    decoder.embedding.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    assert generator.generate(prompts, {NEVER}, Sampling(2, 0.0))[6:9] == alone
    assert 1000 < sum(fed) < 1100
