"""GGUF files, read by Transformers and, where its programs are on PATH, by llama.cpp."""

import json
import shutil
import subprocess

import pytest
import tokenizers
import torch
import transformers

from capstan.config import compose
from capstan.hub.files import all_stop_ids
from capstan.inference.trained import load
from data import load_tokenizer
from data.chat.template import Chat
from data.tokenizer.encoding import SubwordTokenizer
from model.generation.generator import Generator, Sampling
from tests.commands.conftest import SWITCHES
from tests.commands.families import CHATS, FAMILIES, QUIET, publish
from train import train

gguf = pytest.importorskip("gguf")
LLAMA = SWITCHES["llama"] | {"kv_heads": 2, "norm.eps": 0.01}
EXACT = "--temp", "0", "-no-cnv", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256"
TEXTS = ["It is a truth", " Don't  pay $1234.50,\n\n\tÅh ☃ 日本語 <|endoftext|> aaaa  \r\n x", "I'LL   go 2\u00b2 .  "]


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_reads_the_models_logits_from_it(saved, chat_tokenizer, capstan, tmp_path, tied):
    ours, file = (
        saved(LLAMA | {"tie_embeddings": tied}, load_tokenizer(str(chat_tokenizer))),
        tmp_path / "a" / "model.gguf",
    )
    where = [f"out={file}"] if tied else [f"out={file.parent}", "format=gguf"]
    assert capstan("export", f"checkpoint={ours.path}", *where).out == f"{file}\n"
    assert list(file.parent.iterdir()) == [file]
    theirs, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name),
        torch.arange(40)[None],
    )
    expected = ours.decoder.logits(ours.decoder(tokens))[..., : ours.tokenizer.vocab_size]
    torch.testing.assert_close(theirs(tokens).logits, expected, atol=1e-4, rtol=0)
    fields = {key.removeprefix("tokenizer."): field.contents() for key, field in gguf.GGUFReader(file).fields.items()}
    assert (fields["ggml.pre"], fields["chat_template"]) == ("gpt-2", ours.tokenizer.chat_template)
    assert fields["ggml.tokens"][fields["ggml.eot_token_id"]] == "<|im_end|>"
    assert fields["ggml.add_bos_token"] and fields["ggml.bos_token_id"] == ours.tokenizer.end_of_text


def fields_of(file):
    return {
        key.removeprefix("tokenizer.ggml."): field.contents() for key, field in gguf.GGUFReader(file).fields.items()
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_written_under_its_own_name(family, chat_tokenizer, capstan, tmp_path):
    publish(chat_tokenizer, family, stop_ids=[7])
    capstan("export", f"checkpoint={chat_tokenizer}", f"out={tmp_path}/a.gguf", "dtype=bfloat16")
    fields, name = fields_of(tmp_path / "a.gguf"), FAMILIES[family]["model_type"]
    tensors = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    own = {"qwen2": "blk.1.attn_k.bias", "qwen3": "blk.1.attn_k_norm.weight", "llama3": "rope_freqs.weight"}[family]
    assert (tensors[own], tensors["blk.1.attn_k.weight"]) == ("F32", "BF16")
    assert (fields["general.architecture"], fields[f"{name}.context_length"], fields["eom_token_id"]) == (name, 512, 7)


def test_a_templates_first_token_is_the_tokenizers_own(saved, chat_tokenizer, capstan, tmp_path):
    tokenizer = load_tokenizer(str(chat_tokenizer))
    tokenizer.special_tokens = {**tokenizer.special_tokens, "bos_token": "<|pad|>"}
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    said = capstan("export", f"checkpoint={saved(LLAMA, tokenizer).path}", f"out={tmp_path}/a.gguf").err
    fields = fields_of(tmp_path / "a.gguf")
    assert fields["bos_token_id"] == Chat(tokenizer).prompt([{"role": "user", "content": "Hi"}])[0]
    assert not fields["add_bos_token"] and "begin it with <|endoftext|>" in said


def test_a_tokenizer_that_llama_cpp_lacks_and_a_file_in_use_are_refused(saved, refused, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "a": 1}, "</s>"))
    path, file = saved(LLAMA, SubwordTokenizer(words, 0)).path, tmp_path / "a.gguf"
    assert "other ids" in refused("export", f"checkpoint={path}", f"out={file}") and list(tmp_path.iterdir()) == [path]
    file.write_text("mine")
    assert "overwrites nothing" in refused("export", f"checkpoint={path}", f"out={file}") and file.read_text() == "mine"


