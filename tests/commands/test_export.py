import json
import subprocess
import sys

import pytest
import torch

from capstan.config import RECIPE
from capstan.hub.check import check_export, round_weights
from capstan.hub.files import CONFIG_NAMES, UNNAMED
from capstan.inference.trained import load
from data import load_tokenizer
from model import Decoder, DecoderConfig
from model.generation.generator import Sampling, generate
from tests.commands.conftest import SWITCHES

TEXTS = ["A", "A longer prompt than one chunk", "Åh <|end|> ☃\r\n\x00"]
WITHOUT_CAPSTAN = """
import sys
sys.modules.update(dict.fromkeys(["capstan", "model", "data", "losses", "callbacks", "lightning"]))
from transformers import pipeline
generator = pipeline("text-generation", sys.argv[1], trust_remote_code=True, device="cpu")
print(generator("Ship 3", max_new_tokens=12, do_sample=False)[0]["generated_text"])
"""
HALF_AN_EXPORT = """
import pathlib, sys, time
from capstan.hub.staging import staged
with staged(pathlib.Path(sys.argv[1]), sys.argv[1].endswith(".gguf")) as folder:
    (folder / "half").touch()
    print(flush=True)
    time.sleep(600)
"""
OWN_ACTIVATION = """
import torch
from model.mlp import cap

class Gate(torch.nn.Module):
    def __init__(self, width, limit):
        super().__init__()
        self.limit, self.scale = limit, torch.nn.Parameter(torch.ones(width))
        self.register_buffer("shift", torch.linspace(0, 1, width), persistent=False)

    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return cap(gate + self.shift, self.limit) * up * self.scale
"""


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_every_architecture_switch_is_exported_and_tested(switches):
    keys = DecoderConfig(vocab_size=1).architecture().keys()
    untested = ("mixer", "mlp.layer", "lora.rank", "lora.alpha")  # here: layers and adapters have their own tests
    assert keys >= CONFIG_NAMES.keys() | UNNAMED
    assert keys - {key for changes in switches.values() for key in changes} == {"vocab_size", *untested}


def test_logits_and_greedy_text_match_in_a_left_padded_batch(saved, switch, exported):
    ours = saved(switch)
    theirs = exported(ours.path)
    prompts = [[256, *text.encode()] for text in TEXTS]
    batch = theirs.tokenizer(TEXTS, padding=True, return_tensors="pt")
    for prompt, logits in zip(prompts, theirs.model(**batch).logits, strict=True):
        close(logits[-len(prompt) :], ours.decoder.logits(ours.decoder(torch.tensor([prompt])))[0])
    written = theirs.model.generate(**batch, max_new_tokens=20, do_sample=False)[:, -20:].tolist()
    expected = generate(ours.decoder, prompts, 256, Sampling(20))
    assert written == [tokens + [256] * (20 - len(tokens)) for tokens in expected]


def test_texts_packed_by_position_ids_do_not_see_each_other(saved, exported):
    ours = saved({"attention.chunk_size": 4, "attention.rope_theta": 100.0, "attention.key_shift": True})
    tokens, positions = torch.arange(16)[None], torch.tensor([[*range(7), *range(9)]])
    expected = ours.decoder.logits(ours.decoder(tokens, (positions == 0).cumsum(1), alone=True))
    close(exported(ours.path).model(tokens, position_ids=positions).logits, expected)


def test_padding_inside_a_text_and_between_turns_counts_for_nothing(saved, exported):
    ours = saved({"attention.window": 6, "attention.rope_theta": 100.0, "attention.key_shift": True})
    model, tokens = exported(ours.path).model, torch.arange(16)[None]
    real = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 1, 0, 1, 1, 0]])
    first = model(tokens[:, :9], attention_mask=real[:, :9], output_hidden_states=True)
    second = model(tokens[:, 9:], attention_mask=real, past_key_values=first.past_key_values)
    expected = ours.decoder.logits(ours.decoder(tokens[real == 1][None]))[0]
    close(torch.cat([first.logits, second.logits], 1)[real == 1], expected)
    close(model(inputs_embeds=model.get_input_embeddings()(tokens), attention_mask=real).logits[real == 1], expected)
    assert len(first.hidden_states) == 3
    close(first.hidden_states[0], ours.decoder.embedding(tokens[:, :9]))


