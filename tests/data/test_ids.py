"""Files of token ids give the store of their text, or are refused."""

import io
import struct

import numpy as np
import pytest
import tokenizers

from data import DataError, load_tokenizer
from data.corpus import Corpus
from data.read import binary as read_binary
from data.tokenizer.encoding import SubwordTokenizer
from tests.data.helpers import jsonl, prose, store_of, tokens_of, write

TEXTS = prose(30)


@pytest.fixture(scope="module")
def documents(bpe_file):
    return [[*load_tokenizer(bpe_file).encode(text), 0] for text in TEXTS]


def npy(ids, dtype):
    np.save(file := io.BytesIO(), np.array(ids, dtype))
    return file.getvalue()


def megatron(documents, dtype, code):
    """Each document in two sequences."""
    lengths = np.array([part for ids in documents for part in (1, len(ids) - 1)], "<i4")
    firsts = np.arange(0, len(lengths) + 1, 2, dtype="<i8")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    index = header + lengths.tobytes() + pointers.tobytes() + firsts.tobytes()
    return {"a.bin": np.concatenate(documents).astype(dtype).tobytes(), "a.idx": index}


KINDS = {
    **{f"raw {t}": lambda d, t=t: {"a.bin": np.concatenate(d).astype(t).tobytes()} for t in ("<u2", "<u4", "<i8")},
    **{f"npy {t}": lambda d, t=t: {"a.npy": npy(np.concatenate(d), t)} for t in ("<u2", "<i4", ">i8")},
    "npy shards": lambda d: {"0.npy": npy(np.concatenate(d)[:77], "<u2"), "1.npy": npy(np.concatenate(d)[77:], "<i4")},
    "megatron": lambda d: megatron(d, "<u2", 8),
    "megatron without end-of-text": lambda d: megatron([ids[:-1] for ids in d], "<i4", 4),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_give_the_store_of_their_text(tmp_path, cache, bpe_file, documents, monkeypatch, capsys, kind):
    monkeypatch.setattr(read_binary, "SHARD_CHUNK_BYTES", 64)
    for name, content in KINDS[kind](documents).items():
        write(tmp_path / "ids" / name, content)
    paths = tmp_path / "ids", write(tmp_path / "a.jsonl", jsonl(TEXTS))
    ours, text = (store_of(path, cache, tokenizer=bpe_file).manifest for path in paths)
    assert (ours.documents, ours.bytes, ours.sha256) == (text.documents, text.bytes, text.sha256)
    assert "leaving out" not in capsys.readouterr().err


def test_megatron_documents_with_another_end_of_text_get_a_warning(tmp_path, cache, bpe_file, capsys):
    for name, content in megatron([[5, 6, 2], [7, 2], [9, 8, 2]], "<u2", 8).items():
        write(tmp_path / name, content)
    store_of(tmp_path, cache, tokenizer=bpe_file)
    assert "ends in the id 2, and end-of-text is 0" in capsys.readouterr().err


def test_a_folder_of_nanogpt(tmp_path, cache, bpe_file, capsys):
    for name, ids in {"train.bin": [299, 298, 297], "val.bin": [296, 295], "input.txt": [97]}.items():
        write(tmp_path / name, np.array(ids, "<u2").tobytes())
    stores = Corpus(str(tmp_path), tokenizer=bpe_file, cache_dir=cache).stores()
    assert [store.tokens.tolist() for store in stores] == [[299, 298, 297, 0], [296, 295, 0]]
    assert "holds no end-of-text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": np.array([5, 300, 0], "<u2").tobytes()}, "token 300, which does not fit"),
        ({"a.bin": np.array([5, 70_000, 0], "<u4").tobytes()}, "token 70000"),
        ({"a.npy": npy([5, -100], "<i8")}, "token -100"),
        ({"a.npy": npy([5, 0], "<f4")}, "holds float32"),
        ({"a.npy": npy([5, 6, 0], "<u2")[:-2]}, "truncated"),
        ({"a.bin": b"\5\0\6\1\7"}, "truncated"),
        (megatron([[5, 6, 0]], "<u2", 8) | {"a.bin": b"\5\0"}, "a.bin is truncated"),
        (megatron([[5, 6, 0]], "<u2", 8) | {"a.idx": b"MMIDIDX"}, "a.idx is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ids_that_do_not_fit_are_refused(tmp_path, cache, bpe_file, files, message):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(DataError, match=message):
        store_of(tmp_path, cache, tokenizer=bpe_file)


def test_a_llama_3_shard_of_llm_c_gives_its_ids(tmp_path, cache, bpe_file):
    ids = [128000, 70_000, 5, 128000, 127_999]
    header = np.array([20240801, 7, len(ids), *[0] * 253], "<i4").tobytes()
    path = write(tmp_path / "a.bin", header + np.array(ids, "<u4").tobytes())
    words = tokenizers.models.WordLevel({str(number): number for number in range(128256)}, "0")
    tokenizer = SubwordTokenizer(tokenizers.Tokenizer(words), end_of_text=128001)
    misread = store_of(path, cache, tokenizer=tokenizer, rules=2)
    assert misread.manifest.tokens == 512 + 2 * len(ids)
    assert tokens_of(store_of(path, cache, tokenizer=tokenizer).documents()) == [[70_000, 5], [127_999]]
    with pytest.raises(DataError, match="holds Llama 3 tokens"):
        store_of(path, cache, tokenizer=bpe_file)
    with pytest.raises(DataError, match="truncated"):
        store_of(write(tmp_path / "b.bin", header), cache, tokenizer=tokenizer)
