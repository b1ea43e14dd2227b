import pytest

from data.tokenizer.encoding import train_bpe
from tests.data.helpers import prose, store_of, texts_of, write


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def read(tmp_path, cache):
    """Write a file, prepare it, and return the texts in its store."""

    def read(name, content, **settings):
        return texts_of(store_of(write(tmp_path / name, content), cache, **settings).documents())

    return read


@pytest.fixture(scope="session")
def bpe_file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("bpe") / "bpe.json", train_bpe(prose(200), 300).backend.to_str())