def test_bigrams_skip_padding_and_follow_beams(saved, exported):
    ours = saved({"attention.value_embeddings": "bigram", "attention.bigram_rows": 97})
    model, tokens = exported(ours.path).model, torch.arange(16)[None]
    real = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 1, 0, 1, 1, 0]])
    first = model(tokens[:, :9], attention_mask=real[:, :9])
    second = model(tokens[:, 9:], attention_mask=real, past_key_values=first.past_key_values)
    expected = ours.decoder.logits(ours.decoder(tokens[real == 1][None]))[0]
    close(torch.cat([first.logits, second.logits], 1)[real == 1], expected)
    beams = [model.generate(tokens, num_beams=3, max_new_tokens=8, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)
    with pytest.raises(ValueError, match="needs input_ids"):
        model(inputs_embeds=torch.zeros(1, 2, 32))


def test_the_loss_is_the_same_with_padding_on_either_side(saved, exported):
    theirs, losses = exported(saved().path), []
    for side in ("left", "right"):
        batch = theirs.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        losses.append(theirs.model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss)
    torch.testing.assert_close(*losses, atol=1e-5, rtol=0)


def test_lora_trains_on_an_export_and_merges_into_it(saved, exported):
    peft = pytest.importorskip("peft")
    model, tokens = exported(saved().path).model, torch.arange(16)[None]
    before = model(tokens).logits
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    after = tuned(tokens).logits
    assert (after - before).abs().max() > 0.1
    close(tuned.merge_and_unload()(tokens).logits, after)


def test_an_export_whose_logits_differ_leaves_nothing(saved, refused, tmp_path, monkeypatch):
    """A change made at run time is not in the files that the export carries."""
    checkpoint, logits = saved().path, Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, states: 1.01 * logits(self, states))
    assert "logits differ" in refused("export", f"checkpoint={checkpoint}", f"out={tmp_path}/new/out")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_an_activation_of_ones_own_is_imported_when_named_and_travels(saved, capstan, refused, tmp_path, monkeypatch):
    (tmp_path / "own_gate.py").write_text(OWN_ACTIVATION)
    monkeypatch.syspath_prepend(tmp_path)
    ours = saved({"mlp.activation": {"_target_": "own_gate.Gate", "limit": 2.0}})
    del sys.modules["own_gate"]
    arguments = f"checkpoint={ours.path}", f"out={tmp_path}/out"
    assert "activation=own_gate.Gate" in refused("export", *arguments)
    assert "activation=own_gate.Gate" in refused("generate", arguments[0], "prompt=a")
    assert "own_gate" not in sys.modules
    capstan("export", *arguments, "activation=own_gate.Gate")
    monkeypatch.setitem(sys.modules, "own_gate", None)
    assert check_export(ours.decoder, tmp_path / "out") < 1e-4


def test_generate_never_chooses_a_padding_id(saved, exported):
    ours = saved({"tie_embeddings": False}, edit=lambda decoder: decoder.head_weight[257:].mul_(50))
    model, prompt = exported(ours.path).model, torch.tensor([[256]])
    assert model(prompt).logits.argmax() > 256
    for settings in ({"do_sample": False}, {"do_sample": True}, {"num_beams": 2}):
        assert model.generate(prompt, max_new_tokens=10, **settings).max() <= 256


@pytest.mark.parametrize("checkpointing", [False, True])
def test_fine_tuning_gets_the_models_loss_and_gradients(saved, exported, tmp_path, checkpointing):
    ours = saved({"attention.score_mod": {"_target_": "model.attention.score_mods.LearnedAlibi"}})
    theirs = exported(ours.path)
    model, batch = (
        theirs.model.train(),
        theirs.tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt"),
    )
    if checkpointing:
        model.gradient_checkpointing_enable()
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    loss = model(**batch, labels=labels).loss
    logits = ours.decoder.requires_grad_().logits(ours.decoder(batch.input_ids, batch.attention_mask))
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    close(loss, expected)
    (loss + expected).backward()
    for name, weight in ours.decoder.named_parameters():
        close(model.model.get_parameter(name).grad, weight.grad)

    torch.optim.SGD(model.parameters(), 0.1).step()
    model.eval().save_pretrained(tmp_path / "tuned")
    tuned = type(model).from_pretrained(tmp_path / "tuned")(**batch, labels=labels).loss
    assert tuned < loss and tuned == model(**batch, labels=labels).loss


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
def test_the_tokenizer_starts_a_text_as_training_did(saved, run, exported, kind):
    checkpoint = run.path if kind == "bpe" else saved().path
    ours, theirs = load(checkpoint), exported(checkpoint).tokenizer
    for text in [*TEXTS, "", " Ship 3 , of", "".join(map(chr, range(0x900)))]:
        assert theirs(text).input_ids == ours.begin(text)
        assert theirs.decode(ours.begin(text), skip_special_tokens=True) == text
    named = "Hi" + theirs.eos_token  # how TRL ends a document
    assert theirs(named).input_ids == [*ours.begin("Hi"), ours.tokenizer.end_of_text]
    assert theirs(named, split_special_tokens=True).input_ids == ours.begin(named)
    assert (len(theirs), theirs.eos_token_id) == (ours.tokenizer.vocab_size, ours.tokenizer.end_of_text)


