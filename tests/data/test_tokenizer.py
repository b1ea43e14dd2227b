import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from data import DataError, Tokenizer, load_tokenizer
from data.corpus import Corpus
from data.tokenizer import encoding as tokenizer
from data.tokenizer.encoding import SubwordTokenizer
from tests.data.helpers import jsonl, prose, store_of, tokens_of, write


def words(vocabulary, special=()):
    backend = tokenizers.Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, vocabulary[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special))
    return backend


@settings(max_examples=50)
@given(st.text())
def test_text_survives_encoding_and_a_checkpoint(bpe_file, text):
    text += "<|endoftext|>"
    for original in (load_tokenizer("bytes"), load_tokenizer(bpe_file)):
        restored = Tokenizer.from_state(json.loads(json.dumps(original.state())))
        ids = original.encode(text)
        assert restored.encode(text) == ids
        assert restored.fingerprint == original.fingerprint
        assert restored.decode(ids) == text
        assert original.end_of_text not in ids


def test_settings_in_the_file_do_not_change_the_stream(tmp_path, bpe_file):
    backend = tokenizers.Tokenizer.from_file(bpe_file)
    backend.enable_truncation(4)
    backend.enable_padding(length=500)
    backend.model.dropout = 0.5
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    content = json.loads(backend.to_str())
    content["added_tokens"][0]["special"] = False
    odd, clean = load_tokenizer(write(tmp_path / "odd.json", json.dumps(content))), load_tokenizer(bpe_file)
    for text in [*prose(20), "a<|endoftext|>b"]:
        assert odd.encode(text) == clean.encode(text)


def test_a_unigram_model_reads_the_name_of_end_of_text_as_text(tmp_path):
    backend = tokenizers.Tokenizer(models.Unigram([("</s>", 0.0), *((char, -1.0) for char in "a</s>")], unk_id=1))
    backend.add_special_tokens(["</s>"])
    loaded = load_tokenizer(write(tmp_path / "a.json", backend.to_str()))
    assert loaded.encode("a</s>") == [1, 2, 3, 4, 5]
    assert Tokenizer.from_state(loaded.state()).fingerprint == loaded.fingerprint


def test_end_of_text_is_found_or_asked_for(tmp_path):
    path = write(tmp_path / "tokenizer.json", words(["?", "a"], special=["[CLS]", "[SEP]"]).to_str())
    with pytest.raises(DataError, match=r"data.end_of_text.*\[CLS\], \[SEP\]"):
        load_tokenizer(path)
    with pytest.raises(DataError, match="has no token 'stop'"):
        load_tokenizer(path, "stop")
    assert load_tokenizer(path, "[SEP]").end_of_text == 3
    write(tmp_path / "tokenizer_config.json", '{"eos_token": {"content": "[CLS]"}}')
    assert load_tokenizer(str(tmp_path)).end_of_text == 2
    with pytest.raises(DataError, match="Cannot tell"):
        load_tokenizer(write(tmp_path / "two.json", words(["?"], special=["</s>", "<eos>"]).to_str()))


def test_bad_tokenizers_are_refused(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        Corpus(tokenizer=str(tmp_path / "missing.json"))
    with pytest.raises(DataError, match=r"is not a tokenizer\.json"):
        load_tokenizer(write(tmp_path / "a.json", "{}"))


def test_a_vocabulary_above_16_bits(tmp_path, cache):
    path = write(tmp_path / "big.json", words([f"w{n}" for n in range(70_000)], special=["</s>"]).to_str())
    assert load_tokenizer(path).vocab_size == 70_001
    store = store_of(write(tmp_path / "a.txt", "w1 w65536 w69999"), cache, tokenizer=path)
    assert store.tokens.tolist() == [1, 65_536, 69_999, 70_000]


def test_a_bpe_is_trained_once_on_the_corpus(tmp_path, cache, capsys):
    texts = prose(200)
    first, second = (
        Corpus(write(tmp_path / name, jsonl(texts)), tokenizer="bpe", vocab_size=330, cache_dir=cache)
        for name in ("a.jsonl", "b.jsonl")
    )
    assert first.tokenizer.vocab_size == 330
    assert len(first.tokenizer.encode(" anchor")) == 1
    assert [first.tokenizer.decode(ids) for ids in tokens_of(first.stores()[0].documents())] == texts
    assert second.tokenizer.fingerprint == first.tokenizer.fingerprint
    assert capsys.readouterr().err.count("Training a BPE") == 1


@pytest.mark.parametrize("style", ["gpt2", "llama", "bert"])
def test_a_long_text_in_pieces_gives_the_tokens_of_the_whole(monkeypatch, bpe_file, style):
    backend = tokenizers.Tokenizer.from_file(bpe_file)
    if style == "llama":  # no splitting into words, so tokens span spaces, and a mark before the first word
        backend = tokenizers.Tokenizer(models.BPE())
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.train_from_iterator(prose(200), trainers.BpeTrainer(vocab_size=150, show_progress=False))
    elif style == "bert":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="?"))
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        backend.train_from_iterator(prose(200), trainers.WordPieceTrainer(special_tokens=["?"], show_progress=False))
    texts = [" ".join(prose(300, seed=1)), "short", "x" * 3000 + " it's  \n\n 1,000 " * 200]
    expected = [backend.encode(text).ids for text in texts]
    monkeypatch.setattr(tokenizer, "PIECE_CHARACTERS", 300)
    monkeypatch.setattr(tokenizer, "PIECES_PER_CALL_CHARACTERS", 2000)
    ours = SubwordTokenizer(backend, 0)
    assert len(list(ours._pieces(texts[0]))) > 50
    assert [ids.tolist() for ids in ours.encode_batch(texts)] == expected


@pytest.fixture(scope="module")
def gpt2_sized(tmp_path_factory):
    """A stand-in with GPT-2's ids: token n spells the digits of n."""
    backend = words([str(n) for n in range(50_256)], special=["<|endoftext|>"])
    backend.decoder = decoders.ByteLevel()
    return write(tmp_path_factory.mktemp("gpt2") / "gpt2.json", backend.to_str())


def shard(tokens, count=None):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, count or len(tokens)
    return header.tobytes() + np.array(tokens, "<u2").tobytes()


def test_token_shards_are_split_into_documents_across_files(tmp_path, cache, gpt2_sized):
    write(tmp_path / "train_000.bin", shard([5, 50256, 10, 11, 50256, 200]))
    write(tmp_path / "train_001.bin", shard([201, 50256, 3000]))
    store = store_of(tmp_path / "train_*.bin", cache, tokenizer=gpt2_sized)
    assert tokens_of(store.documents()) == [[5], [10, 11], [200, 201], [3000]]
    assert store.index["bytes"].tolist() == [1, 4, 6, 4]
    with pytest.raises(DataError, match=r"data\.tokenizer=openai-community/gpt2"):
        store_of(tmp_path, cache)


@pytest.mark.parametrize(
    ("content", "message"),
    [(shard([1, 2], count=3), "truncated"), (shard([60_000]), "token 60000"), (b"\1\0" * 900, "not a GPT-2 token")],
    ids=["short", "foreign token", "no header"],
)
def test_bad_token_shards_are_refused(tmp_path, cache, gpt2_sized, content, message):
    with pytest.raises(DataError, match=message):
        store_of(write(tmp_path / "a.bin", content), cache, tokenizer=gpt2_sized)