def llama(program, file, text, *arguments):
    command = [f"llama-{program}", "-m", file, "--no-escape", "-p", text, *arguments]
    for _ in range(50):  # on a busy machine it can exit before its logging thread has printed all the text
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        if program != "completion" or b"total time" in done.stderr:
            return done.stdout.decode(errors="replace")
    pytest.fail("llama.cpp never printed its closing lines")


def trained_here(kind, folder):
    if kind == "llama-bpe":
        from capstan.hub.gguf_file import SPLITTINGS

        backend = load(trained_here("bpe", folder / "first")).tokenizer.backend
        described, (steps, whole_words) = json.loads(backend.to_str()), SPLITTINGS[kind]
        described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [s | {"trim_offsets": True} for s in steps]}
        described["model"]["ignore_merges"] = whole_words
        (kind := folder / "tokenizer.json").write_text(json.dumps(described))
    settings = ["experiment=smoke", "+ablation=llama", "logger=none", "trainer.max_steps=150", "model.kv_heads=1"]
    settings += [f"data.tokenizer={kind}", *["data.vocab_size=1000"] * (kind == "bpe")]
    train(compose([*settings, f"run_dir={folder}/run"]))
    return str(folder / "run")


def tuned_here(family, folder, jsonl):
    publish(folder, family)
    command = [*QUIET, "+recipe=finetune", f"init_from={folder}", f"data.path={jsonl('chats.jsonl', CHATS)}"]
    train(compose([*command, "trainer.max_steps=2", f"run_dir={folder}-run"]))
    return f"{folder}-run"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_runs_each_family_alike(family, chat_tokenizer, capstan, jsonl, tmp_path):
    checkpoint, file = tuned_here(family, chat_tokenizer, jsonl), tmp_path / "model.gguf"
    capstan("export", f"checkpoint={checkpoint}", f"out={file}")
    trained = load(checkpoint)
    for text in TEXTS:
        assert json.loads(llama("tokenize", file, text, "--ids", "--no-parse-special")) == trained.begin(text)
    for text in ("We sail in 1984, and the user of the system says Hi to the assistant", "It is a truth"):
        prompt = trained.begin(text)
        (new,) = Generator(trained.decoder).generate([prompt], all_stop_ids(trained), Sampling(40, 0.0))
        theirs = llama("completion", file, text, "-n", str(len(new)), "--special", *EXACT)
        assert len(new) > 9 and theirs.rstrip() == trained.tokenizer.backend.decode(prompt + new, False).rstrip()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
@pytest.mark.parametrize("kind", ["bytes", "bpe", "llama-bpe", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_llama_cpp_gives_the_same_ids_and_greedy_text(kind, capstan, tmp_path):
    checkpoint, file = kind if "/" in kind else trained_here(kind, tmp_path), tmp_path / "model.gguf"
    capstan("export", f"checkpoint={checkpoint}", f"out={file}")
    trained = load(checkpoint)

    for text in TEXTS:
        assert json.loads(llama("tokenize", file, text, "--ids", "--no-parse-special")) == trained.begin(text)
    for text in ("It is a truth", "In 1984, the ship"):
        ours = capstan(
            "generate", f"checkpoint={checkpoint}", f"prompt={text}", "temperature=0", "max_new_tokens=40"
        ).out
        assert (
            llama("completion", file, text, "-n", "40", *EXACT).strip().removesuffix(" [end of text]")
            == ours.strip()
            != text
        )