def test_the_template_and_the_special_tokens_travel(saved, exported, chat_tokenizer):
    source = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(chat_tokenizer)
    theirs = exported(saved(tokenizer=load_tokenizer(str(chat_tokenizer))).path)
    messages = [{"role": "user", "content": "Hi"}]
    assert theirs.tokenizer.apply_chat_template(messages).input_ids == source.apply_chat_template(messages).input_ids
    assert (
        set(theirs.tokenizer.all_special_tokens) == set(source.all_special_tokens) and len(source.all_special_ids) == 4
    )
    assert theirs.tokenizer.pad_token_id == theirs.model.config.pad_token_id == source.pad_token_id
    assert theirs.model.generation_config.eos_token_id == source.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])


@pytest.mark.slow
def test_a_pipeline_runs_where_capstan_cannot_be_imported(run, capstan, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    capstan("export", f"checkpoint={run.path}", f"out={tmp_path / 'a model'}")
    command = [sys.executable, "-c", WITHOUT_CAPSTAN, "a model"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    greedy = capstan("generate", f"checkpoint={run.path}", "prompt=Ship 3", "max_new_tokens=12", "temperature=0")
    assert done.stdout == greedy.out, done.stderr


def test_the_card_has_the_runs_figures_and_no_file_has_a_path(run, capstan, tmp_path):
    capstan("export", f"checkpoint={run.path}", f"out={tmp_path}")
    card = (tmp_path / "README.md").read_text()
    assert f"{run.summary['val/bits_per_byte']:.5g}" in card and f"{run.summary['parameters']:,}" in card
    for file in tmp_path.iterdir():
        assert tmp_path.parent.name.encode() not in file.read_bytes() and b".jsonl" not in file.read_bytes()
    assert json.loads((tmp_path / "config.json").read_text())["max_position_embeddings"] == 64


def test_nothing_is_overwritten(saved, refused, tmp_path):
    checkpoint, notes = saved().path, tmp_path / "README.md"
    notes.write_text("mine")
    for out in (tmp_path, notes):
        assert "overwrites nothing" in refused("export", f"checkpoint={checkpoint}", f"out={out}")
    assert "Cannot write" in refused("export", f"checkpoint={checkpoint}", f"out={notes / 'below'}")
    assert notes.read_text() == "mine" and set(tmp_path.iterdir()) == {checkpoint, notes}


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_weight_that_is_not_finite_is_refused_by_name(saved, refused, tmp_path, name):
    def checkpoint(value):
        return saved(SWITCHES["llama"], edit=lambda decoder: decoder.blocks[1].mlp.down.weight[3, 5].fill_(value)).path

    out = f"out={tmp_path / name}"
    assert "blocks.1.mlp.down.weight holds NaN" in refused("export", f"checkpoint={checkpoint(torch.nan)}", out)
    assert "down.weight is too large" in refused("export", f"checkpoint={checkpoint(1e6)}", out, "dtype=float16")
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_running_export_keeps_a_second_out_and_a_killed_one_does_not(saved, capstan, refused, tmp_path, name):
    out = tmp_path / "new" / name
    command = ["export", f"checkpoint={saved(SWITCHES['llama']).path}", f"out={out}"]
    with subprocess.Popen([sys.executable, "-c", HALF_AN_EXPORT, out], stdout=subprocess.PIPE, cwd=RECIPE) as first:
        try:
            first.stdout.readline()
            assert "Another export" in refused(*command)
        finally:
            first.kill()
    assert list(out.parent.rglob("half"))
    capstan(*command)
    assert out.exists() and not [*out.parent.rglob("half"), *out.parent.rglob(".*")]


def test_a_qwen2_with_another_tokenizer_is_warned_of(saved, capstan, tmp_path):
    checkpoint = saved(SWITCHES["llama"] | {"attention.qkv_bias": True}).path
    assert "PreTrainedTokenizerFast" in capstan("export", f"checkpoint={checkpoint}", f"out={tmp_path}/out").err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_what_is_exact_and_on_average_a_change_too_small_for_it(saved, dtype):
    decoder, step = saved().decoder, torch.finfo(dtype).eps
    decoder.embedding.weight.fill_(1 + step / 10)
    exact = decoder.blocks[0].mlp.down.weight.to(dtype).float()
    decoder.blocks[0].mlp.down.weight.copy_(exact)
    round_weights(decoder, dtype, stock=True)
    assert torch.equal(decoder.blocks[0].mlp.down.weight, exact)
    assert decoder.embedding.weight.unique().tolist() == [1, 1 + step]
    assert (decoder.embedding.weight - 1).mean() == pytest.approx(step / 10, rel=0.1)
