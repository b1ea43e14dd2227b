import json
import subprocess
import sys

import pytest
import torch

from capstan.hub.files import CONFIG_NAMES, UNNAMED
from capstan.trained import load
from model import DecoderConfig
from model.generation import Sampling, generate

TEXTS = ["A", "A longer prompt than one chunk", "Åh <|endoftext|> ☃\r\n\x00"]
WITHOUT_CAPSTAN = """
import sys
sys.modules.update(dict.fromkeys(["capstan", "model", "data", "losses", "callbacks", "lightning"]))
from transformers import pipeline
generator = pipeline("text-generation", sys.argv[1], trust_remote_code=True, device="cpu")
print(generator("Ship 3", max_new_tokens=12, do_sample=False)[0]["generated_text"])
"""


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_every_architecture_switch_is_exported_and_tested(switches):
    keys = DecoderConfig(vocab_size=1).architecture().keys()
    assert keys == CONFIG_NAMES.keys() | UNNAMED
    assert keys - {key for changes in switches.values() for key in changes} == {"vocab_size"}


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
    assert (len(theirs), theirs.eos_token_id) == (ours.tokenizer.vocab_size, ours.tokenizer.end_of_text)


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
